"""Which ranks of a job share a batch, and which split the data between them."""

import bisect
import zlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from codegen.runtime.collectives.debug import content_digest
from codegen.runtime.collectives.generators import share_all
from codegen.runtime.sharding.installation import Installation
from codegen.runtime.transport.process_group import all_gather_object, stack_from_group

# Those of the trainer that is running, for library code that is given no accelerator.
current_data_ranks: ContextVar["DataRanks | None"] = ContextVar("data_ranks", default=None)


def replica_place(installation: Installation) -> tuple[int, int]:
    """The index of this rank's replica, and their number, without communicating. A mesh's replicas lie alike."""
    first = min(installation.replica)
    leaders, covered = [], set[int]()
    for rank in range(dist.get_world_size()):
        if rank not in covered:
            leaders.append(rank)
            covered.update(rank + member - first for member in installation.replica)
    return bisect.bisect_left(leaders, first), len(leaders)


class DataRanks:
    """One rank of each replica: those that have this rank's place in theirs. Every rank of the job must build it.

    Nothing is read from the mesh's other axes, since install may have been given only a slice of the mesh.
    """

    def __init__(self, installation: Installation) -> None:
        self._axes = [axis for axis in installation.batch_axes if axis.size > 1]
        leader = torch.tensor([dist.get_rank()], device="cpu")
        for axis in self._axes:
            leader = axis.from_each_rank(leader).amin(0)
        mine = tuple(axis.rank for axis in self._axes), int(leader)
        everyone = all_gather_object(dist.distributed_c10d._get_default_group(), mine)

        leaders = sorted({leader for _, leader in everyone})
        self.size, self.index = len(leaders), leaders.index(mine[1])
        self.ranks_in_replica = len(everyone) // self.size
        peers = {place: [rank for rank, (at, _) in enumerate(everyone) if at == place] for place, _ in everyone}
        self._replicas = [leaders.index(everyone[rank][1]) for rank in peers[mine[0]]]
        self.group: Any = dist.new_subgroups_by_enumeration(list(peers.values()))[0] if self.size > 1 else None

    def gather(self, tensor: Tensor) -> Tensor:
        """The replicas' tensors, end to end."""
        tensor = torch.atleast_1d(tensor)
        parts = [tensor] if self.size == 1 else stack_from_group(self.group, tensor)
        return torch.cat(self._in_order(parts))

    def gather_objects(self, value: Any) -> list[Any]:
        return [value] if self.size == 1 else self._in_order(all_gather_object(self.group, value))

    def shuffle_alike(self) -> None:
        """A data loader draws from the global generators before the first forward has shared them."""
        share_all(self._axes, torch.device("cpu"), ())

    def require_same_batch(self, batch: Mapping[str, Any]) -> None:
        digests = [(name, content_digest(value)) for name, value in sorted(batch.items()) if isinstance(value, Tensor)]
        mine = torch.tensor([zlib.crc32(repr(digests).encode())], device="cpu")
        for axis in self._axes:
            if (axis.from_each_rank(mine) != mine).any():
                raise RuntimeError(
                    f"the ranks of axis {axis.name} were given different batches. The dataset, sampler and collator "
                    "must not depend on the rank or on unseeded randomness; pass a data loader of your own through "
                    "trainer.accelerator.prepare"
                )

    def _in_order(self, by_group_rank: Any) -> list[Any]:
        return [by_group_rank[self._replicas.index(replica)] for replica in range(self.size)]
