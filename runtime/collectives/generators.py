"""The random generators, and giving all ranks the same state."""

import itertools
import pickle
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import nn

from codegen.runtime.sharding.axis import Axis


def generator_for(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


def share_generator(axes: Sequence[Axis], device: torch.device) -> None:
    """Give all ranks the first one's random state. The CPU's too, on which LayerDrop draws wherever the model is."""
    for generator, axis in itertools.product(dict.fromkeys([torch.default_generator, generator_for(device)]), axes):
        generator.set_state(axis.exchange("broadcast", generator.get_state(), 0))


def held_by(model: nn.Module) -> list[Any]:
    """The generators that a model's modules keep for themselves."""
    kinds = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState
    return [value for module in model.modules() for value in vars(module).values() if isinstance(value, kinds)]


def digest(device: torch.device, others: Sequence[Any]) -> str:
    """Of every generator that a forward may draw from."""
    return f"{zlib.crc32(pickle.dumps([state_of(each) for each in _all(device, others)])):08x}"


def share_all(axes: Sequence[Axis], device: torch.device, others: Sequence[Any]) -> None:
    everything = _all(device, others)
    states = torch.frombuffer(bytearray(pickle.dumps([*map(state_of, everything)])), dtype=torch.uint8)
    for axis in axes:
        length = int(axis.exchange("broadcast", torch.tensor(len(states), device="cpu"), 0))
        states = axis.exchange("broadcast", states if len(states) == length else states.new_empty(length), 0)
    for generator, state in zip(everything, pickle.loads(states.numpy().tobytes()), strict=True):
        set_state(generator, state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state((state[0], numpy.frombuffer(state[1], numpy.uint32), *state[2:]))


def beside_torch(others: Sequence[Any]) -> list[Any]:
    return [random, numpy.random, *others]


def _all(device: torch.device, others: Sequence[Any]) -> list[Any]:
    return [*dict.fromkeys([torch.default_generator, generator_for(device)]), *beside_torch(others)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    kind, keys, *rest = generator.get_state()
    return kind, keys.tobytes(), *rest


def dropout_rates(model: nn.Module) -> Iterator[tuple[nn.Module, object, str]]:
    """Where the modules keep their dropout rates: the module, the object that holds one, and its name."""
    seen: set[int] = set()
    for module in model.modules():
        config = vars(module).get("config")
        for owner in (module, *([] if id(config) in seen else [config])):
            drops = "drop" in type(owner).__name__.lower()
            for name, value in getattr(owner, "__dict__", {}).items():
                if type(value) is float and (drops or "drop" in name):
                    yield module, owner, name
        seen.add(id(config))
