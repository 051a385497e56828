"""transformers' dynamic cache layers, changed to keep one rank's stripe and to report the global length."""

import functools
from abc import ABC
from typing import Any

import torch
from torch import Tensor

from codegen.plan.errors import ShardedCacheError
from codegen.runtime.parallel.context.decode.stripes import Stripe

# Only these exact classes: a subclass may keep more about its tokens than keys and values.
_SHARDABLE = {
    f"transformers.cache_utils.{name}"
    for name in (
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
    )
}
_SPARE = "_spare_tokens"
_GROWTH = 16  # a full buffer grows by this fraction of itself


class ShardedLayer(ABC):  # the base of transformers' layers too, or Python would refuse to swap the class
    """`keys` and `values` hold the stripe of the positions from `first_kept` to `cumulative_length`.

    What acts on the batch alone, such as reordering beams, is inherited.
    """

    full_class: Any
    stripe: Stripe
    first_kept: int
    cumulative_length: int
    requires_grad: bool  # whether one process would send gradients back through these tokens
    keys: Tensor
    values: Tensor
    is_initialized: bool
    lazy_initialization: Any

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.cumulative_length:  # cropped to nothing, so no rank lacks a token
            self.__class__ = self.full_class
            return self.update(*args, **kwargs)
        raise ShardedCacheError(
            f"this cache holds 1/{self.stripe.size} of the tokens, so only the context-parallel model can go on with it"
        )

    def first_visible(self, length: int) -> int:
        """The first position that the token after `length` others attends to."""
        window = getattr(self, "sliding_window", 0)
        return max(length - window + 1, 0) if window > 1 else 0  # transformers keeps everything for a window of 1

    def first_to_keep(self, length: int) -> int:
        return 0 if getattr(self, "record_past", False) else self.first_visible(length)

    def fill(self, keys: Tensor, values: Tensor, first: int, length: int) -> None:
        """Takes the stripe of the positions from `first` to `length`."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        self.keys, self.values, self.first_kept, self.cumulative_length = keys, values, first, length

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Takes all new tokens, and returns the stripe of those that they attend to."""
        past, length = self.cumulative_length, self.cumulative_length + keys.shape[2]
        if not past:
            self.fill(keys[:, :, :0], values[:, :, :0], 0, 0)
        own = self.stripe.within(past, length, past)
        if own.start < own.stop:
            self.keys, self.values = _extended(self.keys, keys[:, :, own]), _extended(self.values, values[:, :, own])
        self.cumulative_length = length
        visible = self._stripe_from(self.first_visible(past))
        if (first := self.first_to_keep(length)) > self.first_kept:
            self.keys, self.values = self._stripe_from(first)
            self.first_kept = first
        return visible

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """The original class decides what is left, and what it refuses: it crops the positions in place of the keys."""
        keys, values, first, length = self.keys, self.values, self.first_kept, self.cumulative_length
        self.keys = self.values = torch.arange(first, length, device="cpu").view(1, 1, length - first, 1)
        try:
            self.full_class.crop(self, *args, **kwargs)
            left = self.keys.flatten()
        finally:
            self.keys, self.values = keys, values
        if len(left) < length - first:
            start, stop = (int(left[0]), int(left[-1]) + 1) if len(left) else (first, first)
            own = slice(*(self.stripe.before(position) - self.stripe.before(first) for position in (start, stop)))
            self.fill(keys[:, :, own], values[:, :, own], start, stop)

    def reset(self) -> None:
        """The layer is an ordinary one again."""
        self.__class__ = self.full_class
        self.reset()
        self.is_initialized, self.cumulative_length = False, 0  # older versions of transformers only zero the keys

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self.full_class,), vars(self)

    def _stripe_from(self, position: int) -> tuple[Tensor, Tensor]:
        skipped = self.stripe.before(position) - self.stripe.before(self.first_kept)
        if skipped <= 0:
            return self.keys, self.values
        keys, values = (_marked(held[:, :, skipped:], vars(held).get(_SPARE, 0)) for held in (self.keys, self.values))
        return keys, values


def sharded(layer: Any, stripe: Stripe) -> ShardedLayer | None:
    """The same object, changed in place at the first call. None if it is of a class that has to stay replicated."""
    if isinstance(layer, ShardedLayer):
        if layer.stripe != stripe:
            theirs = f"rank {layer.stripe.rank} of {layer.stripe.size}"
            raise ShardedCacheError(f"this cache holds the tokens of {theirs}, not of {stripe.rank} of {stripe.size}")
        return layer
    if f"{type(layer).__module__}.{type(layer).__qualname__}" not in _SHARDABLE:
        return None
    length = int(layer.get_seq_length())
    layer.__class__ = _sharded_class(layer.__class__)
    layer.stripe, layer.first_kept, layer.cumulative_length = stripe, 0, 0
    layer.requires_grad = bool(length) and (layer.keys.requires_grad or layer.values.requires_grad)
    if length:  # one process filled it
        first = length - layer.keys.shape[2]
        own = stripe.within(first, length, first)
        layer.fill(layer.keys[:, :, own].detach().clone(), layer.values[:, :, own].detach().clone(), first, length)
    result: ShardedLayer = layer
    return result


@functools.cache
def _sharded_class(full: type) -> type:
    return type(f"Sharded{full.__name__}", (ShardedLayer, full), {"full_class": full, "__module__": __name__})


def _blank(full: type) -> object:
    return object.__new__(_sharded_class(full))


def _extended(held: Tensor, new: Tensor) -> Tensor:
    """Appends in place where there is room, as copying the cache would cost more than attending over it.

    The room is noted on the tensor and claimed once, so a tensor that others have replaced or share is never written.
    """
    (batch, heads, count, width), added = held.shape, new.shape[2]
    if (batch, heads, width) != (*new.shape[:2], new.shape[3]):
        raise ShardedCacheError(f"the cache holds {list(held.shape)}, which {list(new.shape)} does not continue")
    spare = vars(held).pop(_SPARE, 0)
    if spare < added or (held.is_inference() and not torch.is_inference_mode_enabled()):
        spare = added + count // _GROWTH
        held = new.new_empty(batch, heads, count + spare, width)[:, :, :count].copy_(held)
    result = held.as_strided((batch, heads, count + added, width), held.stride())
    result[:, :, count:] = new
    return _marked(result, spare - added)


def _marked(tensor: Tensor, spare: int) -> Tensor:
    vars(tensor)[_SPARE] = spare
    return tensor
