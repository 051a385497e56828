"""Cutting parameters and buffers to this rank's piece, and putting them together again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.errors import InstallError
from codegen.plan.placement import Placement, Sharded
from codegen.runtime.collectives import Collectives
from codegen.runtime.pieces import Pieces

# Outermost axis first.
Cuts = tuple[tuple[Pieces, Collectives], ...]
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
    vars(owner).setdefault(_CUTS, {})[attribute] = cuts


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


def named_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Every parameter and buffer under each of its names, with its owner and its attribute."""
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield paths.join(path, attribute), module, attribute, tensor


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Whole tensors under their original names, on every rank. All ranks must call this."""
    cuts = {id(tensor): found for _, owner, name, tensor in named_tensors(model) if (found := cuts_of(owner, name))}
    state = model.state_dict(keep_vars=True)
    whole: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            continue
        if id(tensor) not in whole:
            if id(tensor) in cuts and type(tensor.detach()) is not Tensor:
                raise InstallError(f"{name} was wrapped in a {type(tensor).__name__} after install")
            whole[id(tensor)] = join(tensor.detach(), cuts.get(id(tensor), ()))
        state[name] = whole[id(tensor)]
    return state


def full_gradients(model: nn.Module) -> dict[str, Tensor | None]:
    """Each parameter's whole gradient. All ranks must call this."""
    return {
        name: None if tensor.grad is None else join(tensor.grad, cuts_of(owner, attribute))
        for name, owner, attribute, tensor in named_tensors(model)
        if isinstance(tensor, nn.Parameter)
    }
