"""All the ranks of a mesh as one process group. They install, load and save a model together."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan.errors import CheckpointError, InstallError, first_line
from codegen.runtime.transport.process_group import gathered_over

T = TypeVar("T")
PATIENCE_SECONDS = 18.0  # so that the error comes within the 20 s that the manual promises
_POLL_SECONDS = 0.01


@attrs.frozen
class MeshGroup:
    """A mesh has no process group of all its ranks, but gathering over those of its axes in turn reaches them."""

    ranks: tuple[int, ...]
    groups: tuple[Any, ...] = ()
    device_type: str = "cpu"

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "MeshGroup":
        if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
            raise InstallError(f"mesh must be a DeviceMesh that holds this rank, not {mesh!r}")
        return cls(tuple(sorted(mesh.mesh.flatten().tolist())), tuple(mesh.get_all_groups()), mesh.device_type)

    @classmethod
    def of_job(cls, device_type: str = "cpu") -> "MeshGroup":
        return cls(tuple(range(dist.get_world_size())), (dist.group.WORLD,), device_type)

    def reaching(self, groups: Iterable[Any]) -> "MeshGroup":
        """The whole job, if one of the groups has other ranks."""
        if all(set(dist.get_process_group_ranks(group)) <= set(self.ranks) for group in set(groups)):
            return self
        return MeshGroup.of_job(self.device_type)

    def gather(self, value: T) -> dict[int, T]:
        """Each rank's value."""
        return gathered_over(self.groups, value)

    def attempt(self, what: str, work: Callable[[], T], failure: type[Exception] = CheckpointError) -> T:
        """If `work` fails on any rank, it fails on all."""
        cause = None
        try:
            result = work()
        except Exception as error:  # whatever it is, the other ranks must hear of it
            cause = error
        reports = self.gather("" if cause is None else first_line(cause))
        if problem := next(filter(None, reports.values()), ""):
            ranks = [str(rank) for rank, report in reports.items() if report == problem]
            where = "" if len(ranks) == len(reports) else f" on rank {', '.join(ranks)}"
            raise failure(f"cannot {what}{where}: {problem}") from cause
        return result

    def meet(self, call: str, advice: str = "call it on every rank") -> None:
        meet([self.ranks], call, advice)

    def __deepcopy__(self, memo: object) -> "MeshGroup":
        return self


def meet(rank_sets: Iterable[Sequence[int]], call: str, advice: str) -> None:
    """Raises unless all these ranks make this call in time. It uses no process group, in which others may wait."""
    start = time.monotonic()
    for ranks in rank_sets:
        if len(ranks) > 1 and not _all_arrive(f"codegen/meet/{call}/{hash(tuple(ranks))}", len(ranks), start):
            raise CheckpointError(
                f"rank {dist.get_rank()} holds only its shards, and not all other ranks called {call} within "
                f"{PATIENCE_SECONDS:g} s; {advice}. If a rank was only late, call torch.distributed.barrier() first"
            )


def _all_arrive(key: str, size: int, start: float) -> bool:
    store = dist.distributed_c10d._get_default_store()
    complete = -(-store.add(key, 1) // size) * size
    while (count := store.add(key, 0)) < complete:
        waited = time.monotonic() - start
        # A rank that gives up takes itself off the count, unless another has just come.
        if waited > PATIENCE_SECONDS and int(store.compare_set(key, str(count), str(count - 1))) < count:
            return False
        time.sleep(min(waited / 4, _POLL_SECONDS))
    return True


@contextlib.contextmanager
def job_lock(place: object) -> Iterator[None]:
    """Replicas that were installed on meshes of their own take turns. This lock ends with the job."""
    store, key, me = dist.distributed_c10d._get_default_store(), f"codegen/lock/{place}", str(dist.get_rank())
    while store.compare_set(key, "", me).decode() != me:
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        store.set(key, "")
