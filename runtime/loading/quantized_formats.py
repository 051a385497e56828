"""Reading block-scaled FP8 and compressed-tensors checkpoints, whose weights are shown to transformers as floats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import torch
from torch import Tensor

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.deferred import Deferred, fetched, fetched_in_full
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box

_SUPPORTED = "FP8 (e4m3), and compressed-tensors' int8, int4 and FP8"
_COMPRESSIONS = "int-quantized float-quantized naive-quantized pack-quantized mixed-precision dense".split()
_NARROW = (torch.int8, torch.float8_e4m3fn)
# Activations and the KV cache stay in floats, so these are not needed.
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "activation_scale", "k_scale", "v_scale")
# While it is set, a fetch reads nothing, and notes here which part of a stored weight would go where.
fetches: ContextVar[list[tuple["StoredWeight", Box, Tensor]] | None] = ContextVar("fetches", default=None)


@attrs.frozen
class Scheme:
    """What a config allows for: blocks as (rows, columns), and the widths of packed integers."""

    blocks: frozenset[tuple[int, int]]
    bits: frozenset[int] = frozenset()

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Scheme":
        try:
            return Scheme._of(settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"its quantization_config cannot be read: {error!r}") from None

    @staticmethod
    def _of(settings: Mapping[str, Any]) -> "Scheme":
        method = method_of(settings)
        if method == "fp8":
            for key, known in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
                if (settings.get(key) or known) != known:
                    raise unsupported(f"fp8 with {key}={settings[key]!r}")
            return Scheme(frozenset([_block(settings.get("weight_block_size") or (128, 128))]))
        if method != "compressed-tensors":
            raise unsupported(method)
        if settings.get("transform_config"):
            raise unsupported("compressed-tensors with transforms")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported(f"compressed-tensors' {sparsity}")
        groups = list((settings.get("config_groups") or {}).values())
        for each in (settings, *groups):
            if (each.get("format") or "dense") not in _COMPRESSIONS:
                raise unsupported(f"compressed-tensors' {each['format']}")
        weights = [group["weights"] for group in groups if group.get("weights")]
        for each in weights:
            if (kind := f"{each.get('type', 'int')}{each.get('num_bits', 8)}") not in ("int4", "int8", "float8"):
                raise unsupported(f"compressed-tensors' {kind}")
        blocks = (each.get("block_structure") or (1, max(each.get("group_size") or 1, 1)) for each in weights)
        return Scheme(frozenset(map(_block, blocks)), frozenset(each.get("num_bits", 8) for each in weights))


def method_of(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method")
    is_early = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return str(getattr(method, "value", method) or ("bitsandbytes" if is_early else "an unnamed method"))


def unsupported(what: str) -> CheckpointError:
    return CheckpointError(f"it is quantized with {what[:80]}, and only these can be loaded: {_SUPPORTED}")


def _block(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block of {rows} by {columns}")
    return rows, columns


@attrs.frozen(eq=False)
class StoredWeight:
    """A weight in a file. `scales` and `zeros` have a value for each `block` of its last two dimensions.

    With `packed_bits`, an int32 holds several codes of a row, or several zeros of a column. `groups` is each column's
    group, where columns were quantized in another order than they are stored in.
    """

    name: str
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    block: tuple[int, int]
    packed_bits: int
    groups: Tensor | None

    @property
    def kind(self) -> tuple[torch.dtype, int]:
        return torch.int8 if self.packed_bits else self.codes.dtype, self.packed_bits or 8

    def groups_of(self, columns: range) -> Tensor:
        if self.groups is not None:
            return self.groups[columns.start : columns.stop]
        return torch.arange(columns.start, columns.stop) // self.block[1]

    def read_codes(self, box: Box) -> Tensor:
        return self._unpacked(self.codes, box, len(box) - 1) if self.packed_bits else fetched(self.codes, box)

    def read_scales(self, rows: Box, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and the zeros, for each of these rows and groups."""
        indices = torch.arange(rows[-1].start, rows[-1].stop) // self.block[0], groups
        spans = [range(int(each.min()), int(each.max()) + 1) for each in indices]
        box = (*rows[:-1], *spans)

        def spread(grid: Tensor) -> Tensor:
            return grid.index_select(-2, indices[0] - spans[0].start).index_select(-1, groups - spans[1].start)

        scales = fetched(self.scales, box)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # bare exponents
        if self.zeros is None:
            return spread(scales), None
        is_packed = self.zeros.dtype == torch.int32 and self.packed_bits
        zeros = self._unpacked(self.zeros, box, len(box) - 2) if is_packed else fetched(self.zeros, box)
        return spread(scales), spread(zeros.float()).to(torch.int8)

    def __call__(self, box: Box, out: Tensor) -> None:
        """As the source of a deferred tensor."""
        if (noted := fetches.get()) is not None:
            noted.append((self, box, out))
        for block in () if out.is_meta else boxes.blocks(box, self.shape, 4):
            scales, zeros = self.read_scales(block[:-1], self.groups_of(block[-1]))
            boxes.view(out, block, box).copy_(
                (self.read_codes(block).float() - (0 if zeros is None else zeros)) * scales
            )

    def _unpacked(self, words: Tensor, box: Box, dim: int) -> Tensor:
        """The first value is in a word's lowest bits, and each is stored with half its range added."""
        per_word, span = 32 // self.packed_bits, box[dim]
        around = range(span.start // per_word, math.ceil(span.stop / per_word))
        values = fetched(words, (*box[:dim], around, *box[dim + 1 :])).movedim(dim, -1).unsqueeze(-1).contiguous()
        values = values.flatten().view(torch.uint8).view(*values.shape[:-2], -1)
        if self.packed_bits == 4:
            values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        values = values.narrow(-1, span.start % per_word, len(span)) - 2 ** (self.packed_bits - 1)
        return values.view(torch.int8).movedim(-1, dim)


def as_floats(tensors: Mapping[str, Tensor], scheme: Scheme | None, expected: Mapping[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's tensors, with one float tensor in place of each weight's codes and scales.

    What the model `expected` under the same name is its own business, even if it looks like a scale.
    """
    rest = dict(tensors)
    for key, tensor in tensors.items():
        if tensor.dim() < 2 or key not in rest or key.endswith(("_zero_point", "_scale", "_scale_inv", ".scale")):
            continue
        is_packed = key.endswith("_packed") and tensor.dtype == torch.int32 and key not in expected
        name = key.removesuffix("_packed") if is_packed else key
        is_narrow = is_packed or (tensor.itemsize == 1 and tensor.dtype != torch.bool)
        scale_key = next((each for each in _scale_keys(name, is_narrow) if each in rest and each not in expected), None)
        if scale_key is None:
            if scheme and (is_packed or (tensor.dtype in _NARROW and name.endswith("weight"))):
                raise CheckpointError(f"its {key} is quantized, and has no scales")
        elif scheme is None:
            if is_narrow:
                raise CheckpointError(f"its {key} is quantized, and its config has no quantization_config to say how")
        elif not (is_packed or tensor.dtype in _NARROW) or (tensor.dtype == torch.int8 and not scheme.bits):
            raise unsupported(f"scales beside a {key} of {tensor.dtype}")
        else:
            weight = _stored_weight(name, rest.pop(key), rest.pop(scale_key), rest, scheme)
            rest[name] = Deferred(weight.shape, torch.float32, weight)
    return {key: t for key, t in rest.items() if not (scheme and key.endswith(_OF_ACTIVATIONS)) or key in expected}


def _scale_keys(name: str, is_narrow: bool) -> Iterator[str]:
    yield from (f"{name}_scale_inv", f"{name}_scale")  # both multiply
    if is_narrow and name.endswith(".weight"):
        yield from (name.removesuffix("weight") + other for other in ("scale", "qscale_weight"))


def _stored_weight(name: str, codes: Tensor, scales: Tensor, rest: dict[str, Tensor], scheme: Scheme) -> StoredWeight:
    """Takes the weight's other tensors out of `rest`."""
    zeros, sizes, groups = (rest.pop(f"{name}_{each}", None) for each in ("zero_point", "shape", "g_idx"))
    shape, bits = tuple(codes.shape), 0
    if codes.dtype == torch.int32:
        shape = () if sizes is None else tuple(map(int, fetched_in_full(sizes).flatten()))
        fitting = [n for n in scheme.bits if shape and (*shape[:-1], math.ceil(shape[-1] * n / 32)) == codes.shape]
        if len(fitting) != 1:
            raise CheckpointError(f"its {name}_packed has the shape {list(codes.shape)}, and {name}_shape is {shape}")
        (bits,) = fitting
    scales = _as_grid(scales, shape)
    fitting_blocks = {_block_for(shape[-2:], scales.shape[-2:], block) for block in {(1, 1), *scheme.blocks}} - {None}
    if len(fitting_blocks) > 1:  # with few groups, two sizes of a mixed config can give the same count
        fitting_blocks = {block for block in fitting_blocks if block and not shape[-1] % block[1]}
    if len(fitting_blocks) != 1 or scales.shape[:-2] != shape[:-2] or scales.dim() != len(shape):
        allowed = ", ".join(f"{rows} by {columns}" for rows, columns in sorted(scheme.blocks))
        raise CheckpointError(
            f"its {name} has the shape {list(shape)}, which scales of the shape {list(scales.shape)} do not fit "
            f"(its config has blocks of {allowed})"
        )
    if zeros is not None:
        zeros = _as_grid(zeros, shape)
        rows = math.ceil(scales.shape[-2] * bits / 32) if bits and zeros.dtype == torch.int32 else scales.shape[-2]
        if zeros.shape != (*scales.shape[:-2], rows, scales.shape[-1]):
            raise CheckpointError(f"its {name}_zero_point has the shape {list(zeros.shape)}, which fits no scales")
    if groups is not None and (groups := fetched_in_full(groups).long()).max() < 0:  # made, and never filled
        groups = None
    if groups is not None and (groups.shape != shape[-1:] or groups.min() < 0 or groups.max() >= scales.shape[-1]):
        raise CheckpointError(f"its {name}_g_idx does not give each of {shape[-1]} columns a group")
    return StoredWeight(name, shape, codes, scales, zeros, fitting_blocks.pop() or (1, 1), bits, groups)


def _as_grid(values: Tensor, shape: Sequence[int]) -> Tensor:
    """One value for a matrix, or for each row, may be stored with fewer dimensions."""
    if values.dim() >= len(shape):
        return values
    values = fetched_in_full(values)
    if values.numel() == 1:
        return values.reshape(()).expand(*shape[:-2], 1, 1)
    return values.view(*values.shape, *[1] * (len(shape) - values.dim()))


def _block_for(extents: Sequence[int], counts: Sequence[int], declared: tuple[int, int]) -> Any:
    """None if blocks of the declared size, single rows and whole dimensions all give other counts."""
    options = ((extent, 1, size) for extent, size in zip(extents, declared, strict=True))
    fitting = [
        next((size for size in sizes if size and math.ceil(extent / size) == count), None)
        for sizes, extent, count in zip(options, extents, counts, strict=False)
    ]
    return None if None in fitting else tuple(fitting)
