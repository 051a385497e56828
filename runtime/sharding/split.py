"""How one axis divides one dimension. A `ShardSpec` is made of these, and a sharded activation has just one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from codegen.plan.placement import Sharded, Span, Spans, length, merged


class Split(NamedTuple):
    """`spans[r]` are the ranges that rank r holds. Ranks may hold copies of a range, or nothing.

    It is a plain tuple, and uses only `narrow`, `split` and `cat`, so that autograd and torch.compile follow it.
    """

    dim: int
    extent: int
    spans: tuple[Spans, ...]

    @staticmethod
    def of(placement: Sharded, dim: int, extent: int, ranks: int) -> "Split":
        return Split(dim, extent, tuple(map(merged, placement.spans(extent, ranks))))

    def along(self, dim: int) -> "Split":
        return Split(dim, self.extent, self.spans)

    @property
    def sizes(self) -> list[int]:
        return [length(spans) for spans in self.spans]

    @property
    def has_copies(self) -> bool:
        return sum(self.sizes) > self.extent

    def indices(self, rank: int) -> Tensor:
        return select(torch.arange(self.extent, device="cpu"), 0, self.spans[rank])

    def shard(self, full: Tensor, rank: int) -> Tensor:
        """A new contiguous tensor."""
        shard = select(full, self.dim, self.spans[rank])
        return shard.contiguous() if len(self.spans[rank]) > 1 else shard.clone(memory_format=torch.contiguous_format)

    def assemble(self, shards: Tensor) -> Tensor:
        """The full tensor, from all ranks' shards end to end. Of several copies one counts, and gets the gradient."""
        spans = [span for own in self.spans for span in own]
        if all(start == reached for (start, _), (_, reached) in zip(spans, [(0, 0), *spans], strict=False)):
            return shards
        parts, kept, reached = shards.split([stop - start for start, stop in spans], self.dim), [], 0
        for start, at, stop in sorted([(start, at, stop) for at, (start, stop) in enumerate(spans)]):
            if stop > reached:
                kept.append(parts[at].narrow(self.dim, reached - start, stop - reached))
                reached = stop
        return torch.cat(kept, self.dim)

    def in_rank_order(self, full: Tensor) -> Tensor:
        """All ranks' shards end to end, for a split without copies."""
        rising = sorted(span for own in self.spans for span in own)
        parts = dict(zip(rising, full.split([stop - start for start, stop in rising], self.dim), strict=True))
        return torch.cat([parts[span] for own in self.spans for span in own], self.dim)

    def copies(self, rank: int) -> tuple[int, Tensor, Tensor]:
        """How many indices several ranks hold, and where this rank's lie among those and in its own shard."""
        everything = torch.cat([self.indices(holder) for holder in range(len(self.spans))])
        copied = torch.bincount(everything, minlength=self.extent) > 1
        mine = self.indices(rank)
        local = copied[mine].nonzero().flatten()
        return int(copied.sum()), (copied.cumsum(0) - 1)[mine[local]], local


def select(tensor: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
    """These ranges of a dimension: a view, where there is at most one."""
    parts = [tensor.narrow(dim, start, stop - start) for start, stop in spans or [(0, 0)]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
