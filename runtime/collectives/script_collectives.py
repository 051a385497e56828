"""A script's own collectives get the shard. Those that would blend different shards of a model are refused."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.full_tensors import Flattened, shares_memory
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.sharding.spec import ShardSpec, local_part

BLENDING = frozenset((dist.all_reduce, dist.reduce, dist.broadcast))


def require_same_shards(function: Any, tensor: Tensor, spec: ShardSpec | Flattened | None, group: Any) -> None:
    """Data-parallel code takes all ranks of its group for replicas. A copy of one shard may be meant for comparing."""
    group = group or dist.group.WORLD
    if spec is None or group == dist.GroupMember.NON_GROUP_MEMBER:
        return
    ranks, is_bucket = set(dist.get_process_group_ranks(group)), isinstance(spec, Flattened)
    for part in filter(None, [own for _, own in spec.parts] if isinstance(spec, Flattened) else [spec]):
        for axis in part.axes:
            both = sorted(ranks.intersection(dist.get_process_group_ranks(axis.group))) if axis.group else []
            if len(both) > 1 and (axis.folded or is_bucket or _is_models_own(tensor)):
                advice = "leave these experts out, as they average their own gradients"
                raise ShardError(
                    f"{function.__name__} would mix ranks {both}, which hold different {axis.name} shards of "
                    f"{part.name}; {advice if axis.folded else 'give it only the data-parallel ranks'}, or pass "
                    "codegen.local(tensor) if this is what you mean"
                )


def _is_models_own(tensor: Tensor) -> bool:
    held = (each for found in installed_parameters().values() for each in (found.parameter, found.parameter.grad))
    return any(each is not None and shares_memory(local_part(each), local_part(tensor)) for each in held)
