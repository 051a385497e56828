"""The compute side: a matmul that streams its weights, one that is bound by FLOPs, and small operators."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.bench.passes import Passes
from codegen.bench.timing import HostClock, Side, clock_for
from codegen.runtime.kernels.upcast import linear_for, upcast_matmuls
from codegen.runtime.transport.process_group import all_gather_object
from codegen.runtime.transport.profile import hardware
from codegen.runtime.transport.profile.records import Compute, FewTokens

_WIDTH = 1024
_SLICE_BYTES = 2 << 20  # for each thread: short enough to stop soon after the link does
_PASS_SECONDS = 0.1
_FEW_TOKENS, _MATRIX_BYTES = (1, 2, 4, 16, 64), (_SLICE_BYTES, 8 * _SLICE_BYTES)
_OPERATORS = 12  # in `_small_operators`


def streamed_bytes(device: torch.device) -> int:
    """Twice the last-level cache, so that the weights come from memory."""
    if device.type == "cuda":
        return max(512 << 20, 2 * int(torch.cuda.get_device_properties(device).L2_cache_size))
    return max(64 << 20, 2 * (hardware.last_level_cache_bytes() or 128 << 20))


def streaming(device: torch.device, dtype: torch.dtype, start: Callable[[], object]) -> Side:
    """One token through weights, slice after slice."""
    return _streaming(device, dtype, start, _SLICE_BYTES, [1])[0]


def _streaming(
    device: torch.device, dtype: torch.dtype, start: Callable[[], object], slice_bytes: int, tokens: Sequence[int]
) -> list[Side]:
    total, row_bytes = streamed_bytes(device), _WIDTH * dtype.itemsize
    rows = (total if device.type == "cuda" else min(total, slice_bytes * torch.get_num_threads())) // row_bytes
    count = -(-total // (rows * row_bytes))
    slices = itertools.cycle((weights := filled((count, rows, _WIDTH), dtype, device)).unbind())

    def side(given: Tensor) -> Side:
        linear = linear_for(weights) if len(given) > 1 else functional.linear
        return Side(lambda: linear(given, next(slices)), rows * row_bytes, clock_for(device), start)

    return [side(filled((each, _WIDTH), dtype, device)) for each in tokens]


def _few_tokens(passes: Passes, stream: Side, device: torch.device, dtype: torch.dtype) -> tuple[FewTokens, ...]:
    """A CPU's BLAS changes kernels between one token and two, and may then read weights at half the rate, or at a
    third if the matrix is large."""
    sides = [it for size in _MATRIX_BYTES for it in _streaming(device, dtype, stream.start, size, _FEW_TOKENS)]
    rates = passes.usual(sides, _PASS_SECONDS / 5)
    return tuple(map(FewTokens, (side.bytes for side in sides), itertools.cycle(_FEW_TOKENS), rates))


def measure_compute(passes: Passes, stream: Side, device: torch.device, dtype: torch.dtype) -> Compute:
    rows, width = (4096, 4096) if device.type == "cuda" else (256, _WIDTH)
    tokens, weight = filled((rows, width), dtype, device), filled((width, width), dtype, device)
    layer = nn.Linear(width, width, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if device.type == "cpu":
        upcast_matmuls(layer)  # as install does
    matmul = attrs.evolve(stream, step=lambda: layer(tokens), bytes=2 * rows * width * width)
    streams, flops = passes.alone([stream, matmul], _PASS_SECONDS)

    def after_a_matmul() -> float:
        stream.clock.seconds(stream.step)
        return HostClock().seconds(lambda: _small_operators(token)) / _OPERATORS

    token = filled((1, 512), dtype, device)
    operator = max(all_gather_object(passes.group, statistics.median(after_a_matmul() for _ in range(51))))
    few = _few_tokens(passes, stream, device, dtype) if device.type == "cpu" else ()
    return Compute(streams, flops, streamed_bytes(device), torch.get_num_threads(), operator, few)


def filled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Written once, since untouched memory is one page of zeros that never leaves the cache."""
    return torch.full(shape, 0.01, dtype=dtype, device=device)


def _small_operators(token: Tensor) -> Tensor:
    """A norm and a rotation, as between the matmuls of a decoder layer."""
    normed = token * torch.rsqrt(token.pow(2).mean(-1, keepdim=True) + 1e-6)
    heads = normed.view(1, 8, 64).transpose(0, 1)
    return heads + torch.cat((-heads[..., 32:], heads[..., :32]), -1)
