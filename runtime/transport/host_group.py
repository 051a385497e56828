"""A gloo group for a thread that hands work to the other ranks, apart from the model's and the script's."""

import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from codegen.plan.errors import TransportError, first_line
from codegen.runtime.transport import gloo_latency

_NEVER = timedelta(days=3650)


class HostGroup:
    """`name` is new to the job. Unlike `new_group`, this needs no other ranks, and leaves torch's counts alone."""

    def __init__(self, name: str, ranks: Sequence[int], timeout: float | None) -> None:
        default: Any = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(f"codegen/{name}", default.clone())
        self.rank = list(ranks).index(dist.get_rank())
        limit = _NEVER if timeout is None else timedelta(seconds=timeout)
        self._group: Any = dist.ProcessGroupGloo(store, self.rank, len(ranks), limit)
        gloo_latency.stop_preemption()

    def max(self, *values: int) -> list[int]:
        """The largest of each value over the ranks. A rank that comes first sleeps."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        _wait(self._group.allreduce(tensor, dist.ReduceOp.MAX))
        return tensor.tolist()

    def broadcast(self, pickled: bytes, size: int) -> Any:
        """The first rank's object. All ranks know its `size`."""
        memory = bytearray(pickled if self.rank == 0 else size)
        _wait(self._group.broadcast(torch.frombuffer(memory, dtype=torch.uint8), 0))
        return pickle.loads(memory)


def _wait(work: dist.Work) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise TransportError(f"another rank has died or stalled: {first_line(error)}") from None
