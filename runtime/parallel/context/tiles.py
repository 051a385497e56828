"""Softmax attention of some queries over blocks of keys that arrive one at a time, forward and backward.

Tensors are [batch, heads, tokens, width]. Spans, which rise, say where their tokens stand in the full sequence. A block
goes to a fused kernel in as few tiles as its mask allows. All sums over tiles are kept in at least fp32.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Span, Spans, length
from codegen.runtime.kernels import attention
from codegen.runtime.kernels.attention import Kernel, Options, kernel_for
from codegen.runtime.kernels.bands import takes_bands
from codegen.runtime.kernels.devices import acts_as
from codegen.runtime.parallel.context.masks import additive, bands_of, seen, window_of

_TILE = 512
_WIDER_ON_DEVICES = {False: 2, True: 8}  # by whether a kernel takes the tile, and so keeps no scores


class Terms(NamedTuple):
    """`mask` is boolean or additive, has four dimensions, and covers the full sequence."""

    scale: float
    causal: bool = False
    mask: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0


@attrs.frozen
class _Tile:
    """`rows` and `columns` index the tensors at hand, and `place`, where a mask or dropout needs it, the sequence."""

    rows: slice
    columns: slice
    kernel: Kernel | None
    diagonal: bool = False
    mask: Tensor | None = None
    place: tuple[Span, Span] = ((0, 0), (0, 0))


class _Queries:
    def __init__(self, query: Tensor, spans: Spans, terms: Terms, seed: int) -> None:
        self.query, self.spans, self.terms, self.seed = _for_kernels(query), spans, terms, seed
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        self._blind: dict[Span, bool] = {}

    def tiles(self, key: Tensor, value: Tensor, spans: Spans) -> Iterator[_Tile]:
        """Those in which some query sees some key. The block is this rank's own, or has none of its tokens."""
        terms, mask, query = self.terms, self.terms.mask, self.query
        if not query.numel():
            return
        fuses = not (terms.softcap or terms.dropout or (mask is not None and mask.requires_grad))
        is_banded = fuses and mask is not None and takes_bands(query, key, value)
        if is_banded and (bands := bands_of(terms.mask, terms.causal, len(query), self.spans, spans)):  # type: ignore[arg-type]
            yield from [_Tile(slice(None), slice(None), bands)] * bool(bands.calls)
            return
        kernel = kernel_for(query, key, value, mask is not None) if fuses else None
        for tile in (
            self._largest_tiles(kernel, spans) if kernel and mask is None else self._square_tiles(kernel, spans)
        ):
            is_thin = min(tile.rows.stop - tile.rows.start, tile.columns.stop - tile.columns.start) == 1
            yield attrs.evolve(tile, kernel=None) if is_thin and attention.on_device(key) else tile  # cuDNN refuses it

    def _largest_tiles(self, kernel: Kernel, spans: Spans) -> Iterator[_Tile]:
        """Of a zigzag there is one for each block."""
        causal, row = self.terms.causal, 0
        if causal and spans == self.spans:
            yield _Tile(slice(0, length(spans)), slice(0, length(spans)), kernel, diagonal=True)
            return

        def visible(asking: Span) -> int:
            return length(tuple(asked for asked in spans if not causal or asked < asking))

        for columns, alike in itertools.groupby(self.spans, visible):
            rows = slice(row, row := row + length(tuple(alike)))
            yield from [_Tile(rows, slice(0, columns), kernel)] * bool(columns)

    def _square_tiles(self, kernel: Kernel | None, spans: Spans) -> Iterator[_Tile]:
        terms = self.terms
        step = _TILE * (_WIDER_ON_DEVICES[bool(kernel)] if _is_for_device(self.query) else 1)
        for rows, asking in _tiled(self.spans, step):
            blind = self._has_blind_rows(asking)
            for columns, asked in _tiled(spans, step):
                if terms.causal and asked[0] > asking[0]:
                    continue
                mask = None if terms.mask is None else window_of(terms.mask, asking, asked)
                if mask is None or mask.is_meta or blind or seen(mask).any():
                    diagonal = terms.causal and asked == asking
                    yield _Tile(rows, columns, None if blind else kernel, diagonal, mask, (asking, asked))

    def options(self, tile: _Tile) -> Options:
        bias = None if tile.mask is None else additive(tile.mask, self.query.dtype)
        return Options(self.terms.scale, tile.diagonal, bias)

    def operands(self, tile: _Tile, key: Tensor, value: Tensor) -> Iterator[Tensor]:
        return ((_for_kernels if tile.kernel else upcast)(each[:, :, tile.columns]) for each in (key, value))

    def scores(self, tile: _Tile, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """With soft-capping, also its derivative."""
        scores, derivative = _grouped(upcast(self.query[:, :, tile.rows]), key.mT).mul_(self.terms.scale), None
        if cap := self.terms.softcap:
            derivative = 1 - scores.div_(cap).tanh_().square()
            scores *= cap
        if tile.mask is not None:
            scores += additive(tile.mask, scores.dtype)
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
            self._blind[asking] = not seen(window_of(mask, asking, (0, mask.shape[3])).amax(3)).all()
        return self._blind[asking]


class Forward(_Queries):
    """The running maximum, sum and output."""

    def __init__(self, query: Tensor, spans: Spans, terms: Terms, seed: int, width: int) -> None:
        super().__init__(query, spans, terms, seed)
        batch, heads, rows, _ = query.shape
        self.maximum = self.query.new_full((batch, heads, rows, 1), torch.finfo(self.dtype).min, dtype=self.dtype)
        self.total = torch.zeros_like(self.maximum)
        self.output = self.total.new_zeros(batch, rows, heads, width).transpose(1, 2)
        if terms.sinks is not None:
            self.maximum.copy_(terms.sinks.view(-1, 1, 1))
            self.total.fill_(1)

    def add(self, key: Tensor, value: Tensor, spans: Spans) -> None:
        for tile in self.tiles(key, value, spans):
            maximum, total, output = (self._fused if tile.kernel else self._plain)(
                tile, *self.operands(tile, key, value)
            )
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
        assert tile.kernel
        output, normaliser = tile.kernel.forward(self.query[:, :, tile.rows], key, value, self.options(tile))
        if tile.mask is not None:  # a kernel says anything for a row without keys
            sees = seen(tile.mask).expand(-1, -1, output.shape[2], key.shape[2])
            sees = (sees.tril() if tile.diagonal else sees).any(3)
            output, normaliser = output.where(sees[..., None], 0), normaliser.where(sees, -torch.inf)
        return normaliser[..., None], 1.0, output


class Backward(_Queries):
    """`results` are the forward's output, maximum and sum."""

    def __init__(
        self, query: Tensor, spans: Spans, terms: Terms, seed: int, results: tuple[Tensor, ...], grad_output: Tensor
    ) -> None:
        super().__init__(query, spans, terms, seed)
        self._output, self._maximum, self._total, self._grad_output = map(_for_kernels, (*results, grad_output))
        self.grad_query = torch.zeros_like(self.query, dtype=self.dtype)
        learned = terms.mask is not None and terms.mask.requires_grad
        self.grad_mask = self._total.new_zeros(terms.mask.shape) if learned and terms.mask is not None else None

    @functools.cached_property
    def _mean_grad(self) -> Tensor:
        return (upcast(self._grad_output) * self._output).sum(3, keepdim=True)

    @property
    def grad_sinks(self) -> Tensor | None:
        if (sinks := self.terms.sinks) is None:
            return None
        weights = (sinks.view(-1, 1, 1) - self._maximum).exp() / self._total
        return -(weights * self._mean_grad).sum((0, 2, 3)).view_as(sinks)

    def add(self, key: Tensor, value: Tensor, spans: Spans, grad_key: Tensor, grad_value: Tensor) -> None:
        for tile in self.tiles(key, value, spans):
            grads = (self._fused if tile.kernel else self._plain)(tile, *self.operands(tile, key, value))
            self.grad_query[:, :, tile.rows] += grads[0]
            grad_key[:, :, tile.columns] += grads[1]
            grad_value[:, :, tile.columns] += grads[2]

    def _plain(self, tile: _Tile, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        rows, groups = (slice(None), slice(None), tile.rows), key.shape[1]
        scores, cap_derivative = self.scores(tile, key)
        weights = scores.sub_(self._maximum[rows]).exp_().div_(self._total[rows])
        kept, grad_output = self.dropped(tile, weights), upcast(self._grad_output[rows])
        grad_scores = _grouped(grad_output, value.mT).mul_(kept).sub_(weights * self._mean_grad[rows])
        if self.grad_mask is not None:
            window = window_of(self.grad_mask, *tile.place)
            window += grad_scores.sum_to_size(window.shape)
        grad_scores *= self.terms.scale if cap_derivative is None else cap_derivative.mul_(self.terms.scale)
        grad_key = _folded(grad_scores, groups).mT @ _folded(upcast(self.query[rows]), groups)
        return _grouped(grad_scores, key), grad_key, _folded(kept, groups).mT @ _folded(grad_output, groups)

    def _fused(self, tile: _Tile, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        assert tile.kernel
        rows = slice(None), slice(None), tile.rows
        normaliser = (self._maximum[rows] + self._total[rows].log())[..., 0]
        tensors = self._grad_output[rows], self.query[rows], key, value, self._output[rows]
        return tile.kernel.backward(tensors, normaliser, self.options(tile))


def _for_kernels(tensor: Tensor) -> Tensor:
    """A device's kernels take half precision, and add up in fp32 themselves."""
    return tensor if _is_for_device(tensor) else upcast(tensor)


def _is_for_device(tensor: Tensor) -> bool:
    return attention.on_device(tensor) or acts_as(tensor) == "cuda"


def upcast(tensor: Tensor) -> Tensor:
    """In at least fp32, and with each row contiguous, which the fused kernel takes for granted."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _tiled(spans: Spans, step: int) -> Iterator[tuple[slice, Span]]:
    at = 0
    for start, stop in spans:
        for first in range(start, stop, step):
            count = min(step, stop - first)
            yield slice(at, at + count), (first, first + count)
            at += count


def _folded(tensor: Tensor, groups: int) -> Tensor:
    """A group's query heads as more rows of its KV head."""
    return tensor.reshape(len(tensor), groups, -1, tensor.shape[3])


def _grouped(by_query_head: Tensor, by_group: Tensor) -> Tensor:
    return (_folded(by_query_head, by_group.shape[1]) @ by_group).view(*by_query_head.shape[:3], -1)
