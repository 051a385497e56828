"""Half-precision products on a CPU that has no instructions for them.

torch then multiplies matrices as rows of dot products, several times slower than converting a tile and calling BLAS.
Both ways add in fp32 and round once.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import functional

_FEWEST_ROWS = 6  # below this, converting the weights costs more than it saves
_TILE = 1 << 20  # elements of a weight that are held in fp32 at a time


def widen_products(model: nn.Module) -> None:
    for module in model.modules():
        kind: Any = type(module)
        if nn.Linear in (kind, *kind.__bases__) and _is_emulated(module.weight.dtype):
            if kind is nn.Linear:
                module.__class__ = WidenedLinear
            elif "tp" in vars(module):
                module.__class__ = _beneath(kind)


def _is_emulated(dtype: Any) -> bool:
    if dtype == torch.bfloat16:
        return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return False


@functools.cache
def _beneath(generated: type) -> type:
    """The generated forward's `super()` then reaches ours."""
    return type(generated.__name__, (generated, WidenedLinear), {"__module__": generated.__module__})


class WidenedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if is_compiling() or not _pays(input, weight, bias):
            return functional.linear(input, weight, bias)
        output: Tensor = _Product.apply(input, weight, bias)
        return output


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


class _Product(torch.autograd.Function):
    """Keeps only the narrow operands for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        wide, output = input.float(), input.new_empty(*input.shape[:-1], len(weight))
        for tile in _tiles(weight):
            output[..., tile] = functional.linear(
                wide, weight[tile].float(), None if bias is None else bias[tile].float()
            )
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        input, weight = ctx.saved_tensors
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad
        slopes, rows = gradient.reshape(-1, len(weight)), input.reshape(-1, weight.shape[1]).float()
        if _is_batched(gradient):  # which cannot be written into the tiles
            return (
                gradient @ weight,
                (slopes.t().float() @ rows).to(weight.dtype),
                slopes.sum(0) if wants_bias else None,
            )
        for_input = torch.zeros_like(rows) if wants_input else None
        for_weight = torch.empty_like(weight) if wants_weight else None
        with torch.autocast("cpu", enabled=False):
            for tile in _tiles(weight):
                wide = slopes[:, tile].float()
                if for_input is not None:
                    for_input.addmm_(wide, weight[tile].float())
                if for_weight is not None:
                    for_weight[tile] = wide.t() @ rows
        if for_input is not None:
            for_input = for_input.to(input.dtype).view(input.shape)
        return for_input, for_weight, slopes.sum(0) if wants_bias else None
