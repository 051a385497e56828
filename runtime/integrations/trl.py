"""TRL's trainers: the reference model that they load, and the size of a generation batch. TRL is never imported."""

import copy
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from codegen.plan.errors import InstallError
from codegen.plan.files import digest
from codegen.runtime.checkpoint.models import group_of
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.modules import setting
from codegen.runtime.sharding.parameters import held_state
from codegen.runtime.sharding.spec import local_part
from codegen.runtime.training.batches import DataRanks, current_data_ranks

_trained: ContextVar[Any] = ContextVar("trained", default=None)
_GAVE_SIZE = "_gave_generation_batch_size"


def build_trainer(original: Callable[..., None], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    trained = model if isinstance(model, nn.Module) and installation_of(model) else None
    with setting(_trained, trained), setting(current_data_ranks, None):
        original(trainer, model, *args, **kwargs)


def note_replicas(ranks: DataRanks) -> None:
    """For the rest of a TRL trainer's constructor."""
    if _trained.get() is not None:
        current_data_ranks.set(ranks)


def set_seed(original: Callable[..., None], seed: int, device_specific: bool = False, **options: Any) -> None:
    if device_specific and (ranks := current_data_ranks.get()):
        return original(seed + ranks.index, **options)
    return original(seed, device_specific=device_specific, **options)


def hash_module(original: Callable[..., str], module: nn.Module) -> str:
    """Of all ranks' shards."""
    if not installation_of(module):
        return original(module)
    shards = {name: local_part(value) for name, (value, spec) in held_state(module).items() if spec}
    return digest(repr(group_of(module).gather(original(SimpleNamespace(state_dict=lambda: shards)))))


def load_reference(original: Callable[..., Any], model_id: str, *args: Any, **kwargs: Any) -> Any:
    """It gets the trained model's plan, and is read in slices."""
    trained = _trained.get()
    installation = trained and installation_of(trained)
    if not (installation and installation.group and model_id == trained.config._name_or_path):
        return original(model_id, *args, **kwargs)
    from codegen.runtime.loading.pretrained import load_in_slices  # which imports transformers
    from codegen.runtime.loading.weights import move_to_meta

    def outline() -> tuple[nn.Module, Mapping[str, Tensor]]:
        model = original(model_id, *args, **kwargs | {"device_map": None})
        return model, move_to_meta(model)

    return load_in_slices(model_id, installation.group, outline, installation.install_alike)


def note_generation_batch(original: Callable[..., None], config: Any) -> None:
    """Afterwards both sizes are set, and nothing shows which of them the user gave."""
    vars(config)[_GAVE_SIZE] = config.generation_batch_size is not None
    original(config)


def with_generation_batch(args: Any, replicas: int) -> Any:
    """The config has counted each rank as a process with prompts of its own."""
    if not getattr(args, "steps_per_generation", None):
        return args
    batch = args.per_device_train_batch_size * replicas
    if args.generation_batch_size == batch * args.steps_per_generation:
        return args
    is_default = args.steps_per_generation == args.gradient_accumulation_steps
    if not (_GAVE_SIZE in vars(args) or is_default):
        raise InstallError(
            f"this {type(args).__name__} has sized its generation batch for {dist.get_world_size()} processes; "
            "build it after codegen.install or codegen.from_pretrained"
        )
    args = copy.copy(args)
    if vars(args).get(_GAVE_SIZE):
        args.steps_per_generation = args.generation_batch_size // batch
    args.generation_batch_size = batch * args.steps_per_generation
    if args.generation_batch_size % args.num_generations:
        raise InstallError(
            f"the {replicas} replica(s) generate {args.generation_batch_size} completions at a time, which "
            f"num_generations={args.num_generations} does not divide; raise per_device_train_batch_size"
        )
    return args
