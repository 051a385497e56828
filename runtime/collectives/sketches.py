"""Compares values that all ranks should hold alike, by sending a few numbers for each tensor."""

import functools
import random
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from codegen.plan.errors import RanksDiffer
from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.lockstep import Lockstep
from codegen.runtime.sharding.spec import local_part
from codegen.runtime.transport.cuda_graphs import to_host

_WIDTH, _ROWS = 61, 4099  # primes, so that no period of the data matches them


class Sketch:
    """`outline` is a checksum of all but the tensors' values. With `most`, a large tensor of floats is only sampled."""

    def __init__(self, values: dict[str, Any], most: int | None = None) -> None:
        leaves = [pair for name, value in values.items() for pair in named_leaves(value, name)]
        self.descriptions = {name: _described(leaf) for name, leaf in leaves}
        self.outline = f"{zlib.crc32(repr(self.descriptions).encode()):08x}"
        self._tensors, self._most = {name: leaf for name, leaf in leaves if _has_values(leaf)}, most

    def expect_same_values(self, axes: Sequence[Axis], complaint: str, tolerance: float | None = None) -> None:
        """The outlines must be equal. Floats may differ by rounding, or else by this share of their norm.

        On a device the comparison ends in `settle`, so that the host does not wait here.
        """
        if not (self._tensors and axes) or axes[0].is_capturing():
            return None
        if axes[0].device_type == "cpu" and all(map(_is_exact, self._tensors.values())):
            return self._expect_same_bytes(axes, complaint)
        with torch.no_grad():
            rows = [_sketch(tensor, self._most).to(axes[0].device_type) for tensor in self._tensors.values()]
            sketches = torch.stack(rows)
            for axis in axes:
                sketches = axis.from_each_rank(sketches)
            sketches = sketches.view(-1, len(rows), _WIDTH)
            distances = torch.stack([(sketches - sketches[0]).norm(dim=2).amax(0), sketches[0].norm(dim=1)], 1)
        limits = {name: _tolerance(tensor.dtype, tolerance) for name, tensor in self._tensors.items()}
        distances, arrived = (distances, None) if distances.is_cpu else to_host(distances)
        assert axes[0].lockstep is not None
        axes[0].lockstep.late_checks.append((arrived, distances, limits, complaint))
        return settle(axes[0].lockstep, wait=False)

    def _expect_same_bytes(self, axes: Sequence[Axis], complaint: str) -> None:
        """Far fewer operators, for the tokens of each step of decoding."""
        sums = torch.tensor([zlib.crc32(each.numpy().tobytes()) for each in self._tensors.values()], device="cpu")
        for axis in axes:
            sums = axis.from_each_rank(sums).view(-1, len(self._tensors))
        for name, by_rank in zip(self._tensors, zip(*sums.tolist(), strict=True), strict=True):
            if len(set(by_rank)) > 1:
                raise RanksDiffer(complaint.replace("{}", name))


def settle(lockstep: Lockstep, wait: bool = True) -> None:
    """Raise if a comparison has found a difference."""
    checks = lockstep.late_checks
    while checks and (wait or checks[0][0] is None or checks[0][0].query()):
        arrived, distances, limits, complaint = checks.pop(0)
        if arrived is not None:
            arrived.synchronize()
        for (distance, norm), (name, limit) in zip(distances.tolist(), limits.items(), strict=True):
            if distance > limit * norm:
                checks.clear()
                raise RanksDiffer(complaint.replace("{}", name))


def _is_exact(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.dtype in (torch.int64, torch.int32, torch.bool)


def _tolerance(dtype: torch.dtype, given: float | None) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return given or (1e-4 if dtype.itemsize >= 4 else 4e-3)


def _has_values(leaf: Any) -> bool:
    """Sharded logits and guarded tensors are known to differ."""
    if not isinstance(leaf, Tensor) or hasattr(leaf, "stands_in") or hasattr(leaf, "unguarded"):
        return False
    unusual = leaf.is_meta or leaf.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(leaf)
    return leaf.layout == torch.strided and not unusual and leaf.numel() > 0


def _described(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype}{'' if leaf.is_nested else list(leaf.shape)}"
    if isinstance(leaf, torch.Generator):
        return f"a generator in the state {zlib.crc32(leaf.get_state().numpy().data)}"
    # A cache holds each rank's own heads, so other objects are compared by type only.
    return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__


def _sketch(tensor: Tensor, most: int | None) -> Tensor:
    """Sums under fixed random weights. They are exact for integers, and keep distances for floats."""
    flat = local_part(tensor).reshape(-1)
    if flat.is_floating_point() or flat.is_complex():
        flat = flat[:: len(flat) // most | 1] if most else flat
        # Masks hold infinities, or the lowest number that there is.
        flat = (flat.abs() if flat.is_complex() else flat).float().nan_to_num(0.5).clamp(-1e6, 1e6)
    else:
        flat = flat.double()
    rows = functional.pad(flat, (0, -len(flat) % _WIDTH)).view(-1, _WIDTH)
    weights = _weights(rows.device, rows.dtype)
    weights = weights[: len(rows)] if len(rows) <= _ROWS else weights.repeat(-(-len(rows) // _ROWS), 1)[: len(rows)]
    return (rows * weights).sum(0, dtype=torch.float64)


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    choose = random.Random(0)
    values = [[choose.choice((-1, 1)) * choose.randint(512, 1024)] for _ in range(_ROWS)]
    return torch.tensor(values, dtype=dtype, device=device)
