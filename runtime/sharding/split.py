"""Which indices of a dimension each rank holds, and moving between those pieces and the whole."""

import functools

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Sharded, Spans, length, merged
from codegen.runtime.collectives.differentiable import Collectives


@attrs.frozen(cache_hash=True)
class Pieces:
    dim: int
    extent: int
    spans: tuple[Spans, ...]

    @classmethod
    def of(cls, placement: Sharded, dim: int, extent: int, ranks: int) -> "Pieces":
        return _pieces(placement, dim, extent, ranks)

    @property
    def sizes(self) -> list[int]:
        return [length(spans) for spans in self.spans]

    def indices(self, rank: int) -> Tensor:
        runs = [torch.arange(start, stop, device="cpu") for start, stop in self.spans[rank]]
        return torch.cat(runs) if runs else torch.zeros(0, dtype=torch.long, device="cpu")

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """This rank's piece: a view where it is one range."""
        if len(self.spans[rank]) == 1:
            start, stop = self.spans[rank][0]
            return whole.narrow(self.dim, start, stop - start)
        return whole.index_select(self.dim, self.indices(rank).to(whole.device))

    def join(self, piece: Tensor, collectives: Collectives) -> Tensor:
        """The whole tensor. Of several copies the first counts, and gets the gradient."""
        gathered = collectives.gather(piece, self.dim, self.sizes)
        position = _positions(self)
        return gathered if position is None else gathered.index_select(self.dim, position.to(piece.device))

    def copies(self, rank: int) -> tuple[int, Tensor, Tensor]:
        """How many indices several ranks hold, and where this rank's lie among those and in its own piece."""
        everything = torch.cat([self.indices(holder) for holder in range(len(self.spans))])
        copied = torch.bincount(everything, minlength=self.extent) > 1
        mine = self.indices(rank)
        local = copied[mine].nonzero().flatten()
        return int(copied.sum()), (copied.cumsum(0) - 1)[mine[local]], local


# Outermost axis first.
Cuts = tuple[tuple[Pieces, Collectives], ...]


@functools.lru_cache(maxsize=1024)
def _pieces(placement: Sharded, dim: int, extent: int, ranks: int) -> Pieces:
    return Pieces(dim, extent, tuple(map(merged, placement.spans(extent, ranks))))


@functools.lru_cache(maxsize=256)
def _positions(pieces: Pieces) -> Tensor | None:
    """Where each index of the whole lies in the pieces put end to end, unless that is the whole already."""
    with torch.inference_mode(False):
        order = torch.cat([pieces.indices(rank) for rank in range(len(pieces.spans))])
        places = torch.arange(len(order), device="cpu")
        if torch.equal(order, places):
            return None
        return places.new_zeros(pieces.extent).scatter_reduce(0, order, places, "amin", include_self=False)
