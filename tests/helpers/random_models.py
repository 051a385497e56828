"""Small random modules: views, in-place operators, several results, shared weights. A seed decides all of one."""

import random

import torch
from torch import nn
from torch.nn import functional

WIDTH, HIDDEN = 7, (10, 12)

UNARY = {
    "tanh": lambda a: a.tanh(),
    "double": lambda a: a * 2,
    "tanh in place": lambda a: a.tanh_(),
    "scale in place": lambda a: a.mul_(0.7),
    "shift through a view": lambda a: (a[:1].add_(0.5), a)[1],
    "view": lambda a: a.flatten(0, 1).view(a.shape),
    "transposes": lambda a: a.transpose(0, 1).sin().transpose(0, 1),
    "softmax": lambda a: a.softmax(-1),
    "dropout": lambda a: functional.dropout(a, 0.0),
    "half detached": lambda a: a + a.detach(),
    "across tokens": lambda a: a.cumsum(1) / 3,
}
EVEN = {
    "pairs": lambda a: a.unflatten(-1, (-1, 2)).softmax(-1).flatten(-2),
    "gate": lambda a: a.chunk(2, -1)[0].sigmoid() * a.chunk(2, -1)[1],
}
ALIKE = {"add": lambda a, b: a + b, "multiply": lambda a, b: a * b, "add in place": lambda a, b: a.add_(b)}
ANY = {"scale by mean": lambda a, b: a * b.mean(-1, keepdim=True)}
OPERATORS = UNARY | EVEN | ALIKE | ANY


class Program(nn.Module):
    """Each step reads earlier tensors by their numbers, and adds its results to them."""

    def __init__(self, draw, depth, takes, gives, linears):
        super().__init__()
        self.parts, self.steps, self.scale = nn.ModuleDict(), [], nn.Parameter(torch.ones(()))
        self._draw, self._linears, self._widths = draw, linears, list(takes)
        for _ in range(draw.randint(2, 6)):
            self._add_step(depth)
        self.results = []
        for width in gives:
            at = self._pick()
            if self._widths[at] != width or draw.random() < 0.2:
                at = self._add_linear(at, width)
            if draw.random() < 0.3:
                at = self._add(draw.choice(list(UNARY)), [at], width)
            self.results.append(at)
        del self._draw, self._linears, self._widths

    def forward(self, a, b=None):
        tensors = [a] if b is None else [a, b]
        for name, operands in self.steps:
            given = [tensors[at] for at in operands]
            if name in OPERATORS:
                result = OPERATORS[name](*given)
            elif name == "learned scale":
                result = given[0] * self.scale
            elif name.endswith(".T"):
                result = functional.linear(given[0], self.parts[name[:-2]].weight.T)
            else:
                result = self.parts[name](*given)
            tensors += result if isinstance(result, tuple) else [result]
        results = tuple(tensors[at] for at in self.results)
        return results if len(results) > 1 else results[0]

    def _pick(self):
        return len(self._widths) - 1 if self._draw.random() < 0.7 else self._draw.randrange(len(self._widths))

    def _add(self, step, operands, *widths):
        if isinstance(step, nn.Module):
            self.parts[name := f"part{len(self.parts)}"] = step
            step = name
        self.steps.append((step, operands))
        self._widths += widths
        return len(self._widths) - 1

    def _add_linear(self, at, width):
        draw, shape = self._draw, (width, self._widths[at])
        layer, alike = nn.Linear(*shape[::-1]), [each for each in self._linears if each.weight.shape == shape]
        if alike and (chance := draw.random()) < 0.15:
            other = draw.choice(alike)
            layer = other if chance < 0.05 else layer
            setattr(layer, name := draw.choice(["weight", "bias"]), getattr(other, name))
        self._linears.append(layer)
        return self._add(layer, [at], width)

    def _add_step(self, depth):
        draw, at, other = self._draw, self._pick(), self._draw.randrange(len(self._widths))
        width, chance = self._widths[at], draw.random()
        back = [name for name, part in self.parts.items() if getattr(part, "out_features", None) == width]
        if chance < 0.4:
            self._add_linear(at, draw.choice(HIDDEN) if width == WIDTH else WIDTH)
        elif chance < 0.6 and depth:
            operands, gives = (
                [at, other][: draw.randint(1, 2)],
                draw.choices((WIDTH, WIDTH, *HIDDEN), k=draw.randint(1, 2)),
            )
            takes = [self._widths[each] for each in operands]
            self._add(Program(draw, depth - 1, takes, gives, self._linears), operands, *gives)
        elif chance < 0.65 and back:
            self._add(f"{back[-1]}.T", [at], self.parts[back[-1]].in_features)
        elif chance < 0.72:
            self._add(draw.choice(["learned scale", nn.LayerNorm(width)]), [at], width)
        elif chance < 0.85:
            self._add(draw.choice([*ALIKE, *ANY] if self._widths[other] == width else list(ANY)), [at, other], width)
        else:
            name = draw.choice([*UNARY, *(EVEN if width in HIDDEN else ())])
            self._add(name, [at], width // 2 if name == "gate" else width)


class Stack(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw, linears = random.Random(seed), []
        torch.manual_seed(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Program(draw, draw.randint(0, 2), [WIDTH], [WIDTH], linears) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x
