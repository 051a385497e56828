"""Tensors without values, of which any part can be fetched later.

transformers converts checkpoints with ordinary tensor code. Run on these, that code only records where each part of
its results comes from.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from codegen.plan.errors import CheckpointError
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box

# Puts a part of the tensor into a tensor of that part's shape.
Source = Callable[[Box, Tensor], object]
aten = torch.ops.aten


class Deferred(Tensor):
    source: Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, source: Source) -> "Deferred":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.equal.default:
            return _equal(*args)
        if func._schema.is_mutable and getattr(getattr(args[0], "source", None), "func", None) is _computed:
            # A new tensor, as a weight norm makes for each use. transformers initialises that, to no effect.
            args[0].source = functools.partial(fetch, func(*tree_map_only(cls, fetched_in_full, args), **kwargs))
            return args[0]
        if func._schema.is_mutable:
            raise CheckpointError(f"{func} changes a weight before it is read; load the full model, then install")
        meta_args, meta_kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
        results = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        forms = tree_leaves(results)
        sources = _traced(func, args, kwargs, forms)
        if sources is None:
            call = functools.partial(func, *args, **kwargs)
            sources = [functools.partial(_computed, call, index) for index in range(len(forms))]
        made = (cls(form.shape, form.dtype, source) for form, source in zip(forms, sources, strict=True))
        return tree_map(lambda _: next(made), results)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"


def fetch(tensor: Tensor, box: Box, out: Tensor) -> None:
    """With `out` on the meta device, a rank only plays its part in another rank's fetch."""
    if not isinstance(tensor, Deferred):
        out.copy_(boxes.view(tensor.detach(), box))
    elif out.dtype == tensor.dtype or out.is_meta:
        tensor.source(box, out)
    else:
        out.copy_(fetched(tensor, box))


def fetched(tensor: Tensor, box: Box, send_only: bool = False) -> Tensor:
    out = torch.empty(boxes.sizes(box), dtype=tensor.dtype, device="meta" if send_only else "cpu")
    fetch(tensor, box, out)
    return out


def release() -> None:
    _results.cache_clear()


def _traced(func: Any, args: Any, kwargs: Any, forms: list[Tensor]) -> list[Source] | None:
    """For the operators whose results' parts are parts of their operands."""
    given = {argument.name: argument.default_value for argument in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    name, first, dim = func.overloadpacket.__name__, args[0], given.get("dim")
    if name in ("detach", "alias", "clone", "_to_copy"):
        return [functools.partial(fetch, first)]
    if name == "transpose":
        order = list(range(first.dim()))
        order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
        return [functools.partial(_permuted, first, order)]
    if name == "permute":
        return [functools.partial(_permuted, first, [dim % first.dim() for dim in given["dims"]])]
    if not isinstance(dim, int):
        return None
    if name == "stack":
        return [functools.partial(_stacked, first, dim % forms[0].dim())]
    if name == "unsqueeze":
        return [functools.partial(_stacked, [first], dim % forms[0].dim())]
    if name == "cat":
        return [functools.partial(_joined, [part for part in first if part.numel()], dim % forms[0].dim())]
    if name in ("split", "split_with_sizes"):
        starts = itertools.accumulate((form.shape[dim] for form in forms[:-1]), initial=0)
        return [functools.partial(_shifted, first, dim % first.dim(), start) for start in starts]
    if name == "slice" and given["step"] == 1:
        start = range(first.shape[dim])[given["start"] :].start
        return [functools.partial(_shifted, first, dim % first.dim(), start)]
    if name in ("select", "squeeze") and forms[0].dim() < first.dim():
        return [functools.partial(_selected, first, dim % first.dim(), given.get("index", 0) % first.shape[dim])]
    return None


def _permuted(tensor: Tensor, order: list[int], box: Box, out: Tensor) -> None:
    back = [order.index(dim) for dim in range(len(order))]
    fetch(tensor, tuple(box[dim] for dim in back), out.permute(back))


def _stacked(tensors: Sequence[Tensor], dim: int, box: Box, out: Tensor) -> None:
    for at, index in enumerate(box[dim]):
        fetch(tensors[index], (*box[:dim], *box[dim + 1 :]), out.select(dim, at))


def _joined(tensors: Sequence[Tensor], dim: int, box: Box, out: Tensor) -> None:
    start = 0
    for tensor in tensors:
        place = (*box[:dim], range(start, start + tensor.shape[dim]), *box[dim + 1 :])
        if shared := boxes.overlap(box, place):
            _shifted(tensor, dim, -start, shared, boxes.view(out, shared, box))
        start += tensor.shape[dim]


def _shifted(tensor: Tensor, dim: int, by: int, box: Box, out: Tensor) -> None:
    fetch(tensor, (*box[:dim], range(box[dim].start + by, box[dim].stop + by), *box[dim + 1 :]), out)


def _selected(tensor: Tensor, dim: int, index: int, box: Box, out: Tensor) -> None:
    fetch(tensor, (*box[:dim], range(index, index + 1), *box[dim:]), out.unsqueeze(dim))


def _computed(call: Any, index: int, box: Box, out: Tensor) -> None:
    """Any other operator runs on full operands, when a part of its result is first wanted."""
    out.copy_(boxes.view(_results(call, out.is_meta)[index], box))


@functools.lru_cache(maxsize=1)
def _results(call: Any, send_only: bool) -> list[Tensor]:
    def full(tensor: Tensor) -> Tensor:
        return fetched_in_full(tensor, send_only)

    return tree_leaves(call.func(*tree_map_only(Tensor, full, call.args), **tree_map_only(Tensor, full, call.keywords)))


def fetched_in_full(tensor: Tensor, send_only: bool = False) -> Tensor:
    return fetched(tensor, boxes.everything(tensor.shape), send_only)


def _equal(first: Tensor, second: Tensor) -> bool:
    parts = boxes.blocks(boxes.everything(first.shape), first.shape, first.itemsize)
    return first.shape == second.shape and all(torch.equal(fetched(first, box), fetched(second, box)) for box in parts)


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
