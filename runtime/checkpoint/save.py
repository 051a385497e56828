"""Writing an installed model as a folder that plain transformers, diffusers or peft loads."""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint import deferred, draft, files
from codegen.runtime.checkpoint.collect import collect
from codegen.runtime.checkpoint.local_shard import LocalShard, to_held
from codegen.runtime.checkpoint.models import FullState, group_of, is_peft_model, outline
from codegen.runtime.sharding.mesh_group import MeshGroup, job_lock
from codegen.runtime.sharding.modules import is_diffusers_model, is_transformer, original_name, unwrapped
from codegen.runtime.sharding.parameters import held_state
from codegen.runtime.sharding.spec import ShardSpec

# Scripts still pass these, and transformers ignores them.
_OBSOLETE = ("safe_serialization", "save_function")
Held = Mapping[str, tuple[Any, ShardSpec | None]]
# Fills a draft, which only the writing rank has. Returns the entry to the weights, if any, and their naming.
Write = Callable[[Path | None], tuple[str | None, draft.Naming]]


def save_pretrained(
    model: nn.Module, folder: Path, state_dict: Mapping[str, Any] | None = None, **options: Any
) -> None:
    """All ranks must call this. The first one writes."""
    model = unwrapped(model)
    (group := group_of(model)).meet("save_pretrained", "call codegen.save_pretrained(model, folder) on every rank")
    held = held_state(model) if state_dict is None else _given(model, state_dict)
    _save(model, folder, held, group, options)


def save_alone(model: nn.Module, folder: Path, state_dict: Mapping[str, Tensor], **options: Any) -> None:
    """For a rank that has the full tensors already."""
    _save(model, folder, _given(model, state_dict), MeshGroup((dist.get_rank(),)), options)


def _given(model: nn.Module, state_dict: Mapping[str, Any]) -> Held:
    own = held_state(model)
    held: dict[str, tuple[Any, ShardSpec | None]] = {}
    for key, value in state_dict.items():
        name = original_name(key)
        name = name if name in own else name.removeprefix("module.")  # DDP's
        if name in own and (spec := own[name][1]) and isinstance(value, Tensor):
            if value.shape != spec.shape:
                raise CheckpointError(f"state_dict[{key!r}] has the shape {list(value.shape)}, not {list(spec.shape)}")
            if isinstance(value, LocalShard):
                held[name] = (shard := to_held(value, spec, key)), spec.like(shard)
        held.setdefault(name, (value, ShardSpec.of(value) if isinstance(value, Tensor) else None))
    return held


def _save(model: Any, folder: Path, held: Held, group: MeshGroup, options: Mapping[str, Any]) -> None:
    what = f"save to {folder}"
    tensors = {name: (value, spec) for name, (value, spec) in held.items() if spec}
    adapters = is_peft_model(model) or (getattr(model, "_hf_peft_config_loaded", False) and is_transformer(model))
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        writer, full_tensors = collect(tensors, group)

        def begin() -> tuple[Write, Path | None]:
            if unfit := [name for name in held if name not in tensors or tensors[name][0].is_meta]:
                raise CheckpointError(f"{unfit[0]} is no tensor with values")
            write = (_adapters if adapters else _weights)(model, full_tensors, **options)
            if dist.get_rank() != writer:
                return write, None
            stack.enter_context(job_lock(folder.resolve()))
            begun = draft.begin(folder)
            stack.callback(draft.remove_unused, folder)
            return write, begun

        write, begun = group.attempt(what, begin)
        stack.callback(deferred.release)
        entry, naming = group.attempt(what, lambda: write(begun))
        group.attempt(what, lambda: draft.publish(begun, entry, naming) if begun else None)


def _weights(
    model: Any,
    full_tensors: dict[str, Tensor],
    *,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    save_original_format: bool = True,
    **unknown: Any,
) -> Write:
    if refused := [name for name, value in unknown.items() if value and name not in _OBSOLETE]:
        raise CheckpointError(f"{refused[0]} is not supported; max_shard_size, variant and save_original_format are")
    twin = None
    if isinstance(model, transformers.PreTrainedModel):
        held = {name: value for name, (value, _) in held_state(model).items()}
        forms = {name: nn.Parameter(deferred.on_meta(tensor), False) for name, tensor in full_tensors.items()}
        twin = outline(model, {id(held[name]): form for name, form in forms.items() if name in held})
        ties = model.all_tied_weights_keys.items()
        dropped = {target for target, source in ties if source in full_tensors and held.get(target) is held.get(source)}
        dropped.update(model._keys_to_ignore_on_save or ())
        full_tensors = {name: tensor for name, tensor in full_tensors.items() if name not in dropped}
        if save_original_format:
            full_tensors = revert_weight_conversion(twin, full_tensors)
    naming = draft.Naming("diffusion_pytorch_model" if is_diffusers_model(model) else "model", variant)
    split = split_state_dict_into_shards_factory(
        full_tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=naming.file("{suffix}"),
        max_shard_size=max_shard_size,
    )

    def write(begun: Path | None) -> tuple[str, draft.Naming]:
        failure = None
        for file, names in split.filename_to_tensors.items():
            blocks = files.contents({name: full_tensors[name] for name in names}, send_only=begun is None)
            try:
                if begun and not failure:
                    with (begun / file).open("wb") as stream:
                        stream.writelines(blocks)
            except OSError as error:
                failure = error
            for _ in blocks:  # the other ranks send all their blocks, even to a full disk
                pass
        if failure:
            raise failure
        entry = naming.entries[split.is_sharded]
        if begun and split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (begun / entry).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        if begun and twin is not None:
            _write_settings(twin, begun)
        if begun and is_diffusers_model(model):
            outline(model, {}).save_config(begun)
        return entry, naming

    return write


def _write_settings(model: Any, begun: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if model._auto_class is not None:
        transformers.dynamic_module_utils.custom_object_save(model, begun, config=config)
    config.save_pretrained(begun)
    # transformers writes its config class's type, although the weights' names follow the instance's.
    if config.model_type != type(config).model_type:
        settings = json.loads((begun / draft.CONFIG).read_bytes()) | {"model_type": config.model_type}
        (begun / draft.CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    if model.can_generate():
        model.generation_config.save_pretrained(begun)


def _adapters(model: Any, full_tensors: dict[str, Tensor], **options: Any) -> Write:
    """Adapters are small, so the writer gets them in full and peft does the rest."""
    from peft import get_peft_model_state_dict

    embeddings = options.get("save_embedding_layers", "auto")
    wanted = {
        id(tensor)
        for adapter in model.peft_config
        for tensor in get_peft_model_state_dict(model, full_tensors, adapter, save_embedding_layers=embeddings).values()
    }

    def write(begun: Path | None) -> tuple[None, draft.Naming]:
        state = {
            name: deferred.fetched_in_full(tensor, send_only=begun is None)
            for name, tensor in full_tensors.items()
            if id(tensor) in wanted
        }
        if begun and (card := draft.destination(begun) / draft.CARD).is_file():
            (begun / card.name).write_bytes(card.read_bytes())  # peft adds to the model card
        if begun:
            type(model).save_pretrained(model, os.fspath(begun), state_dict=FullState(full_tensors | state), **options)
        return None, draft.ADAPTERS

    return write
