"""What an attention module sees of a sharded cache, and its attention over it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from codegen.plan.errors import ShardedCacheError
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.parallel.context.decode import executor
from codegen.runtime.parallel.context.decode.layers import ShardedLayer, sharded
from codegen.runtime.parallel.context.decode.stripes import Held, Stripe, gathered, restriped
from codegen.runtime.parallel.context.decode.tiles import Problem
from codegen.runtime.parallel.context.tiles import Terms

_ROWS = 2048  # many new tokens are merged in turns of about this many rows, which bounds the arenas


class CacheView:
    """Stands in for the cache in one call of one attention module.

    With `held`, the call is a prefill: `held[r]` lists the positions of rank r's rows, and `update` only stores them.
    Without, every rank has all new tokens: `update` returns this rank's keys, and `attend` merges over the ranks.
    """

    def __init__(self, cache: Any, cp: Collectives, held: Held | None = None) -> None:
        self._cache = getattr(cache, "self_attention_cache", cache)
        self._cp, self._held, self._stripe = cp, held, Stripe(cp.rank, cp.size)
        self._length: int | None = None
        self._has_no_keys = False

    def __getattr__(self, name: str) -> Any:
        if name == "_cache":  # while being copied
            raise AttributeError(name)
        return getattr(self._cache, name)

    def __len__(self) -> int:
        return len(self._cache)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layer, new = self._layer(layer_idx), (keys.detach(), values.detach())
        if layer is not None:
            layer.requires_grad |= keys.requires_grad or values.requires_grad
        if self._held is not None:
            if layer is None:
                full = [gathered(states, self._cp, self._held) for states in new]
                self._cache.update(*full, layer_idx, *args, **kwargs)
            else:
                self._prefill(layer, *new, self._held)
            return keys, values
        if layer is None:
            all_keys, all_values = self._cache.update(*new, layer_idx, *args, **kwargs)
            own = self._stripe_of_full(all_keys, all_values, layer_idx)
        else:
            own, self._length = layer.append(*new), layer.cumulative_length
        if not own[0].shape[2]:  # models reshape with -1, which fails on an empty tensor
            own = _placeholder(keys), _placeholder(values)
            self._has_no_keys = True
        past = torch.empty(0, requires_grad=True) if layer is not None and layer.requires_grad else None
        return _without_backward(own[0], keys, past), _without_backward(own[1], values)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms, decode_merge: Any = None) -> Tensor:
        """[batch, queries, heads, width]. The mask spans all ranks' keys, and `key` is this rank's stripe."""
        if terms.dropout:
            raise self._error("cannot drop anything out; call model.eval()")
        (batch, heads, queries, _), width = query.shape, value.shape[3]
        if not query.numel():
            return query.new_empty(batch, queries, heads, width)
        # A layer that borrows another's keys has not called update.
        length = int(self._cache.get_seq_length()) if self._length is None else self._length
        positions = range(self._stripe.rank, length, self._stripe.size)
        if self._has_no_keys or (self._length is None and _borrows_nothing(key, positions)):
            key, value = key[:, :, :0], value[:, :, :0]
        if key.shape[2] > len(positions):
            raise self._error(f"got {key.shape[2]} keys, where this rank has {len(positions)} of {length}")
        positions = positions[len(positions) - key.shape[2] :]
        sinks = terms.sinks if self._stripe.rank == 0 else None

        results = []
        turn = max(1, _ROWS // (batch * heads))
        with torch.no_grad():
            given = [] if terms.mask is None else [self._own_columns(terms.mask, positions, length)]
            for start in range(0, queries, turn):
                rows = slice(start, start + turn)
                masks = [each if each.shape[2] == 1 else each[:, :, rows] for each in given]
                masks = [~each if each.dtype == torch.bool else each for each in masks]
                if terms.causal and terms.mask is None:
                    masks += _later_keys(range(length - queries, length)[rows], positions, query.device)
                problem = Problem(query[:, :, rows], key, value, terms.scale, terms.softcap, tuple(masks), sinks)
                merged = executor.run(self._cp, decode_merge, problem)
                results.append(merged.view(batch, heads, -1, width).transpose(1, 2))
        output = torch.cat(results, 1) if len(results) > 1 else results[0]
        return _without_backward(output.contiguous(), query, key, value, sinks, terms.mask)

    def _layer(self, index: int) -> ShardedLayer | None:
        cache, layer = self._cache, None
        plain = type(cache).update.__qualname__ == "Cache.update" and not cache.offloading
        if plain:
            while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
                cache.layers.append(cache.layer_class_to_replicate())
            layer = sharded(cache.layers[index], self._stripe)
        if layer is None:
            kind = type(cache.layers[index] if plain else cache).__name__
            reason = "an offloaded cache" if getattr(cache, "offloading", False) else f"a {kind}"
            warnings.warn(f"{reason} cannot be sharded, so every rank keeps all of its tokens", stacklevel=1)
        return layer

    def _prefill(self, layer: ShardedLayer, keys: Tensor, values: Tensor, held: Held) -> None:
        length = sum(len(span) for spans in held for span in spans)
        if layer.cumulative_length:
            raise self._error(f"cannot prefill a cache that already holds {layer.cumulative_length} tokens")
        first = layer.first_to_keep(length)
        layer.fill(restriped(keys, self._cp, held, first), restriped(values, self._cp, held, first), first, length)

    def _stripe_of_full(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """The ranks still share the work. A static layer returns its unused room too."""
        self._length = length = int(self._cache.get_seq_length(index))
        if keys.shape[2] > length and not self._cache.layers[index].is_compileable:
            raise self._error(f"got {keys.shape[2]} keys from a {type(self._cache).__name__} of {length} tokens")
        first = max(length - keys.shape[2], 0)
        own = self._stripe.within(first, length, first)
        return keys[:, :, own], values[:, :, own]

    def _own_columns(self, mask: Tensor, positions: range, length: int) -> Tensor:
        """A mask's columns end at the newest token, unless it also covers a static cache's unused room."""
        if mask.shape[3] == 1 or not positions:
            return mask[..., :1].expand(-1, -1, -1, len(positions))
        origin = max(length - mask.shape[3], 0)
        if positions.start < origin:
            raise self._error(f"got a mask over {mask.shape[3]} keys, which does not reach back to {positions.start}")
        return mask[..., positions.start - origin : length - origin : positions.step]

    def _error(self, problem: str) -> ShardedCacheError:
        return ShardedCacheError(f"{self._cp.boundary}: attention over a sharded cache {problem}")


def _placeholder(states: Tensor) -> Tensor:
    return states.new_zeros(()).expand(*states.shape[:2], 1, states.shape[3])


def _borrows_nothing(key: Tensor, positions: range) -> bool:
    """Only a placeholder has no strides."""
    return not positions or key.stride(3) == 0


def _later_keys(queries: range, keys: range, device: torch.device) -> list[Tensor]:
    """The causal mask, if it hides anything."""
    if not keys or keys[-1] <= queries[0]:
        return []
    rows, columns = (torch.arange(each.start, each.stop, each.step, device=device) for each in (queries, keys))
    return [(rows[:, None] < columns)[None, None]]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise ShardedCacheError("no gradient flows through a sharded cache: pass the whole sequence in one forward")


def _without_backward(result: Tensor, *sources: Tensor | None) -> Tensor:
    """Decoding with gradients on is common, and fine. A backward would lack the cache's terms, so it is refused."""
    if torch.is_grad_enabled() and (tracked := [each for each in sources if each is not None and each.requires_grad]):
        return _NoBackward.apply(result, *tracked)
    return result
