"""torch.distributed.checkpoint. It reads and writes a `LocalShard` through its own protocol, but cannot gather one."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from codegen.runtime.checkpoint.local_shard import LocalShard


def gather_state_dict(original: Callable[..., Any], state: dict[str, Any], **options: Any) -> Any:
    def gather(shard: LocalShard) -> Tensor | None:
        full = shard.spec.gather(shard.spec.as_held(shard.local))
        keeps = dist.get_rank() in (options.get("ranks_only") or [dist.get_rank()])
        return (full.cpu() if options.get("cpu_offload") else full) if keeps else None

    return original(tree_map_only(LocalShard, gather, state), **options)
