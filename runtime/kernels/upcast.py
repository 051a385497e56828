"""Half-precision matmuls on a CPU that has no instructions for them.

torch then multiplies matrices as rows of dot products, several times slower than upcasting a tile and calling BLAS.
Both ways add in fp32 and round once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from codegen.runtime.kernels import quantized
from codegen.runtime.kernels.matmul import can_swap_matmul, swap_matmul

_FEWEST_ROWS = 6  # below this, upcasting the weights costs more than it saves
_TILE = 1 << 20  # elements of a weight that are held in fp32 at a time


def upcast_matmuls(model: nn.Module) -> None:
    for layer in filter(can_swap_matmul, model.modules()):
        if _is_emulated(layer.weight.dtype):
            swap_matmul(layer, upcast_linear)


def linear_for(weight: Tensor) -> Callable[..., Tensor]:
    return upcast_linear if weight.is_cpu and _is_emulated(weight.dtype) else functional.linear


def upcast_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = (_UpcastLinear.apply if _pays(input, weight, bias) else quantized.linear)(input, weight, bias)
    return output


def _is_emulated(dtype: Any) -> bool:
    if dtype == torch.bfloat16:
        return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return False


def _pays(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False for all unusual calls too, which include the wrong ones."""
    if input.numel() < _FEWEST_ROWS * weight.shape[1] or not weight.numel() or weight.itemsize != 2:
        return False
    operands = [input, weight] if bias is None else [input, weight, bias]
    plain = all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == weight.dtype for x in operands)
    dense = plain and input.layout == torch.strided and not input.is_nested and input.shape[-1] == weight.shape[1]
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return dense and not transformed and not torch.is_autocast_enabled("cpu")


def _is_batched(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def _tiles(weight: Tensor) -> list[slice]:
    height = max(64, _TILE // weight.shape[1])
    return [slice(start, start + height) for start in range(0, len(weight), height)]


class _UpcastLinear(torch.autograd.Function):
    """Keeps only the half-precision operands for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        upcast, output = input.float(), input.new_empty(*input.shape[:-1], len(weight))
        for tile in _tiles(weight):
            output[..., tile] = functional.linear(
                upcast, weight[tile].float(), None if bias is None else bias[tile].float()
            )
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        input, weight = ctx.saved_tensors
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad
        grad_rows, rows = grad_output.reshape(-1, len(weight)), input.reshape(-1, weight.shape[1]).float()
        if _is_batched(grad_output):  # which cannot be written into the tiles
            return (
                grad_output @ weight,
                (grad_rows.t().float() @ rows).to(weight.dtype),
                grad_rows.sum(0) if wants_bias else None,
            )
        grad_input = torch.zeros_like(rows) if wants_input else None
        grad_weight = torch.empty_like(weight) if wants_weight else None
        with torch.autocast("cpu", enabled=False):
            for tile in _tiles(weight):
                upcast = grad_rows[:, tile].float()
                if grad_input is not None:
                    grad_input.addmm_(upcast, weight[tile].float())
                if grad_weight is not None:
                    grad_weight[tile] = upcast.t() @ rows
        if grad_input is not None:
            grad_input = grad_input.to(input.dtype).view(input.shape)
        return grad_input, grad_weight, grad_rows.sum(0) if wants_bias else None
