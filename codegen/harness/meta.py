"""Running operators without numbers, on meta tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from codegen.runtime.collectives.containers import named_leaves, tensors_in
from codegen.runtime.collectives.guarded_tensors import on_shards

aten = torch.ops.aten
META = torch.device("meta")


def described(args: Any, kwargs: Any) -> object:
    """Equal for two calls of an operator whose results have equal shapes, strides and dtypes."""
    return tuple(
        (name, item.shape, item.stride(), item.dtype, item.is_meta)
        if isinstance(item, Tensor)
        else (name, type(item), item)
        for name, item in named_leaves((args, kwargs), "")
    )


def on_meta(arguments: Any) -> Any:
    def move(item: Any) -> Any:
        if isinstance(item, Tensor) and not item.is_meta:
            return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=META)
        return META if isinstance(item, torch.device) else item

    return tree_map(move, arguments)


class MetaRun(TorchDispatchMode):
    """Makes up the values that Python code reads: conditions hold, and numbers are zero.

    torch works out most meta results in Python. Equal layers ask the same questions, so `known` keeps the answers.
    """

    def __init__(self, known: dict[object, Any] | None = None) -> None:
        super().__init__()
        self._known = {} if known is None else known

    @on_shards
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Tensor) and first.is_meta:
            if func is aten._local_scalar_dense.default:
                return True if first.dtype == torch.bool else 0.0 if first.is_floating_point() else 0
            if func is aten.equal.default:
                return True
            if func is aten.nonzero.default:
                return first.new_empty((first.numel(), first.dim()), dtype=torch.long)
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.zeros(first.shape, dtype=kwargs.get("dtype", first.dtype), device="cpu")
            if func is aten._grouped_mm.default:  # its meta kernel takes only what a GPU's does
                return _grouped_matmul(first, args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = func, described(args, kwargs)
        if (layout := self._known.get(key)) is not None:
            return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._known[key] = result.shape, result.stride(), result.dtype
        return result


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Any) -> Tensor:
    groups = () if left.dim() != right.dim() else (len(offsets if left.dim() == 2 else left),)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


class RealIntegers(TorchFunctionMode):
    """Keeps integers on the CPU, with their values, for a model whose shapes follow from them, as from an image's grid.

    They lose the values only where they meet a meta tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:  # which take real indices
            needs_meta = func is Tensor.__getitem__ and any(tensor.is_meta for tensor in tensors)
            return func(_moved(args[0]) if needs_meta else args[0], *args[1:])
        if any(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(Tensor, lambda it: _moved(it) if it.dim() else it, (args, kwargs))
            result = func(*args, **kwargs)
            # Floats are never exactly equal, as the pixels of a blank image would be to zero.
            is_test = getattr(func, "__name__", "") in ("eq", "__eq__") and tensors[0].is_floating_point()
            return torch.zeros(result.shape, dtype=torch.bool, device="cpu") if is_test else result
        if not any(_is_meta_device(item) for item in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        args, kwargs = tree_map(lambda item: "cpu" if _is_meta_device(item) else item, (args, kwargs))
        result = func(*args, **kwargs)
        return _moved(result) if isinstance(result, Tensor) and result.is_floating_point() else result


def _moved(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.to(META)


def _is_meta_device(item: Any) -> bool:
    return isinstance(item, torch.device | str) and str(item) == "meta"
