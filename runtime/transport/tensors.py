"""The local half of a collective, which all transports share: shapes and sums."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

# torch cannot add these, but two's complement addition gives the same bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def resized(shape: Sequence[int], dim: int, extent: int) -> tuple[int, ...]:
    return (*shape[:dim], extent, *shape[dim + 1 :])


def even_sizes(total: int, count: int) -> list[int]:
    share, extra = divmod(total, count)
    return [share + (at < extra) for at in range(count)]


def full_bytes(collective: str, tensor: Tensor, dim: Any = 0, sizes: Sequence[int] = ()) -> int:
    """The size by which an algorithm is chosen. It is the same on all ranks, however uneven their shards are."""
    shape = resized(tensor.shape, dim, sum(sizes)) if collective == "all_gather" else tensor.shape
    return prod(shape) * tensor.itemsize


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself, if its memory holds just its values, in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def is_one_add(dtype: torch.dtype, count: int) -> bool:
    """Whether `torch.add` equals `ordered_sum`. For half precision it too adds in fp32 and rounds once."""
    native = dtype in (torch.float16, torch.bfloat16) or (accumulator(dtype) == dtype and dtype not in _SIGNED)
    return count == 2 and native


def ordered_sum(parts: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """Add from left to right, so that every rank gets the same bits, and in no less than fp32."""
    dtype = parts[0].dtype
    if out is None:
        out = parts[0].new_empty(parts[0].shape)
    if len(parts) == 1:
        out.copy_(parts[0])
    elif dtype in _SIGNED:
        ordered_sum([part.view(_SIGNED[dtype]) for part in parts], out.view(_SIGNED[dtype]))
    elif (upcast := accumulator(dtype)) == dtype or is_one_add(dtype, len(parts)):
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out.add_(part)
    else:
        total = parts[0].to(upcast)
        for part in parts[1:]:
            total.add_(part.to(upcast))
        out.copy_(total)
    return out
