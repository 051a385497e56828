"""Which tokens each rank holds, and the moves between a whole sequence and its `Z` shards."""

import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Span, Spans, Zigzag, length
from codegen.runtime.collectives.differentiable import Collectives, checked_dim, paired


@attrs.frozen
class Deal:
    """A sequence of some length, dealt to the ranks. If it is too `short` to cut, each holds all of it."""

    length: int
    spans: tuple[Spans, ...]
    sizes: tuple[int, ...]
    short: bool

    def take(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        return torch.cat([whole.narrow(dim, start, stop - start) for start, stop in self.spans[rank]], dim)

    def in_order(self, by_rank: Tensor, dim: int) -> Tensor:
        spans = [span for own in self.spans for span in own]
        parts = dict(zip(spans, by_rank.split([stop - start for start, stop in spans], dim), strict=True))
        return torch.cat([parts[span] for span in sorted(spans)], dim)

    def by_rank(self, whole: Tensor, dim: int) -> Tensor:
        parts = dict(zip(self._rising, whole.split([stop - start for start, stop in self._rising], dim), strict=True))
        return torch.cat([parts[span] for own in self.spans for span in own], dim)

    @property
    def _rising(self) -> list[Span]:
        return sorted(span for own in self.spans for span in own)


@functools.lru_cache(maxsize=256)
def deal(extent: int, ranks: int) -> Deal:
    spans = Zigzag(0).spans(extent, ranks)
    sizes = tuple(map(length, spans))
    return Deal(extent, spans, sizes, sizes[0] == extent)


@attrs.define
class Pass:
    """What holds for the forward that is running. A model's boundaries share one."""

    deal: Deal | None = None
    training: bool = False
    has_past: bool = False
    reports_attentions: bool = False
    reported_with_grad: bool = False  # the same, of the last forward that a backward may recompute


class Tokens:
    """One boundary's moves. Of a short sequence's gradient, each rank holds a share."""

    def __init__(self, collectives: Collectives, current: Pass) -> None:
        self.collectives, self.current = collectives, current

    def deal_of(self, shard: Tensor, dim: int) -> Deal:
        on_axis, dealt = self.collectives, self.current.deal
        if dealt is None or recomputing():  # other forwards may have run since this one
            return _deal_with(on_axis.exchange_sizes(shard, dim))
        if shard.shape[dim] != dealt.sizes[on_axis.rank]:
            raise RuntimeError(
                f"{on_axis.wire.boundary}: got {shard.shape[dim]} tokens where this rank holds "
                f"{dealt.sizes[on_axis.rank]} of {dealt.length}; under context parallelism, call the whole model"
            )
        return dealt

    def are_copies(self, dealt: Deal) -> bool:
        """Whether the ranks hold the same tensors, and want no gradient of them."""
        return dealt.short and not (torch.is_grad_enabled() or self.current.training)

    def shard(self, whole: Tensor, dim: int) -> Tensor:
        """R -> Z(dim). Backward: all_gather."""
        on_axis = self.collectives
        dim = checked_dim(whole, dim, on_axis.wire.boundary)
        dealt = deal(whole.shape[dim], on_axis.size)
        if dealt.short:
            return on_axis.sum_grad(whole)
        return paired(whole, lambda it: dealt.take(it, dim, on_axis.rank), lambda it: self.join(it, dim, dealt))

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """Z(dim) -> R. Backward: this rank's tokens."""
        dim = checked_dim(shard, dim, self.collectives.wire.boundary)
        return self.join(shard, dim, self.deal_of(shard, dim))

    def join(self, shard: Tensor, dim: int, dealt: Deal, sum_grad: bool = False) -> Tensor:
        on_axis = self.collectives
        if not dealt.short:
            gathered = on_axis.gather(shard, dim, dealt.sizes, sum_grad)
            return paired(gathered, lambda it: dealt.in_order(it, dim), lambda it: dealt.by_rank(it, dim))
        if self.are_copies(dealt):
            return shard
        # Dropout makes the copies differ, so the first rank's counts.
        sizes = [dealt.length] + [0] * (on_axis.size - 1)
        return on_axis.gather(shard.narrow(dim, 0, sizes[on_axis.rank]), dim, sizes)


def tokens_of(collectives: Collectives) -> Tokens:
    tokens: Tokens = vars(collectives)["tokens"]
    return tokens


def attach_tokens(collectives: Collectives, current: Pass) -> Tokens:
    tokens = vars(collectives)["tokens"] = Tokens(collectives, current)
    return tokens


def recomputing() -> bool:
    """Whether this forward code runs inside a backward pass, as under activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


def _deal_with(sizes: Sequence[int]) -> Deal:
    copies = deal(sizes[0], len(sizes))
    dealt = copies if copies.sizes == tuple(sizes) else deal(sum(sizes), len(sizes))
    if dealt.sizes != tuple(sizes):
        raise RuntimeError(f"pieces of {list(sizes)} tokens are no Z shards; pass the same batch on every cp rank")
    return dealt
