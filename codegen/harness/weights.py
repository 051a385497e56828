"""Made-up numbers, the same in every process."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

PERIOD = 2**16 + 1


def perturb(parameters: Iterable[Tensor]) -> None:
    """Add noise, so that no zero or one hides a fault. It shrinks with a matrix's width, to keep a deep model stable.

    Each parameter gets new memory, and leaves alone any tensor that shared the old.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    for parameter in (parameter for parameter in parameters if parameter.is_floating_point() and parameter.numel()):
        scale = 0.5 * max(parameter.shape) ** -0.5 if parameter.dim() > 1 else 0.1
        numbers = scale * torch.randn(parameter.shape, generator=generator, device="cpu")
        parameter.data = parameter.detach() + numbers.to(parameter)


def noise(shape: tuple[int, ...], seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Repeatable numbers that are quick to make."""
    count, start = math.prod(shape), seed * 7919 % PERIOD
    pool = noise_pool(torch.float32, 1 << (count // PERIOD + 1).bit_length())
    return pool[start : start + count].view(shape).to(dtype, copy=True)


@functools.lru_cache(maxsize=16)
def noise_pool(dtype: torch.dtype, times: int) -> Tensor:
    numbers = 0.5 * torch.randn(PERIOD, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return numbers.to(dtype).repeat(times)
