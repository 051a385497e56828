"""Sets up a channel over the process group, so that either every rank has it or none does."""

import os
import secrets
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from codegen.runtime.transport import host, segment
from codegen.runtime.transport.channel import Channel, Layout

T = TypeVar("T")


class Unavailable(Exception):
    """Raised on every rank, with the same reason."""


class _Member(NamedTuple):
    identity: tuple[str, str, int]
    process: tuple[int, int | None]
    affinity: set[int]
    quota: float
    ranks_on_host: int
    reusable_token: str | None


def connect(group: ProcessGroup, previous: Channel | None, refusal: str) -> Channel:
    """`previous` if it is sound on all ranks, else a new channel. A `refusal` on any rank stops all."""
    members = _on_all_ranks(group, lambda: _introduce(previous, refusal))
    for rank, member in enumerate(members):
        if member.identity != members[0].identity:
            raise Unavailable(f"ranks 0 and {rank} differ in host, namespace or user")
    reuse = previous is not None and all(member.reusable_token == previous.token for member in members)
    channel = previous if previous is not None and reuse else _new_channel(group, members)
    channel.spin = host.every_rank_has_a_core(
        [member.affinity for member in members],
        min(member.quota for member in members),
        max(len(members), *(member.ranks_on_host for member in members)),
    )
    with suppress(AttributeError, RuntimeError):  # torch has no public way to read it
        backend: Any = group._get_backend(torch.device("cpu"))
        channel.timeout = backend.options._timeout.total_seconds()
    return channel


def _introduce(previous: Channel | None, refusal: str) -> _Member:
    if refusal or sys.platform != "linux":
        raise Unavailable(refusal or "it needs Linux")
    return _Member(
        host.identity(),
        (os.getpid(), host.start_time(os.getpid())),
        os.sched_getaffinity(0),
        host.cpu_quota(),
        host.ranks_on_host(),
        previous.token if previous is not None and not previous.busy else None,
    )


def _new_channel(group: ProcessGroup, members: list[_Member]) -> Channel:
    rank, length = group.rank(), Layout(len(members)).length
    processes = [member.process for member in members]
    attached: list[Channel] = []

    def create() -> tuple[str, str]:
        token = secrets.token_hex(16)
        return (cleanup.enter_context(segment.create(token, length)), token) if rank == 0 else ("", "")

    def attach() -> None:
        if any(started is None or host.start_time(pid) != started for pid, started in processes):
            raise Unavailable("/proc does not show every peer")
        attached.append(Channel(segment.attach(path, token, length), token, rank, processes))

    with ExitStack() as cleanup:
        path, token = _on_all_ranks(group, create)[0]
        _on_all_ranks(group, attach)  # also keeps anyone from posting before all semaphores exist
    return attached[0]


def _on_all_ranks(group: ProcessGroup, step: Callable[[], T]) -> list[T]:
    """Every rank's result of `step`."""
    outcome: tuple[T | None, str]
    try:
        outcome = step(), ""
    except Exception as error:  # whatever it is, the peers are waiting to hear of it
        outcome = None, str(error) or repr(error)
    outcomes: list[Any] = [None] * group.size()
    dist.all_gather_object(outcomes, outcome, group=group)
    for rank, (_, problem) in enumerate(outcomes):
        if problem:
            raise Unavailable(f"{problem} (rank {rank})")
    return [result for result, _ in outcomes]
