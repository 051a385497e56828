"""Leads gathered logits to our cross entropy: they are the one large tensor that does not shrink with the ranks.

It communicates nothing, and leaves the autograd graph as it was.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.stand_ins import Deferred, Origin
from codegen.runtime.kernels.devices import acts_as
from codegen.runtime.parallel.loss.cross_entropy import cross_entropy
from codegen.runtime.sharding.installation import after_forward


def tile_the_loss(model: nn.Module, head: nn.Module) -> None:
    after_forward(head, _mark)
    after_forward(model, _unmark, prepend=True)


def _mark(_: nn.Module, args: object, logits: Tensor) -> Tensor:
    # A compiler fuses the loss by itself.
    if torch.compiler.is_compiling() or type(logits) is not Tensor or not logits.requires_grad:
        return logits
    return logits if logits.is_meta and not acts_as(logits) else _Logits.of(logits)


def _unmark(_: nn.Module, args: object, result: Any) -> Any:
    return map_tensors(_plain, result) if torch.is_grad_enabled() and not torch.compiler.is_compiling() else None


def in_a_loss_function() -> bool:
    """Whether `__torch_function__` was called from one of transformers', which returns nothing but the loss."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("transformers.loss.")


def widened(logits: Tensor) -> Tensor:
    """In fp32, which the cross entropy makes a tile at a time."""
    return Deferred.of(Origin([logits], {functional.cross_entropy: cross_entropy}), logits, Tensor.float)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, _Logits) else tensor


class _Logits(Tensor):
    """Stands for `plain` in everything, and follows it to the loss."""

    plain: Tensor

    @classmethod
    def of(cls, plain: Tensor) -> Tensor:
        logits = plain.as_subclass(cls)
        logits.plain = plain
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # Inside an autograd function, the graph is attached to the result only later, and `plain` would miss it.
        followed = torch.is_grad_enabled() and bool(args) and isinstance(args[0], cls)
        args, kwargs = map_tensors(_plain, (args, kwargs or {}))
        ours = func is functional.cross_entropy and args[0].dtype == torch.float32 and args[0].numel()
        if ours and (loss := cross_entropy(*args, **kwargs)) is not None:
            return loss
        if func is Tensor.float and followed and args[0].itemsize < 4 and in_a_loss_function():
            return widened(args[0])
        result = func(*args, **kwargs)
        alike = followed and type(result) is Tensor and result.requires_grad and result.shape[-1:] == args[0].shape[-1:]
        return cls.of(result) if alike else result
