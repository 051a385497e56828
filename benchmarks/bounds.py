"""Two bounds on a workload, from one rank's share of the model: its matmuls, and reading its weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads import Workload


def matmuls(model: Any, work: Workload) -> Callable[[], None]:
    """With torch's own kernels, and nothing in between."""
    calls = []
    for rows in work.passes:
        for weight in _weights(model):
            # generate() takes the logits of the last token only.
            count = 1 if len(work.passes) > 1 and weight is model.lm_head.weight else rows
            matrix = weight.detach()
            inputs, grad_output = (_ones(count, width, matrix.dtype) for width in reversed(matrix.shape))
            calls += [(inputs, matrix.t())] + [(grad_output, matrix), (grad_output.t(), inputs)] * work.trains

    def run() -> None:
        for left, right in calls:
            torch.mm(left, right)

    return run


def memory(model: Any, work: Workload) -> Callable[[], object]:
    """Once for each forward pass."""
    halves = _ones(2, sum(weight.nbytes for weight in _weights(model)) // 8, torch.float32)
    return lambda: [torch.dot(*halves) for _ in work.passes]


def _weights(model: nn.Module) -> list[Tensor]:
    return [module.weight for module in model.modules() if isinstance(module, nn.Linear)]


@functools.cache
def _ones(height: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.ones(height, width, dtype=dtype)
