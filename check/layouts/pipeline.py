"""Which segments each stage has, and what a schedule makes of them: micro-batches in flight, and idle time."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from codegen.check.layouts.costs import Array
from codegen.check.layouts.job import Layout
from codegen.check.layouts.machine import Machine
from codegen.check.workload import Call
from codegen.plan import paths
from codegen.plan.errors import PlanError

_ROUNDS = 5  # of micro-batches, which cover any warm-up and all that follows it


class StageError(PlanError):
    """The model cannot be split so, whatever its sharding."""


class Stages:
    """Stage `i` is on rank `i % ranks`. `of` has each segment's stage, and `starts` each stage's first segment."""

    def __init__(self, modules: Sequence[str], stage_of_layers: Mapping[str, int], ranks: int, count: int) -> None:
        inner = {outer: stage_of_layers[path] for path in [*stage_of_layers][::-1] for outer in paths.ancestors(path)}
        around = ([stage_of_layers.get(outer) for outer in (path, *paths.ancestors(path))] for path in modules)
        own = [
            next((stage for stage in found if stage is not None), inner.get(path, 0))
            for path, found in zip(modules, around, strict=True)
        ]
        # A module that the step does not run is listed first, whatever its stage, so the order is not the stages'.
        self.of, self.ranks, self.count = np.array(own), ranks, count
        self._order = np.argsort(self.of, kind="stable")
        if len(set(own)) < count:
            raise StageError(f"{count} stages would split a layer")
        self._bounds = np.searchsorted(self.of[self._order], np.arange(count))
        self.starts, self.rank_of = self._order[self._bounds], self.of % ranks

    def sums(self, values: Array) -> Array:
        """For each stage."""
        return np.bincount(self.of, values, self.count)

    def by_rank(self, values: Array) -> Array:
        return np.bincount(self.rank_of, values, self.ranks)

    def before(self, values: Array) -> Array:
        """For each segment, the sum over those before it in its stage."""
        ordered = values[self._order]
        running, result = np.cumsum(ordered) - ordered, np.empty(len(values))
        result[self._order] = running - running[self._bounds][self.of[self._order]]
        return result

    def after(self, values: Array) -> Array:
        return self.sums(values)[self.of] - self.before(values) - values

    def crossing(self, arriving: Array) -> Array:
        """The bytes of one micro-batch that each stage receives."""
        return arriving[self.starts] * (np.arange(self.count) > 0)

    def both_ways(self, values: Array) -> Array:
        """For each rank, from what each stage receives: a stage also gets the gradient of what the next one does."""
        return (values + np.roll(values, -1)).reshape(-1, self.ranks).sum(0)

    def send_seconds(self, arriving: Array, machine: Machine, ranks: int) -> Array:
        """For each stage, of what it receives."""
        sizes, stride = self.crossing(arriving).round().astype(int).tolist(), ranks // self.ranks
        known = {n: machine.seconds(Call("send_receive", self.ranks, n, 1, "pp"), stride, ranks) for n in set(sizes)}
        return np.array([known[size] * bool(size) for size in sizes])


def can_run(schedule: str, ranks: int, stages: int, micro_batches: int) -> bool:
    """What torch's schedules accept."""
    if schedule in ("1f1b", "gpipe"):
        return stages == ranks and (schedule == "gpipe" or micro_batches >= ranks)
    is_looped = stages > ranks or schedule == "zero_bubble"
    return is_looped and micro_batches % max(1, micro_batches // ranks) == 0


class Passes(NamedTuple):
    """The passes of one micro-batch through a stage at which its rank may be fullest. Each array has a row for each.

    The last two have a column for each stage of that rank: how many other micro-batches' activations it holds, and
    whether it has gradients.
    """

    stage: Array
    is_backward: Array
    in_flight: Array
    has_gradients: Array


def fullest_passes(layout: Layout) -> Passes:
    ranks, count, chunks = layout.pp, layout.micro_batches, layout.stages // layout.pp
    per_round = count // max(1, count // ranks)
    if layout.schedule != "gpipe":  # after the warm-up, rounds repeat
        count = min(count, _ROUNDS * per_round)
    return _fullest_passes(layout.schedule, ranks, chunks, count, per_round)


@functools.cache
def _fullest_passes(schedule: str | None, ranks: int, chunks: int, count: int, per_round: int) -> Passes:
    found: dict[tuple[int, bool, tuple[bool, ...]], list[list[int]]] = {}
    for rank in range(ranks):
        # Under zero_bubble, every rank puts its weights' gradients off until it holds as many as the first.
        later = ranks - 1 if schedule == "zero_bubble" else (ranks - 1 - rank) * (1 + (chunks > 1))
        total = chunks * count
        ahead = total if schedule == "gpipe" else min(total, (chunks - 1) * per_round + later)
        held, has_gradients, done = [0] * chunks, [False] * chunks, [0, 0]
        for is_backward in [False] * ahead + [False, True] * (total - ahead) + [True] * ahead:
            turn = done[is_backward] // per_round % chunks
            chunk = chunks - 1 - turn if is_backward else turn
            held[chunk] -= is_backward
            states = found.setdefault((chunk * ranks + rank, is_backward, tuple(has_gradients)), [])
            if not any(all(map(operator.le, held, state)) for state in states):
                states[:] = [*(state for state in states if not all(map(operator.le, state, held))), held.copy()]
            held[chunk] += not is_backward
            has_gradients[chunk] |= is_backward
            done[is_backward] += 1
    rows = [(stage, backward, state, has) for (stage, backward, has), states in found.items() for state in states]
    return Passes(*map(np.array, zip(*rows, strict=True)))


def idle_seconds(layout: Layout, loads: Array) -> float:
    """The busiest rank's wait for the pipeline to fill and drain. `loads` has each rank's time for one micro-batch."""
    others, chunks = float(loads.sum() - loads.max()), layout.stages // layout.pp
    # With too few micro-batches, the first has not come round when the last has left.
    starved = max(0.0, float(loads.sum() - layout.micro_batches * loads.max()))
    if layout.schedule == "zero_bubble":
        return others / chunks / 3 + starved * max((chunks - 1) / chunks, 1 / 3)
    return others / chunks + starved * (chunks - 1) / chunks
