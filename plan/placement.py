"""How one tensor lies on one mesh axis."""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

import attrs

from codegen.plan.errors import PlanError

Span = tuple[int, int]
Spans = tuple[Span, ...]


@attrs.frozen
class Replicate:
    def __str__(self) -> str:
        return "R"


@attrs.frozen
class Partial:
    reduction: str = "sum"

    def __str__(self) -> str:
        return f"P({self.reduction})"


@attrs.frozen
class Shard:
    """Consecutive shards in rank order, with the sizes that `torch.chunk` gives."""

    dim: int

    def __str__(self) -> str:
        return f"S({self.dim})"

    def spans(self, extent: int, ranks: int) -> tuple[Spans, ...]:
        chunk = -(-extent // ranks)
        return tuple(((min(rank * chunk, extent), min((rank + 1) * chunk, extent)),) for rank in range(ranks))


@attrs.frozen
class StridedShard:
    """`factor` equal parts, each sharded on its own: a fused gate and up matrix, for one."""

    dim: int
    factor: int

    def __str__(self) -> str:
        return f"SS({self.dim},{self.factor})"

    def spans(self, extent: int, ranks: int) -> tuple[Spans, ...]:
        if extent % self.factor:
            raise PlanError(f"{self} cannot split {extent} into {self.factor} equal parts")
        return _repeated(Shard(self.dim).spans(extent // self.factor, ranks), extent // self.factor, self.factor)


@attrs.frozen
class RangeShard:
    """Each rank's index ranges, written out. Ranks that list the same range hold copies of it, and a
    rank may list none.

    A longer dimension repeats the pattern, as batch-times-heads does.
    """

    dim: int
    ranges: tuple[Spans, ...]

    def __str__(self) -> str:
        ranks = ("+".join(f"{start}:{stop}" for start, stop in shard) for shard in self.ranges)
        return f"C({self.dim},{'|'.join(ranks)})"

    @property
    def period(self) -> int:
        return max(stop for shard in self.ranges for _, stop in shard)

    def spans(self, extent: int, ranks: int) -> tuple[Spans, ...]:
        if ranks != len(self.ranges):
            raise PlanError(f"{self} lists {len(self.ranges)} ranks, but its axis has {ranks}")
        if extent % self.period:
            raise PlanError(f"{self} covers {self.period} indices, which does not fit {extent}")
        return _repeated(self.ranges, self.period, extent // self.period)


@attrs.frozen
class Zigzag:
    """A range from the front of a sequence and its mirror image from the back, which balances causal work.

    Every rank holds all of a sequence of up to two tokens a rank. The shards' sizes alone tell the two cases apart.
    With `part`, the tensor is one of several that a layer joins into one sequence, and `spans` is of that sequence.
    """

    dim: int
    part: int | None = None

    def __str__(self) -> str:
        return f"Z({self.dim})" if self.part is None else f"Z({self.dim},{self.part})"

    def spans(self, extent: int, ranks: int) -> tuple[Spans, ...]:
        if extent <= 2 * ranks:
            return (((0, extent),),) * ranks
        sizes = [extent // ranks + (rank < extent % ranks) for rank in range(ranks)]
        if sizes[0] == sizes[-1] <= 2 * ranks:  # these would look like copies of a short sequence
            sizes[0], sizes[-1] = sizes[0] + 1, sizes[-1] - 1
        shards, front, back = [], 0, extent
        for size in sizes:
            shards.append(merged([(front, front + size - size // 2), (back - size // 2, back)]))
            front, back = front + size - size // 2, back - size // 2
        return tuple(shards)


Sharded = Shard | StridedShard | RangeShard | Zigzag
Placement = Replicate | Partial | Sharded
R = Replicate()
P = Partial()

_DIM = r"(-?[0-9]{1,2})"
_SPANS = r"(?:[0-9]{1,12}:[0-9]{1,12}(?:\+[0-9]{1,12}:[0-9]{1,12})*)?"
SYNTAX = rf"R|P\((sum|avg|max|min)\)|S\({_DIM}\)|SS\({_DIM},([1-9][0-9]{{0,3}})\)|C\({_DIM},({_SPANS}(?:\|{_SPANS})*)\)"
SYNTAX += rf"|Z\({_DIM}(?:,([0-9]))?\)"


@functools.lru_cache(maxsize=4096)
def parse_placement(text: str) -> Placement:
    match = re.fullmatch(SYNTAX, "".join(text.split()))
    if not match:
        raise PlanError(f"{text[:80]!r} is no placement; write R, S(d), P(sum), SS(d,factor) or C(d,0:4|4:6)")
    reduction, dim, strided_dim, factor, range_dim, ranks, zigzag_dim, part = match.groups()
    if zigzag_dim:
        return Zigzag(int(zigzag_dim), int(part) if part else None)
    if reduction:
        return Partial(reduction)
    if dim:
        return Shard(int(dim))
    if factor:
        return StridedShard(int(strided_dim), int(factor))
    if ranks is None:
        return R
    shards = tuple(
        tuple((int(start), int(stop)) for start, stop in re.findall(r"(\d+):(\d+)", rank)) for rank in ranks.split("|")
    )
    for shard in shards:
        if any(start >= stop for start, stop in shard) or any(a[1] > b[0] for a, b in pairwise(shard)):
            raise PlanError(f"the ranges of one rank in {text[:80]!r} must rise, and none may be empty")
    covered = merged(span for shard in shards for span in shard)
    if len(covered) != 1 or covered[0][0]:
        raise PlanError(f"{text[:80]!r} leaves indices that no rank holds")
    return RangeShard(int(range_dim), shards)


def simplest_placement(dim: int, shards: Sequence[Spans]) -> Sharded:
    """The shortest spelling of these ranges."""
    listed = RangeShard(dim, tuple(map(merged, shards)))
    factor = len(listed.ranges[0])
    for short in (Shard(dim), StridedShard(dim, factor)):
        if listed.period % factor == 0 and short.spans(listed.period, len(shards)) == listed.ranges:
            return short
    return listed


def merged(spans: Iterable[Span]) -> Spans:
    """The same indices as rising ranges that do not touch."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def length(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def part_of(placement: object) -> int | None:
    return placement.part if isinstance(placement, Zigzag) else None


def has_copies(placement: Placement) -> bool:
    return isinstance(placement, RangeShard) and sum(map(length, placement.ranges)) > placement.period


def _repeated(shards: Sequence[Spans], period: int, times: int) -> tuple[Spans, ...]:
    offsets = [period * turn for turn in range(times)]
    return tuple(tuple((at + start, at + stop) for at in offsets for start, stop in shard) for shard in shards)


def chunk_sizes(extent: int, ranks: int) -> list[int]:
    """As `Shard.spans`, in arithmetic that a symbolic extent can take."""
    chunk = (extent + ranks - 1) // ranks
    return [max(0, min(chunk, extent - rank * chunk)) for rank in range(ranks)]
