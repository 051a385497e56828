"""Cross entropy on logits that are full, or sharded along the vocabulary.

torch's makes three more tensors of the logits' size. This one makes only the gradient, and works in tiles, which it
widens to fp32 one at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.stand_ins import Change, Deferred, applied, is_open, real
from codegen.runtime.kernels.devices import acts_as
from codegen.runtime.transport.buffers import Recycler

_TILE = 1 << 18  # elements, which stay in a core's cache
_DEVICE_TILE = 1 << 26  # so that launching a kernel takes far less than running it
_MOST_META_TILES = 24  # more would only slow the trace down
gradient_memory = Recycler()


class Vocabulary(NamedTuple):
    """How many columns of the logits each rank holds."""

    sizes: Sequence[int]
    collectives: Collectives

    def from_each_rank(self, values: Tensor) -> Tensor:
        return self.collectives.gather(values[None], 0, [1] * len(self.sizes), sum_grad=True)


def cross_entropy(
    logits: Tensor, target: Tensor, *args: Any, vocabulary: Vocabulary | None = None, **options: Any
) -> Any:
    """Takes the arguments of torch's. None for the uses that are left to torch, which include the wrong ones."""
    if args or not can_take(logits, target, **options):
        return None
    dtype = logits.dtype
    if isinstance(logits, Deferred):
        logits = unwidened(logits.steps, logits.rows) if is_open(logits) else real(logits)
    return reduced(*token_losses(vocabulary, logits, target, slice(None), **options), dtype, **options)


def can_take(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
    **rare: Any,
) -> bool:
    usual = logits.dim() == 2 and reduction in ("mean", "sum", "none") and 0 <= label_smoothing <= 1
    fits = target.dtype == torch.int64 and target.shape == logits.shape[:1]
    return usual and fits and all(value is None for value in rare.values())


def unwidened(steps: Sequence[Change], rows: Tensor) -> Tensor:
    """Deferred logits, as they are before a last step to fp32."""
    return applied(steps[:-1] if steps[-1] is Tensor.float else steps, rows)


def token_losses(
    vocabulary: Vocabulary | None,
    logits: Tensor,
    target: Tensor,
    own: slice,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """`logits` are for the tokens in `own`. Returns their losses, and which of all tokens count."""
    counted, width = target != ignore_index, sum(vocabulary.sizes) if vocabulary else logits.shape[1]
    is_outside = (counted & ((target < 0) | (target >= width))).any()
    complaint = f"a label is out of bounds: it lies outside the vocabulary of {width}"
    if not target.is_cpu:  # as in torch's, so that the host does not wait
        torch._assert_async(~is_outside, complaint)
    elif is_outside:
        raise IndexError(complaint)
    return _CrossEntropy.apply(logits, target[own], counted[own], label_smoothing, width, vocabulary), counted


def reduced(losses: Tensor, counted: Tensor, dtype: torch.dtype, reduction: str = "mean", **_: Any) -> Tensor:
    losses = losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)
    return losses if not losses.is_meta and torch.is_autocast_enabled(losses.device.type) else losses.to(dtype)


def _tile_rows(logits: Tensor) -> int:
    elements = _TILE * torch.get_num_threads() if logits.is_cpu or acts_as(logits) == "cpu" else _DEVICE_TILE
    least = len(logits) // (_MOST_META_TILES if acts_as(logits) else 1) if logits.is_meta else 0
    return max(1, least, elements // max(1, logits.shape[1]))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, counted: Tensor, smoothing: float, width: int, vocabulary: Any
    ) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        column = target - sum(vocabulary.sizes[: vocabulary.collectives.rank]) if vocabulary else target
        mine = (column >= 0) & (column < logits.shape[1])
        column = column.where(mine, 0)[:, None]
        normaliser = torch.cat([tile.to(dtype).logsumexp(1) for tile in logits.split(_tile_rows(logits))])
        chosen = logits.gather(1, column)[:, 0].to(dtype).where(mine, 0.0)
        total = logits.sum(1, dtype=dtype) if smoothing else torch.zeros_like(chosen)
        if vocabulary:
            normaliser, chosen, total = vocabulary.from_each_rank(torch.stack([normaliser, chosen, total])).unbind(1)
            normaliser, chosen, total = normaliser.logsumexp(0), chosen.sum(0), total.sum(0)
        ctx.save_for_backward(logits, normaliser[:, None], column, mine[:, None], counted)
        ctx.smoothing, ctx.spread, ctx.vocabulary = smoothing, smoothing / width, vocabulary
        return (normaliser - (1 - smoothing) * chosen - ctx.spread * total).where(counted, 0.0)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        logits, normaliser, column, mine, counted = ctx.saved_tensors
        weights, vocabulary = grad_output.where(counted, 0.0)[:, None], ctx.vocabulary

        def gradient(tile: Tensor, normaliser: Tensor, column: Tensor, mine: Tensor) -> Tensor:
            softmax = (tile - normaliser).exp_()
            result = softmax - ctx.spread if ctx.spread or torch.is_grad_enabled() else softmax
            return result.scatter_add_(1, column, mine.to(result.dtype) * (ctx.smoothing - 1))

        if torch.is_grad_enabled():  # a second derivative has to see how the normaliser depends on the logits
            normaliser = logits.to(normaliser.dtype).logsumexp(1, keepdim=True)
            if vocabulary:
                normaliser = vocabulary.from_each_rank(normaliser).logsumexp(0)
                weights = vocabulary.collectives.sum_grad(weights)
            grad_logits = (gradient(logits, normaliser, column, mine) * weights).to(logits.dtype)
        else:
            grad_logits, rows = gradient_memory.empty(logits, logits.shape), _tile_rows(logits)
            tiles = (each.split(rows) for each in (grad_logits, weights, logits, normaliser, column, mine))
            for out, weight, *tile in zip(*tiles, strict=True):
                torch.mul(gradient(*tile), weight, out=out)
        return grad_logits, None, None, None, None, None
