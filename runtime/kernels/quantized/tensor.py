"""A quantized weight as a tensor. It has the shape and dtype of the float weight, so no model's code has to change.

Matmuls, lookups and the views that lead to them work on the codes. Any other operator gets the dequantized values.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from codegen.plan.errors import ShardError
from codegen.runtime.kernels.quantized.codes import Codes
from codegen.runtime.kernels.quantized.matmul import matmul

aten = torch.ops.aten
_DATA: Any = Tensor.data
_MOST_TRACED_MATMULS = 64


class ReadOnly(Tensor):
    """A view of dequantized values. A write to it would never reach the weight, so that is refused."""

    weight_name = "a weight"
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
        if (rule := _RULES.get(func)) and (result := rule(func, *args, **kwargs)) is not NotImplemented:
            return result
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode, autograd has not
            return result
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in func._schema.arguments if each.alias_info and each.is_write]
        for target in (each for each in tree_leaves(written) if isinstance(each, ReadOnly)):
            # Loading a state dict, and DDP's first broadcast, write the values that are there.
            if func is aten.copy_.default and (target.dequantized() == dequantized(args[1]).to(target)).all():
                return target
            raise target._refusal("be changed")
        result = func(*tree_map_only(ReadOnly, dequantized, args), **tree_map_only(ReadOnly, dequantized, kwargs))
        if func.is_view and not torch.compiler.is_compiling():
            return tree_map_only(Tensor, lambda values: ReadOnly.of(values, args[0]), result)
        return result

    def _refusal(self, what: str) -> ShardError:
        return ShardError(
            f"{self.weight_name} is quantized, and cannot {what}. Work on its clone(), train a LoRA adapter, or load "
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
        return sum(part.nbytes for part in self.parts if part is not None)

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


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's. Without autograd it skips the dispatcher, whose two calls into Python take longer than a matmul."""
    is_usual = type(weight) is Quantized and type(input) is Tensor and not torch.is_grad_enabled()
    if not is_usual or input.shape[-1:] != weight.shape[1:] or not input.numel() or torch._C._is_any_autocast_enabled():
        return functional.linear(input, weight, bias)
    stored: Any = weight
    if stored.transposed or (input.dtype, input.device) != (weight.dtype, weight.device):
        return functional.linear(input, weight, bias)
    product = matmul(input.reshape(-1, input.shape[-1]), stored.parts, True).view(*input.shape[:-1], -1)
    return product if bias is None else product + bias


def _wrapper(cls: type, source: Any, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if source is not None and torch.is_inference_mode_enabled() and not source.is_inference():
        with torch.inference_mode(False):  # a view needs a version counter if its base has one
            return _wrapper(cls, source, shape, strides, dtype, device)
    tensor: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
    if source is not None:
        tensor.weight_name = source.weight_name
    return tensor


def swapped(sizes: Any, swaps: bool = True) -> tuple[Any, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2]) if swaps else tuple(sizes)


_RULES: dict[Any, Callable[..., Any]] = {}


def _rule(*operators: Any, weight_at: int = 0) -> Callable[[Callable[..., Any]], None]:
    """A rule applies where this argument, and no other, is quantized. It may still answer NotImplemented."""

    def register(rule: Callable[..., Any]) -> None:
        def checked(func: Any, *args: Any, **kwargs: Any) -> Any:
            others = (*args[:weight_at], *args[weight_at + 1 :])
            if not isinstance(args[weight_at], Quantized) or any(isinstance(each, ReadOnly) for each in others):
                return NotImplemented
            return rule(func, *args, **kwargs)

        _RULES.update(dict.fromkeys(operators, checked))

    return register


@_rule(aten.detach.default, aten.alias.default)
def _alias(_: Any, weight: Quantized) -> Any:
    return Quantized.stored(weight.parts, weight.dtype, weight.transposed, weight, weight.stride())


@_rule(aten._to_copy.default, aten._pin_memory.default)
def _moved(func: Any, weight: Quantized, dtype: Any = None, **options: Any) -> Any:
    """A cast changes only the dtype that the codes stand for."""
    if dtype and not (dtype.is_floating_point and dtype.itemsize > 1):
        return NotImplemented
    options.pop("memory_format", None)
    stays = func is aten._to_copy.default and options.get("device") in (None, weight.device)
    parts = Codes(*(part if stays or part is None else func(part, **options) for part in weight.parts))  # type: ignore[arg-type]
    return Quantized.stored(parts, dtype or weight.dtype, weight.transposed, weight, weight.stride())


@_rule(aten.t.default, aten.transpose.int)
def _transposed(_: Any, weight: Quantized, first: int = -2, second: int = -1) -> Any:
    dims = weight.dim()
    if {first % dims, second % dims} != {dims - 2, dims - 1}:
        return NotImplemented
    return Quantized.stored(weight.parts, weight.dtype, not weight.transposed, weight, swapped(weight.stride()))


@_rule(aten.expand.default, aten.view.default, aten._unsafe_view.default)
def _batched(func: Any, weight: Quantized, sizes: list[int], **_: Any) -> Any:
    """`matmul` does this to a weight if the rows of its input do not lie evenly apart."""
    if tuple(sizes[-2:]) != weight.shape[-2:] or not weight.numel():
        return NotImplemented
    change = Tensor.expand if func is aten.expand.default else Tensor.reshape
    return weight.rows(lambda part: change(part, (*sizes[:-2], *part.shape[-2:])))


@_rule(aten.slice.Tensor)
def _sliced(func: Any, weight: Quantized, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    among_codes = swapped(range(weight.dim()), weight.transposed)[dim]
    if among_codes < weight.dim() - 1:
        return weight.rows(lambda part: func(part, among_codes, start, end, step))
    is_all = len(range(weight.shape[dim])[start:end:step]) == weight.shape[dim]
    return weight.rows(aten.alias) if is_all else NotImplemented


@_rule(aten.select.int, aten.index_select.default)
def _selected(func: Any, weight: Quantized, dim: int, index: Any) -> Any:
    dim %= weight.dim()
    if dim >= weight.dim() - 2:
        return NotImplemented
    return weight.rows(lambda part: _as_integers(lambda plain: func(plain, dim, index), part))


@_rule(aten.index.Tensor)
def _indexed(func: Any, weight: Quantized, indices: list[Any]) -> Any:
    if len(indices) > 1 or indices[0].dtype == torch.bool or (weight.dim() == 2 and weight.transposed):
        return NotImplemented
    picked = weight.parts.rows(functools.partial(_as_integers, lambda plain: func(plain, indices)))
    if weight.dim() == 2:
        return picked.dequantized(weight.dtype)
    return Quantized.stored(picked, weight.dtype, weight.transposed, weight)


@_rule(aten.embedding.default)
def _looked_up(func: Any, weight: Quantized, tokens: Tensor, *_: Any) -> Any:
    if weight.transposed:
        return NotImplemented
    return weight.parts.rows(functools.partial(_as_integers, lambda plain: func(plain, tokens))).dequantized(
        weight.dtype
    )


def _as_integers(pick: Callable[[Tensor], Tensor], part: Tensor) -> Tensor:
    """Not every device can index FP8."""
    return pick(part.view(torch.uint8)).view(part.dtype) if part.itemsize == 1 else pick(part)


def _fits(inputs: Tensor, weight: Quantized, dims: tuple[int, int]) -> bool:
    """Otherwise torch gets the floats, and raises its usual error."""
    alike = inputs.dtype == weight.dtype and inputs.device == weight.device
    return alike and (inputs.dim(), weight.dim()) == dims and inputs.shape[-1] == weight.shape[-2]


@_rule(aten.mm.default, weight_at=1)
def _mm(_: Any, inputs: Tensor, weight: Quantized) -> Any:
    return matmul(inputs, weight.parts, weight.transposed) if _fits(inputs, weight, (2, 2)) else NotImplemented


@_rule(aten.addmm.default, weight_at=2)
def _addmm(_: Any, bias: Tensor, inputs: Tensor, weight: Quantized, **factors: Any) -> Any:
    if factors or bias.dtype != weight.dtype or not _fits(inputs, weight, (2, 2)):
        return NotImplemented
    return matmul(inputs, weight.parts, weight.transposed) + bias


@_rule(aten.bmm.default, weight_at=1)
def _bmm(_: Any, inputs: Tensor, weight: Quantized) -> Any:
    """One weight for all, or the experts that a few tokens have picked."""
    if not _fits(inputs, weight, (3, 3)) or not 0 < len(inputs) == len(weight):
        return NotImplemented
    if len(weight) == 1 or weight.codes.stride(0) == 0:
        return matmul(inputs.flatten(0, 1), _expert(weight, 0), weight.transposed).unflatten(0, inputs.shape[:2])
    if not inputs.is_cpu or (torch.compiler.is_compiling() and len(inputs) > _MOST_TRACED_MATMULS):
        return NotImplemented
    return torch.stack([matmul(rows, _expert(weight, at), weight.transposed) for at, rows in enumerate(inputs)])


@_rule(aten._grouped_mm.default, weight_at=1)
def _grouped_mm(_: Any, inputs: Tensor, weight: Quantized, ends: Any = None, *others: Any) -> Any:
    if ends is None or any(each is not None for each in others) or torch.compiler.is_compiling():
        return NotImplemented
    if not _fits(inputs, weight, (2, 3)) or len(ends) != len(weight):
        return NotImplemented
    product = inputs.new_zeros(len(inputs), weight.shape[2])
    for at, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < stop:
            product[start:stop] = matmul(inputs[start:stop], _expert(weight, at), weight.transposed)
    return product


def _expert(weight: Quantized, at: int) -> Codes:
    return weight.parts.rows(lambda part: part[at])
