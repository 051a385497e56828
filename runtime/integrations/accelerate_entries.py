"""Where accelerate first meets an installed model, and its functions that are given no accelerator."""

import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.sharding.installation import installation_of, installations
from codegen.runtime.training.batches import DataRanks, current_data_ranks, replica_place

_LIBRARIES = ("accelerate.", "transformers.", "trl.")

# Holds the accelerator that has last prepared something, for which the script calls the functions below.
_latest: weakref.WeakValueDictionary[None, Any] = weakref.WeakValueDictionary()


def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    _latest[None] = accelerator
    models = (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module))
    if hasattr(accelerator, "data_ranks") or not (
        installation := next(filter(None, map(installation_of, models)), None)
    ):
        return original(accelerator, *args, **kwargs)
    from codegen.runtime.integrations.accelerate import count_replicas  # which imports accelerate

    count_replicas(accelerator, installation)
    return getattr(accelerator, original.__name__)(*args, **kwargs)


def num_processes(original: Callable[..., int], accelerator: Any) -> int:
    place = _expected_place(accelerator)
    return place[1] if place else original(accelerator)


def process_index(original: Callable[..., int], accelerator: Any) -> int:
    place = _expected_place(accelerator)
    return place[0] if place else original(accelerator)


def _expected_place(accelerator: Any) -> tuple[int, int] | None:
    """For a script that asks between install and `prepare`. Libraries ask on behalf of other models too."""
    if getattr(accelerator, "_models", True) or sys._getframe(3).f_globals["__name__"].startswith(_LIBRARIES):
        return None
    running = [installation for installation in installations() if installation.lockstep]
    return replica_place(running[-1]) if running else None


def _data_ranks() -> DataRanks | None:
    return current_data_ranks.get() or getattr(_latest.get(None), "data_ranks", None)


def gather(original: Callable[..., Any], tensor: Any) -> Any:
    return map_tensors(ranks.gather, tensor) if (ranks := _data_ranks()) else original(tensor)


def gather_object(original: Callable[..., Any], items: Any) -> Any:
    ranks = _data_ranks()
    return [item for part in ranks.gather_objects(items) for item in part] if ranks else original(items)


def load_model(original: Callable[..., Any], model: nn.Module, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if not installation_of(model):
        return original(model, filename, *args, **kwargs)
    from codegen.runtime.loading.weights import load_weights  # which imports transformers

    load_weights(model, Path(filename))
    return [], []
