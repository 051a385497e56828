"""Runs a router on meta tensors as if it picked at random, so that each expert gets its share of the tokens.

A choice such as a top-k is made among random scores. Its result, and whatever follows from such results, the scores and
constants alone, has values beside its meta tensor. They are computed only if a shape or a branch depends on them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from codegen.harness.meta import META, MetaRun, on_meta

aten = torch.ops.aten
_CHOICES = {aten.topk, aten.argmax, aten.argmin, aten.sort, aten.max, aten.min, aten.multinomial}
_CONSTANTS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
_numbers = itertools.count()


@attrs.frozen(eq=False)
class _Values:
    """Of a meta storage, whose views so share them. `is_chosen` if a choice has gone into them."""

    storage: Callable[[], UntypedStorage]
    sources: Sequence["_Values"]
    is_chosen: bool
    number: int = attrs.field(factory=_numbers.__next__)


@attrs.frozen
class _Operand:
    """It does not refer to its meta tensor, whose memory would then count for longer."""

    values: _Values | None
    dtype: torch.dtype
    layout: tuple[int, Sequence[int], Sequence[int]]
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Operand":
        layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        return cls(_values_of(tensor), tensor.dtype, layout, tensor.untyped_storage().nbytes())

    def view_of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)

    def real(self) -> Tensor:
        if self.values:
            return self.view_of(self.values.storage())
        # Equal for equal shapes, since a checkpoint's second run must route as its first did.
        return torch.rand(self.layout[1], generator=torch.Generator().manual_seed(0), device="cpu").to(self.dtype)


class RoutedRun(MetaRun):
    def __init__(self, known: dict[object, Any] | None = None) -> None:
        super().__init__(known)
        self._scores = set[torch.Size]()  # the shapes that choices were made among

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.masked_select.default:
            selected, mask = torch.broadcast_tensors(*args)
            func, args = aten.index.Tensor, (selected, [mask])
        if func is aten.index.Tensor and args[0].is_meta:
            args = args[0], self._without_masks(args[1])
        kind = func.overloadpacket
        given = [] if kind in _CONSTANTS else _meta_tensors((*args, *kwargs.values()))
        sources, unknown = [*filter(None, map(_values_of, given))], [each for each in given if not _values_of(each)]
        is_chosen = any(each.is_chosen for each in sources)
        # A router may go back to its scores, as to mask its first choice and make a second.
        is_known = all(is_chosen and each.is_floating_point() and each.shape in self._scores for each in unknown)
        if is_known and is_chosen and _reads_values(func, kwargs):
            _compute(sources)
            real = _deferred(func, args, kwargs)()
            if kind is aten._to_copy or not isinstance(real, Tensor | tuple):
                return real
            _note(result := on_meta(real), lambda: real, (), True)
            return result
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if chooses := bool(unknown) and kind in _CHOICES and _is_among_scores(given, result):
            self._scores.add(given[0].shape)
        if is_known or chooses:
            _note(result, _deferred(func, args, kwargs), sources, is_chosen or chooses)
        elif func._schema.is_mutable:
            for tensor in _meta_tensors([result]):
                vars(tensor.untyped_storage()).pop("values", None)
        return result

    def _without_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                found += RoutedRun.__torch_dispatch__(self, aten.nonzero.default, (), (index,)).unbind(1)
            else:
                found.append(index)
        return found


def _compute(wanted: Sequence[_Values]) -> None:
    """The oldest first, since a loop over experts can make a chain that is too long for recursion."""
    found, seen = list(wanted), set(wanted)
    for values in found:
        found += (new := set(values.sources) - seen)
        seen |= new
    for values in sorted(found, key=lambda each: each.number):
        values.storage()


def _values_of(tensor: Tensor) -> _Values | None:
    return vars(tensor.untyped_storage()).get("values")


def _meta_tensors(items: Sequence[Any]) -> list[Tensor]:
    flat = (each for item in items for each in (item if isinstance(item, list | tuple) else (item,)))
    return [each for each in flat if isinstance(each, Tensor) and each.is_meta]


def _is_among_scores(given: Sequence[Tensor], result: Any) -> bool:
    """Unlike a plain maximum, a choice returns positions."""
    return given[0].is_floating_point() and any(each.dtype == torch.long for each in _meta_tensors([result]))


def _reads_values(func: Any, kwargs: dict[str, Any]) -> bool:
    if func is aten.index.Tensor:  # which has no masks by now
        return False
    is_tagged = torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
    return is_tagged or (func is aten._to_copy.default and kwargs.get("device", META) != META)


def _deferred(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """What runs the operator on the CPU. One that works in place gets copies, since earlier values may be needed."""
    operands = tree_map_only(Tensor, lambda it: _Operand.of(it) if it.is_meta else it, (args, kwargs))

    def real(item: Any) -> Any:
        if not isinstance(item, _Operand):
            return "cpu" if isinstance(item, torch.device) else item
        tensor = item.real()
        return item.view_of(tensor.untyped_storage().clone()) if func._schema.is_mutable else tensor

    @functools.cache
    def run() -> Any:
        real_args, real_kwargs = tree_map(real, operands)
        if func is aten.histc.default:  # only a GPU's takes integers
            return func(real_args[0].double(), *real_args[1:], **real_kwargs).to(real_args[0].dtype)
        return func(*real_args, **real_kwargs)

    return run


def _note(result: Any, compute: Callable[[], Any], sources: Sequence[_Values], is_chosen: bool) -> None:
    def storage(at: int, operand: _Operand) -> UntypedStorage:
        real = tree_leaves(compute())[at]
        if (real.storage_offset(), real.shape, real.stride()) != operand.layout:
            real = operand.view_of(UntypedStorage(operand.nbytes, device="cpu")).copy_(real)
        return real.untyped_storage()

    for at, tensor in enumerate(_meta_tensors([result])):
        stored = functools.cache(functools.partial(storage, at, _Operand.of(tensor)))
        vars(tensor.untyped_storage())["values"] = _Values(stored, sources, is_chosen)
