"""Spreads one split through a module's operators, to find every dimension that must be split with it."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from codegen.frontend.tracing.graph import Op, Unsafe, Value
from codegen.frontend.tracing.rules import Dim, Links
from codegen.plan.placement import chunk_sizes
from codegen.runtime.transport.tensors import even_sizes

# mask[rank, index] says whether that rank holds that index.
Mask = NDArray[np.bool_]
Linked = Sequence[tuple[Op, Links]]
SPLITS_A_HEAD = "a head would be split between ranks"


class Split:
    """The masks that follow from the seeds. Every dimension starts replicated, and links only take indices away."""

    def __init__(self, linked: Linked, seeds: Mapping[Dim, Mask]) -> None:
        self.linked = linked
        self.ranks = len(next(iter(seeds.values())))
        self._leader: dict[Dim, Dim] = {}
        self._masks: dict[Dim, Mask] = {}
        for _, links in linked:
            for first, *others in links.same:
                for other in others:
                    self._leader[self._find(other)] = self._find(first)

        self._touching: dict[Dim, list[Links]] = defaultdict(list)
        for _, links in linked:
            for dim in _indirect(links):
                self._touching[self._find(dim)].append(links)
        self._pending: list[Links] = []
        for dim, mask in seeds.items():
            self._narrow(dim, mask)
        while self._pending:
            self._spread(self._pending.pop())

    def mask(self, dim: Dim) -> Mask | None:
        return self._masks.get(self._find(dim))

    def masks(self, value: Value) -> dict[int, Mask]:
        return {dim: mask for dim in range(len(value.shape)) if (mask := self.mask((value, dim))) is not None}

    def splits(self, value: Value) -> bool:
        return any(self._find((value, dim)) in self._masks for dim in range(len(value.shape)))

    def local_shape(self, value: Value, rank: int) -> tuple[int, ...]:
        masks = self.masks(value)
        return tuple(int(masks[dim][rank].sum()) if dim in masks else size for dim, size in enumerate(value.shape))

    def local_sizes(self) -> dict[int, list[tuple[int, ...]]]:
        """For each full extent, the per-rank extents that some dimension of it has."""
        found: dict[int, dict[tuple[int, ...], None]] = defaultdict(dict)
        for mask in self._masks.values():
            found[mask.shape[1]][tuple(mask.sum(1).tolist())] = None
        # A count of one may pass by mere broadcasting, so it is tried last.
        return {extent: sorted(sizes, key=lambda each: each.count(1)) for extent, sizes in found.items()}

    def faults(self) -> Iterator[Unsafe]:
        for op, links in self.linked:
            split = [(value, dim) for value in (*op.inputs, *op.outputs) for dim in self.masks(value)]
            if not split:
                continue
            for left, right in links.regrouped:
                if self._involved(left + right) and not np.array_equal(self.flat(left), self.flat(right)):
                    yield Unsafe(SPLITS_A_HEAD, op)
            for dim in split:
                mask = self._held(dim)
                if not (mask.any(0).all() and mask.any(1).all()):
                    yield Unsafe("its parts cannot be sharded alike for every rank", op)
            if links.summed and self.mask(links.summed) is not None and self.splits(op.outputs[0]):
                yield Unsafe("a matmul would be split both by row and by column", op)
            allowed = {dim for group in links.same for dim in group} | set(_indirect(links))
            allowed |= {dim for dim, indices in links.picked if self._held(dim)[:, list(indices)].all()}
            if not allowed.issuperset(split):
                if op.name in ("scaled_dot_product_attention", "matmul", "bmm", "baddbmm"):
                    yield Unsafe(SPLITS_A_HEAD, op)
                yield Unsafe(f"`{op.name}` needs all of the dimension that would be split", op)

    def units(self, value: Value) -> tuple[int, ...]:
        return tuple(self._unit((value, dim)) if dim in self.masks(value) else 1 for dim in range(len(value.shape)))

    def _unit(self, dim: Dim) -> int:
        """The head width along a split dimension: what stays unsharded when it is unflattened."""
        mask, widths = self._held(dim), []
        seen, pending = {self._find(dim)}, [self._find(dim)]
        while pending:
            current = pending.pop()
            for links in self._touching[current]:
                for pair in links.regrouped:
                    for merged, spread in (pair, pair[::-1]):
                        if [self._find(part) for part in merged] == [current]:
                            last = max((at for at, part in enumerate(spread) if self._involved([part])), default=-1)
                            widths.append(math.prod(value.shape[at] for value, at in spread[last + 1 :]))
                for full, _, part in links.parts:
                    if self._find(full) == current and self._involved([part]) and self._find(part) not in seen:
                        seen.add(self._find(part))
                        pending.append(self._find(part))
        edges = np.flatnonzero((mask[:, 1:] != mask[:, :-1]).any(0)) + 1
        return math.gcd(max(widths, default=1), mask.shape[1], *edges.tolist())

    def _find(self, dim: Dim) -> Dim:
        leader = dim
        while (above := self._leader.get(leader, leader)) != leader:
            leader = above
        if leader != dim:
            self._leader[dim] = leader
        return leader

    def _held(self, dim: Dim) -> Mask:
        mask = self.mask(dim)
        return np.ones((self.ranks, dim[0].shape[dim[1]]), bool) if mask is None else mask

    def _involved(self, dims: Sequence[Dim]) -> bool:
        return any(self._find(dim) in self._masks for dim in dims)

    def flat(self, dims: Sequence[Dim]) -> Mask:
        return functools.reduce(
            lambda a, b: (a[:, :, None] & b[:, None, :]).reshape(self.ranks, -1), map(self._held, dims)
        )

    def _narrow(self, dim: Dim, mask: Mask) -> None:
        old = self._held(dim)
        if not np.array_equal(new := old & mask, old):
            self._masks[self._find(dim)] = new
            self._pending += self._touching[self._find(dim)]

    def _spread(self, links: Links) -> None:
        for left, right in links.regrouped:
            if self._involved(left + right):
                flat = self.flat(left) & self.flat(right)
                for side in (left, right):
                    shaped = flat.reshape(self.ranks, *(value.shape[at] for value, at in side))
                    for position, dim in enumerate(side, 1):
                        others = tuple(axis for axis in range(1, len(side) + 1) if axis != position)
                        self._narrow(dim, np.asarray(shaped.any(others)))
        for full, where, part in links.parts:
            if self._involved([full, part]):
                mask = self._held(full).copy()
                mask[:, where] &= self._held(part)
                self._narrow(full, mask)
                self._narrow(part, mask[:, where])


def _indirect(links: Links) -> list[Dim]:
    regrouped = [dim for left, right in links.regrouped for dim in (*left, *right)]
    return regrouped + [dim for full, _, part in links.parts for dim in (full, part)]


def partitions(width: int, ranks: int, extents: set[int], multiple: int = 1) -> list[Mask]:
    """Ways to shard a dimension, the most even first, in units whose counts the module's shapes suggest."""
    counts = sorted(count for count in extents | {width // multiple} if count > 1 and width % (count * multiple) == 0)
    found: dict[tuple[int, ...], None] = {}
    for units in (count for count in counts if count >= ranks):
        found[tuple(width // units * share for share in even_sizes(units, ranks))] = None
        # With fewer groups than ranks, each group's heads go to that group's ranks.
        for groups in (count for count in counts if count < ranks and units % count == 0):
            shares = [share for size in even_sizes(ranks, groups) for share in even_sizes(units // groups, size)]
            if all(shares):
                found[tuple(width // units * share for share in shares)] = None
    return [consecutive(sizes) for sizes in sorted(found, key=lambda sizes: (max(sizes), -min(sizes)))]


def chunked(width: int, ranks: int) -> Mask:
    """As `S(d)` shards it, unless that leaves a rank with nothing."""
    if width < ranks:
        raise Unsafe(f"it has fewer rows than there are ranks ({ranks})")
    sizes = chunk_sizes(width, ranks)
    return consecutive(sizes if all(sizes) else even_sizes(width, ranks))


def consecutive(sizes: Sequence[int]) -> Mask:
    return np.repeat(np.eye(len(sizes), dtype=bool), sizes, axis=1)
