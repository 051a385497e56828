"""Filling an installed model from tensors that are still on the disk."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint import deferred
from codegen.runtime.checkpoint.files import stored_tensors
from codegen.runtime.checkpoint.models import group_of
from codegen.runtime.parallel.experts.host import host_tensors
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import named_tensors, original_name
from codegen.runtime.sharding.parameters import held_state
from codegen.runtime.sharding.spec import local_part


def load_weights(model: nn.Module, path: Path) -> None:
    """The stored names are those of the model's state dict. What is on the meta device is allocated."""
    group, what = group_of(model), f"load {path}"
    with torch.inference_mode(False):
        stored = group.attempt(what, lambda: read_state(model, path))
        if any(tensor.is_meta for _, _, _, tensor in named_tensors(model)):
            group.attempt(what, lambda: allocate(model, stored, torch.device(group.device_type)))
        group.attempt(what, lambda: fill(model, stored, group))


def read_state(model: nn.Module, path: Path) -> dict[str, Tensor]:
    """Each entry of the model's state dict, not read yet. Of tied tensors, the files need only one."""
    held = {name: (tensor, spec) for name, (tensor, spec) in held_state(model).items() if spec}
    found = {}
    for key, tensor in (item for file in _files(path) for item in stored_tensors(str(file)).items()):
        name = original_name(key)
        name = name if name in held else name.removeprefix("module.")  # DDP's
        if name not in held:
            raise CheckpointError(f"it has {key}, which the model has not")
        if tensor.shape != (shape := held[name][1].shape):
            raise CheckpointError(f"its {key} has the shape {list(tensor.shape)}, not {list(shape)}")
        found[id(held[name][0])] = tensor
    if missing := [name for name, (tensor, _) in held.items() if id(tensor) not in found]:
        raise CheckpointError(f"it lacks {listed(missing)}")
    return {name: found[id(tensor)] for name, (tensor, _) in held.items()}


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        entries = sorted(path.glob("*.safetensors.index*.json")) or sorted(path.glob("*.safetensors"))
        if len(entries) != 1:
            raise CheckpointError(f"it holds {len(entries)} safetensors files or indexes; name the one to load")
        path = entries[0]
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers keep their values, since a file need not hold them."""

    def move(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _replace(model: nn.Module, change: Callable[[Tensor], Tensor | None]) -> None:
    """Ties are kept."""
    changed: dict[int, Any] = {}
    for _, owner, attribute, tensor in list(named_tensors(model)):
        is_parameter = attribute in owner._parameters
        if id(tensor) not in changed and (new := change(tensor)) is not None:
            changed[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
            changed[id(tensor)]._is_hf_initialized = True
        if id(tensor) in changed:
            setattr(owner, attribute, changed[id(tensor)])


def move_to_meta(model: nn.Module) -> Mapping[str, Tensor]:
    """Returns the tensors that are still to be read."""
    stored = {name: t for name, _, _, t in named_tensors(model) if isinstance(t, deferred.Deferred)}
    _replace(model, lambda t: deferred.on_meta(t) if isinstance(t, deferred.Deferred) else None)
    return stored


def allocate(model: nn.Module, stored: Mapping[str, Tensor], device: torch.device) -> None:
    if empty := [name for name, _, _, tensor in named_tensors(model) if tensor.is_meta and name not in stored]:
        raise CheckpointError(f"it has no values for {listed(empty)}")
    on_host = set(map(id, host_tensors(model)))

    def empty_like(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if id(tensor) in on_host else device)

    _replace(model, lambda tensor: empty_like(tensor) if tensor.is_meta else None)
    model.to(device)


def fill(model: nn.Module, stored: Mapping[str, Tensor], group: MeshGroup) -> None:
    targets = {
        id(held): (stored[name], local_part(held), spec)
        for name, (held, spec) in held_state(model).items()
        if name in stored and spec
    }
    total, quiet = sum(local.nbytes for _, local, _ in targets.values()), dist.get_rank() != group.ranks[0]
    with tqdm(desc="Loading shards", total=total, unit="B", unit_scale=True, disable=quiet) as bar:
        for full, local, spec in targets.values():
            for box, in_local in spec.parts():
                for block in boxes.blocks(box, spec.shape, local.itemsize):
                    deferred.fetch(full, block, boxes.view(boxes.view(local, in_local), block, box))
            bar.update(local.nbytes)
    deferred.release()
