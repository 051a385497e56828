"""Loss parallelism: the model's own loss code runs unchanged, on logits of which each rank holds a slice."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.sharding.parameters import cuts_of

_whole = ContextVar("whole_logits", default=False)

_ELEMENTWISE = {"float", "to", "type", "contiguous", "clone", "detach", "tanh", "neg", "mul", "div", "true_divide"}
_ELEMENTWISE |= {"add", "sub", "__rmul__", "__mul__", "__truediv__", "__add__", "__sub__"}
_RESHAPING = {"view", "reshape", "flatten"}
_DESCRIBING = {"size", "dim", "numel", "is_floating_point", "__len__", "shape", "ndim", "dtype", "device", "is_cuda"}
_DESCRIBING |= {"requires_grad", "grad_fn"}


def keep_logits_sharded(model: Any, head: nn.Module, collectives: Collectives) -> None:
    ((pieces, _),) = next(cuts for name, _ in head.named_parameters(recurse=False) if (cuts := cuts_of(head, name)))
    hook = _Head(pieces.sizes, collectives)
    head.register_forward_hook(hook)
    model.register_forward_hook(hook.unwrap)
    if hasattr(model, "generate"):
        model.generate = _Generate(model, hook)


@contextlib.contextmanager
def whole_logits() -> Iterator[None]:
    token = _whole.set(True)
    try:
        yield
    finally:
        _whole.reset(token)


class ShardedLogits(Tensor):
    """Has the whole logits' shape and none of their memory. What it cannot do on the shard, it does after a gather."""

    local: Tensor
    head: "_Head"

    @classmethod
    def of(cls, local: Tensor, head: "_Head") -> "ShardedLogits":
        # NaN, so that code which gets past __torch_function__ cannot pass for right.
        # A custom autograd function does, and its gradient must find the way back to the shard.
        stand_in = paired(
            local,
            lambda _: local.new_full((), torch.nan).expand(*local.shape[:-1], sum(head.sizes)),
            lambda gradient: gradient.split(list(head.sizes), -1)[head.collectives.rank],
        ).as_subclass(cls)
        stand_in.local, stand_in.head = local, head
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBING:
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls):
                if (
                    func is functional.cross_entropy
                    and (loss := args[0]._cross_entropy(*args[1:], **kwargs)) is not None
                ):
                    return loss
                if (local := args[0]._on_shard(name, func, args[1:], kwargs)) is not None:
                    return cls.of(local, args[0].head)
                if name in ("mul_", "div_", "tanh_") and not any(isinstance(other, Tensor) for other in args[1:]):
                    getattr(args[0].local, name)(*args[1:], **kwargs)
                    return args[0]
            if name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set"))):
                raise RuntimeError(f"loss_parallel: the model changes its logits in place with `{name}`")
            warnings.warn(f"loss_parallel: `{name}` needs the whole logits, so they are gathered", stacklevel=2)
            args, kwargs = map_tensors(lambda t: t.head.gather(t.local) if isinstance(t, cls) else t, (args, kwargs))
            return func(*args, **kwargs)

    def _on_shard(self, name: str, func: Any, others: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        tensors = [other for other in (*others, *kwargs.values()) if isinstance(other, Tensor)]
        if any(isinstance(tensor, ShardedLogits) or tensor.requires_grad for tensor in tensors):
            return None
        if name in _ELEMENTWISE and all(tensor.dim() == 0 for tensor in tensors):
            result = func(self.local, *others, **kwargs)
            return result if isinstance(result, Tensor) else None
        if name in _RESHAPING and (shape := func(self, *others, **kwargs).shape)[-1:] == self.shape[-1:]:
            return self.local.reshape(*shape[:-1], self.local.shape[-1])
        if name == "__getitem__":
            index = others[0] if isinstance(others[0], tuple) else (others[0],)
            used = sum(i.dim() if isinstance(i, Tensor) and i.dtype == torch.bool else 1 for i in index)
            stops_short = used < self.dim() and not any(part is ... or part is None for part in index)
            if stops_short or index[-1] is ... or (isinstance(index[-1], slice) and index[-1] == slice(None)):
                return self.local[others[0]] if used <= self.dim() or index[-1] is not ... else None
        return None

    def _cross_entropy(
        self,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **rare: Any,
    ) -> Tensor | None:
        if self.dim() != 2 or target.is_floating_point() or any(value is not None for value in rare.values()):
            return None
        counted = target != ignore_index
        if not target.is_meta and (counted & ((target < 0) | (target >= self.shape[1]))).any():
            raise IndexError(f"a label lies outside the vocabulary of {self.shape[1]}")
        losses = _CrossEntropy.apply(self.local, target, counted, label_smoothing, self.head)
        losses = losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)
        cast = not losses.is_meta and torch.is_autocast_enabled(losses.device.type)
        result: Tensor = losses if cast else losses.to(self.dtype)
        return result


class _CrossEntropy(torch.autograd.Function):
    """Keeps nothing of the vocabulary's size but the shard itself."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, target: Tensor, counted: Tensor, smoothing: float, head: "_Head") -> Tensor:
        scores = local.to(torch.promote_types(local.dtype, torch.float32))
        column = target - sum(head.sizes[: head.collectives.rank])
        mine = (column >= 0) & (column < local.shape[1])
        column = column.where(mine, 0)[:, None]
        chosen = scores.gather(1, column)[:, 0].where(mine, 0.0)
        everything = scores.sum(1) if smoothing else torch.zeros_like(chosen)
        summary = torch.stack([scores.logsumexp(1), chosen, everything])[None]
        normaliser, chosen, everything = head.collectives.gather(summary, 0, [1] * len(head.sizes)).unbind(1)
        normaliser = normaliser.logsumexp(0)
        ctx.save_for_backward(local, normaliser, column, mine, counted)
        ctx.smoothing, ctx.spread = smoothing, smoothing / sum(head.sizes)
        return (normaliser - (1 - smoothing) * chosen.sum(0) - ctx.spread * everything.sum(0)).where(counted, 0.0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        local, normaliser, column, mine, counted = ctx.saved_tensors
        slopes = (local - normaliser[:, None]).exp_()
        slopes.scatter_add_(1, column, (mine[:, None] * (ctx.smoothing - 1)).to(slopes.dtype))
        if ctx.spread:
            slopes.sub_(ctx.spread)
        return slopes.mul_(gradient.where(counted, 0.0)[:, None]).to(local.dtype), None, None, None, None


class _Head:
    def __init__(self, sizes: Sequence[int], collectives: Collectives) -> None:
        self.sizes, self.collectives = sizes, collectives
        self.generating = self._gathered = False

    def __call__(self, _: nn.Module, args: object, local: Tensor) -> Tensor:
        # A compiled graph cannot hold the stand-in, so it takes the loss on whole logits, and cuts them afterwards.
        self._gathered = compiling = torch.compiler.is_compiling()
        return self.gather(local) if compiling or _whole.get() else ShardedLogits.of(local, self)

    def unwrap(self, _: nn.Module, args: object, result: Any) -> Any:
        def own(tensor: Tensor) -> Tensor:
            if self._gathered and not self.generating and tensor.dim() > 1 and tensor.shape[-1] == sum(self.sizes):
                return self.collectives.sum_grad(tensor).split(list(self.sizes), -1)[self.collectives.rank]
            return tensor.local if isinstance(tensor, ShardedLogits) else tensor

        return map_tensors(own, result)

    def gather(self, local: Tensor) -> Tensor:
        return self.collectives.gather(local, local.dim() - 1, self.sizes)


class _Generate:
    """Choosing a token takes all of the vocabulary."""

    def __init__(self, model: nn.Module, head: _Head) -> None:
        self._model, self._head = model, head

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._head.generating = True
        try:
            with whole_logits():
                return type(self._model).generate(self._model, *args, **kwargs)  # type: ignore[attr-defined]
        finally:
            self._head.generating = False
