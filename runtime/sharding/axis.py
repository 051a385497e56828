"""One mesh axis as this rank sees it, and the one place from which a boundary's communication starts."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import attrs
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup

from codegen.runtime.collectives.traced import Traced
from codegen.runtime.transport import Route, Transport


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

    @property
    def size(self) -> int:
        return self.transport.all_reduce.group_size

    @functools.cached_property
    def routes(self) -> dict[str, Route]:
        """By the name that dispatch uses. DTensor's route is listed once for each collective that it issues."""
        routes = {route.collective: route for route in self.transport.routes}
        if inner := self.redistribute:
            for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
                issued = "all_gather+slice" if (kind, self.device_type) == ("all_to_all", "cpu") else kind
                routes[f"dtensor_{kind}"] = attrs.evolve(inner, algorithm=f"{inner.algorithm}:{issued}")
        return routes

    def __deepcopy__(self, memo: object) -> "Axis":
        return self


@attrs.frozen
class Usage:
    """What a built-in injection communicates, as (axis, route name) pairs, and what its route line adds."""

    forward: tuple[tuple[str, str], ...] = ()
    backward: tuple[tuple[str, str], ...] = ()
    remarks: tuple[str, ...] = ()


class Watcher(Protocol):
    def communicates(self, wire: "Wire", route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None: ...

    def computes(self, wire: "Wire", kind: str, name: str, tensor: Tensor, **details: Any) -> None: ...


class Wire:
    """A boundary's routes on one axis. With no watcher, `run` holds the routes' own functions."""

    def __init__(self, axis: Axis, boundary: str) -> None:
        self.axis, self.boundary = axis, boundary
        self._traced = Traced(self)
        self.watch(())

    @property
    def run(self) -> Any:
        return self._traced if is_compiling() else self.eager

    def watch(self, watchers: tuple[Watcher, ...]) -> None:
        self.watchers = watchers
        routes = self.axis.routes.items()
        self.eager = {name: self._watched(route) if watchers else route.run for name, route in routes}

    def note(self, kind: str, name: str, tensor: Tensor, **details: Any) -> None:
        """`details` are fields of the op log's record."""
        for watcher in () if is_compiling() else self.watchers:
            watcher.computes(self, kind, name, tensor, **details)

    def expect_equal(self, tensor: Tensor, complaint: str) -> None:
        """Raise on every rank unless all hold these values. A compiled graph does so when it runs."""
        if is_compiling():
            self._traced.expect_equal(tensor, complaint)
        elif (self.axis.transport.all_gather.run(tensor[None], 0, [1] * self.axis.size) != tensor).any():
            raise RuntimeError(f"{self.boundary}: {complaint}")

    def __deepcopy__(self, memo: object) -> "Wire":
        """A copy of a model talks over the same routes."""
        wire = Wire(self.axis, self.boundary)
        wire.watch(self.watchers)
        return wire

    def _watched(self, route: Route) -> Callable[..., Tensor]:
        def run(tensor: Tensor, *arguments: Any) -> Tensor:
            for watcher in self.watchers:
                watcher.communicates(self, route, tensor, arguments)
            return route.run(tensor, *arguments)

        return run
