"""How one tensor is sharded. Whatever shards, gathers, saves or counts a tensor asks its `ShardSpec`."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from codegen.plan.placement import Placement, Shard, Sharded, Spans, merged
from codegen.plan.records import PP
from codegen.runtime.kernels.quantized.tensor import dequantized
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.boxes import Box
from codegen.runtime.sharding.lockstep import call_on
from codegen.runtime.sharding.split import Split, select

# Indices of the full tensor from a start to a stop, and whether this copy counts: no earlier rank holds them too.
Range = tuple[int, int, bool]
Splits = tuple[tuple[Axis, Split], ...]


@attrs.frozen
class ShardSpec:
    """`shape` is the full tensor's, and `ranges` lists this rank's indices of each dimension in order.

    `splits` has each rank's ranges on the plan's axes, outermost first, and then on pp. `dtensor` says how FSDP has
    sharded the result again. Two specs are equal if they select the same elements.
    """

    shape: tuple[int, ...]
    ranges: tuple[tuple[Range, ...], ...]
    dtype: torch.dtype = attrs.field(eq=False)
    splits: Splits = attrs.field(default=(), eq=False, repr=False)
    dtensor: Any = attrs.field(default=None, eq=False, repr=False)
    name: str = attrs.field(default="a parameter", eq=False, repr=False)

    @classmethod
    def planned(cls, full: Tensor, placements: Iterable[tuple[Axis, Placement]], name: str) -> "ShardSpec":
        shape, splits = list(full.shape), []
        for axis, placement in placements:
            if isinstance(placement, Sharded):
                dim = placement.dim % len(shape)
                splits.append((axis, split := Split.of(placement, dim, shape[dim], axis.size)))
                shape[dim] = split.sizes[axis.rank]
        return cls.of(torch.empty(shape, dtype=full.dtype, device="meta"), tuple(splits), name)

    @classmethod
    def of(cls, held: Any, splits: Splits = (), name: str = "a parameter") -> "ShardSpec":
        """For a tensor as a module holds it: this rank's shard, or FSDP's DTensor of that."""
        shape, nested = list(held.shape), [(split, axis.rank) for axis, split in splits]
        for _, split in reversed(splits):
            shape[split.dim] = split.extent
        dtensor: Any = held._spec if is_distributed(held) else None
        local = list(held.shape)
        for at, dim in _sharded_mesh_dims(dtensor):
            split, rank = Split.of(Shard(dim), dim, local[dim], dtensor.mesh.size(at)), dtensor.mesh.get_local_rank(at)
            nested.append((split, rank))
            local[dim] = split.sizes[rank]
        return cls(tuple(shape), _ranges(tuple(shape), tuple(nested)), held.dtype, splits, dtensor, name)

    def like(self, held: Tensor) -> "ShardSpec":
        """For the tensor after a cast or FSDP, or for its gradient or optimizer state."""
        unchanged = self.splits and held.dtype == self.dtype and self.dtensor is None and not is_distributed(held)
        return self if unchanged else ShardSpec.of(held, self.splits, self.name)

    def on(self, axis_name: str) -> Split | None:
        return next((split for axis, split in self.splits if axis.name == axis_name), None)

    @functools.cached_property
    def within_stage(self) -> "ShardSpec | None":
        """As the ranks of a stage that holds the tensor see it. None where only pp shards it."""
        if self.on(PP) is None:
            return self
        held = torch.empty(self.splits[-1][1].extent, *self.local_shape[1:], dtype=self.dtype, device="meta")
        return ShardSpec.of(held, self.splits[:-1], self.name) if len(self.splits) > 1 else None

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop, _ in ranges) for ranges in self.ranges)

    @property
    def axes(self) -> list[Axis]:
        """The plan's axes whose ranks hold different shards."""
        return [axis for axis, _ in self.splits if axis.size > 1]

    @property
    def fsdp_groups(self) -> list[ProcessGroup]:
        return [self.dtensor.mesh.get_group(at) for at, _ in _sharded_mesh_dims(self.dtensor)]

    def shard(self, full: Tensor, view: bool = False) -> Tensor:
        """This rank's elements as a plain tensor. With `view`, it may share the full tensor's memory."""
        shard = full
        for dim, ranges in enumerate(self.ranges):
            shard = select(shard, dim, [(start, stop) for start, stop, _ in ranges])
        return shard if view else shard.clone(memory_format=torch.contiguous_format)

    def gather(self, held: Any, name: str = "a parameter") -> Tensor:
        """The full tensor, outside autograd. All ranks must call this."""
        tensor = dequantized(held)
        if is_distributed(held):  # FSDP may have offloaded it to the host
            tensor = held.to(held.device_mesh.device_type).full_tensor().to(held.device)
        with call_on(self.axes, f"gathers {name}"):
            for axis, split in reversed(self.splits):
                tensor = split.assemble(axis.run("all_gather", name, tensor.detach(), split.dim, split.sizes))
        return tensor

    def without_copies(self, local: Tensor) -> Tensor:
        """The elements that this rank answers for, so that a sum over the ranks counts each once."""
        for dim, ranges in enumerate(self.ranges):
            if not all(counts for _, _, counts in ranges):
                local = select(local, dim, [(span.start, span.stop) for _, span in _placed(ranges, True)])
        return local

    def parts(self, without_copies: bool = False) -> Iterator[tuple[Box, Box]]:
        """Each part's place in the full tensor and in the local one. Parts that count are equal or disjoint."""
        for spans in itertools.product(*(_placed(ranges, without_copies) for ranges in self.ranges)):
            yield tuple(full for full, _ in spans), tuple(local for _, local in spans)

    def as_held(self, local: Tensor) -> Tensor:
        """The local tensor in the form that the module holds it in."""
        if (spec := self.dtensor) is None:
            return local
        from_local = torch.distributed.tensor.DTensor.from_local
        return from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)

    def __deepcopy__(self, memo: object) -> "ShardSpec":
        return self


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()


def _sharded_mesh_dims(dtensor: Any) -> list[tuple[int, int]]:
    """Each with the tensor's dimension that it shards."""
    return [
        (at, placement.dim)
        for at, placement in enumerate(dtensor.placements if dtensor else ())
        if placement.is_shard()
    ]


@functools.lru_cache(maxsize=1024)
def _ranges(shape: tuple[int, ...], nested: tuple[tuple[Split, int], ...]) -> tuple[tuple[Range, ...], ...]:
    ranges: list[tuple[Range, ...]] = [((0, extent, True),) for extent in shape]
    for split, rank in nested:
        earlier = merged(itertools.chain(*split.spans[:rank]))
        ranges[split.dim] = tuple(_within(ranges[split.dim], _marked(split.spans[rank], earlier)))
    return tuple(ranges)


def _placed(ranges: Sequence[Range], without_copies: bool) -> list[tuple[range, range]]:
    ends = itertools.accumulate(stop - start for start, stop, _ in ranges)
    return [
        (range(start, stop), range(end - stop + start, end))
        for (start, stop, counts), end in zip(ranges, ends, strict=True)
        if counts or not without_copies
    ]


def _marked(spans: Spans, earlier: Spans) -> list[Range]:
    ranges = []
    for start, stop in spans:
        for low, high in earlier:
            if low < stop and start < high:
                ranges += [(start, max(start, low), True), (max(start, low), min(stop, high), False)]
                start = min(stop, high)
        ranges.append((start, stop, True))
    return ranges


def _within(ranges: tuple[Range, ...], wanted: list[Range]) -> Iterator[Range]:
    """`wanted` counts positions in `ranges` put end to end."""
    for low, high, wanted_first in wanted:
        at = 0
        for start, stop, first in ranges:
            begin, end = max(low - at, 0), min(high - at, stop - start)
            if begin < end:
                yield start + begin, start + end, first and wanted_first
            at += stop - start
