"""The operators that work on a quantized tensor's codes: matmuls, lookups, and the views that lead to them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from codegen.runtime.kernels.quantized.codes import Codes
from codegen.runtime.kernels.quantized.matmul import grouped_matmul, matmul
from codegen.runtime.kernels.quantized.tensor import RULES, Quantized, ReadOnly, swapped

aten = torch.ops.aten
_MOST_TRACED_MATMULS = 64


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's. Without autograd it skips the dispatcher, whose two calls into Python take longer than a matmul."""
    is_usual = type(weight) is Quantized and type(input) is Tensor and not torch.is_grad_enabled()
    if not is_usual or input.shape[-1:] != weight.shape[1:] or not input.numel() or torch._C._is_any_autocast_enabled():
        return functional.linear(input, weight, bias)
    stored: Any = weight
    if stored.transposed or (input.dtype, input.device) != (weight.dtype, weight.device):
        return functional.linear(input, weight, bias)
    product = matmul(input.reshape(-1, input.shape[-1]), stored.parts, True).view(*input.shape[:-1], -1)
    return product if bias is None else product + bias


def _rule(*operators: Any, weight_at: int = 0) -> Callable[[Callable[..., Any]], None]:
    """A rule applies where this argument, and no other, is quantized. It may still answer NotImplemented."""

    def register(rule: Callable[..., Any]) -> None:
        def checked(func: Any, *args: Any, **kwargs: Any) -> Any:
            others = (*args[:weight_at], *args[weight_at + 1 :])
            if not isinstance(args[weight_at], Quantized) or any(isinstance(each, ReadOnly) for each in others):
                return NotImplemented
            return rule(func, *args, **kwargs)

        RULES.update(dict.fromkeys(map(str, operators), checked))

    return register


@_rule(aten.detach.default, aten.alias.default)
def _alias(_: Any, weight: Quantized) -> Any:
    return Quantized.stored(weight.parts, weight.dtype, weight.transposed, weight, weight.stride())


@_rule(aten._to_copy.default, aten._pin_memory.default)
def _moved(func: Any, weight: Quantized, dtype: Any = None, **options: Any) -> Any:
    """A cast changes only the dtype that the codes stand for."""
    if dtype and not (dtype.is_floating_point and dtype.itemsize > 1):
        return NotImplemented
    options.pop("memory_format", None)
    only_casts = dtype not in (None, weight.dtype) and options.get("device") in (None, weight.device)
    parts: Any = (part if part is None else func(part, **options) for part in weight.parts)
    parts = weight.parts._replace(scales=weight.scales.clone()) if only_casts else Codes(*parts)  # codes never change
    return Quantized.stored(parts, dtype or weight.dtype, weight.transposed, weight, weight.stride())


@_rule(aten.record_stream.default)
def _in_use(func: Any, weight: Quantized, stream: Any) -> None:
    for part in weight.parts.tensors:
        func(part, stream)


@_rule(aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)
def _rescaled(func: Any, weight: Quantized, factor: Any) -> Any:
    """Some models do this when they go from training to inference."""
    if isinstance(factor, Tensor) and factor.dim():
        return NotImplemented
    func(weight.scales, factor)
    return weight


def _joined(func: Any, tensors: Sequence[Any], dim: int = 0) -> Any:
    """Experts of one stack."""
    first = tensors[0]
    alike = all(
        isinstance(each, Quantized)
        and each.origin is first.origin is not Quantized.origin
        and _form(each) == _form(first)
        for each in tensors
    )
    if not alike or dim or first.dim() < 3:
        return NotImplemented
    columns = zip(*(each.parts[:3] for each in tensors), strict=True)
    parts: Any = (None if column[0] is None else func(column) for column in columns)
    return Quantized.stored(
        first.parts._replace(**dict(zip(Codes._fields, parts, strict=False))), first.dtype, first.transposed, first
    )


def _form(weight: Quantized) -> Any:
    return weight.dtype, weight.transposed, weight.shape[1:]


RULES[str(aten.cat.default)] = _joined


@_rule(aten.t.default, aten.transpose.int)
def _transposed(_: Any, weight: Quantized, first: int = -2, second: int = -1) -> Any:
    dims = weight.dim()
    if {first % dims, second % dims} != {dims - 2, dims - 1}:
        return NotImplemented
    return Quantized.stored(weight.parts, weight.dtype, not weight.transposed, weight, swapped(weight.stride()))


@_rule(aten.expand.default, aten.view.default, aten._unsafe_view.default)
def _batched(func: Any, weight: Quantized, sizes: list[int], **_: Any) -> Any:
    """`matmul` does this to a weight if the rows of its input do not lie evenly apart."""
    if tuple(sizes[-2:]) != weight.shape[-2:] or not weight.numel():
        return NotImplemented
    change = Tensor.expand if func is aten.expand.default else Tensor.reshape
    return weight.rows(lambda part: change(part, (*sizes[:-2], *part.shape[-2:])))


@_rule(aten.slice.Tensor)
def _sliced(func: Any, weight: Quantized, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    among_codes = swapped(range(weight.dim()), weight.transposed)[dim]
    if among_codes < weight.dim() - 1:
        return weight.rows(lambda part: func(part, among_codes, start, end, step))
    is_all = len(range(weight.shape[dim])[start:end:step]) == weight.shape[dim]
    return weight.rows(aten.alias) if is_all else NotImplemented


@_rule(aten.select.int, aten.index_select.default)
def _selected(func: Any, weight: Quantized, dim: int, index: Any) -> Any:
    dim %= weight.dim()
    if dim >= weight.dim() - 2:
        return NotImplemented
    return Quantized.stored(_picked(func, weight, dim, index), weight.dtype, weight.transposed, weight)


@_rule(aten.index.Tensor)
def _indexed(func: Any, weight: Quantized, indices: list[Any]) -> Any:
    if len(indices) > 1 or indices[0].dtype == torch.bool or (weight.dim() == 2 and weight.transposed):
        return NotImplemented
    picked = _picked(func, weight, indices)
    if weight.dim() == 2:
        return picked.dequantized(weight.dtype)
    return Quantized.stored(picked, weight.dtype, weight.transposed, weight)


@_rule(aten.embedding.default)
def _looked_up(func: Any, weight: Quantized, tokens: Tensor, *_: Any) -> Any:
    if weight.transposed:
        return NotImplemented
    return _picked(func, weight, tokens).dequantized(weight.dtype)


def _picked(func: Any, weight: Quantized, *where: Any) -> Codes:
    """Bytes are picked as integers, since not every device can index FP8."""
    return weight.parts.rows(
        lambda part: func(part.view(torch.uint8), *where).view(part.dtype) if part.itemsize == 1 else func(part, *where)
    )


def _fits(inputs: Tensor, weight: Quantized, dims: tuple[int, int]) -> bool:
    """Otherwise torch gets the floats, and raises its usual error."""
    alike = inputs.dtype == weight.dtype and inputs.device == weight.device
    return alike and (inputs.dim(), weight.dim()) == dims and inputs.shape[-1] == weight.shape[-2]


@_rule(aten.mm.default, weight_at=1)
def _mm(_: Any, inputs: Tensor, weight: Quantized) -> Any:
    return matmul(inputs, weight.parts, weight.transposed) if _fits(inputs, weight, (2, 2)) else NotImplemented


@_rule(aten.addmm.default, weight_at=2)
def _addmm(_: Any, bias: Tensor, inputs: Tensor, weight: Quantized, **factors: Any) -> Any:
    if factors or bias.dtype != weight.dtype or not _fits(inputs, weight, (2, 2)):
        return NotImplemented
    return matmul(inputs, weight.parts, weight.transposed) + bias


@_rule(aten.bmm.default, weight_at=1)
def _bmm(_: Any, inputs: Tensor, weight: Quantized) -> Any:
    """One weight for all, or the experts that a few tokens have picked."""
    if not _fits(inputs, weight, (3, 3)) or not 0 < len(inputs) == len(weight):
        return NotImplemented
    if len(weight) == 1 or weight.codes.stride(0) == 0:
        return matmul(inputs.flatten(0, 1), _expert(weight, 0), weight.transposed).unflatten(0, inputs.shape[:2])
    if not inputs.is_cpu or (torch.compiler.is_compiling() and len(inputs) > _MOST_TRACED_MATMULS):
        return NotImplemented
    return torch.stack([matmul(rows, _expert(weight, at), weight.transposed) for at, rows in enumerate(inputs)])


@_rule(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default", weight_at=1)
def _grouped_mm(_: Any, inputs: Tensor, weight: Quantized, ends: Any = None, *others: Any) -> Any:
    if ends is None or any(each is not None for each in others):
        return NotImplemented
    if not _fits(inputs, weight, (2, 3)) or len(ends) != len(weight):
        return NotImplemented
    return grouped_matmul(inputs, weight.parts, ends, weight.transposed)


def _expert(weight: Quantized, at: int) -> Codes:
    return weight.parts.rows(lambda part: part[at])
