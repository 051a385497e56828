"""What surrounds the step of an optimizer that holds parameters of an installed model."""

import functools
import os
import re
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from codegen.runtime.training.parameters import Held, from_each_rank, held_parameters
from codegen.runtime.training.replicas import Replicas
from codegen.runtime.transport import TransportError

_ELEMENTWISE = {"Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_ELEMENTWISE |= {"SparseAdam", "Lion"}
# By name, since many libraries have their own class for each of these algorithms.
_NOT_ELEMENTWISE = re.compile(
    "adafactor|muon|lbfgs|shampoo|soap|lamb(?!da)|lars|novograd|galore|apollo|lomo|prodigy|dadapt|stableadam", re.I
)

_known: weakref.WeakKeyDictionary[optim.Optimizer, tuple[list[int], Replicas]] = weakref.WeakKeyDictionary()


def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_together(scaler: Any, optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """An overflow in one rank's shard makes all ranks skip the step and lower the scale."""
        overflows: dict[torch.device, Tensor] = unscale(scaler, optimizer, *args, **kwargs)
        for axis in _replicas(optimizer).axes:
            mine = sum((flag.to(scaler._scale) for flag in overflows.values()), torch.zeros_like(scaler._scale))
            overflows = {mine.device: from_each_rank(axis, mine).amax(0).clamp(max=1)}
        return overflows

    torch.amp.GradScaler._unscale_grads_ = unscale_together  # type: ignore[method-assign, assignment]


def forget_optimizers() -> None:
    """One that has stepped already may hold the parameters that install has just cut."""
    _known.clear()


def vet(optimizer: optim.Optimizer) -> None:
    _replicas(optimizer)


def _before_step(optimizer: optim.Optimizer, *_: object) -> None:
    replicas = _replicas(optimizer)
    if not replicas.axes or os.environ.get("CODEGEN_COMPARE_REPLICAS") == "0":
        return
    rates = {id(p): rate for g in optimizer.param_groups for rate in [float(g.get("lr") or 0)] for p in g["params"]}
    try:
        replicas.compare(rates)
    except TransportError as error:
        error.add_note("This rank is in optimizer.step(). All ranks must step, or skip a step, together.")
        raise


def _replicas(optimizer: optim.Optimizer) -> Replicas:
    keys = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    if optimizer not in _known or _known[optimizer][0] != keys:
        installed = held_parameters()
        parameters = [installed[key] for key in keys if key in installed]
        _require_elementwise(type(optimizer), parameters)
        _known[optimizer] = keys, Replicas(parameters)
    return _known[optimizer][1]


def _require_elementwise(kind: type[optim.Optimizer], parameters: Sequence[Held]) -> None:
    shard = next((held.name for held in parameters if held.cut_axes), None)
    if shard is None:
        return
    if any(_NOT_ELEMENTWISE.search(base.__name__) for base in kind.__mro__):
        raise RuntimeError(
            f"{kind.__name__} computes its update from whole tensors, and this rank holds only a shard of {shard}; "
            "use an elementwise optimizer, such as AdamW or SGD, for sharded parameters"
        )
    # A subclass that keeps its parent's step is as good as the parent.
    if getattr(kind.step, "__qualname__", "").removesuffix(".step") not in _ELEMENTWISE:
        warnings.warn(
            f"{kind.__name__} sees only this rank's shard of {shard}. It equals one process only if it updates each "
            "element by itself, with no norm, mean or product over a tensor",
            RuntimeWarning,
            stacklevel=2,
        )
