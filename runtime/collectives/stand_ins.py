"""Tensors that have the shape of a large result and none of its memory.

A model's own code goes on with one as it would with the result. What works row by row is done on a smaller tensor, or
put off. Anything else gets the real result.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.eager import with_autograd
from codegen.runtime.sharding.recomputation import outside_checkpoint

_ELEMENTWISE = {"float", "to", "type", "contiguous", "clone", "detach", "tanh", "neg", "mul", "div", "true_divide"}
_ELEMENTWISE |= {"add", "sub", "__rmul__", "__mul__", "__truediv__", "__add__", "__sub__"}
_RESHAPING = {"view", "reshape", "flatten"}
DESCRIBING = {"size", "dim", "numel", "is_floating_point", "__len__", "shape", "ndim", "dtype", "device", "is_cuda"}
DESCRIBING |= {"requires_grad", "grad_fn", "is_nested", "layout", "is_cpu", "is_meta", "is_leaf", "nbytes"}

Change = Callable[[Tensor], Tensor]


def name_of(func: Any) -> str:
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def without_values(like: Tensor, shape: Sequence[int]) -> Tensor:
    """NaN, so that code which gets past `__torch_function__` cannot pass for right."""
    return torch.full((), torch.nan, dtype=like.dtype, device=like.device).expand(shape)


def by_element(func: Any, others: Sequence[Any], kwargs: dict[str, Any]) -> Change | None:
    """The call as a change of its first argument, if it treats each element alone."""
    tensors = [other for other in (*others, *kwargs.values()) if isinstance(other, Tensor)]
    plain = all(type(tensor) is Tensor and not tensor.requires_grad and not tensor.dim() for tensor in tensors)
    if name_of(func) in _ELEMENTWISE and plain and (name_of(func) != "type" or others or kwargs):
        return (lambda tensor: func(tensor, *others, **kwargs)) if others or kwargs else func
    return None


def by_row(func: Any, stand_in: Tensor, others: Sequence[Any], kwargs: dict[str, Any]) -> Change | None:
    """The call as a change of a tensor with any last dimension, if it only picks or arranges rows."""
    if name_of(func) in _RESHAPING and not any(isinstance(other, torch.dtype) for other in others):
        shape = func(torch.empty(stand_in.shape, device="meta"), *others, **kwargs).shape
        return (lambda rows: rows.reshape(*shape[:-1], rows.shape[-1])) if shape[-1:] == stand_in.shape[-1:] else None
    if name_of(func) != "__getitem__" or any(hasattr(other, "stands_in") for other in others):
        return None
    index = others[0] if isinstance(others[0], tuple) else (others[0],)
    used = sum(i.dim() if isinstance(i, Tensor) and i.dtype == torch.bool else 1 for i in index)
    stops_short = used < stand_in.dim() and not any(part is ... or part is None for part in index)
    keeps_last = (index[-1] is ... and used <= stand_in.dim()) or (
        type(index[-1]) is slice and index[-1] == slice(None)
    )
    return (lambda rows: rows[others[0]]) if stops_short or keeps_last else None


def _modes() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


@attrs.define(eq=False)
class Origin:
    """What a deferred tensor and all that follow from it share. `shortcuts` replace functions that are given one."""

    operands: Sequence[Tensor]
    shortcuts: dict[Any, Callable[..., Any]] = attrs.field(factory=dict)
    modes: tuple[bool, bool] = attrs.field(factory=_modes)
    values: list["weakref.ref[_Value]"] = attrs.field(factory=list)  # oldest first
    is_computed: bool = False
    is_bypassed: bool = False  # a shortcut has left the real tensors out of the autograd graph

    def compute(self) -> None:
        """All at once and as they would have been, since from here on one may be changed in place."""
        if self.is_computed:
            return
        inference, grad = self.modes
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), with_autograd(), outside_checkpoint():
            for value in filter(None, (each() for each in self.values)):
                value.result = value.make()
                for hook in value.hooks:
                    value.result.register_hook(hook)
        self.is_computed = True


class _Value:
    result: Tensor

    def __init__(self, origin: Origin, make: Callable[[], Tensor]) -> None:
        self.origin, self.make, self.hooks = origin, make, list[Any]()
        origin.values.append(weakref.ref(self))

    @property
    def real(self) -> Tensor:
        self.origin.compute()
        return self.result


class Deferred(Tensor):
    """Stands for `steps`, each of which treats rows alone, applied in turn to `rows`."""

    stands_in = True
    rows: Tensor
    steps: tuple[Change, ...]
    value: _Value

    @classmethod
    def of(cls, origin: Origin, rows: Tensor, step: Change) -> Any:
        """`rows` and all that `step` uses are among the origin's operands."""
        step = step if step is Tensor.float else functools.partial(_as_now, _autocast_of(rows), step)
        return cls._make(origin, lambda: step(rows), rows, (step,))

    @classmethod
    def _make(cls, origin: Origin, make: Callable[[], Tensor], rows: Tensor, steps: tuple[Change, ...]) -> Any:
        with outside_checkpoint():
            like = applied(steps, rows.new_empty(0, rows.shape[-1], requires_grad=rows.requires_grad))
        if not like.is_floating_point():
            return None
        value, operands = _Value(origin, make), origin.operands if like.requires_grad else ()
        made = _Later.apply(value, like.detach(), (*rows.shape[:-1], like.shape[-1]), *operands)
        made.value, made.rows, made.steps = value, rows, steps
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name_of(func) in DESCRIBING:
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls) and (result := args[0]._put_off(func, args[1:], kwargs)) is not None:
                return result
        if func in (torch.autograd.grad, torch.autograd.backward):
            map_tensors(require_in_the_graph, args[1] if func is torch.autograd.grad else kwargs.get("inputs"))
        args, kwargs = map_tensors(real, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what does not ask `__torch_function__`, such as `torch.as_tensor`."""
        args, kwargs = map_tensors(real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _put_off(self, func: Any, others: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value, origin = self.value, self.value.origin
        if shortcut := origin.shortcuts.get(func):
            return shortcut(self, *others, **kwargs)
        if not is_open(self):
            return None
        if change := by_element(func, others, kwargs):
            rows, steps = self.rows, (*self.steps, change)
        elif arrange := by_row(func, self, others, kwargs):
            rows, steps = arrange(self.rows), self.steps
        else:
            return None
        return self._make(origin, lambda: func(value.result, *others, **kwargs), rows, steps)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.real.detach().__reduce_ex__(protocol)


def require_in_the_graph(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred) and tensor.value.origin.is_bypassed:
        raise ShardError(
            "with loss_parallel under cp, the gradient of the model's own loss does not pass through the logits that "
            "it returns; to see theirs, call the model without labels, and take the loss yourself"
        )
    return tensor


def is_open(tensor: Any) -> bool:
    """Whether it is deferred, and its rows and steps still say what it is."""
    origin = tensor.value.origin if isinstance(tensor, Deferred) else None
    return origin is not None and not origin.is_computed and origin.modes == _modes()


def real(tensor: Tensor) -> Tensor:
    return tensor.value.real if isinstance(tensor, Deferred) else tensor


def applied(steps: Sequence[Change], rows: Tensor) -> Tensor:
    return functools.reduce(lambda tensor, step: step(tensor), steps, rows)


def _autocast_of(tensor: Tensor) -> tuple[str, torch.dtype, bool] | None:
    device = tensor.device.type
    return None if tensor.is_meta else (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))


def _as_now(autocast: Any, step: Change, rows: Tensor) -> Tensor:
    with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
        return step(rows)


class _Later(torch.autograd.Function):
    """A custom autograd function takes a stand-in without asking it, and its gradient has to find the way back."""

    @staticmethod
    def forward(ctx: Any, value: _Value, like: Tensor, shape: Sequence[int], *operands: Tensor) -> Tensor:
        ctx.value = value
        ctx.set_materialize_grads(False)
        return Tensor._make_wrapper_subclass(Deferred, shape, dtype=like.dtype, device=like.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, higher = ctx.value.origin.operands, torch.is_grad_enabled()
        wanted = [each for each in operands if each.requires_grad and gradient is not None]
        found = list(torch.autograd.grad(ctx.value.real, wanted, gradient, True, higher) if wanted else ())
        return None, None, None, *(found.pop(0) if wanted and each.requires_grad else None for each in operands)
