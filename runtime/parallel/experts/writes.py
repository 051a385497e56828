"""Tells whether tensors in host memory have changed since they were last seen.

A version counter misses a write through `.data`. So a storage is marked copy-on-write with no second owner: the first
operator that asks to write to it takes the mark off, and copies nothing.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

_versions = WeakIdKeyDictionary()  # by storage
_numbers = itertools.count()


def is_private(tensor: Tensor) -> bool:
    """Whether only this process's torch can write to it. Memory that NumPy or a file shares cannot be resized."""
    if not tensor.is_cpu or is_traceable_wrapper_subclass(tensor):
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()


@contextlib.contextmanager
def reading(tensors: Sequence[Tensor]) -> Iterator[Hashable | None]:
    """Yields a version, which stays equal for as long as the tensors do, or None where that cannot be told.

    The mark is off inside, since some kernels ask for write access to what they only read.
    """
    if not all(map(is_private, tensors)):
        yield None
        return
    version = tuple(map(_version, tensors))
    for tensor in tensors:
        tensor.untyped_storage().data_ptr()
    try:
        yield version
    finally:
        for tensor in tensors:
            # Memory from another allocator takes no mark, and so has a new version each time.
            with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
                torch._lazy_clone(tensor.detach())


def _version(tensor: Tensor) -> Hashable:
    storage = tensor.untyped_storage()
    if storage not in _versions or not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        _versions[storage] = next(_numbers)
    return _versions[storage], tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
