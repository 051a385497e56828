"""A quantized weight as a tensor. It has the shape and dtype of the float weight, so no model's code has to change.

An operator that has no rule gets the dequantized values.
"""

import copy
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from codegen.plan.errors import ShardError
from codegen.runtime.kernels.quantized.codes import Codes

aten = torch.ops.aten
_DATA: Any = Tensor.data
RULES: dict[str, Callable[..., Any]] = {}  # by the name of an operator; see operators.py


@attrs.frozen(eq=False)
class Origin:
    """The weight that a tensor is a part or a copy of."""

    name: str = "a weight"


class ReadOnly(Tensor):
    """A view of dequantized values. A write to it would never reach the weight, so that is refused."""

    origin = Origin()
    floats: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(values: Tensor, source: "ReadOnly") -> "ReadOnly":
        view = _wrapper(ReadOnly, source, values.shape, values.stride(), values.dtype, values.device)
        view.floats = values
        return view

    def dequantized(self) -> Tensor:
        return self.floats

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := RULES.get(str(func))) and (result := rule(func, *args, **kwargs)) is not NotImplemented:
            return result
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode, autograd has not
            return result
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in func._schema.arguments if each.alias_info and each.is_write]
        for target in (each for each in tree_leaves(written) if isinstance(each, ReadOnly)):
            # Loading a state dict, and DDP's first broadcast, write the values that are there.
            if func is aten.copy_.default and target._holds(dequantized(args[1])):
                return target
            raise target._refusal("be changed")
        result = func(*tree_map_only(ReadOnly, dequantized, args), **tree_map_only(ReadOnly, dequantized, kwargs))
        if func.is_view and not torch.compiler.is_compiling():
            return tree_map_only(Tensor, lambda values: ReadOnly.of(values, args[0]), result)
        return result

    def _holds(self, values: Tensor) -> bool:
        """As far as the coarser of the two dtypes can tell."""
        own = self.dequantized()
        dtype = values.dtype if values.is_floating_point() and values.itemsize < own.itemsize else own.dtype
        return bool((own.to(dtype) == values.to(own.device, dtype)).all())

    def _refusal(self, what: str) -> ShardError:
        return ShardError(
            f"{self.origin.name} is quantized, and cannot {what}. Work on its clone(), train a LoRA adapter, or load "
            "the model in floats, with dequantize=True"
        )

    def data_ptr(self) -> int:
        raise self._refusal("be read from memory as floats")

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets floats, which any program can read."""
        values = self.dequantized()
        return (nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Quantized({self.dequantized()!r})"


class Quantized(ReadOnly):
    """If it is `transposed`, its last two dimensions are those of the codes the other way round."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    places: Tensor | None
    transposed: bool

    @staticmethod
    def stored(stored: Codes, dtype: torch.dtype, transposed: bool, source: Any = None, strides: Any = None) -> Any:
        shape = swapped(stored.shape, transposed)
        tensor = _wrapper(Quantized, source, shape, strides, dtype, stored.codes.device)
        tensor.codes, tensor.scales, tensor.zeros, tensor.places = stored
        tensor.transposed = transposed
        return tensor

    @property
    def parts(self) -> Codes:
        return Codes(self.codes, self.scales, self.zeros, self.places)

    def rows(self, pick: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized.stored(self.parts.rows(pick), self.dtype, self.transposed, self)

    def dequantized(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            values = self.parts.dequantized(self.dtype)
            values = values.mT if self.transposed else values
            return values.contiguous() if self.is_contiguous() else values.mT.contiguous().mT

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts.tensors)

    def share_memory_(self) -> "Quantized":
        for part in self.parts.tensors:
            part.share_memory_()
        return self

    def element_size(self) -> int:
        return self.codes.element_size()

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch would take the new dtype and device, and keep the old codes."""
        if not isinstance(value, Quantized):
            raise self._refusal("be changed")
        _DATA.__set__(self, value)
        self.codes, self.scales, self.zeros, self.places = value.parts
        self.transposed = value.transposed

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        with torch._C.DisableTorchFunctionSubclass():
            return [name for name in Codes._fields if getattr(self, name) is not None], (self.dtype, self.transposed)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], settings: Any, _: object, strides: Any) -> Any:
        tensor = Quantized.stored(Codes(**parts), settings[0], settings[1], strides=strides)
        tensor.__class__ = cls  # a compiled graph expects the very class of its example, and a shard has its own
        return tensor


def dequantized(tensor: Tensor) -> Tensor:
    """Any other tensor as it is."""
    return tensor.dequantized() if isinstance(tensor, ReadOnly) else tensor


def _wrapper(cls: type, source: Any, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if source is not None and torch.is_inference_mode_enabled() and not source.is_inference():
        with torch.inference_mode(False):  # a view needs a version counter if its base has one
            return _wrapper(cls, source, shape, strides, dtype, device)
    tensor: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
    if source is not None:
        tensor.origin = source.origin
    return tensor


def swapped(sizes: Any, swaps: bool = True) -> tuple[Any, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2]) if swaps else tuple(sizes)
