"""The ranks that hold the other shards of some tensors, and the calls that need them."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from codegen.runtime.sharding import parameters
from codegen.runtime.sharding.mesh_group import meet
from codegen.runtime.sharding.spec import ShardSpec


def groups_of(specs: Iterable[ShardSpec]) -> tuple[dist.ProcessGroup, ...]:
    """In the same order on all ranks."""
    groups = (group for spec in specs for group in (*(axis.group for axis in spec.axes), *spec.fsdp_groups))
    return tuple(dict.fromkeys(group for group in groups if group is not None))


def meet_holders(specs: Iterable[ShardSpec], call: str, advice: str = "call it on every rank") -> None:
    """Replicas that hold the same shards need not come."""
    meet([dist.get_process_group_ranks(group) for group in groups_of(specs)], call, advice)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    meet_holders((spec for _, spec in parameters.held_state(model).values() if spec), "full_state_dict")
    return parameters.full_state_dict(model)


def state_on_first_rank(model: nn.Module) -> dict[str, Any]:
    """The full state dict in the first rank's CPU memory, and an empty one on the others. All ranks must call this."""
    meet_holders((spec for _, spec in parameters.held_state(model).values() if spec), "a save of the model")
    keeps = dist.get_rank() == 0
    state = parameters.full_state_dict(model, lambda tensor: tensor.cpu() if keeps else None)
    return state if keeps else {}
