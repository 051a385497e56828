"""torch's optimizers and `GradScaler`."""

import functools
import gc
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from codegen.runtime.checkpoint import optimizer_state
from codegen.runtime.training.optimizers import forget_optimizers, replicas_of


def with_state_dict_hooks(original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _register_hooks(optimizer)


def adopt_optimizers() -> None:
    """For those that were made before install."""
    forget_optimizers()
    _hook_existing_optimizers(Optimizer.__init__)


@functools.lru_cache(maxsize=1)
def _hook_existing_optimizers(patched_constructor: object) -> None:
    """Once each time that the constructor is patched, since torch keeps no list of them and this search is slow."""
    for found in gc.get_objects():
        if issubclass(type(found), Optimizer) and "_optimizer_state_dict_post_hooks" in vars(found):
            _register_hooks(found)


def _register_hooks(optimizer: Optimizer) -> None:
    if optimizer_state.after_state_dict not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(optimizer_state.after_state_dict)
        optimizer.register_load_state_dict_pre_hook(optimizer_state.before_load, prepend=True)


def unscale_together(original: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """An overflow in one rank's shard makes all ranks skip the step and lower the scale."""
    # torch unscales all gradients in one call, which cannot take FSDP's DTensors beside the experts' plain tensors.
    by_mesh = defaultdict(list)
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    overflows: dict[torch.device, Tensor] = {}
    for parameters in by_mesh.values():
        part = optimizer if len(by_mesh) == 1 else SimpleNamespace(param_groups=[{"params": parameters}])
        for device, flag in original(scaler, part, *args, **kwargs).items():
            overflows[device] = flag.maximum(overflows.get(device, flag))
    for axis in replicas_of(optimizer).axes:
        mine = sum((flag.to(scaler._scale) for flag in overflows.values()), torch.zeros_like(scaler._scale))
        overflows = {mine.device: axis.from_each_rank(mine).amax(0).clamp(max=1)}
    return overflows
