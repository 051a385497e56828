"""Models in which something other than the hidden state crosses a split."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 10


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@dataclasses.dataclass
class Store:
    keys: object = None


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(WIDTH, 17), nn.Linear(17, WIDTH), nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, store=None, notes=None):
        inner = self.drop(self.up(x).relu())
        if store is not None:
            store.keys = inner if store.keys is None else store.keys
            inner = inner + store.keys
        if notes is not None:
            notes.append(inner.square().mean(-1))
        self.spread = inner.std(-1)
        return x + self.gain * self.down(inner)


class Tangled(nn.Module):
    """A skip over all layers, a store and a list that they fill, an attribute, and weights read between layers."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.positions = nn.Embedding(251, WIDTH), nn.Parameter(torch.randn(1, 32, WIDTH))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(4))
        self.temperature = nn.Parameter(torch.tensor(1.3))

    def forward(self, input_ids, labels=None, extra=None, reentrant=None):
        first = x = self.embed(input_ids) + self.positions[:, : input_ids.shape[1]]
        store, notes = Store(), []
        x = x if extra is None else x + extra
        for block in self.blocks:
            x = block(x, store, notes) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            x = Doubled.apply(x)
            x[:, 0] *= 0.5
        spread = sum(block.spread for block in self.blocks) if reentrant is None else 0
        logits = functional.linear(x + first, self.embed.weight) / self.temperature
        logits = logits + (0.1 * (spread + sum(notes))[..., None] * logits if notes else 0)
        if labels is None:
            return logits
        return {"logits": logits, "loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x
