"""The built-in schedules, and the value of a plan's keyword as a schedule."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from codegen.plan.convert import structure
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.schedules.records import Buffer, Schedule, ScheduleError, Step, partial_buffers

KINDS = ("chain", "tree", "two_level", "all")
_MOST_RANKS_FOR_ALL = 512

_COMMON = {
    "cache": Buffer(("keys", "width"), "model", "cache"),
    "output": Buffer(("rows", "width"), "model", "output"),
    **partial_buffers("running", "persistent"),
}
_LOAD = Step("load", "running", ("cache",))


def default_kind(size: int) -> str:
    """One round is quickest while its N(N-1) messages are few."""
    return "all" if size <= 4 else "two_level"


def schedule_of(value: object, size: int, hosts: Sequence[Hashable] | None = None) -> Schedule:
    """`value` names a schedule or writes one out. `hosts` has a label for each rank; without it, all share one."""
    match default_kind(size) if value is None else value:
        case "chain":
            return _rooted(size, ((rank, rank - 1) for rank in range(size - 1, 0, -1)))
        case "tree":
            return _rooted(size, _tree(range(size)))
        case "two_level":
            return _rooted(size, _two_levels(hosts or [0] * size))
        case "all":
            return _all(size)
        case {**written}:
            try:
                return structure(written, Schedule)
            except PlanError as error:
                raise ScheduleError("; ".join(str(error).splitlines())) from None
    hint = suggestion(value, KINDS) if isinstance(value, str) else ""
    raise ScheduleError(f"{repr(value)[:60]} is none of {', '.join(KINDS)}, nor a written-out schedule{hint}")


def _tree(ranks: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(sender, receiver) pairs that halve the ranks in each round, down to the first."""
    distance = 1
    while distance < len(ranks):
        yield from ((ranks[at], ranks[at - distance]) for at in range(distance, len(ranks), 2 * distance))
        distance *= 2


def _two_levels(hosts: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    ranks_on: dict[Hashable, list[int]] = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_on[host].append(rank)
    for ranks in ranks_on.values():
        yield from _tree(ranks)
    yield from _tree([ranks[0] for ranks in ranks_on.values()])


def _rooted(size: int, messages: Iterable[tuple[int, int]]) -> Schedule:
    steps = [_LOAD]
    for sender, receiver in messages:
        steps += [
            Step("send", src=("running",), rank=sender, peer=receiver),
            Step("receive", "inbox", rank=receiver, peer=sender),
            Step("merge", "merged", ("running", "inbox"), receiver),
            Step("copy_to", "running", ("merged",), receiver),
        ]
    steps.append(Step("write", "output", ("running",), 0))
    if size == 1:
        return Schedule(_COMMON, tuple(steps))
    scratch = partial_buffers("inbox", "scratch") | partial_buffers("merged", "scratch")
    return Schedule(_COMMON | scratch, (*steps, Step("broadcast", "output", peer=0)))


def _all(size: int) -> Schedule:
    """Every rank merges in rank order, so all get the same bits."""
    if size == 1:
        return _rooted(1, ())
    if size > _MOST_RANKS_FOR_ALL:
        raise ScheduleError(f"all would send {size * (size - 1):,} messages in each layer", "use tree or two_level")
    inboxes = [f"from_{rank}" for rank in range(size)]
    buffers = dict(_COMMON)
    for name in (*inboxes, "merged"):
        buffers |= partial_buffers(name, "scratch")
    steps = [_LOAD]
    for rank in range(size):
        peers = [peer for peer in range(size) if peer != rank]
        steps += [Step("send", src=("running",), rank=rank, peer=peer) for peer in peers]
        steps += [Step("receive", inboxes[peer], rank=rank, peer=peer) for peer in peers]
        steps.append(Step("merge", "merged", (*inboxes[:rank], "running", *inboxes[rank + 1 :]), rank))
    return Schedule(buffers, (*steps, Step("copy_to", "running", ("merged",)), Step("write", "output", ("running",))))
