"""A growing cache, held in tensors of fixed shapes for a stretch of tokens, so that one step can be replayed."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from codegen.plan.errors import InstallError

ALIGNMENT = 64  # of lengths; attention kernels are compiled anew for one that is not aligned
_GROWING = (DynamicLayer, DynamicSlidingWindowLayer)


def can_fix(cache: Any) -> bool:
    if type(cache) is EncoderDecoderCache:
        return can_fix(cache.self_attention_cache) and can_fix(cache.cross_attention_cache)
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    plain = (type(layer) in _GROWING or layer.is_compileable for layer in cache.layers)
    return all(plain) and not any(getattr(layer, "record_past", False) for layer in cache.layers)


class FixedCache:
    """Changes the layers of a cache that holds `length` tokens, until `restore`. `position` counts on from there.

    `mask` has a place for each token up to the stretch's end.
    """

    def __init__(self, cache: Any, length: int, mask: Tensor) -> None:
        self._cache = getattr(cache, "self_attention_cache", cache)
        self.position, self.mask = torch.full((), length, device=mask.device), mask
        self._growing = {
            at: layer
            for at, layer in enumerate(self._cache.layers)
            if type(layer) in _GROWING and (layer.get_seq_length() == length or not layer.is_initialized)
        }
        self.layers = [_FixedLayer(self, layer, length) for layer in self._growing.values()]
        for at, layer in zip(self._growing, self.layers, strict=True):
            self._cache.layers[at] = layer
        torch._dynamo.maybe_mark_dynamic(mask, 1)

    @property
    def can_step_back(self) -> bool:
        """A recurrent state cannot forget a token."""
        return len(self.layers) == len(self._cache.layers)

    def restore(self, length: int) -> None:
        for (at, growing), fixed in zip(self._growing.items(), self.layers, strict=True):
            self._cache.layers[at] = growing
            if growing.is_initialized:
                dropped = self.mask.shape[1] - fixed.keys.shape[2]
                first = max(0, length - growing.sliding_window + 1) if growing.is_sliding else 0
                kept = slice(first - dropped, length - dropped)
                growing.keys, growing.values = fixed.keys[:, :, kept], fixed.values[:, :, kept]
                if growing.is_sliding:
                    growing.cumulative_length = length


class _FixedLayer(StaticLayer):
    """Its last place is for the stretch's last token. A sliding window leaves out the tokens that it has passed."""

    keys: Any
    values: Any

    def __init__(self, cache: FixedCache, growing: Any, length: int) -> None:
        self._cache, self.written = cache, 0  # tokens, in the step that is running
        self.is_sliding, self.is_initialized, self.keys, self.values = growing.is_sliding, True, None, None
        self.max_cache_len = growing.sliding_window if growing.is_sliding else -1
        if growing.is_initialized:
            first = length - growing.keys.shape[2]
            room = (0, 0, first % ALIGNMENT, cache.mask.shape[1] - length)
            self.keys, self.values = (_padded(held, room) for held in (growing.keys, growing.values))
            growing.keys = growing.values = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.written + key_states.shape[2] != 1:
            raise InstallError("compile_decode expects a step to add one token to each layer of the cache")
        place = (self._cache.position - self.get_mask_sizes(1)[1])[None]
        self.written = 1
        return self.keys.index_copy_(2, place, key_states), self.values.index_copy_(2, place, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        end = self._cache.mask.shape[1]
        if self.keys is None:
            return end, 0
        places = self.keys.shape[2]
        if places != self.values.shape[2] or not (self.is_sliding or places == end):  # the compiler learns from this
            raise InstallError("the model has changed the length of its cache's keys or values")
        return places, end - places

    def get_seq_length(self) -> Tensor:
        return self._cache.position + self.written

    def get_max_length(self) -> int:
        return self.get_mask_sizes(1)[0]


def _padded(held: Tensor, room: tuple[int, ...]) -> Tensor:
    padded = torch.nn.functional.pad(held, room).contiguous()
    torch._dynamo.maybe_mark_dynamic(padded, 2)
    return padded
