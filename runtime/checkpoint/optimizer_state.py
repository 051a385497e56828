"""The state of an optimizer whose parameters are sharded: its state dict, and the file that one process would write."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.local_shard import LocalShard, to_held
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.sharding.spec import ShardSpec, local_part

_OF_ONE_RANK = "@"


def after_state_dict(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    for index, parameter, spec in _with_state(optimizer, packed, only_sharded=True):
        values = {}
        for key, value in packed["state"][index].items():
            if not isinstance(value, Tensor) or value.dim() == 0:
                values[key] = value
            elif value.shape == parameter.shape:
                values[key] = LocalShard(local_part(value), spec.like(value))
            else:
                # A factored moment has no place in a full tensor. Under one name, one rank's would stand for all.
                values[key + _place(spec)] = value
        own = next((key for key in values if _OF_ONE_RANK in str(key)), None)
        for value in values.values():
            if isinstance(value, LocalShard):
                value.own_sibling = own
        packed["state"][index] = values


def before_load(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """`packed` is torch's shallow copy."""
    packed["state"] = dict(packed["state"])
    for index, _, spec in _with_state(optimizer, packed, only_sharded=True):
        values = {}
        for key, value in packed["state"][index].items():
            name = key.removesuffix(_place(spec))
            if _OF_ONE_RANK in name:
                raise CheckpointError(f"the optimizer's {key} of parameter {index} is that of another rank or plan")
            values[name] = to_held(value, spec, f"the optimizer's {key} of parameter {index}")
        packed["state"][index] = values


def save_full_state(optimizer: Optimizer, file: Path, writes: bool) -> None:
    """All ranks must call this. Those that do not write hold one full tensor at a time."""
    packed = optimizer.state_dict()
    for index, parameter, spec in _with_state(optimizer, packed):
        values = {}
        for key, value in optimizer.state[parameter].items():
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                value = spec.gather(value).cpu()
            elif isinstance(value, Tensor) and value.numel() > 1 and spec.splits:
                raise RuntimeError(f"cannot save the optimizer's {key}, which lacks its sharded parameter's shape")
            values[key] = value if writes else None
        packed["state"][index] = values
    if writes:
        torch.save(packed, file)


def load_full_state(optimizer: Optimizer, file: Path) -> None:
    packed = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    for index, parameter, spec in _with_state(optimizer, packed):
        values = packed["state"][index]
        for key, value in values.items():
            if isinstance(value, Tensor):  # always a copy, since the file may be written again
                is_full = value.dim() and value.shape == spec.shape
                values[key] = spec.as_held(spec.shard(value).to(parameter.device)) if is_full else value.clone()
    optimizer.load_state_dict(packed)


def _with_state(
    optimizer: Optimizer, packed: dict[str, Any], only_sharded: bool = False
) -> Iterator[tuple[Any, Tensor, ShardSpec]]:
    """The parameters that have a state, with their keys in it. torch reports groups that do not match."""
    splits = {key: found.planned.splits for key, found in installed_parameters().items() if found.planned}
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=False):
        for parameter, index in zip(group["params"], packed_group["params"], strict=False):
            if index in packed["state"] and (id(parameter) in splits or not only_sharded):
                yield index, parameter, ShardSpec.of(parameter, splits.pop(id(parameter), ()))


def _place(spec: ShardSpec) -> str:
    return "".join(f"{_OF_ONE_RANK}{axis.name}{axis.rank}of{axis.size}" for axis, _ in spec.splits)
