"""torch's `clip_grad_norm_` and `get_total_norm`, however they were imported.

Both group their tensors first. Where some are an installed model's, the one group holds a stand-in for all of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from codegen.runtime.collectives.guarded_tensors import spec_on
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.parameters import axes_of
from codegen.runtime.sharding.spec import local_part
from codegen.runtime.training.clipping import Owned, scale, total_norm, with_owners


@torch._disable_dynamo
def group_gradients(original: Callable[..., Any], lists: list[list[Tensor]], *args: Any) -> Any:
    owned = with_owners(lists[0])
    has_copies = any(spec_on(tensor) and not owner for tensor, owner in owned)  # which take their own norms
    if has_copies or not (axes := axes_of(owner for _, owner in owned if owner)):
        return original(lists, *args)
    return {(lists[0][0].device, lists[0][0].dtype): ([[_AllGradients(owned, axes)]], [])}


class _AllGradients:
    """Its norm is that of the full tensors. A change in place goes to each shard."""

    def __init__(self, owned: list[Owned], axes: list[Axis]) -> None:
        self._owned, self._axes, self._tensors = owned, axes, [tensor for tensor, _ in owned]

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if func is torch.linalg.vector_norm:
            return args[0]._norm(args[1])
        (self,), rest = args[0], args[1:]  # torch's foreach functions take a list
        if func is torch._foreach_norm:
            return [self._norm(*rest)]
        return self.mul_(*rest) if func is torch._foreach_mul_ else func([*map(local_part, self._tensors)], *rest)

    @torch._disable_dynamo
    def mul_(self, factor: Tensor) -> None:
        scale(self._tensors, factor)

    def clamp_(self, **limits: float) -> None:
        for tensor in self._tensors:
            tensor.clamp_(**limits)

    def _norm(self, order: float) -> Tensor:
        """torch takes the norm of this again, which for order 0 counts the elements that are not zero."""
        norm = total_norm(self._owned, self._axes, order)
        norm = norm if order else (torch.arange(len(self._tensors), device=norm.device) < norm).to(norm.dtype)
        meshes = {getattr(tensor, "device_mesh", None) for tensor in self._tensors}
        if len(meshes) == 1 and None not in meshes:
            return torch.distributed.tensor.DTensor.from_local(norm, meshes.pop())  # scripts for FSDP expect one
        return norm
