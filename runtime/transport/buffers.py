"""Memory for large results. The allocator returns it to the kernel, and faulting it in costs more than filling it."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, UntypedStorage

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None)


def large_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Asks for huge pages."""
    result = like.new_empty(shape)
    if result.nbytes >= 2 * _HUGE_PAGE and result.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -result.data_ptr() % _HUGE_PAGE
        length = (result.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return result


class Recycler:
    """For a result that every step makes anew: keeps its memory, and reuses it once nothing refers to it."""

    SIZES = range(4 << 20, 64 << 20)  # the allocator keeps smaller blocks itself, and larger ones cost too much

    def __init__(self) -> None:
        self._kept: UntypedStorage | None = None
        self._lock = threading.Lock()

    def empty(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        nbytes = prod(shape) * like.itemsize
        if nbytes not in self.SIZES or not like.is_cpu:
            return large_empty(like, shape)
        with self._lock:
            kept = self._kept
            if kept is None or not nbytes <= kept.nbytes() <= 2 * nbytes or _in_use(kept):
                kept = self._kept = None  # freed first
                kept = self._kept = large_empty(like, shape).untyped_storage()
            # A slice is a storage of its own that holds its parent, so every way to keep the result is counted.
            return like.new_empty(0).set_(kept[:nbytes]).resize_(shape)


def _in_use(storage: UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) > 1


_logits = Recycler()


def gathered_empty(like: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Only the logits are worth keeping memory for. Their gather concatenates along the last of three dimensions."""
    return _logits.empty(like, shape) if dim == len(shape) - 1 >= 2 else large_empty(like, shape)
