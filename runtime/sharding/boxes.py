"""Rectangular parts of a tensor: one range of indices for each dimension."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

Box = tuple[range, ...]
# The most that a load or a save moves at a time.
BLOCK_BYTES = 2**22


def everything(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(first: Box, second: Box) -> Box | None:
    shared = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return shared if all(shared) else None


def view(tensor: Tensor, box: Box, within: Box | None = None) -> Tensor:
    """The part `box` of a tensor that holds the part `within`, or else everything."""
    for dim, span in enumerate(box):
        tensor = tensor.narrow(dim, span.start - (within[dim].start if within else 0), len(span))
    return tensor


def blocks(box: Box, shape: Sequence[int], item_bytes: int, dim: int = 0) -> Iterator[Box]:
    """`box` in row-major order, in parts that each lie within BLOCK_BYTES of a contiguous tensor of this shape."""
    if not all(box):
        return
    if dim == len(box):
        yield box
        return
    rows = BLOCK_BYTES // (item_bytes * math.prod(shape[dim + 1 :]))
    for start in box[dim][:: rows or 1]:
        part = (*box[:dim], range(start, min(start + (rows or 1), box[dim].stop)), *box[dim + 1 :])
        yield from [part] if rows else blocks(part, shape, item_bytes, dim + 1)
