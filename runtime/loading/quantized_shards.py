"""Building this rank's shard of a quantized weight from the codes and scales in the files.

transformers may have stacked, joined, split or transposed the stored weights. A fetch into a tensor without memory
shows where each of them ends up, and the codes and scales are then put in the same places.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint import deferred
from codegen.runtime.collectives.ownership import guard_tensors
from codegen.runtime.kernels.matmul import can_swap_matmul, swap_matmul
from codegen.runtime.kernels.quantized.codes import INT4, LANES, Codes, as_int4
from codegen.runtime.kernels.quantized.operators import linear
from codegen.runtime.kernels.quantized.tensor import Origin, Quantized, swapped
from codegen.runtime.loading.quantized_formats import StoredWeight, fetches
from codegen.runtime.loading.weights import listed
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box
from codegen.runtime.sharding.modules import named_tensors, setting
from codegen.runtime.sharding.parameters import current_spec
from codegen.runtime.sharding.spec import ShardSpec

logger = logging.getLogger("codegen")


class _Piece(NamedTuple):
    """The part `source` of a stored weight lies at `place`. `dims` has the place's dimension for each of the source's,
    or None where that has one index."""

    weight: StoredWeight
    source: Box
    place: Box
    dims: tuple[int | None, ...]

    def within(self, box: Box, moved_to: Box) -> "_Piece | None":
        if not (shared := boxes.overlap(self.place, box)):
            return None
        source = (
            span if dim is None else _shifted(shared[dim], span.start - self.place[dim].start)
            for span, dim in zip(self.source, self.dims, strict=True)
        )
        place = (_shifted(span, new.start - old.start) for span, old, new in zip(shared, box, moved_to, strict=True))
        return _Piece(self.weight, tuple(source), tuple(place), self.dims)


def read_quantized(model: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the model its quantized shards, on the host. Returns the tensors that are still to be read."""
    rest, widened = dict(stored), []
    made: dict[int, Any] = {}
    for name, owner, attribute, held in list(named_tensors(model)):
        if name not in stored or attribute not in owner._parameters:
            continue
        if id(held) not in made:
            made[id(held)] = None
            pieces, transposed = _pieces(stored[name])
            if pieces and _are_alike(pieces, stored[name].numel()):
                shard = _shard(pieces, current_spec(owner, attribute, held), transposed)
                tensor = Quantized.stored(shard, held.dtype, transposed)
                tensor.origin = Origin(name)
                made[id(held)] = nn.Parameter(tensor, requires_grad=False)
            elif pieces is not None:
                widened.append(name)
        if made[id(held)] is not None:
            owner._parameters[attribute] = made[id(held)]
            guard_tensors(owner)
            if can_swap_matmul(owner):
                swap_matmul(owner, linear)
            del rest[name]
    if widened:
        logger.warning("%s: held in floats, as the model rearranges the stored groups of columns", listed(widened))
    return rest


def _pieces(full: Tensor) -> tuple[list[_Piece] | None, bool]:
    """None if no part is quantized. The places are those of the codes: with `True`, the tensor is their transpose."""
    target = torch.empty([extent + 1 for extent in full.shape], dtype=full.dtype, device="meta")  # no equal strides
    noted: list[tuple[StoredWeight, Box, Tensor]] = []
    with setting(fetches, noted):
        deferred.fetch(full, boxes.everything(full.shape), boxes.view(target, boxes.everything(full.shape)))
    deferred.release()
    if not noted:
        return None, False
    if full.dim() < 2 or any(out._base is not target for _, _, out in noted):
        return [], False
    transposed, pieces = noted[0][2].stride(-1) != 1, []
    strides = swapped(target.stride(), transposed)
    for weight, source, out in noted:
        offset = int(out.storage_offset())
        starts = [offset // stride % extent for stride, extent in zip(target.stride(), target.shape, strict=True)]
        dims = tuple(strides.index(out.stride(at)) if len(span) > 1 else None for at, span in enumerate(source))
        lengths = dict(zip(dims, boxes.sizes(source), strict=True))
        place = (range(start, start + lengths.get(dim, 1)) for dim, start in enumerate(swapped(starts, transposed)))
        pieces.append(_Piece(weight, source, tuple(place), dims))
    return pieces, transposed


def _are_alike(pieces: Sequence[_Piece], elements: int) -> bool:
    """Whether one set of codes and scales can hold them. It depends on the full tensor, so all ranks agree."""
    last, first = len(pieces[0].place) - 1, pieces[0].weight
    orders = ([dim for dim in piece.dims if dim is not None] for piece in pieces)
    in_order = all(order == sorted(order) for order in orders) and all(piece.dims[-1] == last for piece in pieces)
    same_groups = all(_same(piece.weight.groups, first.groups) and piece.weight.kind == first.kind for piece in pieces)
    return in_order and same_groups and sum(math.prod(boxes.sizes(piece.place)) for piece in pieces) == elements


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and torch.equal(first, second))


def _shard(pieces: Sequence[_Piece], spec: ShardSpec, transposed: bool) -> Codes:
    parts: list[Any] = [(swapped(box, transposed), swapped(local, transposed)) for box, local in spec.parts()]
    own = [inside for piece in pieces for part in parts if (inside := piece.within(*part))]
    (dtype, bits), (*rows, columns) = pieces[0].weight.kind, swapped(spec.local_shape, transposed)
    places, width, groups = _layout(own, columns, bits)
    is_dense = width * groups == columns and torch.equal(places, torch.arange(columns))
    shard = Codes(
        torch.zeros(*rows, width * groups * bits // 8, dtype=torch.uint8).view(INT4 if bits == 4 else dtype),
        torch.zeros(*rows, groups, dtype=torch.float32),
        torch.zeros(*rows, groups, dtype=torch.int8) if any(p.weight.zeros is not None for p in pieces) else None,
        None if is_dense else places,
    )
    for piece in (block for each in own for block in _blocks(each)):
        _fill(shard, piece, places[piece.place[-1].start : piece.place[-1].stop], width)
    return shard


def _layout(pieces: Sequence[_Piece], columns: int, bits: int) -> tuple[Tensor, int, int]:
    """Each column's place, and the width and number of the groups that take the least memory."""
    if not pieces:
        return torch.arange(columns), LANES, math.ceil(columns / LANES)
    labels = torch.zeros(columns, dtype=torch.long)  # equal for the columns that share a scale in every row
    for piece in {(each.place[-1], each.source[-1], each.weight.block[1]): each for each in pieces}.values():
        own = torch.zeros_like(labels)
        own[piece.place[-1].start : piece.place[-1].stop] = piece.weight.groups_of(piece.source[-1]) + 1
        labels = (labels * (own.max() + 1) + own).unique(return_inverse=True)[1]
    firsts = torch.full((int(labels.max()) + 1,), columns).scatter_reduce(0, labels, torch.arange(columns), "amin")
    labels = firsts[labels].unique(return_inverse=True)[1]  # in the order in which they first appear
    counts = labels.bincount()
    widths = torch.arange(LANES, int(counts.max()) + LANES, LANES)
    width = int(widths[((-(-counts // widths[:, None])).sum(1) * (widths * bits // 8 + 4)).argmin()])
    padding, order = -counts % width, labels.argsort(stable=True)
    places = torch.empty_like(labels)
    places[order] = torch.arange(columns) + (padding.cumsum(0) - padding)[labels[order]]
    return places, width, int((counts + padding).sum()) // width


def _blocks(piece: _Piece) -> Iterator[Any]:
    return (piece.within(box, box) for box in boxes.blocks(piece.place, boxes.sizes(piece.place), 1))


def _fill(shard: Codes, piece: _Piece, places: Tensor, width: int) -> None:
    weight, rows = piece.weight, piece.place[:-1]
    codes = weight.read_codes(piece.source).reshape(boxes.sizes(piece.place)).view(torch.int8)
    if weight.kind[0].is_floating_point and (codes & 0x7F).max() == 0x7F:
        raise CheckpointError(f"its {weight.name} holds a NaN")
    held = boxes.view(shard.codes, rows)
    if shard.codes.dtype == INT4:
        blank = codes.new_full((*codes.shape[:-1], shard.padded_width), -8)  # which sets no bit
        held |= as_int4(_placed(blank, places, codes))
    else:
        _placed(held.view(torch.int8), places, codes)
    groups, of_column = (places // width).unique(return_inverse=True)
    sources = torch.empty_like(groups).scatter_(0, of_column, weight.groups_of(piece.source[-1]))
    for target, values in zip(shard[1:3], weight.read_scales(piece.source[:-1], sources), strict=True):
        if target is not None and values is not None:
            _placed(boxes.view(target, rows), groups, values.reshape(*boxes.sizes(rows), -1))


def _placed(target: Tensor, places: Tensor, values: Tensor) -> Tensor:
    if (places.diff() == 1).all():  # many times quicker
        target.narrow(-1, int(places[0]), len(places)).copy_(values)
        return target
    return target.index_copy_(-1, places, values)


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)
