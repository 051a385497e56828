"""Tells whether tensors in host memory have changed since they were last seen.

A version counter misses a write through `.data`. So a storage is marked copy-on-write with no second owner: the first
operator that asks to write to it takes the mark off, and copies nothing.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from codegen.runtime.parallel.experts.parts import parts_of

_versions = WeakIdKeyDictionary()  # by storage
_exported = WeakIdKeyDictionary()
_numbers = itertools.count()


def is_private(tensor: Tensor) -> bool:
    """Whether only this process's torch can write to it. Memory that NumPy or a file shares cannot be resized."""
    if not tensor.is_cpu or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared() and storage not in _exported


def export(original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """By DLPack, after which another library can write unseen."""
    capsule = original(tensor, *args, **kwargs)
    if is_private(tensor):
        _exported[tensor.untyped_storage()] = True
    return capsule


def resize(original: Callable[..., Any], storage: torch.UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
    """torch loses track of the mark when it resizes a storage, and then fails at the next write."""
    if storage in _versions:
        storage.data_ptr()
    return original(storage, *args, **kwargs)


@contextlib.contextmanager
def reading(tensors: Sequence[Tensor]) -> Iterator[Hashable | None]:
    """Yields a version, which stays equal for as long as the tensors do, or None where that cannot be told.

    The mark is off inside, since some kernels ask for write access to what they only read.
    """
    parts = parts_of(tensors)
    if not all(map(is_private, parts)):
        yield None
        return
    forms = ((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in (*tensors, *parts))
    version = *map(_version, parts), *forms
    for part in parts:
        part.untyped_storage().data_ptr()
    try:
        yield version
    finally:
        for part in parts:
            # Memory from another allocator takes no mark, and so has a new version each time.
            with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
                torch._lazy_clone(part.detach())


def _version(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    if storage not in _versions or not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        _versions[storage] = next(_numbers)
    version: int = _versions[storage]
    return version
