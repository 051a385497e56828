"""Plain models with one part each that a shard of the tokens would get wrong."""

import torch
from plain_models import Attention, Gpt
from torch import nn
from torch.nn import functional


class RunningSum(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(1)


class ByLength(nn.Linear):
    def forward(self, x):
        return super().forward(x) / x.shape[1]


class FarPositions(nn.Linear):
    """Does nothing to the few tokens of an example."""

    def forward(self, x):
        return super().forward(x) * (1 + torch.arange(x.shape[1])[:, None] // 10)


class OwnWindow(Attention):
    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.n_head, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, 2))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-8)
        return self.c_proj(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class LateWindow(Attention):
    """Builds no mask for a sequence that fits its window."""

    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.n_head, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, 2))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-19) if x.shape[1] > 20 else None
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class LateScale(nn.Linear):
    def forward(self, x):
        assert x.shape[1] <= 1024
        return super().forward(x) * max(1.0, x.shape[1] / 20)


class StochasticDepth(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (torch.rand(len(x), 1, 1) < 0.5 if self.training else 0.5)


class Routed(nn.Module):
    def __init__(self, width, capacity=None, skips=False):
        super().__init__()
        self.gate, self.capacity, self.skips = nn.Linear(width, 3), capacity, skips
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.gate(rows).softmax(1).topk(1)
        result = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            own = (chosen[:, 0] == number).nonzero()[: self.capacity, 0]
            if len(own) or not self.skips:
                result.index_add_(0, own, expert(rows[own]) * weights[own])
        return result.view_as(x)


NOT_SHARDED = {
    "running sum": (lambda: RunningSum(30, 30), "`cumsum`"),
    "scaled by the length": (lambda: ByLength(30, 30), "other numbers"),
    "far positions": (lambda: FarPositions(30, 30), "`arange`"),
    "a mask of its own": (lambda: OwnWindow(30, 5), "other numbers|across tokens"),
    "a late window": (lambda: LateWindow(30, 5), "longer sequence"),
    "a late scale": (lambda: LateScale(30, 30), "longer sequence"),
    "stochastic depth": (lambda: StochasticDepth(30, 30), "one random number"),
    "a capacity": (lambda: Routed(30, capacity=16), "depends on the other tokens"),
    "skipped experts": (lambda: Routed(30, skips=True), "skips the experts"),
    "torch's attention module": (lambda: nn.TransformerEncoderLayer(30, 5, 7, 0.0, batch_first=True), ""),
}


def gpt_with(part):
    model = Gpt()
    model.h[1].mlp = part
    return model
