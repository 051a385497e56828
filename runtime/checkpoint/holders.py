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
