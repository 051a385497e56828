"""Lets meta tensors take a device's kernels and tiles, so that a step without numbers shows that device's memory."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor

_device_type = ContextVar[str | None]("device_type", default=None)


@contextlib.contextmanager
def meta_acting_as(device_type: str) -> Iterator[None]:
    token = _device_type.set(device_type)
    try:
        yield
    finally:
        _device_type.reset(token)


def acts_as(tensor: Tensor) -> str | None:
    """The type of device that a meta tensor stands for just now."""
    return _device_type.get() if tensor.is_meta else None
