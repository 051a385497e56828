"""Multiplying by a quantized matrix without holding all of it in floats."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from codegen.plan.errors import first_line
from codegen.runtime.kernels.quantized.codes import INT4, Codes

logger = logging.getLogger("codegen")

_FORMATS = (torch.int8, torch.float8_e4m3fn, INT4)  # in the order of matmul.cpp
_MOST_ROWS = 32  # above this, dequantizing for BLAS pays
_MOST_ROWS_ON_DEVICE = 4
_TILE, _TILE_ON_DEVICE = 1 << 18, 1 << 26  # elements of a weight that are held in floats at a time


def matmul(inputs: Tensor, weight: Codes, over_columns: bool) -> Tensor:
    """`inputs @ weight.T` if the sum runs `over_columns`, else `inputs @ weight`."""
    is_traced = torch.compiler.is_compiling()
    if is_traced and not inputs.is_cpu and over_columns and len(inputs) <= _MOST_ROWS_ON_DEVICE:
        # One Triton kernel, which reads only the codes.
        return (weight.dequantized(torch.float32) * inputs.float().unsqueeze(1)).sum(2).to(inputs.dtype)
    return _matmul(inputs, weight, over_columns, OPERATOR if is_traced else _multiply)


def _matmul(inputs: Tensor, weight: Codes, over_columns: bool, multiply: Callable[..., Tensor]) -> Tensor:
    if not (weight.codes.numel() and inputs.numel()):
        return inputs.new_zeros(len(inputs), weight.shape[not over_columns])
    rows = weight.padded(inputs) if over_columns else inputs
    rows = rows.float().contiguous() if rows.is_cpu and rows.itemsize < 4 else rows.contiguous()
    product = multiply(rows, *weight[:3], over_columns)
    if not over_columns and weight.places is not None:
        product = product.index_select(1, weight.places)
    return product.to(inputs.dtype)


def grouped_matmul(inputs: Tensor, weight: Codes, ends: Tensor, over_columns: bool) -> Tensor:
    """Each matrix of a stack takes the inputs up to its place in `ends`."""
    product: Tensor = (_GROUPED if torch.compiler.is_compiling() else _by_group)(inputs, ends, *weight, over_columns)
    return product


def _by_group(inputs: Tensor, ends: Tensor, *operands: Any) -> Tensor:
    product, (*parts, over_columns) = _grouped_shape_only(inputs, ends, *operands).zero_(), operands
    for at, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < stop:
            matrix = Codes(*parts).rows(operator.itemgetter(at))
            product[start:stop] = _matmul(inputs[start:stop], matrix, over_columns, _multiply)
    return product


def _multiply(rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, over_columns: bool) -> Tensor:
    if bound := bound_kernel(rows, codes, scales, zeros, over_columns):
        bound[1]()
        return bound[0]
    if over_columns and _torch_has_kernel(rows, codes, scales, zeros):
        return torch._weight_int8pack_mm(rows, codes.contiguous(), scales.flatten().to(rows.dtype))
    weight = Codes(codes, scales, zeros)
    height = max(1, (_TILE if rows.is_cpu else _TILE_ON_DEVICE) // weight.padded_width)
    product = rows.new_zeros(len(rows), weight.shape[not over_columns])
    for start in range(0, len(codes), height):
        span = slice(start, start + height)
        tile = weight.rows(operator.itemgetter(span)).dequantized(rows.dtype)
        if over_columns:
            product[:, span] = rows @ tile.t()
        else:
            product.addmm_(rows[:, span], tile)
    return product


def _torch_has_kernel(rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> bool:
    """It takes int8 with one scale a row, in the inputs' dtype. fp16 has too small a range for that."""
    fits = codes.dtype == torch.int8 and scales.shape[1] == 1 and zeros is None and len(rows) <= _MOST_ROWS_ON_DEVICE
    return fits and rows.is_cuda and rows.dtype in (torch.bfloat16, torch.float32)


def bound_kernel(
    rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, over_columns: bool
) -> tuple[Tensor, Callable[[], None]] | None:
    """A tensor for the product, and the call that fills it. None where our CPU kernel does not apply."""
    if not (over_columns and rows.is_cpu and rows.dtype == torch.float32 and len(rows) <= _MOST_ROWS):
        return None
    operands = rows, codes, scales, codes if zeros is None else zeros
    if not all(each.is_cpu and each.is_contiguous() for each in operands) or not (kernel := _kernel()):
        return None
    product = rows.new_empty(len(rows), len(codes))
    numbers = int(zeros is not None), _FORMATS.index(codes.dtype), *product.shape, rows.shape[1], scales.shape[1]
    return product, functools.partial(kernel, *operands, product, *numbers, torch.get_num_threads())


@functools.cache
def _kernel() -> Any:
    """Inductor builds it for this processor, and keeps it in its cache."""
    from torch._inductor import codecache, exc

    types = ["const float*", "const uint8_t*", "const float*", "const int8_t*", "float*", *["int64_t"] * 7]
    try:
        source = resources.files(__package__).joinpath("matmul.cpp").read_text()
        return codecache.CppPythonBindingsCodeCache.load_pybinding(types, source)
    except (exc.InvalidCxxCompiler, exc.CppCompileError) as error:
        logger.warning("quantized layers decode several times faster with a C++ compiler: %s", first_line(error))
        return None


def _shape_only(rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, over_columns: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], Codes(codes, scales).shape[not over_columns])


def _grouped_shape_only(inputs: Tensor, ends: Tensor, *operands: Any) -> Tensor:
    return inputs.new_empty(inputs.shape[0], Codes(*operands[:-1]).shape[-2 if operands[-1] else -1])


_library = torch.library.Library("codegen", "FRAGMENT")


def _defined(name: str, arguments: str, run: Callable[..., Tensor], shape_only: Callable[..., Tensor]) -> Any:
    """To a compiler it is one step, whose dequantized values are never kept for the backward pass."""
    _library.define(f"{name}({arguments}, bool over_columns) -> Tensor")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"codegen::{name}", shape_only, lib=_library)
    return getattr(torch.ops.codegen, name).default


_WEIGHT = "Tensor codes, Tensor scales, Tensor? zeros"
OPERATOR = _defined("quantized_matmul", f"Tensor rows, {_WEIGHT}", _multiply, _shape_only)
_GROUPED = _defined(
    "quantized_grouped_matmul", f"Tensor rows, Tensor ends, {_WEIGHT}, Tensor? places", _by_group, _grouped_shape_only
)
