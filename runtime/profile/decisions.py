"""What follows from a run: the algorithm for each size, whether to overlap, and how long a collective takes."""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Generic, TypeVar

import attrs

from codegen.plan.errors import PlanError
from codegen.runtime.profile.records import Run, Sample

T = TypeVar("T")

# How many times as fast a departure from the default must be, so that noise decides nothing.
MARGIN = 1.25


@attrs.frozen
class BySize(Generic[T]):
    """`values[i]` holds up to and including `limits[i]` bytes, and the last value above all limits."""

    values: tuple[T, ...]
    limits: tuple[int, ...] = ()

    def at(self, nbytes: int) -> T:
        return self.values[bisect_left(self.limits, nbytes)]

    def __str__(self) -> str:
        bounded = [f"{value} up to {size_text(limit)}" for value, limit in zip(self.values, self.limits, strict=False)]
        return f"{', '.join(bounded)}, {self.values[-1]} above" if bounded else str(self.values[0])


@attrs.frozen
class Offer:
    """The algorithms that a transport has for one collective, and those that it runs without a profile."""

    algorithms: Collection[str]
    default: BySize[str]


@attrs.frozen
class Overlap:
    """Whether an all_reduce on a worker thread, beside compute, beats one after the other.

    `share` is link / (link + compute) of the contended pair, and None where that was not measured.
    """

    pays: bool = False
    share: float | None = None


@attrs.frozen
class Decisions:
    """For one dtype. `algorithms` holds the collectives that were measured."""

    algorithms: Mapping[str, BySize[str]]
    overlap: BySize[Overlap]


def decide(run: Run, offers: Mapping[str, Offer]) -> Decisions:
    chosen = {collective: _winners(run, collective, offer) for collective, offer in offers.items()}
    algorithms = {
        collective: _by_size({size: sample.algorithm for size, sample in winners.items()})
        for collective, winners in chosen.items()
        if winners
    }
    overlaps = {size: overlap_of(run, sample) for size, sample in chosen.get("all_reduce", {}).items()}
    return Decisions(algorithms, _by_size(overlaps) if overlaps else BySize((Overlap(),)))


def overlap_gain(run: Run, sample: Sample) -> float | None:
    """The time that the contended pair's work takes one side after the other, over the time that it took."""
    if sample.contended is None:
        return None
    together = sample.bytes / sample.contended.link
    # Neither side is truly faster for being contended.
    link = min(together, sample.bytes / sample.link)
    compute = together * min(1.0, sample.contended.compute / run.compute.bytes_per_second)
    return (link + compute) / (together + run.handoff_seconds)


def overlap_of(run: Run, sample: Sample) -> Overlap:
    gain = overlap_gain(run, sample)
    return Overlap() if gain is None or sample.contended is None else Overlap(gain > MARGIN, sample.contended.share)


def predict_seconds(run: Run, collective: str, nbytes: int, algorithm: str | None = None) -> float:
    """One call alone, on the run's group size, by `algorithm` or else by the fastest at each measured size.

    Linear between measured sizes. Below them the time stays, and above them the rate does.
    """
    seconds: dict[int, float] = {}
    for sample in run.samples:
        if sample.collective == collective and algorithm in (None, sample.algorithm):
            seconds[sample.bytes] = min(sample.bytes / sample.link, seconds.get(sample.bytes, math.inf))
    if not seconds:
        raise PlanError(f"the profile has no {collective}{f' by {algorithm}' if algorithm else ''} via {run.transport}")
    sizes = sorted(seconds)
    if nbytes <= sizes[0]:
        return seconds[sizes[0]]
    if nbytes >= sizes[-1]:
        return seconds[sizes[-1]] * nbytes / sizes[-1]
    at = bisect_left(sizes, nbytes)
    low, high = sizes[at - 1], sizes[at]
    return seconds[low] + (seconds[high] - seconds[low]) * (nbytes - low) / (high - low)


def size_text(nbytes: int) -> str:
    unit, name = next(
        pair for pair in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if nbytes >= pair[0]
    )
    return f"{nbytes / unit:.4g} {name}"


def _winners(run: Run, collective: str, offer: Offer) -> dict[int, Sample]:
    """By size, the fastest while contended. A size at which the default has no contended pair decides nothing."""
    scored: dict[int, list[tuple[float, Sample]]] = {}
    for sample in run.samples:
        if sample.collective == collective and sample.algorithm in offer.algorithms and sample.contended:
            bonus = MARGIN if sample.algorithm == offer.default.at(sample.bytes) else 1
            scored.setdefault(sample.bytes, []).append((sample.contended.link * bonus, sample))
    return {
        size: max(rivals, key=lambda rival: rival[0])[1]
        for size, rivals in scored.items()
        if any(sample.algorithm == offer.default.at(size) for _, sample in rivals)
    }


def _by_size(measured: Mapping[int, T]) -> BySize[T]:
    """Each size takes the value of the measured size that is nearest by ratio."""
    sizes = sorted(measured)
    steps = [(low, high) for low, high in pairwise(sizes) if measured[low] != measured[high]]
    values = measured[sizes[0]], *(measured[high] for _, high in steps)
    return BySize(values, tuple(math.isqrt(low * high) for low, high in steps))
