"""Runs a schedule on symbols: which ranks' parts each buffer holds, and in which round each message travels.

A send may wait for its receive, as long messages do. A rank's sends, and the receives right after them, travel at once.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import attrs

from codegen.plan.schedules.operands import check_operands
from codegen.plan.schedules.records import PAYLOAD_SHAPES, Schedule, ScheduleError, payloads

Action = tuple[int, ...]  # the index of one step, or those of messages that travel at once
MESSAGES = ("send", "receive")


@attrs.frozen(eq=False)
class Program:
    """A sound schedule. `rounds` counts those of messages, and `round_of` gives each send's and receive's."""

    schedule: Schedule
    actions: list[list[Action]]  # by rank
    round_of: dict[int, int]
    rounds: int


class _Value(NamedTuple):
    parts: int  # a bit for each rank
    recipe: int  # equal where the same merges ran in the same order


def check(schedule: Schedule, size: int) -> Program:
    """Raises ScheduleError, which names the step and the cause."""
    check_operands(schedule, size)
    run = _Run(schedule, size)
    run.finish()
    return Program(schedule, run.actions, run.round_of, max(run.round_of.values(), default=-1) + 1)


def _actions(schedule: Schedule, size: int) -> list[list[Action]]:
    indices: list[list[int]] = [[] for _ in range(size)]
    for index, step in enumerate(schedule.steps):
        for rank in range(size) if step.rank is None else (step.rank,):
            indices[rank].append(index)
    return [list(map(tuple, _grouped(schedule, own))) for own in indices]


def _grouped(schedule: Schedule, indices: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    used: set[object] = set()
    for index in indices:
        step = schedule.steps[index]
        last = schedule.steps[group[-1]].op if group else None
        follows = (last, step.op) in (("send", "send"), ("send", "receive"), ("receive", "receive"))
        if group and (not follows or (step.op, step.peer) in used or step.dst in used):
            yield group
            group, used = [], set()
        group.append(index)
        used |= {(step.op, step.peer), step.dst or step.src[0]}
    if group:
        yield group


def _partners(schedule: Schedule) -> dict[int, int]:
    """The receive of each send, and the other way round. Messages between two ranks keep their order."""
    ends: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, step in enumerate(schedule.steps):
        if step.op == "send":
            ends[step.rank, step.peer][0].append(index)
        elif step.op == "receive":
            ends[step.peer, step.rank][1].append(index)
    partners = {}
    pairs = [pair for sends, receives in ends.values() for pair in zip_longest(sends, receives)]
    for send, receive in sorted(pairs, key=lambda pair: pair[0] is None):
        if send is None or receive is None:
            index, wanted = (receive, "send") if send is None else (send, "receive")
            step = schedule.steps[index]
            cause = f"the {step.op} is unmatched: rank {step.peer} has no {wanted} for it"
            raise ScheduleError(f"{schedule.place(index)}: {cause}", f"add the {wanted}, or remove the {step.op}")
        partners[send], partners[receive] = receive, send
    return partners


def _ranks_in(parts: int) -> str:
    ranks = [str(rank) for rank in range(parts.bit_length()) if parts >> rank & 1]
    if len(ranks) == 1:
        return f"the part of rank {ranks[0]} is"
    return f"the parts of ranks {', '.join(ranks[:8] + ['...'] * (len(ranks) > 8))} are"


class _Run:
    def __init__(self, schedule: Schedule, size: int) -> None:
        self.actions = _actions(schedule, size)
        self.round_of: dict[int, int] = {}
        self._schedule, self._size, self._partners = schedule, size, _partners(schedule)
        self._held: list[dict[str, tuple[str, _Value]]] = [{} for _ in range(size)]
        self._recipes: dict[tuple[int, ...], int] = {}
        self._posted: dict[int, int] = {}  # a message's step, and the first round in which its rank is ready
        self._open: list[set[int]] = [set() for _ in range(size)]
        self._written: dict[int, tuple[int, _Value]] = {}
        self._ready = deque(range(size))

    def finish(self) -> None:
        ranks = [self._steps_of(rank) for rank in range(self._size)]
        while self._ready:
            next(ranks[self._ready.popleft()], None)
        if any(self._open):
            raise self._cycle()
        self._check_results()

    def _steps_of(self, rank: int) -> Iterator[None]:
        """Yields where the rank has to wait."""
        clock = 0
        for action in self.actions[rank]:
            if self._schedule.steps[action[0]].op not in MESSAGES:
                self._compute(rank, action[0])
                continue
            for index in action:
                self._post(rank, index, clock)
            if self._open[rank]:
                yield
            clock = max(self.round_of[index] for index in action) + 1

    def _post(self, rank: int, index: int, clock: int) -> None:
        steps, partner = self._schedule.steps, self._partners[index]
        if partner not in self._posted:
            self._posted[index] = clock
            self._open[rank].add(index)
            return
        self.round_of[index] = self.round_of[partner] = max(clock, self._posted[partner])
        peer = steps[index].peer or 0
        ends = (rank, index), (peer, partner)
        (sender, send), (receiver, receive) = ends if steps[index].op == "send" else ends[::-1]
        self._store(receiver, receive, self._fetch(sender, send, steps[send].src[0]))
        self._open[peer].remove(partner)
        if not self._open[peer]:
            self._ready.append(peer)

    def _compute(self, rank: int, index: int) -> None:
        step, members = self._schedule.steps[index], self._schedule.members
        match step.op:
            case "load":
                self._store(rank, index, _Value(1 << rank, rank))
            case "copy_to":
                for target, source in zip(members(step.dst or ""), members(step.src[0]), strict=True):
                    self._held[rank][target] = self._content(rank, index, source)
            case "merge":
                values, parts = [self._fetch(rank, index, name) for name in step.src], 0
                for value in values:
                    if parts & value.parts:
                        raise self._error(index, f"{_ranks_in(parts & value.parts)} merged twice")
                    parts |= value.parts
                recipe = tuple(value.recipe for value in values)
                self._store(rank, index, _Value(parts, self._recipes.setdefault(recipe, ~len(self._recipes))))
            case "write":
                value = self._fetch(rank, index, step.src[0])
                if missing := (1 << self._size) - 1 & ~value.parts:
                    raise self._error(index, f"{_ranks_in(missing)} never merged into what rank {rank} writes")
                if rank in self._written:
                    raise self._error(index, f"rank {rank} writes the output twice")
                self._written[rank] = index, value

    def _content(self, rank: int, index: int, buffer: str) -> tuple[str, _Value]:
        if buffer not in self._held[rank]:
            raise self._error(index, f"{buffer} holds nothing yet on rank {rank}")
        return self._held[rank][buffer]

    def _fetch(self, rank: int, index: int, partial: str) -> _Value:
        contents = [self._content(rank, index, buffer) for buffer in payloads(partial)]
        value = contents[0][1]
        if contents != [(payload, value) for payload in PAYLOAD_SHAPES]:
            raise self._error(index, f"the m, l and o in {partial} on rank {rank} are not those of one result")
        return value

    def _store(self, rank: int, index: int, value: _Value) -> None:
        for payload in PAYLOAD_SHAPES:
            self._held[rank][f"{self._schedule.steps[index].dst}.{payload}"] = payload, value

    def _cycle(self) -> ScheduleError:
        waits: dict[int, int] = {}
        rank = next(rank for rank, messages in enumerate(self._open) if messages)
        while rank not in waits:
            waits[rank] = min(self._open[rank])
            rank = self._schedule.steps[waits[rank]].peer or 0
        cycle = list(waits.values())[list(waits).index(rank) :]
        places = "; ".join([self._schedule.place(index) for index in cycle[:8]] + ["..."] * (len(cycle) > 8))
        return ScheduleError(f"a cycle of waits: {places}", "reorder the steps, so that one of these ranks can go on")

    def _check_results(self) -> None:
        steps, written = self._schedule.steps, self._written
        if steps and steps[-1].op == "broadcast":
            if list(written) != [steps[-1].peer]:
                raise self._error(len(steps) - 1, "its root, and no other rank, must write the output before it")
            return
        for rank in range(self._size):
            if rank not in written:
                raise ScheduleError(f"rank {rank} ends without the output", "write it there, or end with a broadcast")
            if written[rank][1] != written[0][1]:
                cause = f"ranks 0 and {rank} merge in different orders, so their outputs would round differently"
                raise self._error(written[rank][0], cause)

    def _error(self, index: int, cause: str) -> ScheduleError:
        return ScheduleError(f"{self._schedule.place(index)}: {cause}")
