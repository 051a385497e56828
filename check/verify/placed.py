"""How far the ranks' pieces of a tensor lie from the whole one, given their placements."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from codegen.harness.comparison import magnitude, relative_error
from codegen.plan.errors import PlanError
from codegen.plan.placement import Partial, Placement, Shard, Sharded
from codegen.runtime.sharding.split import Split


def placed_error(
    parts: Sequence[Tensor | None], want: Tensor, layout: Sequence[tuple[Placement, int]], floor: float = 0.0
) -> float:
    """`parts` are in rank order, and `layout` has each axis's placement and size. Infinite if they cannot fit."""
    present = [part for part in parts if part is not None]
    if len(present) < len(parts):
        return math.inf
    try:
        pairs = list(_pairs(present, want, layout))
    except (PlanError, IndexError, RuntimeError):
        return math.inf
    return max(relative_error(got, piece, max(floor, magnitude(want))) for got, piece in pairs)


def _pairs(
    parts: Sequence[Tensor], want: Tensor, layout: Sequence[tuple[Placement, int]]
) -> Iterator[tuple[Tensor, Tensor]]:
    if not layout:
        yield parts[0], want
        return
    (placement, ranks), *inner = layout
    count = len(parts) // ranks
    groups = [parts[rank * count : (rank + 1) * count] for rank in range(ranks)]
    if isinstance(placement, Partial):
        yield from _pairs([torch.stack(terms).sum(0) for terms in zip(*groups, strict=True)], want, inner)
        return
    pieces: Sequence[Tensor] = [want] * ranks
    if isinstance(placement, Sharded):
        extent, widths = want.shape[placement.dim], [group[0].shape[placement.dim] for group in groups]
        if isinstance(placement, Shard) and sum(widths) == extent:
            pieces = want.split(widths, placement.dim)  # activations follow their weights' uneven cuts
        else:
            cut = Split.of(placement, placement.dim % want.dim(), extent, ranks)
            pieces = [cut.shard(want, rank) for rank in range(ranks)]
    for group, piece in zip(groups, pieces, strict=True):
        yield from _pairs(group, piece, inner)
