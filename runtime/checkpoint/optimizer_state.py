"""`state_dict` and `load_state_dict` of an optimizer whose parameters are cut."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.local_shard import LocalShard, to_held
from codegen.runtime.checkpoint.module_state import ModuleState
from codegen.runtime.sharding.spec import Layout, local_part
from codegen.runtime.sharding.split import Cuts

_OF_ONE_RANK = "@"


def state_dict(plain: Callable[..., Any], optimizer: Optimizer) -> dict[str, Any]:
    packed = plain(optimizer)
    for index, parameter, cuts in _cut_parameters(optimizer, packed):
        values = {}
        for key, value in packed["state"][index].items():
            if not isinstance(value, Tensor) or value.dim() == 0:
                values[key] = value
            elif value.shape == parameter.shape:
                values[key] = LocalShard(local_part(value), Layout.of(value, cuts))
            else:
                # A factored moment has no place in a whole tensor. Under one name, one rank's would stand for all.
                values[key + _place(cuts)] = value
        packed["state"][index] = values
    return packed


def load_state_dict(plain: Callable[..., Any], optimizer: Optimizer, state_dict: dict[str, Any]) -> Any:
    packed = {**state_dict, "state": dict(state_dict["state"])}
    for index, parameter, cuts in _cut_parameters(optimizer, packed):
        layout, values = Layout.of(parameter, cuts), {}
        for key, value in packed["state"][index].items():
            name = key.removesuffix(_place(cuts))
            if _OF_ONE_RANK in name:
                raise CheckpointError(f"the optimizer's {key} of parameter {index} is that of another rank or plan")
            values[name] = to_held(value, layout, f"the optimizer's {key} of parameter {index}")
        packed["state"][index] = values
    return plain(optimizer, packed)


def _cut_parameters(optimizer: Optimizer, packed: dict[str, Any]) -> Iterator[tuple[Any, Tensor, Cuts]]:
    """Those that have a state, with their keys in it."""
    known = {id(tensor): cuts for state in list(ModuleState.alive) for _, tensor, cuts in state.tensors()}
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=False):
        for parameter, index in zip(group["params"], packed_group["params"], strict=False):
            if index in packed["state"] and (cuts := known.pop(id(parameter), None)):
                yield index, parameter, cuts


def _place(cuts: Cuts) -> str:
    return "".join(f"{_OF_ONE_RANK}{axis.wire.axis.name}{axis.rank}of{axis.size}" for _, axis in cuts)
