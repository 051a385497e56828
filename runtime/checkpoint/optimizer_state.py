"""The state of an optimizer whose parameters are sharded: its state dict, and the file that one process would write."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.local_shard import LocalShard, to_held
from codegen.runtime.collectives.guarded_tensors import guard, spec_on
from codegen.runtime.collectives.optimizer_shards import is_shard, sees_full_tensors, set_sees_full_tensors
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.sharding.spec import ShardSpec, is_distributed, local_part

_OF_ONE_RANK = "@"


def after_state_dict(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    for index, parameter, spec in _with_state(optimizer, packed, only_sharded=True):
        values: dict[Any, Any] = {}
        for key, value in packed["state"][index].items():
            if is_shard(optimizer, parameter, value):
                values[key] = LocalShard(local_part(value), spec.like(value))
            elif not isinstance(value, Tensor) or value.dim() == 0 or sees_full_tensors(optimizer) is not False:
                values[key] = value
            else:
                # It was made from this rank's shard. Under one name, one rank's would stand for all.
                values[key + _place(spec)] = value
        own = next((key for key in values if _OF_ONE_RANK in str(key)), None)
        for value in values.values():
            if isinstance(value, LocalShard):
                value.own_sibling = own
        packed["state"][index] = values


def before_load(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """`packed` is torch's shallow copy."""
    packed["state"] = dict(packed["state"])
    sees_full = sees_full_tensors(optimizer) is not False
    known = installed_parameters()
    for index, parameter, spec in _with_state(optimizer, packed):
        if id(parameter) not in known:
            continue
        values = {}
        for key, value in packed["state"][index].items():
            if not spec.splits and (not spec.dtensor or is_distributed(value)):
                values[key] = value
                continue
            name = key.removesuffix(_place(spec))
            if _OF_ONE_RANK in name:
                raise CheckpointError(f"the optimizer's {key} of parameter {index} is that of another rank or plan")
            held = values[name] = to_held(value, spec, f"the optimizer's {key} of parameter {index}")
            if held is not value and spec_on(parameter):
                values[name] = guard(held.detach(), spec_on(parameter))
            sees_full = sees_full and name == key
        packed["state"][index] = values
        set_sees_full_tensors(optimizer, sees_full)


def full_state(optimizer: Optimizer, keeps: bool) -> dict[str, Any]:
    """The state dict of one process. All ranks must call this, and those that do not keep it get no tensors."""
    packed = optimizer.state_dict()
    for index, parameter, spec in _with_state(optimizer, packed):
        values = {}
        for key, value in optimizer.state[parameter].items():
            if is_shard(optimizer, parameter, value):
                value = spec.gather(value.detach()).cpu()
            elif key not in packed["state"][index] and value.numel() > 1:
                raise CheckpointError(f"cannot save the optimizer's {key}, which was made from one rank's shard")
            values[key] = value if keeps else None
        packed["state"][index] = values
    return packed


def load_full_state(optimizer: Optimizer, file: Path) -> None:
    packed = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    for index, parameter, spec in _with_state(optimizer, packed):
        values = packed["state"][index]
        for key, value in values.items():
            if isinstance(value, Tensor):  # always a copy, since the file may be written again
                is_full = value.dim() and value.shape == spec.shape
                own = spec.shard(value).to(parameter.device) if is_full else value.clone()
                values[key] = own if not is_full else LocalShard(own, spec) if spec.splits else spec.as_held(own)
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
