"""Which tokens each rank holds, and the moves between a full sequence and its `Z` shards."""

import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Zigzag
from codegen.runtime.collectives.differentiable import Collectives, checked_dim, paired
from codegen.runtime.sharding.split import Split


@functools.lru_cache(maxsize=256)
def zigzag(length: int, ranks: int) -> Split:
    """If the sequence is too short to shard, the ranks hold copies of it."""
    return Split(0, length, Zigzag(0).spans(length, ranks))


@attrs.define
class Pass:
    """What holds for the forward that is running. A model's boundaries share one."""

    split: Split | None = None
    training: bool = False
    has_past: bool = False
    reports_attentions: bool = False
    reported_with_grad: bool = False  # the same, of the last forward that a backward may recompute


class Tokens:
    """One boundary's moves. Of a short sequence's gradient, each rank holds a share."""

    def __init__(self, collectives: Collectives, current: Pass) -> None:
        self.collectives, self.current = collectives, current

    def split_of(self, shard: Tensor, dim: int) -> Split:
        on_axis, split = self.collectives, self.current.split
        if split is None or recomputing():  # other forwards may have run since this one
            return _split_with(on_axis.exchange_sizes(shard, dim))
        if shard.shape[dim] != split.sizes[on_axis.rank]:
            raise RuntimeError(
                f"{on_axis.boundary}: got {shard.shape[dim]} tokens where this rank holds "
                f"{split.sizes[on_axis.rank]} of {split.extent}; under context parallelism, call the model itself"
            )
        return split

    def are_copies(self, split: Split) -> bool:
        """Whether the ranks hold the same tensors, and want no gradient of them."""
        return split.has_copies and not (torch.is_grad_enabled() or self.current.training)

    def shard(self, full: Tensor, dim: int) -> Tensor:
        """R -> Z(dim). Backward: all_gather."""
        on_axis = self.collectives
        dim = checked_dim(full, dim, on_axis.boundary)
        split = zigzag(full.shape[dim], on_axis.size)
        if split.has_copies:
            return on_axis.sum_grad(full)
        return paired(full, lambda it: split.along(dim).shard(it, on_axis.rank), lambda it: self.join(it, dim, split))

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """Z(dim) -> R. Backward: this rank's tokens."""
        dim = checked_dim(shard, dim, self.collectives.boundary)
        return self.join(shard, dim, self.split_of(shard, dim))

    def join(self, shard: Tensor, dim: int, split: Split, sum_grad: bool = False) -> Tensor:
        on_axis = self.collectives
        if not split.has_copies:
            return on_axis.gather_split(shard, split.along(dim), sum_grad)
        if self.are_copies(split):
            return shard
        # Dropout makes the copies differ, so the first rank's counts.
        sizes = [split.extent] + [0] * (on_axis.size - 1)
        return on_axis.gather(shard.narrow(dim, 0, sizes[on_axis.rank]), dim, sizes)


def recomputing() -> bool:
    """Whether this forward code runs inside a backward pass, as under activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


def _split_with(sizes: Sequence[int]) -> Split:
    copies = zigzag(sizes[0], len(sizes))
    split = copies if copies.sizes == list(sizes) else zigzag(sum(sizes), len(sizes))
    if split.sizes != list(sizes):
        raise RuntimeError(f"shards of {list(sizes)} tokens are no Z shards; pass the same batch on every cp rank")
    return split
