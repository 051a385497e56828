"""Which segments each stage has, and what a schedule makes of them: micro-batches in flight, and idle time."""

from collections.abc import Mapping, Sequence

import numpy as np

from codegen.check.layouts.costs import Array
from codegen.check.layouts.job import Layout
from codegen.check.layouts.machine import Machine
from codegen.check.workload import Call
from codegen.plan import paths
from codegen.plan.errors import PlanError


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


def in_flight(layout: Layout) -> Array:
    """For each stage, how many micro-batches' activations it holds when its rank holds the most."""
    ranks, count, chunks = layout.pp, layout.micro_batches, layout.stages // layout.pp
    later = np.arange(ranks)[::-1]
    if layout.schedule == "gpipe":
        return np.full(ranks, count)
    if layout.schedule == "zero_bubble":
        # Every rank puts its weights' gradients off until it holds as many as the first.
        later = np.full(ranks, ranks - 1)
    last = np.minimum(count, later + 1)
    if chunks == 1:
        return last
    per_round, gap = count // max(1, count // ranks), 1 if layout.schedule == "zero_bubble" else 2
    total = np.minimum((chunks - 1) * per_round + gap * later + 1, chunks * count)
    last = np.maximum(last, total - (chunks - 1) * count)
    return np.concatenate([*[(total - last) / (chunks - 1)] * (chunks - 1), last])


def idle_seconds(layout: Layout, loads: Array) -> float:
    """The busiest rank's wait for the pipeline to fill and drain. `loads` has each rank's time for one micro-batch."""
    others, chunks = float(loads.sum() - loads.max()), layout.stages // layout.pp
    # With too few micro-batches, the first has not come round when the last has left.
    starved = max(0.0, float(loads.sum() - layout.micro_batches * loads.max())) * (chunks - 1) / chunks
    return others / chunks / (3 if layout.schedule == "zero_bubble" else 1) + starved
