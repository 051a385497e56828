"""Each shard must fit its tensor: a dimension that exists, something for every rank, and no split head."""

import functools
from collections.abc import Iterator

import attrs

from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.errors import PlanError
from codegen.plan.findings import Finding
from codegen.plan.paths import PathTable
from codegen.plan.placement import Placement, RangeShard, Shard, Sharded, Spans, StridedShard, length, merged

_MOST_TRANSFORMER_DIMS = 5
_MOST_REPEATS = 10_000


def find(subject: Subject) -> Iterator[Finding]:
    units = PathTable[tuple[int, ...]](dict(subject.plan.source.units.items()))
    for name in subject.declared:
        yield from _parameter(subject, name, units.get(name) or ())
    for site in subject.boundaries:
        yield from _ports(subject, site)
    yield from _ties(subject)


@functools.lru_cache(maxsize=256)
def one_period(placement: Sharded, extent: int, ranks: int) -> tuple[tuple[Spans, ...], int]:
    """Each rank's ranges in the shortest stretch that repeats, and how often it does. Cheap for any extent."""
    if isinstance(placement, StridedShard) and extent % placement.factor == 0:
        return Shard(0).spans(extent // placement.factor, ranks), placement.factor
    if isinstance(placement, RangeShard) and extent % placement.period == 0:
        return placement.spans(placement.period, ranks), extent // placement.period
    # Where the extent does not fit, `spans` raises and says why.
    return placement.spans(extent, ranks), 1


@functools.lru_cache(maxsize=256)
def alike(first: Placement, second: Placement, extent: int | None, ranks: int) -> bool:
    """Whether both give each rank the same indices, on whichever dimension each lies."""
    if not isinstance(first, Sharded) or not isinstance(second, Sharded):
        return first == second
    if attrs.evolve(first, dim=second.dim) == second or ranks == 1:
        return True
    extent = extent or max((side.period for side in (first, second) if isinstance(side, RangeShard)), default=0)
    try:
        if not extent or max(one_period(side, extent, ranks)[1] for side in (first, second)) > _MOST_REPEATS:
            return False
        return [*map(merged, first.spans(extent, ranks))] == [*map(merged, second.spans(extent, ranks))]
    except PlanError:
        return False


def _parameter(subject: Subject, name: str, units: tuple[int, ...]) -> Iterator[Finding]:
    rank = subject.rank_of(name)
    # A second axis on the same dimension shards what the first has left.
    extents = [{extent} for extent in subject.shapes.get(name, ())]
    for axis, placement in zip(subject.axes, subject.declared[name], strict=True):
        if not isinstance(placement, Sharded):
            continue
        ranks, dim = subject.sizes[axis], placement.dim
        if mismatch := _mismatch(placement, axis, ranks, rank):
            yield Finding(mismatch[0], name, f"it is {mismatch[1]}", mismatch[2])
            continue
        if not extents:
            continue
        try:
            periods = [one_period(placement, extent, ranks) for extent in sorted(extents[dim])]
        except PlanError as error:
            yield Finding("bad-cut", name, str(error), "give it a placement that fits its shape")
            continue
        unit = units[dim] if len(units) == rank and not subject.is_self_contained(name, axis) else 1
        ends = {end for shards, _ in periods for shard in shards for span in merged(shard) for end in span}
        left = {length(shard) * repeats for shards, repeats in periods for shard in shards}
        if min(left) <= 0 and axis != "ep":  # a rank may hold no expert
            cause = f"{placement} leaves some of the {ranks} ranks of {axis} none of its {min(extents[dim])} indices"
            yield Finding("empty-shard", name, cause, "use fewer ranks, share indices with C(...), or make it R")
        elif unit > 1 and ranks > 1 and any(end % unit for end in ends):
            cause = f"{placement} over {ranks} ranks of {axis} splits a head, or another unit of {unit} indices"
            yield Finding("cut-head", name, cause, f"use C(...) with multiples of {unit}, or freeze again")
        extents[dim] = left


def _ports(subject: Subject, site: Site) -> Iterator[Finding]:
    most = _MOST_TRANSFORMER_DIMS if subject.is_transformer else None
    for port in (*site.contract.inputs, *site.contract.outputs):
        for axis, placement in zip(subject.axes * 2, port.src + port.dst, strict=True):
            if isinstance(placement, Sharded) and (mismatch := _mismatch(placement, axis, subject.sizes[axis], most)):
                yield Finding(mismatch[0], site.path, f"{port.name!r} is {mismatch[1]}", mismatch[2])


def _mismatch(placement: Sharded, axis: str, ranks: int, dims: int | None) -> tuple[str, str, str] | None:
    """The kind, cause and fix of what is wrong whatever the extents are."""
    if dims is not None and not -dims <= placement.dim < dims:
        cause = f"{placement} on {axis}, but has no more than {dims} dimensions"
        return "dim-out-of-range", cause, "shard a dimension that exists"
    if isinstance(placement, RangeShard) and len(placement.ranges) != ranks:
        cause = f"{placement}, which lists {len(placement.ranges)} ranks, but {axis} has {ranks}"
        return "bad-cut", cause, "list each rank's ranges, or freeze again for this size"
    return None


def _ties(subject: Subject) -> Iterator[Finding]:
    for first, second in subject.plan.tied_pairs:
        rank = subject.rank_of(first) or subject.rank_of(second) or 2
        for axis in subject.axes:
            one, other = (_declared_for(subject, name, axis) for name in (first, second))
            if len({attrs.evolve(p, dim=p.dim % rank) if isinstance(p, Sharded) else p for p in (one, other)}) > 1:
                cause = f"it is {one} on {axis}, but is tied to {paths.family(second)!r}, which is {other}"
                yield Finding("tied-weights", first, cause, "give both the same placement")


def _declared_for(subject: Subject, name: str, axis: str) -> Placement:
    """With no inventory, a parameter may be declared under a `*` only."""
    known = name in subject.declared or subject.inventory
    return subject.placement(name if known else paths.family(name), axis)
