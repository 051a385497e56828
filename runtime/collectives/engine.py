"""The generic engine: any transition on any axes, as moves on one axis each.

A move goes through DTensor where DTensor can express it and the mesh's rank order is the group's.
Otherwise it is composed of the bare collectives.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from codegen.plan.contracts import Port
from codegen.plan.placement import (
    P,
    Placement,
    R,
    RangeShard,
    Shard,
    Sharded,
    StridedShard,
    Zigzag,
    chunk_sizes,
    length,
    parse_placement,
)
from codegen.plan.transitions import Move, collective, in_order
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.differentiable import Collectives, checked_dim, paired
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.split import Split


class Engine:
    def __init__(self, collectives: Mapping[str, Collectives], ports: Iterable[Port] = ()) -> None:
        self._collectives = collectives
        # Worked out in advance, as torch.compile cannot follow the parsing.
        planned = (_moves(collectives, port) for port in ports if port.src != port.dst)
        self._planned = {moves: _parsed(moves) for moves in planned}

    def redistribute(self, value: Any, **pairs: tuple[str, str]) -> Any:
        """Move from the first placement to the second, on each named axis."""
        moves = tuple((axis, *pairs[axis]) for axis in self._collectives if axis in pairs)

        def move(tensor: Tensor) -> Tensor:
            for axis, src, dst in self._planned.get(moves) or _parsed(moves):
                collectives = self._collectives[axis]
                if dst == P:
                    tensor = _to_partial(tensor, collectives)
                elif isinstance(src, Zigzag):
                    tensor = collectives.tokens.gather(tensor, src.dim, src.part)
                elif isinstance(dst, Zigzag):
                    tensor = collectives.tokens.shard(tensor, dst.dim, dst.part)
                elif not torch.compiler.is_compiling() and uses_dtensor(collectives.axis, src, dst):
                    tensor = _through_dtensor(tensor, src, dst, collectives)
                else:
                    tensor = _through_collectives(tensor, src, dst, collectives)
            return tensor

        return map_tensors(move, value)

    def cross(self, value: Any, port: Port) -> Any:
        """All that a generated forward does to a value at this port."""
        for axis in port.shared:
            value = self._collectives[axis].share_grad(value)
        if port.op:
            dims = [] if port.op.tensor_dim is None else [port.op.tensor_dim]
            value = getattr(self._collectives["tp"], port.op.kind)(value, *dims)
        elif port.src != port.dst:
            value = self.redistribute(value, **{axis: (a, b) for axis, a, b in _moves(self._collectives, port)})
        for axis in port.summed:
            value = self._collectives[axis].sum_grad(value)
        return value


def _moves(axes: Iterable[str], port: Port) -> tuple[tuple[str, str, str], ...]:
    pairs = zip(axes, port.src, port.dst, strict=True)
    return tuple((axis, str(src), str(dst)) for axis, src, dst in pairs if (src, dst) != (R, R))


@functools.cache
def _parsed(moves: tuple[tuple[str, str, str], ...]) -> tuple[Move, ...]:
    return in_order(tuple((axis, parse_placement(src), parse_placement(dst)) for axis, src, dst in moves))


def uses_dtensor(axis: Axis, src: Placement, dst: Placement) -> bool:
    return axis.redistribute is not None and not any(isinstance(side, RangeShard | StridedShard) for side in (src, dst))


def routes_of(axis: Axis, src: Placement, dst: Placement) -> tuple[list[str], list[str]]:
    """The routes that a move takes, forward and backward."""
    if dst == P:
        return [], []
    if isinstance(src, Zigzag) or isinstance(dst, Zigzag):
        return (["all_gather"], []) if isinstance(src, Zigzag) else ([], ["all_gather"])
    gathers = ["all_gather"] if isinstance(src, Sharded) else []
    if uses_dtensor(axis, src, dst):
        ahead, back = _dtensor_route(src, dst), _dtensor_route(dst, _dual(src))
        return gathers + [ahead] * bool(ahead), [back] * bool(back)
    return gathers + ["all_reduce"] * (src == P), ["all_reduce"] * (dst != R)


def _dtensor_route(src: Placement, dst: Placement) -> str:
    """Empty where nothing travels."""
    return "" if src == R else f"dtensor_{collective(src, dst)}"


def dtensor_redistribute(mesh: DeviceMesh, local: Tensor, src: Placement, dst: Placement, shape: torch.Size) -> Tensor:
    from torch.distributed import tensor as dtensor  # a slow import, which the bare form does without

    def spelled(placement: Placement) -> list[Any]:
        if isinstance(placement, Shard):
            return [dtensor.Shard(placement.dim % len(shape))]
        return [dtensor.Partial() if placement == P else dtensor.Replicate()]

    stride = torch.empty(shape, device="meta").stride()
    start = dtensor.DTensor.from_local(local.detach().contiguous(), mesh, spelled(src), shape=shape, stride=stride)
    result = start.redistribute(mesh, spelled(dst)).to_local()
    # A copy: the result may still be in flight, or be the caller's own memory.
    return result.clone(memory_format=torch.contiguous_format)


def _dual(placement: Placement) -> Placement:
    """Where the gradient of a tensor with this placement lies."""
    return R if placement == P else placement


def _through_dtensor(tensor: Tensor, src: Placement, dst: Placement, collectives: Collectives) -> Tensor:
    boundary, shape = collectives.boundary, list(tensor.shape)
    if isinstance(dst, Shard):
        checked_dim(tensor, dst.dim, boundary)
    if isinstance(src, Shard):
        dim = checked_dim(tensor, src.dim, boundary)
        sizes = collectives.exchange_sizes(tensor, dim)
        shape[dim] = sum(sizes)
        if sizes != chunk_sizes(shape[dim], collectives.size):
            raise ValueError(f"{boundary}: shards of {sizes} are not {src}; write their ranges as C({src.dim},...)")

    def run(start: Placement, end: Placement, local: Tensor) -> Tensor:
        if route := _dtensor_route(start, end):
            return collectives.run(route, local, start, end, torch.Size(shape))
        return _own_shard(local, end, collectives) if isinstance(end, Sharded) else local

    return _linear(tensor, functools.partial(run, src, dst), functools.partial(run, dst, _dual(src)))


def _linear(tensor: Tensor, ahead: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
    """A linear map and its transpose, each the other's backward, so that gradients of any order are right."""
    return paired(tensor, ahead, lambda gradient: _linear(gradient, back, ahead))


def _to_partial(tensor: Tensor, collectives: Collectives) -> Tensor:
    """The first rank keeps all of it. Dividing would round, and would not do for integers."""
    return _linear(tensor, torch.zeros_like if collectives.rank else torch.clone, lambda gradient: gradient)


def _own_shard(full: Tensor, placement: Sharded, collectives: Collectives) -> Tensor:
    dim = checked_dim(full, placement.dim, collectives.boundary)
    if isinstance(placement, Shard):  # whose extent may be symbolic
        view = full.split(chunk_sizes(full.shape[dim], collectives.size), dim)[collectives.rank]
        shard = view.clone(memory_format=torch.contiguous_format)
    else:
        split = Split(dim, full.shape[dim], placement.spans(full.shape[dim], collectives.size))
        shard = split.shard(full, collectives.rank)
    collectives.note("memory", "slice", shard)
    return shard


def _through_collectives(tensor: Tensor, src: Placement, dst: Placement, collectives: Collectives) -> Tensor:
    boundary, ranks = collectives.boundary, collectives.size
    if src == P:
        tensor = collectives.all_reduce(tensor)
    elif isinstance(src, Shard):
        tensor = collectives.all_gather(tensor, src.dim)
    elif isinstance(src, Sharded):
        dim = checked_dim(tensor, src.dim, boundary)
        if isinstance(src, RangeShard):
            extent = tensor.shape[dim] // length(src.ranges[collectives.rank]) * src.period
        else:
            extent = sum(collectives.exchange_sizes(tensor, dim))
        tensor = collectives.gather_split(tensor, Split(dim, extent, src.spans(extent, ranks)))
    return _own_shard(collectives.sum_grad(tensor), dst, collectives) if isinstance(dst, Sharded) else tensor
