"""Mixtures of experts in plain PyTorch, in the ways that people write them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, INNER = 12, 20


def mlp(inner=INNER, dropout=0.0):
    return nn.Sequential(nn.Linear(WIDTH, inner), nn.GELU(), nn.Dropout(dropout), nn.Linear(inner, WIDTH))


class Block(nn.Module):
    """Routes, and leaves the rest to `mix`."""

    def __init__(self, count, slots=2):
        super().__init__()
        self.count, self.slots = count, slots
        self.gate = nn.Linear(WIDTH, count)

    def forward(self, x):
        flat = x.reshape(-1, WIDTH)
        weights, index = self.gate(flat).softmax(-1).topk(self.slots)
        return self.mix(flat, index, weights).view(x.shape)


class Listed(Block):
    """Skips idle experts, counts its calls, and has a shared expert and one that computes nothing."""

    def __init__(self, count, slots=2, dropout=0.0):
        super().__init__(count + 1, slots)
        self.experts = nn.ModuleList([*(mlp(INNER + e, dropout) for e in range(count)), nn.Identity()])
        self.shared = mlp()
        self.register_buffer("loads", torch.zeros(count + 1))

    def mix(self, x, index, weights):
        self.loads += F.one_hot(index, self.count).sum((0, 1))
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(index == number)
            if len(token):
                out.index_add_(0, token, (expert(x[token]) * weights[token, slot, None]).to(x.dtype))
        return out + self.shared(x)


class BySlot(Block):
    """Calls every expert once for each slot, even with no token, and adds noise to its scores in training."""

    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.experts = nn.ModuleDict({f"e{e}": mlp() for e in range(count)})

    def forward(self, x):
        scores = self.gate(x)
        scores *= 2
        weights, index = (scores + 0.3 * torch.randn_like(scores) * self.training).sigmoid().topk(self.slots)
        out = torch.zeros_like(x)
        for slot in range(self.slots):
            for number, expert in enumerate(self.experts.values()):
                mask = index[..., slot] == number
                out[mask] += weights[..., slot][mask, None] * expert(x[mask])
        return out


class Soft(Block):
    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.experts = nn.ModuleList(mlp() for _ in range(count))

    def forward(self, x):
        return (torch.stack([expert(x) for expert in self.experts], -1) * self.gate(x).softmax(-1)[..., None, :]).sum(
            -1
        )


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.n = count
        self.up = nn.Parameter(0.3 * torch.randn(count, WIDTH, INNER))
        self.bias = nn.Parameter(torch.randn(count, INNER))
        self.down = nn.Parameter(0.3 * torch.randn(count, INNER, WIDTH))

    def one(self, number, x):
        return F.gelu(x @ self.up[number] + self.bias[number]) @ self.down[number]


class RoutedStack(Stack):
    """An id past the last expert passes its token on. One norm serves all experts."""

    def __init__(self, count):
        super().__init__(count)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, weights, index):
        out = torch.zeros_like(x)
        for number in index.unique().tolist():
            token, slot = torch.where(index == number)
            result = x[token] if number >= self.n else self.norm(self.one(number, x[token]))
            out = out.index_add(0, token, (result * weights[token, slot, None]).to(x.dtype))
        return out


class Routed(Block):
    def __init__(self, count, slots=2):
        super().__init__(count + 1, slots)
        self.experts = RoutedStack(count)

    def mix(self, x, index, weights):
        return self.experts(x, weights, index)


class PickedStack(Stack):
    def forward(self, x, index):
        inner = F.gelu(torch.einsum("th,tkhi->tki", x, self.up[index]) + self.bias[index])
        return torch.einsum("tki,tkih->tkh", inner, self.down[index])


class Picked(Block):
    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.experts = PickedStack(count)

    def mix(self, x, index, weights):
        return (self.experts(x, index) * weights[..., None]).sum(1)


class SortedStack(Stack):
    def forward(self, x, sizes):
        return torch.cat([self.one(number, rows) for number, rows in enumerate(x.split(sizes.tolist()))])


class Sorted(Block):
    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.experts = SortedStack(count)

    def mix(self, x, index, weights):
        order = index.flatten().argsort()
        token = order // self.slots
        results = self.experts(x[token], index.flatten().bincount(minlength=self.count))
        return torch.zeros_like(x).index_add(0, token, (results * weights.flatten()[order, None]).to(x.dtype))


class DenseStack(Stack):
    def forward(self, x):
        return torch.bmm(F.gelu(torch.bmm(x, self.up) + self.bias[:, None]), self.down)


class Dense(Block):
    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.experts = DenseStack(count)

    def mix(self, x, index, weights):
        scores = weights.new_zeros(len(x), self.count).scatter(1, index, weights)
        return (self.experts(x.expand(self.count, -1, -1)) * scores.T[..., None]).sum(0)


class Inline(Block):
    """The router's own module holds the stacks."""

    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.up = nn.Parameter(0.3 * torch.randn(count, WIDTH, INNER))
        self.bias = nn.Parameter(torch.randn(count, INNER))
        self.down = nn.Parameter(0.3 * torch.randn(count, INNER, WIDTH))
        self.shared = mlp()

    def mix(self, x, index, weights):
        out = self.shared(x)
        for number in range(self.count):
            token, slot = torch.where(index == number)
            if len(token):
                result = F.gelu(x[token] @ self.up[number] + self.bias[number]) @ self.down[number]
                out = out.index_add(0, token, (result * weights[token, slot, None]).to(out.dtype))
        return out


class CappedStack(RoutedStack):
    """Drops what exceeds a capacity, which it takes from the number of tokens."""

    def forward(self, x, weights, index):
        place = F.one_hot(index, self.n + 1).sum(1).cumsum(0).gather(1, index)
        return super().forward(x, weights * (place <= len(x) // 2), index)


class Capped(Routed):
    def __init__(self, count, slots=2):
        super().__init__(count, slots)
        self.experts = CappedStack(count)


class Peeking(Listed):
    def mix(self, x, index, weights):
        return super().mix(x, index, weights) + self.experts[0][3].bias


class Chained(Soft):
    """A stack of layers with a gate, which are no experts."""

    def forward(self, x):
        for number, layer in enumerate(self.experts):
            x = x + layer(x) * self.gate(x).softmax(-1)[..., number, None]
        return x


class Network(nn.Module):
    """Two blocks, with a dense layer in between."""

    def __init__(self, block, count, **options):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList([block(count, **options), mlp(), block(count, **options)])

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return x


def network(block, count=5, **options):
    torch.manual_seed(0)
    return Network(block, count, **options).eval()


def rows(*shape, seed=0):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(seed))


def crowd(model, expert):
    """Sends every token to this expert first."""
    with torch.no_grad():
        for block in model.layers[::2]:
            block.gate.bias.zero_()[expert] = 9
            block.gate.weight.mul_(0.1)
