"""A lean loss on gathered logits.

They are the one large tensor that does not shrink with the ranks, and torch's cross entropy makes three more of their
size. This one makes only the gradient. It communicates nothing, and leaves the autograd graph as it was.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.transport.buffers import Recycler

_TILE = 1 << 18  # elements, which stay in a core's cache
_slopes = Recycler()


def take_lean_loss(model: nn.Module, head: nn.Module) -> None:
    head.register_forward_hook(_mark)
    model.register_forward_hook(_unmark, prepend=True)


def _mark(_: nn.Module, args: object, logits: Tensor) -> Tensor:
    # A compiler fuses the loss by itself, and a device keeps the memory that it frees.
    if torch.compiler.is_compiling() or not logits.requires_grad or not logits.is_cpu:
        return logits
    return _Logits.of(logits)


def _unmark(_: nn.Module, args: object, result: Any) -> Any:
    return map_tensors(_plain, result) if torch.is_grad_enabled() and not torch.compiler.is_compiling() else None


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
        if func is functional.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        result = func(*args, **kwargs)
        alike = followed and type(result) is Tensor and result.requires_grad and result.shape[-1:] == args[0].shape[-1:]
        return cls.of(result) if alike else result


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **rare: Any,
) -> Tensor | None:
    """None for the uses that are left to torch, which include all wrong ones."""
    usual = logits.dim() == 2 and logits.dtype == torch.float32 and reduction in ("mean", "sum", "none")
    if not usual or label_smoothing or any(value is not None for value in rare.values()):
        return None
    if target.dtype != torch.int64 or target.shape != logits.shape[:1] or not logits.numel():
        return None
    counted = target != ignore_index
    column = target.where(counted, 0)
    if ((column < 0) | (column >= logits.shape[1])).any():
        return None
    losses: Tensor = _CrossEntropy.apply(logits, column[:, None], counted)
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


def _tile_rows(logits: Tensor) -> int:
    return max(1, _TILE // logits.shape[1]) * torch.get_num_threads()


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, column: Tensor, counted: Tensor) -> Tensor:
        ctx.save_for_backward(logits, column, counted)
        rows = _tile_rows(logits)
        tiles = zip(logits.split(rows), column.split(rows), strict=True)
        return -torch.cat([tile.log_softmax(1).gather(1, at) for tile, at in tiles])[:, 0].where(counted, 0.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, column, counted = ctx.saved_tensors
        weights = gradient.where(counted, 0.0)[:, None]
        if torch.is_grad_enabled():
            slopes = logits.softmax(1) * weights
        else:
            slopes, rows = _slopes.empty(logits, logits.shape), _tile_rows(logits)
            for tile, weight, out in zip(logits.split(rows), weights.split(rows), slopes.split(rows), strict=True):
                torch.mul(tile.softmax(1), weight, out=out)
        return slopes.scatter_add_(1, column, -weights), None, None
