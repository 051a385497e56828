"""An optimizer's state in the file that one process would write, so that any number of ranks can resume from it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from codegen.runtime.sharding.parameters import whole_of
from codegen.runtime.sharding.spec import Layout
from codegen.runtime.sharding.split import Cuts
from codegen.runtime.training.parameters import held_parameters


def save(optimizer: Optimizer, file: Path, writes: bool) -> None:
    """All ranks must call this. Those that do not write hold one whole tensor at a time."""
    packed = optimizer.state_dict()
    for index, parameter, cuts in _parameters(optimizer, packed):
        values = {}
        for key, value in optimizer.state[parameter].items():
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                value = whole_of(value, cuts).cpu()
            elif isinstance(value, Tensor) and value.numel() > 1 and cuts:
                raise RuntimeError(f"cannot save the optimizer's {key}, which lacks its sharded parameter's shape")
            values[key] = value if writes else None
        packed["state"][index] = values
    if writes:
        torch.save(packed, file)


def load(optimizer: Optimizer, file: Path) -> None:
    packed = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    for index, parameter, cuts in _parameters(optimizer, packed):
        layout, values = Layout.of(parameter, cuts), packed["state"][index]
        for key, value in values.items():
            if isinstance(value, Tensor):  # always a copy, since the file may be written again
                whole = value.dim() and value.shape == layout.shape
                values[key] = layout.as_held(layout.take(value).to(parameter.device)) if whole else value.clone()
    optimizer.load_state_dict(packed)


def _parameters(optimizer: Optimizer, packed: dict[str, Any]) -> Iterator[tuple[int, Tensor, Cuts]]:
    """Those that have a state. Groups that do not match are left for `load_state_dict` to report."""
    installed = held_parameters()
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=False):
        for parameter, index in zip(group["params"], packed_group["params"], strict=False):
            if index in packed["state"]:
                yield index, parameter, installed[id(parameter)].cuts if id(parameter) in installed else ()
