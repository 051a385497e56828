"""The gradient norm that one process would find, and clipping by it."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.parameters import InstalledParameter, axes_of, installed_parameters, trained_parameters
from codegen.runtime.sharding.spec import ShardSpec, is_distributed, local_part
from codegen.runtime.transport.process_group import stack_from_group

# A tensor, and the parameter of an installed model that it is or whose gradient it is, if any.
Owned = tuple[Tensor, InstalledParameter | None]


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float, error_if_nonfinite: bool) -> Tensor:
    if not isinstance(model, nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, not a {type(model).__name__}; torch's own takes parameters")
    parameters = {id(p): p for owner in model.modules() for _, p in trained_parameters(owner)}
    known = installed_parameters()
    gradients = [(p.grad, known.get(key)) for key, p in parameters.items() if p.grad is not None]
    with torch.no_grad():
        norm = total_norm(gradients, axes_of(known[key] for key in parameters if key in known), float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the gradients' norm of order {norm_type} is non-finite, so they cannot be clipped")
        scale([gradient for gradient, _ in gradients], (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


@on_shards
def scale(tensors: Iterable[Tensor], factor: Tensor) -> None:
    """In place. torch cannot do this to DTensors and plain tensors, such as experts beside FSDP, in one call."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in map(local_part, tensors):
        by_device.setdefault(tensor.device, []).append(tensor)
    for device, alike in by_device.items():
        torch._foreach_mul_(alike, local_part(factor).to(device))


@on_shards
def with_owners(tensors: Iterable[Tensor]) -> list[Owned]:
    known = {
        _memory(tensor): owner
        for owner in installed_parameters().values()
        for tensor in (owner.parameter, owner.parameter.grad)
        if tensor is not None
    }
    return [(tensor, known.get(_memory(tensor))) for tensor in tensors]


@on_shards
def total_norm(tensors: Sequence[Owned], axes: list[Axis], order: float) -> Tensor:
    with call_on(axes, "takes the gradients' norm"):
        return _total_norm(tensors, axes, order)


def _total_norm(tensors: Sequence[Owned], axes: list[Axis], order: float) -> Tensor:
    device = tensors[0][0].device if tensors else torch.device("cpu")
    parts, sharded_over = [], []
    gathers: dict[Any, Callable[[Tensor], Tensor]] = {}
    for tensor, owner in tensors:
        tensor = _plainly_placed(tensor)
        spec = owner.planned.like(tensor) if owner and owner.planned else ShardSpec.of(tensor)
        parts.append(spec.without_copies(local_part(tensor)))
        sharded_over.append({*spec.fsdp_groups, *(axis.group for axis in spec.axes)})
        gathers |= {g: functools.partial(stack_from_group, g) for g in spec.fsdp_groups}
    gathers |= {axis.group: axis.from_each_rank for axis in axes}
    # Tensors that are sharded over the same groups share a slot, so a gradient may be missing on some ranks.
    # Only order 0 keeps them apart, as torch then counts the tensors that are not all zero.
    kinds = [sum(1 << bit for bit, group in enumerate(gathers) if group in groups) for groups in sharded_over]
    slots, slot_kinds = (kinds, list(range(1 << len(gathers)))) if order else (list(range(len(kinds))), kinds)
    reduction, neutral = {math.inf: ("amax", 0.0), -math.inf: ("amin", math.inf)}.get(order, ("sum", 0.0))
    power = order if order and reduction == "sum" else 1.0
    filled = [at for at, part in enumerate(parts) if part.numel()]
    terms = norms_of([parts[at] for at in filled], order, device) ** power
    places = torch.tensor([slots[at] for at in filled], dtype=torch.long, device=device)
    totals = terms.new_full((len(slot_kinds),), neutral).scatter_reduce(0, places, terms, reduction)
    reduce = getattr(torch, reduction)
    for bit, gather in enumerate(gathers.values()):
        is_sharded = torch.tensor([bool(kind >> bit & 1) for kind in slot_kinds], dtype=torch.bool, device=device)
        totals = torch.where(is_sharded, reduce(gather(totals), 0), totals)
    norm = reduce(totals, 0) ** (1 / power) if order else totals.count_nonzero().double()
    for axis in axes:
        norm = axis.from_each_rank(norm).amax(0)  # replicas may differ in their last bits
    dtypes = {part.dtype.to_real() for part in parts} or {torch.float32}
    return norm.to(functools.reduce(torch.promote_types, dtypes))


def _plainly_placed(tensor: Any) -> Tensor:
    """FSDP only shards and replicates. Any other DTensor is gathered."""
    odd = is_distributed(tensor) and any(type(p).__name__ not in ("Shard", "Replicate") for p in tensor.placements)
    return tensor.full_tensor() if odd else tensor


def _memory(tensor: Any) -> Hashable:
    """Equal for a tensor and its `detach()` or `data`."""
    local = tensor._local_tensor if is_distributed(tensor) else tensor
    has_memory = type(local).__torch_dispatch__ is Tensor.__torch_dispatch__ and torch._C._has_storage(local)
    return (local.device, local.data_ptr(), local.shape) if has_memory and local.data_ptr() else id(tensor)


def norms_of(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    """The norm of each, taken in at least fp32 and returned in fp64."""
    places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for at, tensor in enumerate(tensors):
        places.setdefault((tensor.device, tensor.dtype), []).append(at)
    norms = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    for (_, dtype), alike in places.items():
        dense = [tensors[at].coalesce().values() if tensors[at].is_sparse else tensors[at] for at in alike]
        found = torch._foreach_norm(dense, order, torch.promote_types(dtype, torch.float32))
        norms[alike] = torch.stack(found).to(norms)
    return norms
