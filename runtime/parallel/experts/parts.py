"""The plain tensors that hold a tensor's memory."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def parts_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """A subclass, such as a quantized weight, gives its codes and scales. Any other tensor is its own part."""
    parts = []
    for tensor in tensors:
        wrapper: Any = tensor
        if is_traceable_wrapper_subclass(tensor):
            parts += parts_of(getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0])
        else:
            parts.append(tensor)
    return parts
