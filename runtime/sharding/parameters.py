"""Cutting parameters and buffers to this rank's piece, and putting them together again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.placement import Placement, Sharded
from codegen.runtime.checkpoint.module_state import ModuleState
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.sharding.modules import named_tensors, original_name, unwrapped
from codegen.runtime.sharding.spec import is_distributed
from codegen.runtime.sharding.split import Cuts, Pieces

_CUTS = "_parallel_cuts"


def plan_cuts(shape: Sequence[int], placements: Sequence[Placement], collectives: Mapping[str, Collectives]) -> Cuts:
    local, cuts = list(shape), []
    for placement, on_axis in zip(placements, collectives.values(), strict=True):
        if isinstance(placement, Sharded):
            dim = placement.dim % len(local)
            pieces = Pieces.of(placement, dim, local[dim], on_axis.size)
            local[dim] = pieces.sizes[on_axis.rank]
            cuts.append((pieces, on_axis))
    return tuple(cuts)


def take(whole: Tensor, cuts: Cuts) -> Tensor:
    for pieces, collectives in cuts:
        whole = pieces.take(whole, collectives.rank)
    return whole


def join(piece: Tensor, cuts: Cuts) -> Tensor:
    for pieces, collectives in reversed(cuts):
        piece = pieces.join(piece, collectives)
    return piece


def cuts_of(owner: nn.Module, attribute: str) -> Cuts:
    return vars(owner).get(_CUTS, {}).get(attribute, ())


def remember(owner: nn.Module, attribute: str, cuts: Cuts) -> None:
    if _CUTS not in vars(owner):
        ModuleState(owner, vars(owner).setdefault(_CUTS, {}))
    vars(owner)[_CUTS][attribute] = cuts


def shrink(tensor: Tensor, cuts: Cuts, release: bool) -> None:
    """In place, so that ties and an optimizer that was built earlier still hold this tensor."""
    gradient, piece = tensor.grad, take(tensor.detach(), cuts)
    tensor.grad = None
    # A change of dtype drops the gradient accumulator, in which an earlier backward left the old shape.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = piece.new_empty(0, dtype=torch.float16 if piece.dtype != torch.float16 else torch.float32)
        tensor.data = piece.clone(memory_format=torch.contiguous_format) if release else piece
    if gradient is not None:
        tensor.grad = take(gradient, cuts).clone(memory_format=torch.contiguous_format)


def held_state(model: nn.Module) -> dict[str, tuple[Any, Cuts]]:
    """The state dict's own parameters and buffers, under their original names, with their cuts."""
    state = unwrapped(model).state_dict(keep_vars=True)  # first, as FSDP then puts its shards back
    cuts = {id(tensor): found for _, owner, name, tensor in named_tensors(model) if (found := cuts_of(owner, name))}
    return {original_name(name): (value, cuts.get(id(value), ())) for name, value in state.items()}


def whole_of(held: Any, cuts: Cuts) -> Tensor:
    """From a tensor as a module holds it, which FSDP may have cut again. All ranks must call this."""
    return join(held.full_tensor() if is_distributed(held) else held, cuts)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Whole tensors under their original names, on every rank. All ranks must call this."""
    state: dict[str, Any] = {}
    whole: dict[int, Any] = {}
    for name, (value, cuts) in held_state(model).items():
        if id(value) not in whole:
            whole[id(value)] = whole_of(value.detach(), cuts) if isinstance(value, Tensor) else value
        state[name] = whole[id(value)]
    return state


def full_gradients(model: nn.Module) -> dict[str, Tensor | None]:
    """Each parameter's whole gradient, under its original name. All ranks must call this."""
    return {
        name: None if tensor.grad is None else whole_of(tensor.grad, cuts)
        for name, (tensor, cuts) in held_state(model).items()
        if isinstance(tensor, nn.Parameter)
    }
