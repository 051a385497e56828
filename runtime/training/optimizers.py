"""What surrounds the step of an optimizer that holds parameters of an installed model."""

import os
import re
import warnings
import weakref
from collections.abc import Sequence

from torch import optim

from codegen.runtime.sharding.parameters import InstalledParameter, installed_parameters
from codegen.runtime.training.replicas import Replicas
from codegen.runtime.transport import TransportError

_ELEMENTWISE = {"Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_ELEMENTWISE |= {"SparseAdam", "Lion"}
# By name, since many libraries have their own class for each of these algorithms.
_NOT_ELEMENTWISE = re.compile(
    "adafactor|muon|lbfgs|shampoo|soap|lamb(?!da)|lars|novograd|galore|apollo|lomo|prodigy|dadapt|stableadam", re.I
)

_known: weakref.WeakKeyDictionary[optim.Optimizer, tuple[list[int], Replicas]] = weakref.WeakKeyDictionary()


def forget_optimizers() -> None:
    """One that has stepped already may hold the parameters that install has just sharded."""
    _known.clear()


def before_step(optimizer: optim.Optimizer, *_: object) -> None:
    replicas = replicas_of(optimizer)
    if not replicas.axes or os.environ.get("CODEGEN_COMPARE_REPLICAS") == "0":
        return
    rates = {id(p): rate for g in optimizer.param_groups for rate in [float(g.get("lr") or 0)] for p in g["params"]}
    try:
        replicas.compare(rates)
    except TransportError as error:
        error.add_note("This rank is in optimizer.step(). All ranks must step, or skip a step, together.")
        raise


def replicas_of(optimizer: optim.Optimizer) -> Replicas:
    """Refuses an optimizer that cannot work on shards."""
    keys = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    if optimizer not in _known or _known[optimizer][0] != keys:
        known = installed_parameters()
        parameters = [known[key] for key in keys if key in known]
        _require_elementwise(type(optimizer), parameters)
        _known[optimizer] = keys, Replicas(parameters)
    return _known[optimizer][1]


def _require_elementwise(kind: type[optim.Optimizer], parameters: Sequence[InstalledParameter]) -> None:
    shard = next((held.name for held in parameters if held.spec.axes), None)
    if shard is None:
        return
    if any(_NOT_ELEMENTWISE.search(base.__name__) for base in kind.__mro__):
        raise RuntimeError(
            f"{kind.__name__} computes its update from full tensors, and this rank holds only a shard of {shard}; "
            "use an elementwise optimizer, such as AdamW or SGD, for sharded parameters"
        )
    # A subclass that keeps its parent's step is as good as the parent.
    if getattr(kind.step, "__qualname__", "").removesuffix(".step") not in _ELEMENTWISE:
        warnings.warn(
            f"{kind.__name__} sees only this rank's shard of {shard}. It equals one process only if it updates each "
            "element by itself, with no norm, mean or matmul over a tensor",
            RuntimeWarning,
            stacklevel=2,
        )
