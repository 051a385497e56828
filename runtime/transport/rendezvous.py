"""Sets up a channel over the process group, so that either every rank has it or none does."""

import os
import secrets
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch.distributed import ProcessGroup

from codegen.runtime.transport import host, segment
from codegen.runtime.transport.channel import Channel, Layout
from codegen.runtime.transport.process_group import all_gather_object, timeout_of

T = TypeVar("T")

_channels: WeakKeyDictionary[ProcessGroup, Channel] = WeakKeyDictionary()


class Unavailable(Exception):
    """Raised on every rank, with the same reason."""


class _Member(NamedTuple):
    identity: tuple[str, str, int]
    process: tuple[int, int | None]
    affinity: set[int]
    quota: float
    ranks_on_host: int
    reusable_token: str | None


def connect(group: ProcessGroup, wanted: bool | None) -> Channel:
    """The group's channel if it is sound on all ranks, else a new one. None leaves `wanted` to the environment."""
    members = on_all_ranks(group, lambda: _this_member(_channels.get(group), wanted))
    identities, processes, affinities, quotas, ranks_on_host, tokens = zip(*members, strict=True)
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise Unavailable(f"ranks 0 and {rank} differ in host, namespace or user")
    if None in tokens or len(set(tokens)) > 1:
        _channels[group] = _new_channel(group, processes)
    channel = _channels[group]
    channel.spin = host.every_rank_has_a_core(affinities, min(quotas), max(len(members), *ranks_on_host))
    channel.timeout = timeout_of(group)
    return channel


def require_wanted(wanted: bool | None) -> None:
    if wanted is None and os.environ.get("CODEGEN_SHARED_MEMORY", "").strip().lower() in ("0", "false", "no", "off"):
        raise Unavailable("turned off by CODEGEN_SHARED_MEMORY")
    if wanted is not None and not wanted:
        raise Unavailable("turned off by shared_memory=False")
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")


def _this_member(previous: Channel | None, wanted: bool | None) -> _Member:
    require_wanted(wanted)
    process = os.getpid(), host.start_time(os.getpid())
    token = previous.token if previous and not previous.busy else None
    return _Member(host.identity(), process, os.sched_getaffinity(0), host.cpu_quota(), host.ranks_on_host(), token)


def _new_channel(group: ProcessGroup, processes: tuple[tuple[int, int | None], ...]) -> Channel:
    rank, length = group.rank(), Layout(len(processes)).length
    attached: list[Channel] = []

    def create() -> tuple[str, str]:
        token = secrets.token_hex(16)
        return (cleanup.enter_context(segment.create(token, length)), token) if rank == 0 else ("", "")

    def attach() -> None:
        if any(started is None or host.start_time(pid) != started for pid, started in processes):
            raise Unavailable("/proc does not show every peer")
        attached.append(Channel(segment.attach(path, token, length), token, rank, processes))

    with ExitStack() as cleanup:
        path, token = on_all_ranks(group, create)[0]
        on_all_ranks(group, attach)  # also keeps anyone from posting before all semaphores exist
    return attached[0]


def on_all_ranks(group: ProcessGroup, step: Callable[[], T]) -> list[T]:
    """Every rank's result of `step`."""
    try:
        own: Any = step()
    except Exception as error:  # whatever it is, the peers are waiting to hear of it
        own = Unavailable(str(error) or repr(error))
    for rank, outcome in enumerate(outcomes := all_gather_object(group, own)):
        if isinstance(outcome, Unavailable):
            raise Unavailable(f"{outcome} (rank {rank})")
    return outcomes
