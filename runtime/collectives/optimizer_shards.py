"""Which tensors in an optimizer's state are shards.

A step that sees full shapes keeps full tensors, such as a factored moment, and one of those may have the shard's shape
by chance. So for such an optimizer only the guarded tensors count.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from codegen.runtime.collectives.guarded_tensors import UNGUARDED, guard, on_shards, spec_on
from codegen.runtime.sharding.spec import ShardSpec, is_distributed

_SEES_FULL = "_sees_full_tensors"


def sees_full_tensors(optimizer: Optimizer) -> bool | None:
    """None until its first step."""
    inner = getattr(optimizer, "optimizer", None)  # accelerate wraps it
    return vars(optimizer).get(_SEES_FULL, getattr(inner, _SEES_FULL, None))


def set_sees_full_tensors(optimizer: Optimizer, sees: bool) -> None:
    vars(optimizer)[_SEES_FULL] = sees


def is_shard(optimizer: Optimizer, parameter: Tensor, value: Any) -> bool:
    if not (isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape):
        return False
    return bool(spec_on(value)) or is_distributed(value) or not (sees_full_tensors(optimizer) and spec_on(parameter))


@on_shards
def guard_state(optimizer: Optimizer) -> None:
    """State of a parameter's full shape is sharded like the parameter."""
    for parameter, state in optimizer.state.items():
        for key, value in list(entries(state)) if isinstance(spec := spec_on(parameter), ShardSpec) else ():
            if type(value) in UNGUARDED or not isinstance(value, Tensor):
                continue
            if is_shard(optimizer, parameter, value):
                guard(value, spec)
            elif value.shape == spec.shape and not is_distributed(value) and value.layout == torch.strided:
                held = spec.like(parameter)
                state[key] = guard(held.as_held(held.shard(value.detach())), spec)


def entries(state: Any) -> Iterator[tuple[Any, Any]]:
    yield from state.items() if isinstance(state, dict) else ()
