"""The methods of a transformers model that would take a shard for the full tensor, or one rank for all."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from codegen.plan.errors import InstallError
from codegen.runtime.checkpoint.local_shard import LocalShard
from codegen.runtime.checkpoint.models import FullState, group_of, outline
from codegen.runtime.collectives.guarded_tensors import spec_on
from codegen.runtime.collectives.ports import by_key, call_with
from codegen.runtime.install.calls import call
from codegen.runtime.loading import reads_are_deferred
from codegen.runtime.parallel.loss.sharded_logits import full_logits
from codegen.runtime.serving.generation import GuardedStreamer, start_together
from codegen.runtime.sharding.installation import Installation, installation_of, installed, record_of
from codegen.runtime.sharding.modules import named_tensors, original_name
from codegen.runtime.sharding.parameters import held_state
from codegen.runtime.sharding.spec import ShardSpec, is_distributed, local_part

_OF_ONE_RANK = ("streamer", "stopping_criteria", "max_time")


def generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gives the ranks one random state, and `stopping_criteria` that end a sequence on all of them at once."""
    installation = record.installation if (record := installed(model)) else None
    # With a paged cache it only calls `generate_batch`, whose thread makes the calls.
    if not (installation and installation.group) or kwargs.get("cache_implementation") == "paged":
        return original(model, *args, **kwargs)
    lockstep, streamer, guarded = installation.lockstep, kwargs.get("streamer"), None
    if lockstep and streamer is not None and not isinstance(streamer, GuardedStreamer):
        kwargs["streamer"] = guarded = GuardedStreamer(streamer)
    work = functools.partial(_generate, original, model, installation, guarded, args, kwargs)
    if lockstep is None or lockstep.is_inside():
        result = work()
    else:
        alike = {name: value for name, value in kwargs.items() if name not in _OF_ONE_RANK}
        result = call(record_of(model), "generates with", work, args[:1], alike)
    if guarded is not None and guarded.error:
        raise guarded.error
    return result


def _generate(
    original: Callable[..., Any],
    model: Any,
    installation: Installation,
    guarded: GuardedStreamer | None,
    args: Any,
    kwargs: Any,
) -> Any:
    from transformers import MaxTimeCriteria, StoppingCriteriaList

    values = by_key(args, kwargs)
    config_at, criteria_at = 1 if len(args) > 1 else "generation_config", 3 if len(args) > 3 else "stopping_criteria"
    if guarded is not None:
        values[criteria_at] = [*(values.get(criteria_at) or ()), guarded]
    config, criteria = values.get(config_at), list(values.get(criteria_at) or ())
    stated = getattr(config, "max_time", None), model.generation_config.max_time
    limits = (kwargs["max_time"],) if "max_time" in kwargs else stated  # None, too, overrides the configs
    if (seconds := next((limit for limit in limits if limit is not None), math.inf)) < math.inf:
        # Our clock replaces the one that transformers would add, which each rank would read alone.
        if not any(type(criterion) is MaxTimeCriteria for criterion in criteria):
            criteria.append(MaxTimeCriteria(seconds))
        if config is None or "max_time" in kwargs:
            values["max_time"] = math.inf
        else:
            values[config_at] = config = copy.deepcopy(config)
            config.max_time = math.inf
    if installation.batch_axes and (agreed := start_together(installation.batch_axes, model.device, criteria)):
        values[criteria_at] = StoppingCriteriaList(agreed)
    return call_with(functools.partial(original, model), values)


def generate_from_full_logits(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with full_logits():
        return original(model, *args, **kwargs)


def num_parameters(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Also for peft's wrapper."""
    if not installation_of(model):
        return original(model, *args, **kwargs)
    full = {
        id(held): nn.Parameter(torch.empty(spec.shape, dtype=spec.dtype, device="meta"), held.requires_grad)
        for held, spec in held_state(model).values()
        if spec and isinstance(held, nn.Parameter)
    }
    return original(outline(model, full), *args, **kwargs)


def unknown_cache_shape(*_: object) -> None:
    """The config counts the heads of all ranks, so a static cache has to wait for this rank's first keys."""


def prepare_cache(
    original: Callable[..., Any], model: nn.Module, config: Any, inputs: Any, mode: Any, batch: int, length: int
) -> None:
    prepare = functools.partial(original, model, config, inputs, mode, batch)
    record_of(model).decode_step.prepare_cache(prepare, config, inputs, mode, length)


def sample(
    original: Callable[..., Any],
    model: nn.Module,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    settings = input_ids, logits_processor, stopping_criteria
    is_ours = vars(generation_config).pop("_runs_own_loop", False)
    if is_ours and not synced_gpus and input_ids.device == model.device:
        return record_of(model).decode_step.loop(generation_config, streamer).run(*settings, inputs)
    return original(model, *settings, generation_config, synced_gpus, streamer, **inputs)


def get_compiled_call(_: object, model: nn.Module, config: object) -> Any:
    return record_of(model).decode_step.compiled_call()


def save_pretrained(
    original: Callable[..., None],
    model: nn.Module,
    /,
    save_directory: str | os.PathLike[str],
    *args: Any,
    **options: Any,
) -> None:
    """Also for peft's wrapper."""
    if not installation_of(model) or isinstance(options.get("state_dict"), FullState):
        return original(model, save_directory, *args, **options)
    from codegen.runtime.checkpoint import save  # which imports transformers

    if args:
        raise TypeError("save_pretrained of an installed model takes its options by keyword")
    group, state, is_main = group_of(model), options.pop("state_dict", None), options.pop("is_main_process", True)
    state = model.state_dict() if state is None else state
    if not any(isinstance(value, LocalShard) or is_distributed(value) for value in state.values()):
        # An empty one is what FSDP's users get on the ranks that are not to write.
        if state and is_main and dist.get_rank() == group.ranks[0]:
            save.save_alone(model, Path(save_directory), state, **options)
    else:
        save.save_pretrained(model, Path(save_directory), state_dict=state, **options)
    return None


def resize_token_embeddings(
    original: Callable[..., Any],
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    table = model.get_input_embeddings()
    ends = [module for end in (table, model.get_output_embeddings()) if end is not None for module in end.modules()]
    if not any(record and record.site for record in map(installed, ends)):
        return original(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
    rows = next(module.num_embeddings for module in ends if isinstance(module, nn.Embedding))
    wanted = new_num_tokens or rows
    wanted += -wanted % (pad_to_multiple_of or 1)
    if wanted != rows:
        raise InstallError(
            f"the plan is for a vocabulary of {rows}, not {wanted}; call resize_token_embeddings before freeze and "
            f"install. The full size is config.vocab_size, since the embedding's weight may be only this rank's rows"
        )
    return table


def load_state_dict(original: Callable[..., Any], checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    """Also for diffusers, which passes on a state dict that it has already."""
    if not reads_are_deferred.get() or isinstance(checkpoint_file, dict):
        return original(checkpoint_file, *args, **kwargs)
    from codegen.runtime.checkpoint.files import stored_tensors  # which imports transformers

    return stored_tensors(os.fspath(checkpoint_file))


def load_pretrained_model(
    original: Callable[..., Any],
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """transformers finds the files, renames, converts, casts and ties as ever."""
    if reads_are_deferred.get():
        from codegen.runtime.loading.pretrained import deferred_state  # which imports transformers

        state_dict = deferred_state(model, checkpoint_files) or state_dict
    is_adapter = installed(model) and kwargs.get("expected_keys")
    with _full_parameters(model, kwargs["expected_keys"]) if is_adapter else contextlib.nullcontext():
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


@contextlib.contextmanager
def _full_parameters(model: nn.Module, names: list[str]) -> Iterator[None]:
    """For `load_adapter`. transformers fills full stand-ins, from which the parameters take their shards."""
    held = held_state(model)
    places = [
        (owner, attribute, tensor, spec)
        for name, owner, attribute, tensor in named_tensors(model)
        if name in names and (spec := held[original_name(name)][1])
    ]
    for owner, attribute, _, spec in places:
        owner._parameters[attribute] = nn.Parameter(torch.empty(spec.shape, dtype=spec.dtype, device="meta"))
    try:
        yield
    finally:
        for owner, attribute, tensor, spec in places:
            full, owner._parameters[attribute] = owner._parameters[attribute], tensor  # type: ignore[assignment]
            if full is not None and not full.is_meta:
                rest = ShardSpec.of(tensor) if spec_on(full) else spec  # assigning it has sharded it for the plan
                local_part(tensor).copy_(rest.shard(full.detach(), view=True))


def build_trainer(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if installation := installation_of(trainer.model):
        from codegen.runtime.integrations.trainer import adapt  # which imports accelerate

        adapt(trainer, installation)
