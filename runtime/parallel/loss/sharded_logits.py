"""Loss parallelism: the model's own loss code runs unchanged, on logits of which each rank holds a slice."""

import contextlib
import logging
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.parallel.loss.cross_entropy import Vocabulary, cross_entropy
from codegen.runtime.sharding.installation import installed
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.modules import setting

logger = logging.getLogger("codegen")
_ADVICE = "do this on every rank, or use `codegen.local(logits)` for this rank's part of the vocabulary"
_COPY = "use the form of it that returns a new tensor"
_gathering = ContextVar("full_logits", default=False)

_ELEMENTWISE = {"float", "to", "type", "contiguous", "clone", "detach", "tanh", "neg", "mul", "div", "true_divide"}
_ELEMENTWISE |= {"add", "sub", "__rmul__", "__mul__", "__truediv__", "__add__", "__sub__"}
_RESHAPING = {"view", "reshape", "flatten"}
_DESCRIBING = {"size", "dim", "numel", "is_floating_point", "__len__", "shape", "ndim", "dtype", "device", "is_cuda"}
_DESCRIBING |= {"requires_grad", "grad_fn", "is_nested", "layout", "is_cpu", "is_meta", "is_leaf"}


def full_logits() -> contextlib.AbstractContextManager[None]:
    """Inside, the head gathers its logits."""
    return setting(_gathering, True)


class ShardedLogits(Tensor):
    """Has the full logits' shape and none of their memory. What it cannot do on the shard, it does after a gather."""

    stands_in = True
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
                if func is functional.cross_entropy and (loss := args[0]._loss(*args[1:], **kwargs)) is not None:
                    return loss
                if (local := args[0]._on_shard(name, func, args[1:], kwargs)) is not None:
                    return cls.of(local, args[0].head)
                if name in ("mul_", "div_", "tanh_") and not any(isinstance(other, Tensor) for other in args[1:]):
                    getattr(args[0].local, name)(*args[1:], **kwargs)
                    return args[0]
            if name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set"))):
                raise ShardError(f"loss_parallel: cannot change the logits in place with `{name}`; {_COPY}")
            args, kwargs = map_tensors(lambda t: t._full(name) if isinstance(t, cls) else t, (args, kwargs))
        return func(*args, **kwargs)

    def _loss(self, *args: Any, **kwargs: Any) -> Tensor | None:
        with call_on([self.head.collectives.axis], "takes a loss on the sharded logits"):
            return cross_entropy(self.head.vocabulary, self.local, *args, **kwargs)

    def _full(self, purpose: str) -> Tensor:
        logger.debug("loss_parallel: `%s` needs the full logits, so they are gathered", purpose)
        with call_on([self.head.collectives.axis], "needs the full logits", _ADVICE):
            return self.head.gather(self.local)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._full("pickle").detach().__reduce_ex__(protocol)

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

    def __call__(self, _: nn.Module, args: object, local: Tensor) -> Tensor:
        # A compiled graph cannot hold the stand-in, so it takes the loss on full logits.
        return (
            self.gather(local) if torch.compiler.is_compiling() or _gathering.get() else ShardedLogits.of(local, self)
        )

    def gather(self, local: Tensor) -> Tensor:
        return self.collectives.gather(local, local.dim() - 1, self.sizes)


def sharded_head(model: nn.Module) -> ShardedHead | None:
    hooks = (hook for record in map(installed, model.modules()) if record for hook in record.hooks)
    return next((hook for hook in hooks if isinstance(hook, ShardedHead)), None)
