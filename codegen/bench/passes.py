"""Repeats a measurement on all ranks at once. A pass is as slow as its slowest rank, and the best pass counts."""

import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

import attrs
from torch.distributed import ProcessGroup

from codegen.bench import timing
from codegen.bench.timing import Pass, Side
from codegen.runtime.transport.process_group import all_gather_object
from codegen.runtime.transport.profile.records import Pair

_ALONE_SECONDS = 0.008
_CONTENDED_SECONDS = 0.03  # several of the scheduler's time slices


@attrs.frozen
class Passes:
    """`group` carries the figures, on the CPU. Every method gives all ranks the same result."""

    group: ProcessGroup
    reps: int
    worker: Executor

    def alone(self, sides: Sequence[Side], seconds: float = _ALONE_SECONDS) -> list[float]:
        """Bytes a second."""
        return [max(one.rate for one in passes) for passes in self._repeat(timing.alone, sides, seconds)]

    def usual(self, sides: Sequence[Side], seconds: float) -> list[float]:
        """As `alone`, but the median of three times as many passes, which is what a long job sustains."""
        repeated = attrs.evolve(self, reps=3 * self.reps)._repeat(timing.alone, sides, seconds)
        return [statistics.median(one.rate for one in passes) for passes in repeated]

    def contended(self, links: Sequence[Side], compute: Side) -> list[Pair | None]:
        """Both sides of a pair come from one pass: that with the largest link * compute, so neither was starved."""
        measure = partial(timing.contended, compute=compute, worker=self.worker)
        repeated = self._repeat(measure, links, _CONTENDED_SECONDS)
        best = [max(passes, key=lambda one: one.rate * (one.compute or 0)) for passes in repeated]
        return [Pair(one.rate, one.compute) if one.compute else None for one in best]

    def _repeat(self, measure: Callable[[Side, int], Pass], sides: Sequence[Side], seconds: float) -> list[list[Pass]]:
        """The sides take turns, so that a slow spell of the machine hits them alike."""
        steps = [1] * len(sides)
        for _ in range(2):  # warms up, and finds the number of steps that fills the time
            probes = self._slowest([measure(side, count) for side, count in zip(sides, steps, strict=True)])
            wanted = [math.ceil(seconds * probe.rate / side.bytes) for side, probe in zip(sides, probes, strict=True)]
            steps = [min(count, 8) for count in wanted]
        own = [measure(side, count) for _ in range(self.reps) for side, count in zip(sides, wanted, strict=True)]
        passes = self._slowest(own)
        return [passes[at :: len(sides)] for at in range(len(sides))]

    def _slowest(self, own: list[Pass]) -> list[Pass]:
        return [
            Pass(min(one.rate for one in ranks), min(one.compute or 0 for one in ranks) or None)
            for ranks in zip(*all_gather_object(self.group, own), strict=True)
        ]
