"""Where accelerate first meets an installed model, and its functions that are given no accelerator."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.training.batches import current_data_ranks


def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    models = (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module))
    if hasattr(accelerator, "data_ranks") or not (
        installation := next(filter(None, map(installation_of, models)), None)
    ):
        return original(accelerator, *args, **kwargs)
    from codegen.runtime.integrations.accelerate import count_replicas  # which imports accelerate

    count_replicas(accelerator, installation)
    return getattr(accelerator, original.__name__)(*args, **kwargs)


def gather(original: Callable[..., Any], tensor: Any) -> Any:
    return map_tensors(ranks.gather, tensor) if (ranks := current_data_ranks.get()) else original(tensor)


def gather_object(original: Callable[..., Any], items: Any) -> Any:
    ranks = current_data_ranks.get()
    return [item for part in ranks.gather_objects(items) for item in part] if ranks else original(items)


def load_model(original: Callable[..., Any], model: nn.Module, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if not installation_of(model):
        return original(model, filename, *args, **kwargs)
    from codegen.runtime.loading.weights import load_weights  # which imports transformers

    load_weights(model, Path(filename))
    return [], []
