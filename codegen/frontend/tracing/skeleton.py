"""A copy of a model that can run on the CPU at any size, because its large weights take no memory."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from codegen.harness.weights import PERIOD, noise, noise_pool

_BORROWED = 48


class Measured(nn.Parameter):
    """Tells a tracer when its size is read, which no operator shows."""

    on_measure: Callable[[], None] | None = None

    def _measure(self) -> Any:
        if self.on_measure:
            self.on_measure()
        return super()

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._measure().shape

    def size(self, *args: Any, **kwargs: Any) -> Any:
        return self._measure().size(*args, **kwargs)

    def numel(self) -> Any:
        return self._measure().numel()


def skeleton(model: nn.Module) -> nn.Module:
    """Call this in inference mode."""
    memo: dict[int, Any] = {}
    for number, parameter in enumerate(model.parameters()):
        shape = tuple(parameter.shape)
        data = hollow(shape) if _is_matrix(shape) else noise(shape, number)
        memo[id(parameter)] = Measured(data if parameter.is_floating_point() else real(parameter), False)
    return copy_with(model, real, memo)


def is_hollow(tensor: Tensor) -> bool:
    return _is_matrix(tuple(tensor.shape)) and not any(tensor.stride())


def hollow(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.ones((), dtype=dtype, device="cpu").as_strided(shape, [0] * len(shape))


def borrowed(like: Tensor) -> Tensor:
    """A tensor laid out as `like` that costs nothing, for where numbers do not matter. Never write to it."""
    count = max(1, like.untyped_storage().nbytes() // like.element_size())
    if count < _BORROWED * PERIOD:
        memory = noise_pool(like.dtype, _BORROWED)
    else:  # numpy gets its zeros from the system, which spends nothing on pages that are never read
        memory = torch.from_numpy(np.zeros(count * like.element_size(), np.uint8)).view(like.dtype)
    return memory.as_strided(like.shape, like.stride())


def is_borrowed(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() >= _BORROWED * PERIOD * tensor.element_size()


class _Replace(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._change(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_with(value: Any, change: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None) -> Any:
    """A deep copy in which each tensor, wherever it hides, is replaced."""
    with _Replace(change):
        return copy.deepcopy(value, memo)


def hidden_tensors(value: Any, memo: dict[int, Any]) -> list[Tensor]:
    """In the order in which `copy_with` meets them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor.detach()  # a copy remembers only what it replaced

    copy_with(value, note, memo)
    return found


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and sorted(shape)[-2] > 16 and math.prod(shape) > 2**14


def real(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)
    if tensor.is_floating_point():
        return noise(tuple(tensor.shape), 0).abs() + 0.5
    return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype, device="cpu")
