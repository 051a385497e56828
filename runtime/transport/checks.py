"""Every transport refuses the same arguments, before anything is sent. `size` is that of the process group."""

from collections.abc import Mapping, Sequence

from torch import Tensor


def require_cpu(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise ValueError(f"this transport was opened for CPU tensors, but got one on {tensor.device}")


def shards(shape: Sequence[int], dim: int, sizes: Sequence[int], size: int, rank: int | None) -> None:
    """`shape` must be that of `rank`'s shard, or with None that of the full tensor."""
    fits = len(sizes) == size and min(sizes) >= 0 and 0 <= dim < len(shape)
    if not fits or shape[dim] != (sum(sizes) if rank is None else sizes[rank]):
        raise ValueError(f"shape {list(shape)} does not fit sizes {list(sizes)} along dim {dim} on {size} ranks")


def counts(shape: Sequence[int], counts: Sequence[Sequence[int]], size: int, rank: int) -> None:
    square = len(counts) == size and all(len(row) == size and min(row) >= 0 for row in counts)
    if not square or not shape or shape[0] != sum(counts[rank]):
        raise ValueError(f"shape {list(shape)} does not fit counts {counts} on rank {rank} of {size}")


def root(root: int, size: int) -> None:
    if not 0 <= root < size:
        raise ValueError(f"a group of {size} has no rank {root}")


def messages(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], size: int, rank: int) -> None:
    for peer in (*sends, *receives):
        if peer == rank or not 0 <= peer < size:
            raise ValueError(f"rank {rank} of {size} has no peer {peer}")
    for peer, tensor in receives.items():
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            raise ValueError(f"the tensor that receives from rank {peer} must be contiguous")
