"""Softmax attention of some queries over blocks of keys that arrive one at a time, forward and backward.

Tensors are [batch, heads, tokens, width]. Spans say where their tokens stand in the full sequence. All sums are
kept in at least fp32.
"""

from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Span, Spans

_TILE = 512
_UNSEEN = -1e30  # an additive mask below this hides a key, and swallows its score


@attrs.frozen
class Terms:
    """`mask` is boolean or additive, has four dimensions, and covers the full sequence."""

    scale: float
    causal: bool = False
    mask: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0


@attrs.frozen
class _Tile:
    """`rows` and `columns` index the tensors at hand, and `place` the full sequence."""

    rows: slice
    columns: slice
    place: tuple[Span, Span]
    diagonal: bool
    mask: Tensor | None
    fused: bool


class _Queries:
    def __init__(self, query: Tensor, spans: Spans, terms: Terms, seed: int) -> None:
        self.query, self.spans, self.terms, self.seed = upcast(query), spans, terms, seed
        self._blind: dict[Span, bool] = {}

    def tiles(self, key: Tensor, value: Tensor, spans: Spans) -> Iterator[_Tile]:
        """Those in which some query sees some key. Two spans are either equal or apart."""
        terms = self.terms
        learned = terms.mask is not None and terms.mask.requires_grad
        fused = key.is_cpu and key.shape[-1] == value.shape[-1] and not (terms.softcap or terms.dropout or learned)
        step = None if fused and terms.mask is None else _TILE
        for rows, asking in _tiled(self.spans, step) if self.query.numel() else ():
            blind = self._has_blind_rows(asking)
            for columns, asked in _tiled(spans, step):
                if terms.causal and asked[0] > asking[0]:
                    continue
                mask = None if terms.mask is None else _window(terms.mask, asking, asked)
                if mask is None or mask.is_meta or blind or _seen(mask).any():
                    diagonal = terms.causal and asked == asking
                    yield _Tile(rows, columns, (asking, asked), diagonal, mask, fused and not blind)

    def scores(self, tile: _Tile, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """With soft-capping, also its derivative."""
        scores, derivative = _grouped(self.query[:, :, tile.rows], key.mT).mul_(self.terms.scale), None
        if cap := self.terms.softcap:
            derivative = 1 - scores.div_(cap).tanh_().square()
            scores *= cap
        if tile.mask is not None:
            scores += _additive(tile.mask, scores.dtype)
        if tile.diagonal:
            scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -torch.inf)
        return scores, derivative

    def dropped(self, tile: _Tile, weights: Tensor) -> Tensor:
        """Backward draws the same numbers again."""
        if not (rate := self.terms.dropout) or weights.is_meta:
            return weights
        generator = torch.Generator(weights.device).manual_seed(hash((self.seed, tile.place)) % 2**63)
        kept = torch.empty_like(weights).bernoulli_(1 - rate, generator=generator)
        return kept.mul_(weights).div_(1 - rate or 1)

    def _has_blind_rows(self, asking: Span) -> bool:
        """A row that a finite mask hides altogether, as padding's, averages all the values."""
        mask = self.terms.mask
        if mask is None or mask.dtype == torch.bool or mask.is_meta:
            return False
        if asking not in self._blind:
            self._blind[asking] = not _seen(_window(mask, asking, (0, mask.shape[3])).amax(3)).all()
        return self._blind[asking]


class Forward(_Queries):
    """The running maximum, sum and output."""

    def __init__(self, query: Tensor, spans: Spans, terms: Terms, seed: int, width: int) -> None:
        super().__init__(query, spans, terms, seed)
        batch, heads, rows, _ = query.shape
        self.maximum = self.query.new_full((batch, heads, rows, 1), torch.finfo(self.query.dtype).min)
        self.total = torch.zeros_like(self.maximum)
        self.output = self.query.new_zeros(batch, rows, heads, width).transpose(1, 2)
        if terms.sinks is not None:
            self.maximum.copy_(terms.sinks.view(-1, 1, 1))
            self.total.fill_(1)

    def add(self, key: Tensor, value: Tensor, spans: Spans) -> None:
        for tile in self.tiles(key, value, spans):
            keys, values = upcast(key[:, :, tile.columns]), upcast(value[:, :, tile.columns])
            maximum, total, output = (self._fused if tile.fused else self._plain)(tile, keys, values)
            earlier = self.maximum[:, :, tile.rows]
            highest = torch.maximum(earlier, maximum)
            old, new = (earlier - highest).exp_(), (maximum - highest).exp_()
            self.total[:, :, tile.rows].mul_(old).add_(new * total)
            self.output[:, :, tile.rows].mul_(old).addcmul_(output, new)
            earlier.copy_(highest)

    def finish(self) -> Tensor:
        """A query that sees no key gets zeros."""
        return self.output.div_(self.total.masked_fill_(self.total == 0, 1))

    def _plain(self, tile: _Tile, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | float, Tensor]:
        scores, _ = self.scores(tile, key)
        maximum = scores.amax(3, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(maximum).exp_()
        return maximum, weights.sum(3, keepdim=True), _grouped(self.dropped(tile, weights), value)

    def _fused(self, tile: _Tile, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | float, Tensor]:
        mask = None if tile.mask is None else _additive(tile.mask, key.dtype)
        output, normaliser = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            self.query[:, :, tile.rows], key, value, 0.0, tile.diagonal, attn_mask=mask, scale=self.terms.scale
        )
        if tile.mask is not None:  # the kernel says 0 for a row without keys
            seen = _seen(tile.mask).expand(-1, -1, output.shape[2], key.shape[2])
            normaliser = normaliser.where((seen.tril() if tile.diagonal else seen).any(3), -torch.inf)
        return normaliser[..., None], 1.0, output


class Backward(_Queries):
    """`results` are the forward's output, maximum and sum."""

    def __init__(
        self, query: Tensor, spans: Spans, terms: Terms, seed: int, results: tuple[Tensor, ...], grad_output: Tensor
    ) -> None:
        super().__init__(query, spans, terms, seed)
        self._output, self._maximum, self._total = map(upcast, results)
        self._grad_output = upcast(grad_output)
        self._mean_grad = (self._grad_output * self._output).sum(3, keepdim=True)
        self.grad_query = torch.zeros_like(self.query)
        learned = terms.mask is not None and terms.mask.requires_grad
        self.grad_mask = self.query.new_zeros(terms.mask.shape) if learned and terms.mask is not None else None

    @property
    def grad_sinks(self) -> Tensor | None:
        if (sinks := self.terms.sinks) is None:
            return None
        weights = (sinks.view(-1, 1, 1) - self._maximum).exp() / self._total
        return -(weights * self._mean_grad).sum((0, 2, 3)).view_as(sinks)

    def add(self, key: Tensor, value: Tensor, spans: Spans, grad_key: Tensor, grad_value: Tensor) -> None:
        for tile in self.tiles(key, value, spans):
            keys, values = upcast(key[:, :, tile.columns]), upcast(value[:, :, tile.columns])
            grads = (self._fused if tile.fused else self._plain)(tile, keys, values)
            self.grad_query[:, :, tile.rows] += grads[0]
            grad_key[:, :, tile.columns] += grads[1]
            grad_value[:, :, tile.columns] += grads[2]

    def _plain(self, tile: _Tile, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        rows, groups = (slice(None), slice(None), tile.rows), key.shape[1]
        scores, cap_derivative = self.scores(tile, key)
        weights = scores.sub_(self._maximum[rows]).exp_().div_(self._total[rows])
        kept, grad_output = self.dropped(tile, weights), self._grad_output[rows]
        grad_scores = _grouped(grad_output, value.mT).mul_(kept).sub_(weights * self._mean_grad[rows])
        if self.grad_mask is not None:
            window = _window(self.grad_mask, *tile.place)
            window += grad_scores.sum_to_size(window.shape)
        grad_scores *= self.terms.scale if cap_derivative is None else cap_derivative.mul_(self.terms.scale)
        grad_key = _folded(grad_scores, groups).mT @ _folded(self.query[rows], groups)
        return _grouped(grad_scores, key), grad_key, _folded(kept, groups).mT @ _folded(grad_output, groups)

    def _fused(self, tile: _Tile, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        rows = slice(None), slice(None), tile.rows
        normaliser = (self._maximum[rows] + self._total[rows].log())[..., 0]
        operands = self._grad_output[rows], self.query[rows], key, value, self._output[rows]
        mask = None if tile.mask is None else _additive(tile.mask, key.dtype)
        grads: tuple[Tensor, ...] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, normaliser, 0.0, tile.diagonal, attn_mask=mask, scale=self.terms.scale
        )
        return grads


def upcast(tensor: Tensor) -> Tensor:
    """In at least fp32, and with each row contiguous, which the fused kernel takes for granted."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _tiled(spans: Spans, step: int | None) -> Iterator[tuple[slice, Span]]:
    at = 0
    for start, stop in spans:
        for first in range(start, stop, step or max(stop - start, 1)):
            count = min(step or stop, stop - first)
            yield slice(at, at + count), (first, first + count)
            at += count


def _window(mask: Tensor, rows: Span, columns: Span) -> Tensor:
    return mask[:, :, slice(*rows) if mask.shape[2] > 1 else slice(None), slice(*columns)]


def _seen(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > max(_UNSEEN, torch.finfo(mask.dtype).min)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(dtype).contiguous()


def _folded(tensor: Tensor, groups: int) -> Tensor:
    """A group's query heads as more rows of its KV head."""
    return tensor.reshape(len(tensor), groups, -1, tensor.shape[3])


def _grouped(by_query_head: Tensor, by_group: Tensor) -> Tensor:
    return (_folded(by_query_head, by_group.shape[1]) @ by_group).view(*by_query_head.shape[:3], -1)
