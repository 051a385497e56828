"""Toy modules of odd sizes, functions to inject into them, and their entries."""

import collections
import dataclasses

import torch
from hand_written import P, entry
from torch import nn

Pair = collections.namedtuple("Pair", "output hidden")


@dataclasses.dataclass
class Record:
    output: torch.Tensor
    hidden: torch.Tensor

    def __post_init__(self):
        self.output = 2 * self.output


class Block(nn.Module):
    def __init__(self, hidden=7):
        super().__init__()
        self.up, self.down = nn.Linear(5, hidden), nn.Linear(hidden, 5)
        self.gain = nn.Parameter(torch.tensor([1.3]))

    def hidden(self, x):
        return torch.tanh(self.up(x) * self.gain)

    def forward(self, x):
        return self.down(self.hidden(x))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 14), nn.Linear(7, 5)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


class Variadic(Block):
    def forward(self, x, *args, scale=1.0, **kwargs):
        return self.down(self.hidden(scale * x * args[0] + kwargs["shift"] + kwargs["record"].hidden))


class Packed(Block):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        hidden = self.hidden(x)
        output = self.down(hidden)
        return {
            "tuple": (output, hidden, x * self.gain),
            "namedtuple": Pair(output, hidden),
            "dict": {"hidden": hidden, "output": output, "rest": x * self.gain},
            "defaultdict": collections.defaultdict(list, output=output, hidden=hidden),
            "dataclass": Record(output, hidden),
            "ModelOutput": BaseModelOutputWithPooling(output, hidden),
        }[self.kind]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5))

    def forward(self, x, *args):
        return (x * self.weight).sin() * (args[0] if args else 1)


class Quantized(nn.Module):
    """Each block of four rows has one scale. `offset` is the place of the first row in its block."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-9, 9, (11, 5), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(3))
        self.down, self.offset = nn.Parameter(torch.randn(5, 11)), 0

    def forward(self, x):
        scales = self.scales.repeat_interleave(4)[self.offset :][: len(self.codes)]
        return (x @ (self.codes * scales[:, None]).T).tanh() @ self.down.T


class Pass(nn.Module):
    def forward(self, x):
        return x * 1


class Stack(nn.Module):
    def __init__(self, first=Block, hidden=7):
        super().__init__()
        self.first, self.norm, self.second = first(), Scale(), Block(hidden)

    def forward(self, x):
        return self.second(self.norm(self.first(x)))


def compute(module, x, *, factor):
    """Does the reduction of the hidden features itself."""
    hidden = module.tp.all_gather(module.hidden(x), -1, sum_grad=True)
    return module.down(hidden.chunk(module.tp.size, -1)[module.tp.rank]) * factor


def scaled(module, forward, *args, factor, **kwargs):
    return forward(*args, **kwargs) * factor


def block(x=("R", "R"), output=(P, "R"), shard="S({})", axis="tp", outs=None, **more):
    params = {"up.weight": shard.format(0), "up.bias": shard.format(0), "down.weight": shard.format(1)}
    ports = [{"x": x}, outs or {"output": output}]
    ins, outs = ({name: [{axis: p} for p in pair] for name, pair in side.items()} for side in ports)
    bias = {} if "split_bias_params" in more else {"deferred_bias_params": ["down.bias"]}
    return entry({name: {axis: p} for name, p in params.items()}, ins, outs, **bias, **more)


def stack(between="S(1)", **options):
    """Two blocks, with the tensor between them laid out as `between`."""
    on = {options.get("axis", "tp"): between}
    return {
        "first": ("Block", block(output=(P, between), **options)),
        "norm": ("Scale", entry(ins={"x": (on, on)}, outs={"output": (on, on)})),
        "second": ("Block", block(x=(between, "R"), **options)),
    }
