"""A layer's result as the code between layers sees it: a shape on every rank, with values on one stage."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.operator_kinds import name_of
from codegen.runtime.collectives.stand_ins import DESCRIBING
from codegen.runtime.parallel.sequence.layers import is_marked

running: ContextVar[Any] = ContextVar("pipeline_forward", default=None)

_DESCRIBING = (DESCRIBING - {"requires_grad"}) | {
    *"ndimension nelement itemsize element_size get_device is_complex is_sparse is_quantized is_inference".split(),
    *"is_xla is_mps is_xpu is_mkldnn _base _is_view".split(),
}
_TEMPLATES = frozenset(
    """new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like full_like rand_like
    randn_like""".split()
)
_SECOND_IS_TEMPLATE = frozenset("to type_as view_as reshape_as expand_as".split())


class Form(NamedTuple):
    """All that the other ranks know of a tensor. With `is_marked`, it is one rank's share of a sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    is_marked: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad, is_marked(tensor))

    def zeros(self) -> Tensor:
        """They take no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


class Staged(Tensor):
    """`stage` has the current value. A rank that has sent it on keeps its own, for activation checkpointing."""

    stands_in = True
    forward: Any
    number: int
    form: Form
    stage: int
    source: str  # the layer that made it, or that the code which made it follows
    value: Tensor | None
    made: tuple[int, Tensor | None]

    @classmethod
    def of(cls, forward: Any, number: int, form: Form, stage: int, source: str, value: Tensor | None) -> "Staged":
        staged: Staged = Tensor._make_wrapper_subclass(cls, form.shape, dtype=form.dtype, device=form.device)
        made = stage, value if form.is_marked else None
        vars(staged).update(
            forward=forward, number=number, form=form, stage=stage, source=source, value=value, made=made
        )
        return staged

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_eagerly(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what does not ask `__torch_function__`, such as `torch.as_tensor`. Autograd has been passed by now."""

        def without_gradient(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Staged) and tensor.form.requires_grad and torch.is_grad_enabled():
                raise ShardError(f"under pp, {func} would lose the gradient of a result of {tensor.source}")
            return tensor

        return _call_eagerly(func, *map_tensors(without_gradient, (args, kwargs or {})))

    def where_made(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """For a function that needs the marks which the tensor had there."""
        is_open = self.form.is_marked and self.forward is running.get()
        return self.forward.where_made(self, function) if is_open else self


def value_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Staged):
        return tensor
    if tensor.value is None:
        raise ShardError(
            f"this result of {tensor.source} is on another pipeline stage. To have it on all ranks, keep it on all "
            "ranks during a plain call of the model; a layer gets only what it is passed as an argument"
        )
    return tensor.value


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in _DESCRIBING:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if name == "requires_grad" and len(args) == 1:
        return args[0].form.requires_grad
    if name in _TEMPLATES or (name in _SECOND_IS_TEMPLATE and not isinstance(args[0], Staged)):
        args, kwargs = map_tensors(lambda each: each.form.zeros() if isinstance(each, Staged) else each, (args, kwargs))
        return func(*args, **kwargs)
    if (forward := running.get()) is not None and not forward.is_computing:
        return forward.operator(func, args, kwargs)
    args, kwargs = map_tensors(value_of, (args, kwargs))
    return func(*args, **kwargs)


_call_eagerly = torch._disable_dynamo(_call)
