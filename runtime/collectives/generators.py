"""The default random generators, and giving all ranks the same state."""

import itertools
from collections.abc import Iterator, Sequence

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
        state = generator.get_state().to(axis.device_type)
        generator.set_state(axis.transport.broadcast.run(state, 0).cpu())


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
