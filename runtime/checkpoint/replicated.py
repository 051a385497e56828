"""torch.distributed.checkpoint keeps one rank's value of whatever is no `LocalShard`. Nothing may be lost that way."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.local_shard import LocalShard
from codegen.runtime.collectives.containers import items_of, map_tensors, named_leaves
from codegen.runtime.sharding.installation import installed_modules
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.sharding.spec import is_distributed, local_part

_SAMPLED = 32


def with_shards(state: Mapping[str, Any]) -> Any:
    """For a state that was taken from `named_parameters()`: a copy with a `LocalShard` for each sharded one."""
    return map_tensors(_marker(), state)


@contextlib.contextmanager
def shards_in_place(state: Mapping[str, Any]) -> Iterator[None]:
    """As `with_shards`, for a load, which fills the containers that it is given."""
    mark = _marker()
    with contextlib.ExitStack() as stack:
        for container, key, tensor in list(_slots(state)):
            if (shard := mark(tensor)) is not tensor:
                container[key] = shard
                stack.callback(container.__setitem__, key, tensor)
        yield


def _marker() -> Callable[[Tensor], Tensor]:
    specs = {_place(held.parameter): held.planned for held in installed_parameters().values() if held.planned}

    def mark(tensor: Tensor) -> Tensor:
        spec = specs.get(place) if specs and (place := _place(tensor)) else None
        return LocalShard(local_part(tensor), spec.like(tensor)) if spec else tensor

    return mark


def _slots(container: Any) -> Iterator[tuple[Any, Any, Tensor]]:
    for key, value in (items_of(container) or {}).items():
        if not isinstance(value, Tensor):
            yield from _slots(value)
        elif isinstance(container, MutableMapping | list):
            yield container, key, value


def _place(tensor: Tensor) -> tuple[Any, ...] | None:
    """The same for a parameter, its `data` and its `detach()`."""
    if not (is_distributed(tensor) or _is_plain(tensor)) or not _is_plain(local := local_part(tensor)):
        return None
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()


def _is_plain(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or tensor.is_meta or tensor.is_quantized) and tensor.layout == torch.strided


def require_replicated(state: Mapping[str, Any], job: MeshGroup, what: str) -> None:
    """Integers, such as a position or a generator's state, must be equal on all ranks. Floats vary with the batch and
    by rounding, so only a matrix that is quite different within a replica counts: it is a copy of a shard."""
    own = {key: _summary(value) for key, value in _entries(state, "")}
    installations = {record.installation for record in installed_modules()}
    groups = {axis.group for installation in installations for axis in installation.batch_axes}
    live = (group for group in dist.distributed_c10d._world.pg_map if group in groups)
    in_replica = {rank for group in live for rank in dist.get_process_group_ranks(group)}
    everyone = job.gather(own)

    def compare() -> None:
        for rank, theirs in everyone.items():
            for key in filter(theirs.__contains__, own):
                if own[key].integers != theirs[key].integers or (rank in in_replica and own[key].is_far(theirs[key])):
                    raise CheckpointError(
                        f"{key} differs between the ranks, and only one value would be kept; give each rank's value "
                        "a key of its own, and take copies of weights from state_dict()"
                    )

    job.attempt(what, compare)


class _Summary(NamedTuple):
    integers: int  # their checksum
    shapes: list[tuple[int, ...]]
    samples: list[float]

    def is_far(self, other: "_Summary") -> bool:
        return self.shapes != other.shapes or math.dist(self.samples, other.samples) > math.hypot(*self.samples) / 2


def _entries(state: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _summary(value: Any) -> _Summary:
    integers, shapes, samples = 0, [], []
    for _, leaf in named_leaves(value, ""):
        if isinstance(leaf, int):
            integers = zlib.crc32(f"{leaf} ".encode(), integers)
        elif not (isinstance(leaf, Tensor) and _is_plain(leaf)) or leaf.is_complex():
            continue
        elif not leaf.is_floating_point():
            integers = zlib.crc32(leaf.cpu().numpy().tobytes(), integers)
        elif leaf.dim() > 1:
            shapes.append(tuple(leaf.shape))
            samples += leaf.detach().flatten()[:: 1 + leaf.numel() // _SAMPLED].tolist()
    return _Summary(integers, shapes, samples)
