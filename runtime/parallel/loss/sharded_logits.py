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
from codegen.runtime.collectives.stand_ins import (
    DESCRIBING,
    Deferred,
    by_element,
    by_row,
    name_of,
    real,
    without_values,
)
from codegen.runtime.parallel.loss.cross_entropy import Vocabulary, cross_entropy
from codegen.runtime.parallel.loss.gathered_logits import in_a_loss_function, widened
from codegen.runtime.sharding.installation import installed
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.modules import setting

logger = logging.getLogger("codegen")
_ADVICE = "do this on every rank, or use `codegen.local(logits)` for this rank's part of the vocabulary"
_COPY = "use the form of it that returns a new tensor"
_gathering = ContextVar("full_logits", default=False)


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
        # A custom autograd function takes it without asking, and its gradient must find the way back to the shard.
        stand_in = paired(
            local,
            lambda _: without_values(local, (*local.shape[:-1], sum(head.sizes))),
            lambda gradient: gradient.split(list(head.sizes), -1)[head.collectives.rank],
        ).as_subclass(cls)
        stand_in.local, stand_in.head = local, head
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        with torch._C.DisableTorchFunctionSubclass():
            if name in DESCRIBING:
                return func(*args, **kwargs)
            own = args[0] if args and isinstance(args[0], cls) else None
            change = own is not None and (by_element(func, args[1:], kwargs) or by_row(func, own, args[1:], kwargs))
        if own is not None:
            if func is functional.cross_entropy and (loss := own._loss(*args[1:], **kwargs)) is not None:
                return loss
            if func is Tensor.float and type(own.local) is Tensor and own.dtype.itemsize < 4 and in_a_loss_function():
                return cls.of(widened(own.local), own.head)
            if change:
                return cls.of(change(own.local), own.head)
            if name in ("mul_", "div_", "tanh_") and not any(isinstance(other, Tensor) for other in args[1:]):
                getattr(own.local, name)(*args[1:], **kwargs)
                return own
        if name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set"))):
            raise ShardError(f"loss_parallel: cannot change the logits in place with `{name}`; {_COPY}")
        args, kwargs = map_tensors(lambda t: t._full(name) if isinstance(t, cls) else t, (args, kwargs))
        return func(*args, **kwargs)

    def _loss(self, *args: Any, **kwargs: Any) -> Tensor | None:
        with call_on([self.head.collectives.axis], "takes a loss on the sharded logits"):
            shortcuts = self.local.value.origin.shortcuts if isinstance(self.local, Deferred) else {}
            take = shortcuts.get(functional.cross_entropy, cross_entropy)
            loss: Tensor | None = take(self.local, *args, vocabulary=self.head.vocabulary, **kwargs)
            return cross_entropy(self.local, *args, vocabulary=self.head.vocabulary, **kwargs) if loss is None else loss

    def _full(self, purpose: str) -> Tensor:
        logger.debug("loss_parallel: `%s` needs the full logits, so they are gathered", purpose)
        with call_on([self.head.collectives.axis], "needs the full logits", "" if self.head.is_on_stage else _ADVICE):
            return self.head.gather(self.local)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._full("pickle").detach().__reduce_ex__(protocol)


class ShardedHead:
    def __init__(self, sizes: Sequence[int], collectives: Collectives, is_on_stage: bool = False) -> None:
        self.is_on_stage = is_on_stage  # then the ranks of the other stages take no part in a gather
        self.sizes, self.collectives = self.vocabulary = Vocabulary(sizes, collectives)

    def __call__(self, _: nn.Module, args: object, local: Tensor) -> Tensor:
        # A compiled graph cannot hold the stand-in, so it takes the loss on full logits.
        return (
            self.gather(local) if torch.compiler.is_compiling() or _gathering.get() else ShardedLogits.of(local, self)
        )

    def gather(self, local: Tensor) -> Tensor:
        return self.collectives.gather(real(local), local.dim() - 1, self.sizes)


def sharded_head(model: nn.Module) -> ShardedHead | None:
    hooks = (hook for record in map(installed, model.modules()) if record for hook in record.hooks)
    return next((hook for hook in hooks if isinstance(hook, ShardedHead)), None)
