"""The norm that one process would find, for our `clip_grad_norm_` and for torch's."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.spec import is_distributed
from codegen.runtime.sharding.split import Pieces
from codegen.runtime.training.parameters import (
    Chunk,
    Held,
    axes_of,
    from_each_rank,
    held_parameters,
    local_part,
    norms_of,
    trained_parameters,
)


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float, error_if_nonfinite: bool) -> Tensor:
    if not isinstance(model, nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, not a {type(model).__name__}; torch's own takes parameters")
    parameters = {id(p): p for owner in model.modules() for _, p in trained_parameters(owner)}
    known = held_parameters()
    gradients = [(p.grad, known.get(key)) for key, p in parameters.items() if p.grad is not None]
    axes = axes_of(known[key] for key in parameters if key in known)
    with torch.no_grad():
        norm = _total_norm(gradients, axes, float(norm_type), error_if_nonfinite)
        _scale(torch.nn.utils.clip_grads_with_norm_, parameters.values(), max_norm, norm)
    return norm


def correct_torch_clipping() -> None:
    """torch's `clip_grad_norm_` is these two functions in a row, and accelerate calls them itself."""
    for function, ours in ((torch.nn.utils.get_total_norm, _norm), (torch.nn.utils.clip_grads_with_norm_, _scale)):
        # Each is a no_grad wrapper. Replacing what it wraps also reaches the names that were imported earlier.
        (cell,) = function.__closure__ or ()
        cell.cell_contents = functools.partial(torch._disable_dynamo(ours), cell.cell_contents)


def _norm(
    original: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    known = {
        _memory(tensor): held
        for held in held_parameters().values()
        for tensor in (held.parameter, held.parameter.grad)
        if tensor is not None
    }
    pairs = [(tensor, known.get(_memory(tensor))) for tensor in tensors]
    if not (axes := axes_of(held for _, held in pairs if held)):
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    norm = _total_norm(pairs, axes, float(norm_type), error_if_nonfinite)
    if len(meshes := {_mesh(tensor) for tensor in tensors}) == 1 and None not in meshes:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(norm, meshes.pop())  # scripts for FSDP expect one
    return norm


def _scale(
    original: Callable[..., None],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """torch cannot scale DTensors and plain tensors, such as experts beside FSDP, in one call."""
    by_mesh: dict[object, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh.setdefault(_mesh(parameter.grad), []).append(parameter)
    for alike in by_mesh.values():
        original(alike, max_norm, total_norm, foreach)


def _mesh(tensor: Any) -> Any:
    return tensor.device_mesh if is_distributed(tensor) else None


def _memory(tensor: Any) -> Hashable:
    """Equal for a tensor and its `detach()` or `data`."""
    local = tensor._local_tensor if is_distributed(tensor) else tensor
    plain = type(local) in (Tensor, nn.Parameter) and torch._C._has_storage(local) and local.data_ptr()
    return (local.device, local.data_ptr(), local.shape) if plain else id(tensor)


def _total_norm(
    tensors: Sequence[tuple[Tensor, Held | None]], axes: list[Axis], order: float, error_if_nonfinite: bool
) -> Tensor:
    device = tensors[0][0].device if tensors else torch.device("cpu")
    parts, cut_over = [], []
    fsdp_groups: dict[ProcessGroup, str] = {}
    for tensor, held in tensors:
        local, chunks = local_part(tensor)
        parts.append(_without_copies(local, held, chunks) if held else local)
        cut_over.append({chunk.group for chunk in chunks} | {axis.group for axis in (held.cut_axes if held else ())})
        fsdp_groups.update({chunk.group: _mesh(tensor).device_type for chunk in chunks})
    gathers: dict[Any, Callable[[Tensor], Tensor]] = {
        group: functools.partial(_from_group, group, device_type) for group, device_type in fsdp_groups.items()
    }
    gathers.update({axis.group: functools.partial(from_each_rank, axis) for axis in axes})

    # Tensors that are cut over the same groups share a slot, so a gradient may be missing on some ranks.
    # Only order 0 keeps them apart, as torch then counts the tensors that are not all zero.
    kinds = [sum(1 << bit for bit, group in enumerate(gathers) if group in groups) for groups in cut_over]
    slots, slot_kinds = (kinds, list(range(1 << len(gathers)))) if order else (list(range(len(kinds))), kinds)
    reduction, neutral = {math.inf: ("amax", 0.0), -math.inf: ("amin", math.inf)}.get(order, ("sum", 0.0))
    power = order if order and reduction == "sum" else 1.0

    filled = [at for at, part in enumerate(parts) if part.numel()]
    terms = norms_of([parts[at] for at in filled], order, device) ** power
    places = torch.tensor([slots[at] for at in filled], dtype=torch.long, device=device)
    totals = terms.new_full((len(slot_kinds),), neutral).scatter_reduce(0, places, terms, reduction)
    reduce = getattr(torch, reduction)
    for bit, gather in enumerate(gathers.values()):
        is_cut = torch.tensor([bool(kind >> bit & 1) for kind in slot_kinds], dtype=torch.bool, device=device)
        totals = torch.where(is_cut, reduce(gather(totals), 0), totals)
    norm = reduce(totals, 0) ** (1 / power) if order else totals.count_nonzero().double()
    for axis in axes:
        norm = from_each_rank(axis, norm).amax(0)  # replicas may differ in their last bits

    dtypes = {part.dtype.to_real() for part in parts} or {torch.float32}
    norm = norm.to(functools.reduce(torch.promote_types, dtypes))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm of order {order} is non-finite, so they cannot be clipped")
    return norm


def _from_group(group: ProcessGroup, device_type: str, values: Tensor) -> Tensor:
    sent = values.to(device_type)
    received = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(received, sent, group=group)
    return torch.stack(received).to(values.device)


def _without_copies(local: Tensor, held: Held, chunks: list[Chunk]) -> Tensor:
    for dim, counted in _counted(tuple((pieces, on_axis.rank) for pieces, on_axis in held.cuts)).items():
        for chunk in chunks:
            if chunk.dim == dim:
                size = math.ceil(len(counted) / chunk.group.size())
                counted = counted[chunk.index * size :][:size]
        local = local.index_select(dim, counted.nonzero().flatten().to(local.device))
    return local


@functools.lru_cache(maxsize=256)
def _counted(cuts: tuple[tuple[Pieces, int], ...]) -> dict[int, Tensor]:
    """For each dimension of which an earlier rank holds copies, the indices of this rank's piece that count."""
    counted: dict[int, Tensor] = {}
    for pieces, rank in cuts:
        first = counted.get(pieces.dim, torch.ones(pieces.extent, dtype=torch.bool, device="cpu")).clone()
        for earlier in range(rank):
            first[pieces.indices(earlier)] = False
        counted[pieces.dim] = first[pieces.indices(rank)]
    return {dim: mask for dim, mask in counted.items() if not mask.all()}
