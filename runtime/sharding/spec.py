"""Where the elements that this rank holds lie in the whole tensor, after the plan's cuts and FSDP's."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from codegen.plan.placement import Spans, merged
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box
from codegen.runtime.sharding.split import Cuts

# Whole indices from a start to a stop, and whether no earlier rank holds a copy of them.
Run = tuple[int, int, bool]


@attrs.frozen
class Layout:
    """`runs` lists the local indices of each dimension in order. `spec` is that of FSDP's DTensor, if any."""

    shape: tuple[int, ...]
    runs: tuple[tuple[Run, ...], ...]
    cuts: Cuts | None = attrs.field(default=None, eq=False, repr=False)
    spec: Any = attrs.field(default=None, eq=False, repr=False)

    @classmethod
    def of(cls, tensor: Any, cuts: Cuts) -> "Layout":
        shape = list(tensor.shape)
        for pieces, _ in reversed(cuts):
            shape[pieces.dim] = pieces.extent
        runs: list[tuple[Run, ...]] = [((0, extent, True),) for extent in shape]
        for pieces, on_axis in cuts:
            earlier = merged(itertools.chain(*pieces.spans[: on_axis.rank]))
            runs[pieces.dim] = tuple(_select(runs[pieces.dim], _marked(pieces.spans[on_axis.rank], earlier)))
        if not is_distributed(tensor):
            return cls(tuple(shape), tuple(runs), cuts)
        (chunk,) = tensor.__create_chunk_list__()
        for dim, (start, size) in enumerate(zip(chunk.offsets, chunk.sizes, strict=True)):
            runs[dim] = tuple(_select(runs[dim], [(start, start + size, True)]))
        return cls(tuple(shape), tuple(runs), cuts, tensor._spec)

    def parts(self, first_copies: bool = False) -> Iterator[tuple[Box, Box]]:
        """Each part's place in the whole and in the local tensor. The ranks' first copies never overlap in part."""
        by_dim = []
        for runs in self.runs:
            ends = itertools.accumulate(stop - start for start, stop, _ in runs)
            by_dim.append(
                [
                    (range(start, stop), range(end - stop + start, end))
                    for (start, stop, first), end in zip(runs, ends, strict=True)
                    if first or not first_copies
                ]
            )
        for spans in itertools.product(*by_dim):
            yield tuple(whole for whole, _ in spans), tuple(local for _, local in spans)

    def take(self, whole: Tensor) -> Tensor:
        local = whole.new_empty([sum(stop - start for start, stop, _ in runs) for runs in self.runs])
        for in_whole, in_local in self.parts():
            boxes.view(local, in_local).copy_(boxes.view(whole, in_whole))
        return local

    def as_held(self, local: Tensor) -> Tensor:
        """The local tensor in the form that the module holds it in."""
        if self.spec is None:
            return local
        spec, distributed = self.spec, torch.distributed.tensor.DTensor
        return distributed.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)

    def __deepcopy__(self, memo: object) -> "Layout":
        return self


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()


def _marked(spans: Spans, earlier: Spans) -> list[Run]:
    runs = []
    for start, stop in spans:
        for low, high in earlier:
            if low < stop and start < high:
                runs += [(start, max(start, low), True), (max(start, low), min(stop, high), False)]
                start = min(stop, high)
        runs.append((start, stop, True))
    return runs


def _select(runs: tuple[Run, ...], wanted: list[Run]) -> Iterator[Run]:
    """`wanted` counts positions in `runs` put end to end."""
    for low, high, wanted_first in wanted:
        at = 0
        for start, stop, first in runs:
            begin, end = max(low - at, 0), min(high - at, stop - start)
            if begin < end:
                yield start + begin, start + end, first and wanted_first
            at += stop - start
