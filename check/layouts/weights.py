"""The parameters that a rank holds in each segment, with LoRA's adapters."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.check.soundness.subject import OUTPUT_DIM
from codegen.plan import paths
from codegen.plan.experts import EP
from codegen.runtime.sharding.parameters import spec_of


class Weight(NamedTuple):
    """A shard. A matrix is one that can be quantized, and a tied weight is one that an earlier segment has too."""

    elements: int
    is_trained: bool
    in_layer: bool
    is_matrix: bool
    is_expert: bool
    is_tied: bool


def matrices_of(layers: Iterable[nn.Module]) -> list[Tensor]:
    """Checkpoints leave the embeddings and the head in floats."""
    return [parameter for layer in layers for parameter in layer.parameters() if parameter.dim() > 1]


def add_adapters(model: nn.Module, layers: Sequence[nn.Module], rank: int) -> None:
    """As peft's "all-linear" does, to a model that is sharded already."""
    model.requires_grad_(False)
    for module in dict.fromkeys(module for layer in layers for module in layer.modules()):
        dims = [OUTPUT_DIM[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in OUTPUT_DIM]
        if dims and not isinstance(module, nn.Embedding):
            weight = module.get_parameter("weight")
            module.lora_a = nn.Parameter(weight.new_empty(rank, weight.shape[1 - dims[0]]))
            module.lora_b = nn.Parameter(weight.new_empty(weight.shape[dims[0]], rank))
            module.register_forward_hook(_adapt)


def _adapt(module: Any, args: tuple[Tensor, ...], result: Any) -> Any:
    """A layer with collectives of its own has other shapes outside, and only its adapter's weights are counted."""
    if not isinstance(result, Tensor) or not args or args[0].shape[-1] != module.lora_a.shape[1]:
        return None
    update = functional.linear(functional.linear(args[0], module.lora_a), module.lora_b) * 2.0
    return torch.add(result, update) if update.shape == result.shape else None


def weights_of(
    model: nn.Module,
    segments: Sequence[str],
    units: Mapping[str, bool],
    matrices: Iterable[Tensor],
    trained: Collection[int],
) -> list[list[Weight]]:
    """A module that runs several times has them in its first segment. The model's own are in the first of all."""
    found: list[list[Weight]] = [[] for _ in segments]
    narrowed, places = set(map(id, matrices)), dict[int, set[int]]()
    for path, module in model.named_modules():
        unit = next((outer for outer in (path, *paths.ancestors(path)) if outer in units), "")
        at = segments.index(unit)
        for name, parameter in module.named_parameters(recurse=False):
            key, spec = id(parameter), spec_of(module, name)
            if at not in (earlier := places.setdefault(key, set())):
                kinds = key in trained, units.get(unit, False), key in narrowed, bool(spec and spec.on(EP))
                found[at].append(Weight(parameter.numel(), *kinds, bool(earlier)))
            earlier.add(at)
    return found
