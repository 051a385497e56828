"""What follows from a run: the algorithm for each size, whether to overlap, and how long a collective takes."""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping
from itertools import chain, pairwise
from typing import Generic, TypeVar

import attrs

from codegen.plan.errors import PlanError
from codegen.runtime.transport.profile.records import Run, Sample

T = TypeVar("T")

# So that noise decides nothing, a departure from the default must be this many times as fast.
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
    sums = chosen.get("all_reduce", {})
    gains = {size: overlap_gain(run, sample) or 0 for size, sample in sums.items()}
    pays = _confirmed({size: gain > MARGIN for size, gain in gains.items()}, BySize((False,)))
    overlaps = {size: Overlap(pays[size], pair.share) for size, sample in sums.items() if (pair := sample.contended)}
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
    power = min(3, max(0, nbytes.bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def parse_size(text: str) -> int | None:
    """The bytes of a text such as 1048576 or 16MiB, and None for any other."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMG])i?)?B?", text.strip().replace("_", ""), re.IGNORECASE)
    return int(float(match[1]) * 1024 ** " KMG".index((match[2] or " ").upper())) if match else None


def _winners(run: Run, collective: str, offer: Offer) -> dict[int, Sample]:
    """By size, the fastest while contended. A size at which the default has no contended pair decides nothing."""
    samples: dict[int, dict[str, Sample]] = {}
    for sample in run.samples:
        if sample.collective == collective and sample.algorithm in offer.algorithms and sample.contended:
            samples.setdefault(sample.bytes, {})[sample.algorithm] = sample
    defaults = {size: candidates.get(offer.default.at(size)) for size, candidates in samples.items()}
    best = {size: _fastest(samples[size].values(), default) for size, default in defaults.items() if default}
    return {size: samples[size][algorithm] for size, algorithm in _confirmed(best, offer.default).items()}


def _fastest(candidates: Collection[Sample], default: Sample) -> str:
    """None that is clearly slower alone: contended rates scatter widely, and most calls have nothing beside them."""
    scores = {
        one.algorithm: one.contended.link * (MARGIN if one is default else 1)
        for one in candidates
        if one.contended and one.link * MARGIN >= default.link
    }
    return max(scores, key=scores.__getitem__)


def _confirmed(measured: Mapping[int, T], default: BySize[T]) -> dict[int, T]:
    """A value that neither neighbouring size shares gives way to the default."""
    alike = [(low, high) for low, high in pairwise(sorted(measured)) if measured[low] == measured[high]]
    return {size: value if size in chain(*alike) else default.at(size) for size, value in measured.items()}


def _by_size(measured: Mapping[int, T]) -> BySize[T]:
    """Each size takes the value of the measured size that is nearest by ratio."""
    sizes = sorted(measured)
    steps = [(low, high) for low, high in pairwise(sizes) if measured[low] != measured[high]]
    values = measured[sizes[0]], *(measured[high] for _, high in steps)
    return BySize(values, tuple(math.isqrt(low * high) for low, high in steps))
