"""Which tokens each rank holds, and the moves between a full sequence and its `Z` shards."""

import operator
from collections.abc import Sequence
from typing import ClassVar

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Zigzag, merged
from codegen.runtime.collectives.differentiable import Collectives, checked_dim, paired
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint, recomputing
from codegen.runtime.sharding.split import Split

_ZIGZAG = Zigzag(0)


def zigzag(length: int, ranks: int) -> Split:
    """If the sequence is too short to shard, the ranks hold copies of it. A compiled graph is for one length."""
    length = operator.index(length)
    return Split(0, length, _ZIGZAG.spans(length, ranks))


def part_split(lengths: tuple[int, ...], part: int, ranks: int) -> Split:
    """Each rank's tokens of the joined sequence that lie in this part. It may have none."""
    offset, extent = sum(lengths[:part]), lengths[part]
    spans = zigzag(sum(lengths), ranks).spans
    clipped = (merged((max(a - offset, 0), min(b - offset, extent)) for a, b in own) for own in spans)
    return Split(0, extent, tuple(clipped))


@attrs.define
class Pass:
    """What holds for the forward that is running. A model's boundaries share one."""

    CARRIED: ClassVar = ("split", "lengths")

    split: Split | None = None
    lengths: tuple[int, ...] = ()  # of the parts, where the layers join several tensors into the sequence
    training: bool = False
    has_past: bool = False
    reports_attentions: bool = False
    reported_with_grad: bool = False  # the same, of the last forward that a backward may recompute


class Tokens:
    """One boundary's moves. Of a short sequence's gradient, each rank holds a share."""

    def __init__(self, collectives: Collectives, current: Pass) -> None:
        self.collectives, self.current = collectives, current

    def split_of(self, shard: Tensor, dim: int, part: int | None = None) -> Split:
        on_axis, split = self.collectives, self.current.split if part is None else self.of_part(part)
        if split is None or (recomputing() and part is None):  # other forwards may have run since this one
            return _split_with(self._sizes(shard, dim))
        if shard.shape[dim] != split.sizes[on_axis.rank] or (recomputing() and self._sizes(shard, dim) != split.sizes):
            raise RuntimeError(
                f"{on_axis.boundary}: got {shard.shape[dim]} tokens where this rank holds "
                f"{split.sizes[on_axis.rank]} of {split.extent}; under context parallelism, call the model itself"
            )
        return split

    def of_part(self, part: int) -> Split:
        return part_split(self.current.lengths, part, self.collectives.size)

    def lengths_of(self, shards: Sequence[tuple[Tensor, int]]) -> tuple[int, ...]:
        """From a shard of each part, and its dimension of tokens."""
        sizes = [self._sizes(shard, dim) for shard, dim in shards]
        has_copies = _split_with([sum(held) for held in zip(*sizes, strict=True)]).has_copies
        return tuple(each[0] if has_copies else sum(each) for each in sizes)

    def _sizes(self, shard: Tensor, dim: int) -> list[int]:
        with outside_selective_checkpoint():
            return self.collectives.exchange_sizes(shard, dim)

    def are_copies(self, split: Split) -> bool:
        """Whether the ranks hold the same tensors, and want no gradient of them."""
        return split.has_copies and not (torch.is_grad_enabled() or self.current.training)

    def shard(self, full: Tensor, dim: int, part: int | None = None) -> Tensor:
        """R -> Z(dim). Backward: all_gather."""
        on_axis = self.collectives
        dim = checked_dim(full, dim, on_axis.boundary)
        split = zigzag(full.shape[dim], on_axis.size) if part is None else self.of_part(part)
        if full.shape[dim] not in (1, split.extent):
            raise RuntimeError(f"{on_axis.boundary}: got {full.shape[dim]} tokens for a part of {split.extent}")
        if split.has_copies or full.shape[dim] != split.extent:
            return on_axis.sum_grad(full)
        return paired(full, lambda it: split.along(dim).shard(it, on_axis.rank), lambda it: self.join(it, dim, split))

    def gather(self, shard: Tensor, dim: int, part: int | None = None) -> Tensor:
        """Z(dim) -> R. Backward: this rank's tokens."""
        dim = checked_dim(shard, dim, self.collectives.boundary)
        return self.join(shard, dim, self.split_of(shard, dim, part))

    def join(self, shard: Tensor, dim: int, split: Split, sum_grad: bool = False) -> Tensor:
        on_axis = self.collectives
        if not split.has_copies:
            return on_axis.gather_split(shard, split.along(dim), sum_grad)
        if self.are_copies(split):
            return shard
        # Dropout makes the copies differ, so the first rank's counts.
        sizes = [split.extent] + [0] * (on_axis.size - 1)
        return on_axis.gather(shard.narrow(dim, 0, sizes[on_axis.rank]), dim, sizes)


def _split_with(sizes: Sequence[int]) -> Split:
    copies = zigzag(sizes[0], len(sizes))
    split = copies if copies.sizes == list(sizes) else zigzag(sum(sizes), len(sizes))
    if split.sizes != list(sizes):
        raise RuntimeError(f"shards of {list(sizes)} tokens are no Z shards; pass the same batch on every cp rank")
    return split
