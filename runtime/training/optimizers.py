"""What surrounds the step of an optimizer that holds parameters of an installed model."""

import inspect
import os
import sys
import traceback
import weakref
from typing import Any

from torch import Tensor, optim

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.full_tensors import Loan
from codegen.runtime.collectives.guarded_tensors import UNGUARDED, Guarded, guard, on_shards, spec_on, unguard
from codegen.runtime.collectives.optimizer_shards import entries, guard_state, sees_full_tensors, set_sees_full_tensors
from codegen.runtime.collectives.sketches import settle
from codegen.runtime.sharding.lockstep import call_on, in_any_call
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.sharding.spec import ShardSpec, is_distributed
from codegen.runtime.training.replicas import Replicas

# These only save time: their steps run on unguarded tensors. Any other step sees full tensors.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam".split()
_ELEMENTWISE_STEPS = {inspect.unwrap(getattr(optim, name).step) for name in _ELEMENTWISE}

_known: weakref.WeakKeyDictionary[optim.Optimizer, tuple[list[int], Replicas]] = weakref.WeakKeyDictionary()
_unguarded: weakref.WeakKeyDictionary[optim.Optimizer, list[tuple[Tensor, Any]]] = weakref.WeakKeyDictionary()
_steps: list["_Step"] = []


def forget_optimizers() -> None:
    """One that has stepped already may hold the parameters that install has just sharded."""
    _known.clear()


@on_shards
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
    is_elementwise = inspect.unwrap(type(optimizer).step) in _ELEMENTWISE_STEPS
    for parameter in () if is_elementwise else _parameters(optimizer):
        if is_distributed(parameter) and not spec_on(parameter):  # FSDP alone shards it
            guard(parameter, ShardSpec.of(parameter))
    guard_state(optimizer)
    if is_elementwise:
        set_sees_full_tensors(optimizer, False)
        _unguarded[optimizer] = [
            (tensor, spec_on(tensor)) for tensor in _tensors(optimizer) if type(tensor) in UNGUARDED
        ]
        for tensor, _spec in _unguarded[optimizer]:
            unguard(tensor)
    else:
        set_sees_full_tensors(optimizer, sees_full_tensors(optimizer) is not False)
        _steps.append(_Step(optimizer))
        Guarded.step = _steps[-1]


def after_step(optimizer: optim.Optimizer, *_: object) -> None:
    if not replicas_of(optimizer).axes:
        return
    while any(step.optimizer() is optimizer for step in _steps):  # an optimizer may step others
        _steps.pop()
    Guarded.step = _steps[-1] if _steps else None
    Loan.writes += 1
    for tensor, spec in _unguarded.pop(optimizer, ()):
        guard(tensor, spec)
    guard_state(optimizer)


def replicas_of(optimizer: optim.Optimizer) -> Replicas:
    keys = list(map(id, _parameters(optimizer)))
    if optimizer not in _known or _known[optimizer][0] != keys:
        known = installed_parameters()
        _known[optimizer] = keys, Replicas([known[key] for key in keys if key in known])
    return _known[optimizer][1]


def _parameters(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors(optimizer: optim.Optimizer) -> list[Any]:
    parameters = _parameters(optimizer)
    gradients = [parameter.grad for parameter in parameters]
    return [*parameters, *gradients, *(value for state in optimizer.state.values() for _, value in entries(state))]


class _Step:
    """Norms and matmuls of a guarded tensor are those of the full one. Inside a step, so is its shape."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer, self._name = weakref.ref(optimizer), type(optimizer).__name__
        self._seen = set[str]()

    def shows_full_shape(self, tensor_name: str) -> bool:
        return self._note("shape", tensor_name)

    def takes_memory(self, tensor_name: str) -> None:
        """A kernel that is handed a pointer gets the shard, and must not be told the full tensor's size."""
        if self._note("memory", tensor_name):
            self.takes_shard()

    def takes_shard(self) -> None:
        if self._is_running() and (optimizer := self.optimizer()):
            set_sees_full_tensors(optimizer, False)

    def _note(self, what: str, tensor_name: str) -> bool:
        if not self._is_running():
            return False
        self._seen.add(what)
        if len(self._seen) == 2:
            raise ShardError(
                f"{self._name} reads both the size and the memory of {tensor_name}, of which this rank holds only a "
                "shard; use the optimizer's implementation in torch operators, or take codegen.local(tensor) first"
            )
        return True

    def _is_running(self) -> bool:
        if in_any_call():  # a closure is running the model
            return False
        own = vars(sys.modules[optim.Optimizer.__module__])
        frames = (frame for frame, _ in traceback.walk_stack(None))
        if any(frame.f_globals is own and frame.f_code.co_name == "wrapper" for frame in frames):
            return True
        Guarded.step = None  # the step has raised
        _steps.clear()
        return False
