"""Loading a checkpoint, of which each rank reads only its own slices."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan.errors import CheckpointError
from codegen.plan.records import Source
from codegen.runtime.checkpoint import draft
from codegen.runtime.checkpoint.files import stored_tensors
from codegen.runtime.checkpoint.models import full_config, group_of, original_class
from codegen.runtime.install.generated import Generated
from codegen.runtime.loading import reads_are_deferred
from codegen.runtime.loading.classes import model_class, stored_settings
from codegen.runtime.loading.quantized_formats import Scheme, as_floats, method_of
from codegen.runtime.loading.quantized_shards import read_quantized
from codegen.runtime.loading.weights import allocate, fill, listed, move_to_meta, parameters_on_meta, read_state
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import is_transformer, setting, unwrapped
from codegen.runtime.sharding.parameters import held_state

logger = logging.getLogger("codegen")
_PLACING_OPTIONS = "device_map device_mesh tp_plan tp_size distributed_config parallel_config gguf_file".split()
_scheme: ContextVar[Scheme | None] = ContextVar("scheme", default=None)  # of the checkpoint that is being loaded


@attrs.frozen
class Request:
    """The arguments of `codegen.from_pretrained` that say what to load."""

    name: str
    folder: Path | None
    model_class: str | type | None
    options: Mapping[str, Any]


def from_pretrained(
    request: Request, mesh: DeviceMesh, install_on: Callable[[nn.Module], object], build: Callable[[Source], nn.Module]
) -> Any:
    """`build` calls a plan's factory."""
    group, name, options = MeshGroup.of(mesh), request.name, dict(request.options)
    asked = options.pop("quantization_config", None)
    in_floats = options.pop("dequantize", False) or getattr(asked, "dequantize", False)
    reports = []

    def outline() -> tuple[nn.Module, Mapping[str, Tensor]]:
        if placing := [option for option in _PLACING_OPTIONS if options.get(option) is not None]:
            raise CheckpointError(f"the plan and the mesh place the weights; leave out {placing[0]}")
        if asked is not None and not in_floats:
            raise CheckpointError("weights are not quantized while they load; leave out quantization_config")
        source = Generated.read(request.folder).plan.source if request.folder else Source()
        if source.factory and not (source.config or request.model_class):
            return _from_factory(functools.partial(build, source), Path(name), options)
        loader = model_class(source, name, options, request.model_class)
        model, report = _load(loader, source.model_type, name, options)
        _check_missing(model, report["missing_keys"], name)
        reports.append(report)
        return model, move_to_meta(model)

    model = load_in_slices(name, group, outline, install_on, in_floats)
    return (model, reports[0]) if options.get("output_loading_info") else model


def load_in_slices(
    name: str,
    group: MeshGroup,
    outline: Callable[[], tuple[nn.Module, Mapping[str, Tensor]]],
    install_on: Callable[[nn.Module], object],
    in_floats: bool = False,
) -> nn.Module:
    """`outline` gives the model on the meta device, and its tensors that are still to be read."""
    with torch.inference_mode(False):
        with _drawing_alike(group), _deferring_reads():
            model, stored = group.attempt(f"load {name}", outline)
            is_quantized = _scheme.get() is not None
        install_on(model)
        if is_quantized and not in_floats:
            stored = group.attempt(f"load {name}", lambda: read_quantized(model, stored))
        group.attempt(f"load {name}", lambda: allocate(model, stored, torch.device(group.device_type)))
        group.attempt(f"load {name}", lambda: fill(model, stored, group))
    return model


def _from_factory(
    build: Callable[[], nn.Module], path: Path, options: Mapping[str, Any]
) -> tuple[nn.Module, Mapping[str, Tensor]]:
    if unknown := sorted(options.keys() - {"dtype"}):
        raise CheckpointError(f"a model from a factory takes only the option dtype, not {unknown[0]}")
    with parameters_on_meta():
        model = build().eval()
    return model.to(dtype=options.get("dtype")), read_state(model, path)


def reload(model: nn.Module, folder: Path) -> None:
    """Read a checkpoint into an installed transformers model, in place. All ranks must call this."""
    inner: Any = unwrapped(model)
    group = group_of(inner)

    def outline() -> dict[str, Tensor]:
        config = copy.deepcopy(full_config(inner))
        setattr(config, draft.REDIRECT, type(config).get_config_dict(folder)[0].get(draft.REDIRECT))
        with torch.random.fork_rng(devices=[]), _deferring_reads():
            options = {"config": config, "dtype": _widest_dtype(inner), "output_loading_info": True}
            stored, report = original_class(inner).from_pretrained(folder, **options)
        state = stored.state_dict()
        if missing := sorted({*report["missing_keys"], *(held_state(inner).keys() - state.keys())}):
            raise CheckpointError(f"it lacks {listed(missing)}")
        return state

    with torch.inference_mode(False):
        stored = group.attempt(f"load {folder}", outline)
        group.attempt(f"load {folder}", lambda: fill(inner, stored, group))


def deferred_state(model: Any, files: Sequence[Any]) -> dict[str, Tensor]:
    """The checkpoint's tensors, not read yet."""
    if getattr(model, "_hf_peft_config_loaded", False):
        raise CheckpointError("it is an adapter; load its base model, and then call model.load_adapter with it")
    tensors = {name: tensor for file in files for name, tensor in stored_tensors(str(file)).items()}
    floats = as_floats(tensors, _scheme.get(), model.state_dict())
    return _with_stacked_experts(floats) if _scheme.get() and _lists_experts_when_quantized(model) else floats


def _lists_experts_when_quantized(model: nn.Module) -> bool:
    """transformers' quantizer would replace these stacks by lists of layers, and so converts nothing for them."""
    swapped = transformers.quantizers.base.MODULES_TO_PATCH_FOR_QUANTIZATION
    methods = (swapped.get(type(module).__name__, {}).get("quantization_methods", ()) for module in model.modules())
    return any("compressed-tensors" in each for each in methods)


def _with_stacked_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for prefix in [key.removesuffix(first) for key in tensors if key.endswith(first := ".0.down_proj.weight")]:
        stacks: dict[str, list[Tensor]] = {"gate": [], "up": [], "down": []}
        for layer, stack in stacks.items():
            while (key := f"{prefix}.{len(stack)}.{layer}_proj.weight") in tensors:
                stack.append(tensors.pop(key))
        gate, up, down = (torch.stack(stack).transpose(1, 2) for stack in stacks.values())
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 2), f"{prefix}.down_proj": down}
    return tensors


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
        if hasattr(loader, "load_config") and (settings := stored_settings(name, options).get("quantization_config")):
            raise CheckpointError(
                f"it is quantized with {method_of(settings)}, and a diffusers model must be in floats"
            )
        return loader.from_pretrained(name, **{**options, "output_loading_info": True})


@contextlib.contextmanager
def _deferring_reads() -> Iterator[None]:
    quantizer = mock.patch.object(transformers.modeling_utils, "get_hf_quantizer", _without_quantizer)
    with setting(reads_are_deferred, True), setting(_scheme, None), quantizer, _without_progress_bar():
        yield


def _without_quantizer(config: Any, _: object, device_map: Any, *args: Any, **kwargs: Any) -> tuple[None, Any, Any]:
    """transformers would swap the layers, or widen the weights. It builds the float model, which the plan describes."""
    for each in (config.get_text_config(decoder=True), config):
        if settings := vars(each).pop("quantization_config", None):
            _scheme.set(Scheme.of(settings.to_dict() if hasattr(settings, "to_dict") else settings))
    return None, config, device_map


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
    if is_transformer(model) and type(model).__name__ not in (model.config.architectures or ()):
        may_be_new = set(map(id, model.parameters())) - set(map(id, model.base_model.parameters()))
        absent = {id(model.get_parameter(key)) for key in lacking}
        for child in model.base_model.children():
            kinds, own = set(map(type, child.modules())), set(map(id, child.parameters()))
            if nn.Linear in kinds and not kinds & {nn.ModuleList, nn.Embedding} and own <= absent:
                may_be_new |= own
    if lost := [key for key in lacking if id(model.get_parameter(key)) not in may_be_new]:
        raise CheckpointError(f"it lacks {listed(lost)}")
    if lacking:
        logger.warning("%s lacks %s: newly initialised, alike on all ranks", name, listed(lacking))
