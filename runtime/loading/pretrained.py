"""Loading a transformers checkpoint, of which each rank reads only its own slices."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint import deferred, draft
from codegen.runtime.checkpoint.files import stored_tensors
from codegen.runtime.checkpoint.models import full_config, group_of, original_class
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.validation import is_derived
from codegen.runtime.loading import reads_are_deferred
from codegen.runtime.loading.classes import model_class
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import named_tensors, setting, unwrapped
from codegen.runtime.sharding.parameters import held_state
from codegen.runtime.sharding.spec import local_part

logger = logging.getLogger("codegen")
_PLACING_OPTIONS = ("device_map", "device_mesh", "tp_plan", "tp_size", "distributed_config", "gguf_file")


def from_pretrained(
    name: str, folder: Path, mesh: DeviceMesh, install_on: Callable[[nn.Module], object], options: Mapping[str, Any]
) -> Any:
    group, what = MeshGroup.of(mesh), f"load {name}"

    def outline() -> tuple[Any, dict[str, Any]]:
        if placing := [option for option in _PLACING_OPTIONS if options.get(option) is not None]:
            raise CheckpointError(f"the plan and the mesh place the weights; leave out {placing[0]}")
        generated = Generated.read(folder)
        loader = model_class(generated.plan.source, name, options)
        load = functools.partial(_load, loader, generated.plan.source.model_type, name, options)
        with torch.random.fork_rng(devices=[]), setting(reads_are_deferred, True):
            model, report = load()
            after = torch.get_rng_state()
        _check_missing(model, report["missing_keys"], name)
        if not generated.plan.injections and not is_derived(model, generated):
            logger.warning("freeze did not derive this plan for %s, so each rank loads it in full, for a dry run", name)
            return load()
        torch.set_rng_state(after)
        return model, report

    with torch.inference_mode(False):
        with _drawing_alike(group), _without_progress_bar():
            model, report = group.attempt(what, outline)
        stored = _move_to_meta(model)
        install_on(model)
        group.attempt(what, lambda: _allocate(model, stored, torch.device(mesh.device_type)))
        group.attempt(what, lambda: _fill(model, stored, group))
    return (model, report) if options.get("output_loading_info") else model


def load_weights(model: nn.Module, folder: Path) -> None:
    """Read a checkpoint into an installed transformers model, in place. All ranks must call this."""
    inner: Any = unwrapped(model)
    group = group_of(inner)

    def outline() -> dict[str, Tensor]:
        config = copy.deepcopy(full_config(inner))
        setattr(config, draft.REDIRECT, type(config).get_config_dict(folder)[0].get(draft.REDIRECT))
        with torch.random.fork_rng(devices=[]), setting(reads_are_deferred, True), _without_progress_bar():
            options = {"config": config, "dtype": _widest_dtype(inner), "output_loading_info": True}
            stored, report = original_class(inner).from_pretrained(folder, **options)
        state = stored.state_dict()
        if missing := sorted({*report["missing_keys"], *(held_state(inner).keys() - state.keys())}):
            raise CheckpointError(f"it lacks {_listed(missing)}")
        return state

    with torch.inference_mode(False):
        stored = group.attempt(f"load {folder}", outline)
        group.attempt(f"load {folder}", lambda: _fill(inner, stored, group))


def deferred_state(model: Any, files: Sequence[Any], settings: Any) -> dict[str, Tensor] | None:
    """The checkpoint's tensors, not read yet. None where transformers has to read the files itself."""
    if getattr(model, "_hf_peft_config_loaded", False):
        raise CheckpointError("it is an adapter; load its base model, and then call model.load_adapter with it")
    if settings.hf_quantizer is not None:
        raise CheckpointError("quantized weights cannot be sharded")
    if all(str(file).endswith(".safetensors") for file in files):
        return {name: tensor for file in files for name, tensor in stored_tensors(str(file)).items()}
    logger.warning("%s is no safetensors file, so each rank reads all of it", files[0])
    return None


def _widest_dtype(model: Any) -> torch.dtype:
    """transformers casts all tensors to one dtype, which must not round any on its way into the model."""
    dtypes = {spec.dtype for _, spec in held_state(model).values() if spec and spec.dtype.is_floating_point}
    return torch.float64 if torch.float64 in dtypes else model.dtype if dtypes == {model.dtype} else torch.float32


def _load(loader: Any, model_type: str | None, name: str, options: Mapping[str, Any]) -> Any:
    """Several model types may share a class. Each has its own config class, which decides the stored names."""
    with contextlib.ExitStack() as stack:
        own = getattr(loader, "config_class", None)
        if own and model_type != own.model_type and model_type in transformers.CONFIG_MAPPING:
            stack.enter_context(mock.patch.object(loader, "config_class", transformers.CONFIG_MAPPING[model_type]))
        return loader.from_pretrained(name, **{**options, "output_loading_info": True})


@contextlib.contextmanager
def _without_progress_bar() -> Iterator[None]:
    """That of transformers would run on every rank, and count no reading."""
    previous = transformers.logging.set_tqdm_hook(lambda make, args, named: make(*args, **named | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


@contextlib.contextmanager
def _drawing_alike(group: MeshGroup) -> Iterator[None]:
    """All ranks draw new weights as the first does. One that was seeded otherwise gets its own stream back."""
    own = torch.get_rng_state()
    first = torch.tensor(next(iter(group.gather(own.numpy()).values())))
    with torch.random.fork_rng(devices=[], enabled=not torch.equal(own, first)):
        torch.set_rng_state(first)
        yield


def _check_missing(model: Any, missing: set[str], name: str) -> None:
    """Only a checkpoint of another class may lack weights, and only those of a head or a whole pooling layer."""
    lacking = sorted(key for key, _ in model.named_parameters() if key in missing)
    may_be_new: set[int] = set()
    if type(model).__name__ not in (model.config.architectures or ()):
        may_be_new = set(map(id, model.parameters())) - set(map(id, model.base_model.parameters()))
        absent = {id(model.get_parameter(key)) for key in lacking}
        for child in model.base_model.children():
            kinds, own = set(map(type, child.modules())), set(map(id, child.parameters()))
            if nn.Linear in kinds and not kinds & {nn.ModuleList, nn.Embedding} and own <= absent:
                may_be_new |= own
    if lost := [key for key in lacking if id(model.get_parameter(key)) not in may_be_new]:
        raise CheckpointError(f"it lacks {_listed(lost)}")
    if lacking:
        logger.warning("%s lacks %s: newly initialised, alike on all ranks", name, _listed(lacking))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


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


def _move_to_meta(model: nn.Module) -> Mapping[str, Tensor]:
    """Returns the tensors that are still to be read."""
    stored = {name: t for name, _, _, t in named_tensors(model) if isinstance(t, deferred.Deferred)}
    _replace(model, lambda t: deferred.on_meta(t) if isinstance(t, deferred.Deferred) else None)
    return stored


def _allocate(model: nn.Module, stored: Mapping[str, Tensor], device: torch.device) -> None:
    if empty := [name for name, _, _, tensor in named_tensors(model) if tensor.is_meta and name not in stored]:
        raise CheckpointError(f"it has no values for {_listed(empty)}")
    _replace(
        model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device) if tensor.is_meta else None
    )
    model.to(device)


def _fill(model: nn.Module, stored: Mapping[str, Tensor], group: MeshGroup) -> None:
    targets = {
        id(held): (stored[name], local_part(held), spec)
        for name, (held, spec) in held_state(model).items()
        if name in stored and spec
    }
    total, quiet = sum(local.nbytes for _, local, _ in targets.values()), dist.get_rank() != group.ranks[0]
    with transformers.logging.tqdm(desc="Loading shards", total=total, unit="B", unit_scale=True, disable=quiet) as bar:
        for full, local, spec in targets.values():
            for box, in_local in spec.parts():
                for block in boxes.blocks(box, spec.shape, local.itemsize):
                    deferred.fetch(full, block, boxes.view(boxes.view(local, in_local), block, box))
            bar.update(local.nbytes)
    deferred.release()
