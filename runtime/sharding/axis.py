"""One mesh axis as this rank sees it, and the one place from which its communication starts."""

import functools
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from codegen.plan.errors import TransportError
from codegen.plan.placement import Shard, chunk_sizes
from codegen.runtime.sharding.lockstep import Lockstep
from codegen.runtime.sharding.recomputation import outside_selective_checkpoint
from codegen.runtime.transport import Route, Transport, cuda_graphs


class Watcher:
    """Sees what runs on an axis: the op log, debug mode, the first-use log."""

    def communicates(self, axis: "Axis", boundary: str, route: Route, tensor: Tensor, args: tuple[Any, ...]) -> None:
        """Before a collective runs."""

    def computes(self, axis: "Axis", boundary: str, kind: str, name: str, tensor: Tensor, **details: Any) -> None:
        """After local work. `details` are fields of the op log's record."""


@attrs.frozen(eq=False)
class Axis:
    """`rank` is the position on the mesh, which decides the shard. `order` gives each position's rank in the
    process group, where the two differ. `redistribute` is DTensor's route, where it can be used."""

    name: str
    rank: int
    transport: Transport
    order: tuple[int, ...] | None = None
    redistribute: Route | None = None
    group: ProcessGroup | None = None
    device_type: str = "cpu"
    folded: bool = False  # its ranks are those of other axes, and may hold different batches
    fold: Any = None  # of a folded expert axis: how it lies on the mesh
    data_groups: tuple[ProcessGroup, ...] = ()  # of an expert axis: those over which DDP or FSDP average its experts
    replicas: "Axis | None" = None  # of a folded axis: the ranks that hold the same shards
    watchers: list[Watcher] = attrs.field(factory=list)
    lockstep: Lockstep | None = None
    _number: int = attrs.field(init=False, default=0)

    @property
    def size(self) -> int:
        return self.transport.all_reduce.group_size

    @functools.cached_property
    def routes(self) -> dict[str, Route]:
        """By the name that dispatch uses. DTensor's route is listed once for each collective that it issues."""
        routes = {route.collective: route for route in self.transport.routes}
        if self.order:
            runs = _in_mesh_order(self.transport, self.order, self.rank)
            routes |= {name: attrs.evolve(routes[name], run=run) for name, run in runs.items()}
        if inner := self.redistribute:
            for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
                issued = "all_gather+slice" if (kind, self.device_type) == ("all_to_all", "cpu") else kind
                routes[f"dtensor_{kind}"] = attrs.evolve(inner, algorithm=f"{inner.algorithm}:{issued}")
        return routes

    @functools.cached_property
    def can_be_captured(self) -> bool:
        """A CUDA graph replays only kernels, so it would skip a collective that passes through the host."""
        return all(route.transport in cuda_graphs.TRANSPORTS for route in self.transport.routes)

    def is_capturing(self) -> bool:
        return cuda_graphs.is_capturing(self.device_type)

    def run(self, name: str, boundary: str, tensor: Tensor, *args: Any) -> Tensor:
        lockstep, is_watched = self.lockstep, self.watchers or torch._C._len_torch_dispatch_stack()
        if self.device_type == "cpu" and lockstep and lockstep.owner == get_ident() and not is_watched:
            # The usual case, spelled out: between two matmuls the caches are cold, and each call takes microseconds.
            work = functools.partial(self.routes[name].run, tensor, *args)
            return lockstep.run(self._number, _with_zeros, (name, tensor.shape, tensor.dtype, args), work)
        return self._communicate(name, self.announce(name, boundary, tensor, args), boundary, tensor, args)

    def run_directly(self, name: str, boundary: str, tensor: Tensor, *args: Any) -> Tensor:
        """For a collective that `in_call` already covers, or that a compiled graph runs outside any call."""
        self._is_captured(boundary)
        return self.announce(name, boundary, tensor, args)(tensor, *args)

    def exchange(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        """For bookkeeping, which no watcher sees. The ranks are in the order of the process group."""
        run = getattr(self.transport, name).run
        return self._communicate(name, run, "its bookkeeping", tensor, args)

    def in_call(self, boundary: str, stand_in: Callable[..., object], description: Any, work: Callable[[], Any]) -> Any:
        """Runs `work`, which communicates, as a part of the current call or else as a call of its own."""
        if self._is_captured(boundary) or (lockstep := self.lockstep) is None:
            return work()
        with outside_selective_checkpoint():
            if lockstep.is_inside():
                return lockstep.run(self._number, stand_in, description, work)
            with lockstep.call(f"communicates for {boundary}"):
                return lockstep.run(self._number, stand_in, description, work)

    def _is_captured(self, boundary: str) -> bool:
        """If so, the collective does not run yet, and no other rank waits for it."""
        if not self.is_capturing():
            return False
        if not self.can_be_captured:
            backend = self.transport.all_reduce.transport
            raise TransportError(f"{boundary}: a CUDA graph cannot hold a collective over {backend}; use NCCL")
        cuda_graphs.note_collective()
        return True

    def announce(self, name: str, boundary: str, tensor: Tensor, args: tuple[Any, ...]) -> Callable[..., Tensor]:
        """Tells the watchers, and returns what runs the collective."""
        route = self.routes[name]
        for watcher in self.watchers:
            watcher.communicates(self, boundary, route, tensor, args)
        return route.run

    def _communicate(self, name: str, run: Any, boundary: str, tensor: Tensor, args: tuple[Any, ...]) -> Any:
        if tensor.is_cpu and self.device_type != "cpu":  # as of a model that has not moved to the device yet
            return self._communicate(name, run, boundary, tensor.to(self.device_type), args).cpu()
        description = name, tensor.shape, tensor.dtype, args
        return self.in_call(boundary, _with_zeros, description, functools.partial(run, tensor, *args))

    def __attrs_post_init__(self) -> None:
        if self.lockstep and self.group:
            object.__setattr__(self, "_number", self.lockstep.register(self, dist.get_process_group_ranks(self.group)))

    def from_each_rank(self, values: Tensor) -> Tensor:
        return self.exchange("all_gather", values[None], 0, [1] * self.size)

    def __deepcopy__(self, memo: object) -> "Axis":
        return self


def _with_zeros(axis: Axis, name: str, theirs: Sequence[int], dtype: torch.dtype, args: tuple[Any, ...]) -> None:
    """Take part in a collective that another rank has started, with an operand of the shape `theirs`."""
    shape = list(theirs)
    if name == "all_gather":
        shape[args[0]] = args[1][axis.rank]
    elif name == "all_to_all":
        shape[0] = sum(args[0][axis.rank])
    elif name.startswith("dtensor_") and isinstance(args[0], Shard):
        shape[args[0].dim] = chunk_sizes(args[2][args[0].dim], axis.size)[axis.rank]
    axis.routes[name].run(torch.zeros(shape, dtype=dtype, device=axis.device_type), *args)


def _in_mesh_order(transport: Transport, order: Sequence[int], position: int) -> dict[str, Callable[..., Tensor]]:
    def in_group_order(by_position: Sequence[Any]) -> list[Any]:
        return [by_position[order.index(rank)] for rank in range(len(order))]

    def reordered(arrived: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        shards = arrived.split(in_group_order(sizes), dim)
        return torch.cat([shards[rank] for rank in order], dim)

    def all_gather(shard: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return reordered(transport.all_gather.run(shard, dim, in_group_order(sizes)), dim, sizes)

    def reduce_scatter(full: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        sent = torch.cat(in_group_order(full.split(list(sizes), dim)), dim)
        return transport.reduce_scatter.run(sent, dim, in_group_order(sizes))

    def all_to_all(rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        sent = torch.cat(in_group_order(rows.split(list(counts[position]))))
        arrived = transport.all_to_all.run(sent, in_group_order([in_group_order(row) for row in counts]))
        return reordered(arrived, 0, [row[position] for row in counts])

    return {"all_gather": all_gather, "reduce_scatter": reduce_scatter, "all_to_all": all_to_all}
