"""One rank's attention over its own keys, a tile at a time, in memory that the caller provides."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from codegen.runtime.kernels.devices import acts_as
from codegen.runtime.parallel.context.decode.partials import Partial

_SCORES = 1 << 18  # elements in a tile's scores, which then stay in the processor's cache
_UPCAST = 1 << 20  # elements in a tile's keys or values, where those have to be converted
_DEVICE_FACTOR = 32  # an accelerator wants fewer and larger calls
_SHORTEST = 64


class Problem(NamedTuple):
    """What the model's attention function was given, with masks narrowed to this rank's keys."""

    query: Tensor  # [batch, heads, queries, depth]
    keys: Tensor  # [batch, KV heads, keys, depth]
    values: Tensor  # [batch, KV heads, keys, width]
    scale: float
    softcap: float | None
    masks: tuple[Tensor, ...]  # over [batch, heads, queries, keys]: to add, or True where a key is hidden
    sinks: Tensor | None  # [heads], on one rank only


def scratch_sizes(problem: Problem, dtype: torch.dtype) -> tuple[int, int, int]:
    """The elements that `Tiles` needs for the query, for a tile's scores, and for its upcast keys or values."""
    query, keys, values = problem[:3]
    on_host = query.is_cpu or (query.is_meta and acts_as(query) != "cuda")
    rows, factor = math.prod(query.shape[:3]), 1 if on_host else _DEVICE_FACTOR
    converts = keys.dtype != dtype or values.dtype != dtype
    per_key = converts * math.prod(keys.shape[:2]) * max(keys.shape[3], values.shape[3])
    length = max(_SHORTEST, factor * min(_SCORES // rows, _UPCAST // max(per_key, 1)))
    return query.numel(), rows * length, per_key * length


class Tiles:
    def __init__(self, rows: int, query: Tensor, scores: Tensor, upcast: Tensor) -> None:
        self._length, self._query, self._scores, self._upcast = len(scores) // rows, query, scores, upcast

    def attend(self, problem: Problem, tile: Partial) -> Iterator[int]:
        """Fills `tile` at least once. Yields each time, with the bytes of cache that it read."""
        query, keys, values, scale, softcap, masks, sinks = problem
        (batch, heads, queries, depth), count = query.shape, keys.shape[2]
        # The query heads of a group become rows of one matmul with their KV head, so K and V are read once.
        upcast = query if query.dtype == self._query.dtype else self._query.view(query.shape).copy_(query)
        folded = upcast.reshape(batch, keys.shape[1], -1, depth)
        fused = _suits_fused_kernel(problem, folded.dtype)
        for start in range(0, count, self._length):
            length = min(self._length, count - start)
            some_keys, some_values = keys, values
            if length < count:
                some_keys, some_values = keys.narrow(2, start, length), values.narrow(2, start, length)
            if fused:
                _fused(folded, some_keys, some_values, scale, tile)
            else:
                scores = self._scores_of(folded, some_keys, scale, softcap).view(batch, heads, queries, length)
                for mask in masks:
                    part = mask.narrow(3, start, length)
                    scores.masked_fill_(part, -math.inf) if part.dtype == torch.bool else scores.add_(part)
                self._weigh(scores.view(-1, length), some_values, tile)
            yield some_keys.nbytes + some_values.nbytes
        if sinks is not None:  # a sink is a key whose value is zero
            tile.m.view(batch, heads, queries).copy_(sinks.view(heads, 1)).clamp_(min=torch.finfo(tile.m.dtype).min)
            tile.l.fill_(1)
            tile.o.zero_()
            yield 0
        elif not count:
            tile.clear()
            yield 0

    def _scores_of(self, folded: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
        rows, columns = folded.flatten(0, 1), self._upcasted(keys).mT
        shape = *rows.shape[:2], columns.shape[2]
        scores = self._scores[: math.prod(shape)].view(shape)
        scores.baddbmm_(rows, columns, beta=0, alpha=scale / (softcap or 1))
        return scores.tanh_().mul_(softcap) if softcap else scores

    def _weigh(self, scores: Tensor, values: Tensor, tile: Partial) -> None:
        torch.amax(scores, 1, keepdim=True, out=tile.m).clamp_(min=torch.finfo(tile.m.dtype).min)
        torch.sum(scores.sub_(tile.m).exp_(), 1, keepdim=True, out=tile.l)
        groups, length, width = (values := self._upcasted(values)).shape
        torch.bmm(scores.view(groups, -1, length), values, out=tile.o.view(groups, -1, width))

    def _upcasted(self, states: Tensor) -> Tensor:
        if states.dtype != self._upcast.dtype:
            states = self._upcast[: states.numel()].view(states.shape).copy_(states)
        return states.flatten(0, 1)


def _suits_fused_kernel(problem: Problem, dtype: torch.dtype) -> bool:
    """torch's CPU kernel rounds its result to the inputs' dtype, and gives each KV head a single thread."""
    keys, values = problem.keys, problem.values
    plain = keys.is_cpu and not problem.masks and not problem.softcap and keys.dtype == values.dtype == dtype
    fits = keys.shape == values.shape and problem.query.stride(3) == keys.stride(3) == values.stride(3) == 1
    return plain and fits and keys.shape[0] * keys.shape[1] >= torch.get_num_threads()


def _fused(folded: Tensor, keys: Tensor, values: Tensor, scale: float, tile: Partial) -> None:
    """The kernel has divided by the sum already, which is the same as a larger m and an l of 1."""
    output, log_sum = torch._scaled_dot_product_flash_attention_for_cpu(folded, keys, values, scale=scale)
    tile.m.view(log_sum.shape).copy_(log_sum)
    tile.l.fill_(1)
    tile.o.view(output.shape).copy_(output)
