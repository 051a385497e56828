"""One forward and backward, and how far two of them lie apart."""

import math
from typing import Any

import torch
from torch import Tensor

from codegen.runtime.collectives.containers import tensors_in


def probe_loss(result: Any) -> Tensor | None:
    """A scalar that weighs every element of every output differently, the same way on every rank."""
    generator = torch.Generator("cpu").manual_seed(1)
    terms = [
        (tensor.float() * torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)).sum()
        for _, tensor in tensors_in(result)
        if tensor.requires_grad
    ]
    return torch.stack(terms).sum() if terms else None


def magnitude(tensor: Tensor) -> float:
    """The largest finite one."""
    return float(tensor.detach().float().nan_to_num(0.0, 0.0, 0.0).abs().max()) if tensor.numel() else 0.0


def relative_error(got: Tensor, want: Tensor, floor: float = 0.0) -> float:
    """The largest difference over the largest wanted magnitude, or `floor` if that is more. NaN never agrees."""
    if got.shape != want.shape:
        return math.inf
    got, want = got.detach().float(), want.detach().float()
    if not want.numel():
        return 0.0
    difference = float(torch.where(got == want, 0.0, got - want).abs().max())
    scale = max(magnitude(want), floor)
    return 0.0 if difference == 0 else difference / scale if scale and math.isfinite(difference) else math.inf
