"""Loss parallelism: the model's own loss code runs unchanged, on logits of which each rank holds a slice."""

import contextlib
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.parallel.loss.cross_entropy import Vocabulary, cross_entropy
from codegen.runtime.sharding.installation import record_of
from codegen.runtime.sharding.modules import setting

_gathering = ContextVar("full_logits", default=False)

_ELEMENTWISE = {"float", "to", "type", "contiguous", "clone", "detach", "tanh", "neg", "mul", "div", "true_divide"}
_ELEMENTWISE |= {"add", "sub", "__rmul__", "__mul__", "__truediv__", "__add__", "__sub__"}
_RESHAPING = {"view", "reshape", "flatten"}
_DESCRIBING = {"size", "dim", "numel", "is_floating_point", "__len__", "shape", "ndim", "dtype", "device", "is_cuda"}
_DESCRIBING |= {"requires_grad", "grad_fn"}


def full_logits() -> contextlib.AbstractContextManager[None]:
    """Inside, the head gathers its logits."""
    return setting(_gathering, True)


class ShardedLogits(Tensor):
    """Has the full logits' shape and none of their memory. What it cannot do on the shard, it does after a gather."""

    local: Tensor
    head: "ShardedHead"

    @classmethod
    def of(cls, local: Tensor, head: "ShardedHead") -> "ShardedLogits":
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
                    and (loss := cross_entropy(args[0].head.vocabulary, args[0].local, *args[1:], **kwargs)) is not None
                ):
                    return loss
                if (local := args[0]._on_shard(name, func, args[1:], kwargs)) is not None:
                    return cls.of(local, args[0].head)
                if name in ("mul_", "div_", "tanh_") and not any(isinstance(other, Tensor) for other in args[1:]):
                    getattr(args[0].local, name)(*args[1:], **kwargs)
                    return args[0]
            if name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set"))):
                raise RuntimeError(f"loss_parallel: the model changes its logits in place with `{name}`")
            warnings.warn(f"loss_parallel: `{name}` needs the full logits, so they are gathered", stacklevel=2)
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


class ShardedHead:
    def __init__(self, sizes: Sequence[int], collectives: Collectives) -> None:
        self.sizes, self.collectives = self.vocabulary = Vocabulary(sizes, collectives)
        self.generating = self._gathered = False

    def __call__(self, _: nn.Module, args: object, local: Tensor) -> Tensor:
        # A compiled graph cannot hold the stand-in, so it takes the loss on full logits, and shards them afterwards.
        self._gathered = compiling = torch.compiler.is_compiling()
        return self.gather(local) if compiling or _gathering.get() else ShardedLogits.of(local, self)

    def unwrap(self, _: nn.Module, args: object, result: Any) -> Any:
        def own(tensor: Tensor) -> Tensor:
            if self._gathered and not self.generating and tensor.dim() > 1 and tensor.shape[-1] == sum(self.sizes):
                return self.collectives.sum_grad(tensor).split(list(self.sizes), -1)[self.collectives.rank]
            return tensor.local if isinstance(tensor, ShardedLogits) else tensor

        return map_tensors(own, result)

    def gather(self, local: Tensor) -> Tensor:
        return self.collectives.gather(local, local.dim() - 1, self.sizes)


def sharded_head(model: nn.Module) -> ShardedHead | None:
    """For the module that install was given."""
    owners = (getattr(hook, "__self__", None) for hook in record_of(model).hooks)
    return next((owner for owner in owners if isinstance(owner, ShardedHead)), None)
