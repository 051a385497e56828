"""Attention over some of the keys, as a maximum m, a sum l and an output O that is not yet divided by l.

Where there is no key, m is the lowest finite number and l and O are zero. So no difference of infinities arises.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Partial(NamedTuple):
    """`packed` is the memory of the other three, which is how they travel."""

    packed: Tensor
    m: Tensor
    l: Tensor  # noqa: E741
    o: Tensor

    @classmethod
    def over(cls, packed: Tensor, rows: int) -> "Partial":
        return cls(packed, *(part.view(rows, -1) for part in packed.split([rows, rows, len(packed) - 2 * rows])))

    def clear(self) -> None:
        self.packed.zero_()
        self.m.fill_(torch.finfo(self.m.dtype).min)


def merge(result: Partial, sources: Sequence[Partial], weight: Tensor) -> None:
    """`result` is none of the two or more `sources`. `weight` is room for a number in each row."""
    first, second, *others = sources
    torch.maximum(first.m, second.m, out=result.m)
    for source in others:
        torch.maximum(result.m, source.m, out=result.m)
    torch.sub(first.m, result.m, out=weight).exp_()
    torch.mul(first.l, weight, out=result.l)
    torch.mul(first.o, weight, out=result.o)
    for source in (second, *others):
        torch.sub(source.m, result.m, out=weight).exp_()
        result.l.addcmul_(source.l, weight)
        result.o.addcmul_(source.o, weight)


def normalise(output: Tensor, source: Partial, weight: Tensor) -> None:
    """l is at least 1 wherever a key counts. A row that sees none gives zeros, as torch's own attention does."""
    torch.div(source.o, torch.clamp(source.l, min=1, out=weight), out=output)
