"""Multiplying by a quantized matrix without holding all of it in floats."""

import functools
import logging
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
    if not weight.codes.numel():
        return inputs.new_zeros(len(inputs), weight.shape[not over_columns])
    is_traced = torch.compiler.is_compiling()
    if is_traced and not inputs.is_cpu and over_columns and len(inputs) <= _MOST_ROWS_ON_DEVICE:
        # One Triton kernel, which reads only the codes.
        return (weight.dequantized(torch.float32) * inputs.float().unsqueeze(1)).sum(2).to(inputs.dtype)
    rows = weight.padded(inputs) if over_columns else inputs
    rows = rows.float().contiguous() if rows.is_cpu and rows.itemsize < 4 else rows.contiguous()
    product: Tensor = (OPERATOR if is_traced else _multiply)(rows, *weight[:3], over_columns)
    if not over_columns and weight.places is not None:
        product = product.index_select(1, weight.places)
    return product.to(inputs.dtype)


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
        tile = weight.rows(lambda part, span=span: part[span]).dequantized(rows.dtype)  # type: ignore[misc]
        if over_columns:
            product[:, span] = rows @ tile.t()
        else:
            product.addmm_(rows[:, span], tile)
    return product


def _torch_has_kernel(rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> bool:
    """It takes int8 with one scale a row. On the CPU it is slower than dequantizing, except in bf16."""
    fits = codes.dtype == torch.int8 and scales.shape[1] == 1 and zeros is None and len(rows) <= _MOST_ROWS_ON_DEVICE
    return fits and rows.is_cuda and rows.itemsize <= 4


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


_library = torch.library.Library("codegen", "FRAGMENT")
_library.define(
    "quantized_matmul(Tensor rows, Tensor codes, Tensor scales, Tensor? zeros, bool over_columns) -> Tensor"
)
_library.impl("quantized_matmul", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake("codegen::quantized_matmul", _shape_only, lib=_library)
OPERATOR = torch.ops.codegen.quantized_matmul.default
