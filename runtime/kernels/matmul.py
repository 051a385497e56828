"""The one way to give a linear layer another matmul."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

# Called as `torch.nn.functional.linear` is.
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Linear(nn.Linear):
    matmul: Matmul

    def forward(self, input: Tensor) -> Tensor:
        return (functional.linear if is_compiling() else self.matmul)(input, self.weight, self.bias)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The one that autocast would give it for a linear layer."""
    casts = torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if casts else tensor.dtype


def as_operand(tensor: Tensor) -> Tensor:
    return tensor.to(matmul_dtype(tensor))


def can_swap_matmul(layer: nn.Module) -> bool:
    """Whether it is torch's own layer, or a generated subclass of that, and nothing has replaced its forward."""
    cls = type(layer)
    generated = cls.__bases__ == (nn.Linear,) and cls.__module__.startswith("codegen_generated")
    return (cls is nn.Linear or generated) and "forward" not in vars(layer)


def swap_matmul(layer: nn.Module, matmul: Matmul) -> Callable[[], None]:
    """Returns what undoes it."""
    cls: Any = type(layer)
    vars(layer)["matmul"] = matmul
    layer.__class__ = Linear if cls is nn.Linear else _beneath(cls)

    def restore() -> None:
        layer.__class__ = cls
        del vars(layer)["matmul"]

    return restore


@functools.cache
def _beneath(generated: type) -> type:
    """The generated forward's `super()` then reaches ours."""
    return type(generated.__name__, (generated, Linear), {"__module__": generated.__module__})
