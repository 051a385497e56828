"""Small models whose layers pass tensors to each other in different ways. Each factory also gives an example."""

import torch
import transformers
from torch import nn

WIDTH = 8
LOSSES = []


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, kinds=(Layer,) * 4):
        super().__init__()
        self.layers = nn.ModuleList(kind() for kind in kinds)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Language(Stack):
    def __init__(self, vocabulary=16, head=16, depth=4):
        super().__init__((Layer,) * depth)
        self.embed, self.head = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, head, bias=False)

    def forward(self, ids):
        return self.head(super().forward(self.embed(ids)))


class Functional(Stack):
    """The code between the layers reads parameters, one of them also a layer's."""

    def __init__(self):
        super().__init__()
        self.embed, self.offset = nn.Embedding(16, WIDTH), nn.Parameter(torch.randn(WIDTH))

    def forward(self, ids):
        return nn.functional.linear(super().forward(self.embed(ids) + self.offset), self.embed.weight)


class Skipping(Stack):
    """The first layer's result is needed by all the others."""

    def forward(self, x):
        x = first = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x) * first
        return x


class Looped(Stack):
    def forward(self, x):
        return super().forward(super().forward(x))


class LeavesLoss(Layer):
    def forward(self, x):
        self.penalty = (x := super().forward(x)).square().mean()
        return x


class Penalised(Stack):
    def forward(self, x):
        return super().forward(x), sum(layer.penalty for layer in self.layers)


class ListsLoss(Layer):
    def forward(self, x):
        LOSSES.append((x := super().forward(x)).square().mean())
        return x


class Remembers(Layer):
    def forward(self, x):
        self.keys = self.up(x)[..., :WIDTH]
        return super().forward(x)


class Reads(Layer):
    def forward(self, x):
        return super().forward(x) + self.other[0].keys


class Cache:
    keys = None


class Caching(Layer):
    """The first of these fills the cache, and the others read it."""

    def forward(self, x, cache):
        if cache.keys is None:
            cache.keys = self.up(x)[..., :WIDTH]
        return super().forward(x) + cache.keys


class Cached(Stack):
    def forward(self, x):
        cache = Cache()
        for layer in self.layers:
            x = layer(x, cache) if isinstance(layer, Caching) else layer(x)
        return x


def floats():
    return torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0))


def ids():
    return torch.arange(10).view(2, 5)


def stack():
    return Stack(), floats()


def tied():
    model = Language()
    model.head.weight = model.embed.weight
    return model, ids()


def functional():
    return Functional(), ids()


def skipping():
    return Skipping(), floats()


def looped():
    return Looped(), floats()


def penalised():
    return Penalised((LeavesLoss,) * 4), floats()


def reading():
    model = Stack((Layer, Remembers, Reads, Layer))
    model.layers[2].other = [model.layers[1]]
    return model, floats()


def sharing_a_cache():
    return Cached((Layer, Caching, Caching, Layer)), floats()


def t5():
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def vit():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
