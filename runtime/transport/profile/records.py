"""A profile holds measurements only. Decisions are derived when it is read.

A collective's size is the bytes of its full tensor: the result of an all_gather, and else one rank's argument.
All rates are one rank's, while every rank of the group does the same.
"""

import math
from typing import Any, Literal

import attrs

from codegen.plan.errors import PlanError

FORMAT_VERSION = 1

DType = Literal["float32", "bfloat16", "float16", "float64"]


def _positive(_: object, field: "attrs.Attribute[Any]", value: float) -> None:
    if not 0 < value < math.inf:
        raise PlanError(f"{field.name} must be above 0, not {value}")


@attrs.frozen
class Setup:
    """What a measurement holds for. `hardware` describes each kind of rank in the group."""

    hardware: tuple[str, ...]
    hosts: int = attrs.field(validator=_positive)
    device_type: str
    backend: str
    group_size: int = attrs.field(validator=_positive)

    def __str__(self) -> str:
        ranks = f"{self.group_size} {self.device_type} rank{'s' * (self.group_size != 1)} over {self.backend}"
        return f"{ranks} on {self.hosts} host{'s' * (self.hosts != 1)} ({'; '.join(self.hardware)})"


@attrs.frozen
class Pair:
    """Bytes a second of the link and of the streaming matmul. Neither side can be missing."""

    link: float = attrs.field(validator=_positive)
    compute: float = attrs.field(validator=_positive)

    @property
    def share(self) -> float:
        """The link's part of a job, if both sides are to end together."""
        return self.link / (self.link + self.compute)


@attrs.frozen
class Sample:
    """One algorithm at one size. `link` is its bytes a second alone."""

    collective: str
    algorithm: str
    bytes: int = attrs.field(validator=_positive)
    link: float = attrs.field(validator=_positive)
    contended: Pair | None = None


@attrs.frozen
class FewTokens:
    """A matmul of so many `tokens` usually reads a matrix of `bytes` that is not in the cache at this rate."""

    bytes: int = attrs.field(validator=_positive)
    tokens: int = attrs.field(validator=_positive)
    bytes_per_second: float = attrs.field(validator=_positive)


@attrs.frozen
class Compute:
    """Alone: bytes a second of a matmul of one token over `streamed_bytes`, and FLOP/s of a matmul of many.

    `operator_seconds` is the host's time for one small operator between such matmuls, which leave the caches cold.
    """

    bytes_per_second: float = attrs.field(validator=_positive)
    flops_per_second: float = attrs.field(validator=_positive)
    streamed_bytes: int
    threads: int
    operator_seconds: float | None = attrs.field(default=None, validator=attrs.validators.optional(_positive))
    few_tokens: tuple[FewTokens, ...] = ()


@attrs.frozen
class Run:
    """One transport in one dtype. `handoff_seconds` is the cost of giving a call to a worker thread."""

    setup: Setup
    dtype: DType
    transport: str
    compute: Compute
    handoff_seconds: float = attrs.field(validator=_positive)
    samples: tuple[Sample, ...]
    skewed_by: tuple[str, ...] = ()

    @property
    def key(self) -> object:
        return self.setup, self.dtype, self.transport


@attrs.frozen
class Offload:
    """Fetching experts from pinned host memory (link) against streaming them through the CPU (compute)."""

    setup: Setup
    dtype: DType
    alone: Pair
    contended: Pair
    threshold: float = attrs.field(validator=_positive)

    @property
    def key(self) -> object:
        return self.setup, self.dtype

    @property
    def verdict(self) -> Literal["hybrid", "offload"]:
        return "hybrid" if self.contended.compute > self.threshold * self.contended.link else "offload"


@attrs.frozen
class Profile:
    format_version: int
    runs: tuple[Run, ...]
    offloads: tuple[Offload, ...] = ()

    def updated(self, newer: "Profile") -> "Profile":
        """All that `newer` did not measure again is kept."""
        runs = {run.key: run for run in (*self.runs, *newer.runs)}
        offloads = {offload.key: offload for offload in (*self.offloads, *newer.offloads)}
        return Profile(FORMAT_VERSION, tuple(runs.values()), tuple(offloads.values()))
