"""What surrounds the step of an optimizer that holds parameters of an installed model."""

import inspect
import os
import sys
import traceback
import weakref
from typing import Any

import torch
from torch import Tensor, optim

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.full_tensors import Loan
from codegen.runtime.collectives.guarded_tensors import UNGUARDED, Guarded, guard, spec_on, unguard
from codegen.runtime.collectives.sketches import settle
from codegen.runtime.sharding.lockstep import call_on, in_any_call
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.training.replicas import Replicas

# These only save time: their steps run on unguarded tensors. Any other step is judged by what it does.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam".split()
_ELEMENTWISE_STEPS = {inspect.unwrap(getattr(optim, name).step) for name in _ELEMENTWISE}

_known: weakref.WeakKeyDictionary[optim.Optimizer, tuple[list[int], Replicas]] = weakref.WeakKeyDictionary()
_unguarded: weakref.WeakKeyDictionary[optim.Optimizer, list[tuple[Tensor, Any]]] = weakref.WeakKeyDictionary()


def forget_optimizers() -> None:
    """One that has stepped already may hold the parameters that install has just sharded."""
    _known.clear()


def before_step(optimizer: optim.Optimizer, *_: object) -> None:
    replicas = replicas_of(optimizer)
    if not replicas.axes:
        return
    with call_on(replicas.axes, "steps an optimizer"):
        for lockstep in {axis.lockstep for axis in replicas.axes if axis.lockstep}:
            settle(lockstep)
        if os.environ.get("CODEGEN_COMPARE_REPLICAS") != "0":
            groups = optimizer.param_groups
            replicas.compare({id(p): rate for g in groups for rate in [float(g.get("lr") or 0)] for p in g["params"]})
    _guard_state(optimizer)
    if inspect.unwrap(type(optimizer).step) in _ELEMENTWISE_STEPS:
        _unguarded[optimizer] = [
            (tensor, spec_on(tensor)) for tensor in _tensors(optimizer) if type(tensor) in UNGUARDED
        ]
        for tensor, _spec in _unguarded[optimizer]:
            unguard(tensor)
    else:
        Guarded.observer = _Judge(type(optimizer).__name__)


def after_step(optimizer: optim.Optimizer, *_: object) -> None:
    if not replicas_of(optimizer).axes:
        return
    Guarded.observer = None
    Loan.writes += 1
    for tensor, spec in _unguarded.pop(optimizer, ()):
        guard(tensor, spec)
    _guard_state(optimizer)


def replicas_of(optimizer: optim.Optimizer) -> Replicas:
    keys = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    if optimizer not in _known or _known[optimizer][0] != keys:
        known = installed_parameters()
        _known[optimizer] = keys, Replicas([known[key] for key in keys if key in known])
    return _known[optimizer][1]


def _tensors(optimizer: optim.Optimizer) -> list[Any]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with torch._C.DisableTorchFunctionSubclass():
        gradients = [parameter.grad for parameter in parameters]
    return [*parameters, *gradients, *(value for state in optimizer.state.values() for value in _values(state))]


def _values(state: Any) -> Any:
    return state.values() if isinstance(state, dict) else ()


def _guard_state(optimizer: optim.Optimizer) -> None:
    """State of a sharded parameter's shape is sharded alike."""
    with torch._C.DisableTorchFunctionSubclass():
        for parameter, state in optimizer.state.items():
            for value in _values(state) if (spec := spec_on(parameter)) else ():
                if type(value) is Tensor and value.shape == parameter.shape:
                    guard(value, spec)


class _Judge:
    """Norms and matmuls of a shard are those of the full tensor, but its shape stays the shard's. A step that uses
    both, such as one that divides a norm by the number of elements, cannot be right."""

    def __init__(self, name: str) -> None:
        self._name, self._seen = name, set[bool]()

    def __call__(self, tensor_name: str, needs_full: bool) -> None:
        if in_any_call():  # a closure is running the model
            return
        if not any(
            frame.f_globals is vars(sys.modules[optim.Optimizer.__module__]) for frame, _ in traceback.walk_stack(None)
        ):
            Guarded.observer = None  # the step has raised
            return
        self._seen.add(needs_full)
        if len(self._seen) == 2:
            raise ShardError(
                f"{self._name} computes its update from full tensors and their shapes, and this rank holds only a "
                f"shard of {tensor_name}; use an elementwise optimizer, such as AdamW or SGD, for sharded parameters"
            )
