"""A record of the operations that an installed model runs."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.plan.errors import InstallError
from codegen.runtime.install.bind import wires_of
from codegen.runtime.install.model_checks import INSTALLED
from codegen.runtime.sharding.axis import Axis, Wire
from codegen.runtime.transport import Route


@attrs.frozen
class Op:
    """`bytes` is the size of this rank's operand. `round` counts the boundary's earlier rounds of communication.

    The steps of a decode schedule name their buffers. A `load` and a `write` keep their `values`, for a replay.
    """

    rank: int
    boundary: str
    kind: str
    name: str
    bytes: int
    round: int
    expert: int | None = None
    tokens: int | None = None
    source: str | None = None
    destination: str | None = None
    peer: int | None = None
    payloads: int | None = None
    values: tuple[Tensor, ...] = attrs.field(default=(), eq=False, repr=False)

    def as_json(self) -> dict[str, Any]:
        """The fields that are set."""
        return attrs.asdict(self, filter=lambda field, value: field.eq and value is not None)


class _Recorder:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.log: list[Op] = []
        self._strides = {axis.name: math.prod(a.size for a in axes[at + 1 :]) for at, axis in enumerate(axes)}
        self._rank = sum(axis.rank * self._strides[axis.name] for axis in axes)
        self._rounds: Counter[str] = Counter()

    def communicates(self, wire: Wire, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        if route.collective == "send_receive":  # a schedule announces its rounds, and then notes each message
            self._rounds[wire.boundary] += arguments[0]
        else:
            self.computes(wire, "comm", route.collective, tensor)
            self._rounds[wire.boundary] += 1

    def computes(self, wire: Wire, kind: str, name: str, tensor: Tensor, **details: Any) -> None:
        turn = self._rounds[wire.boundary] - details.pop("rounds_ago", 0)
        if (peer := details.get("peer")) is not None:  # from a place on the axis to one on the mesh
            details["peer"] = self._rank + (peer - wire.axis.rank) * self._strides[wire.axis.name]
        details["values"] = tuple(value.clone() for value in details.get("values", ()) if not value.is_meta)
        size = details.pop("bytes", tensor.nbytes)
        self.log.append(Op(self._rank, wire.boundary, kind, name, size, turn, **details))


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[list[Op]]:
    """Collect this rank's operations, forward and backward, for as long as the block runs."""
    if not any(INSTALLED in vars(module) for module in model.modules()):
        raise InstallError("no plan is installed on this model")
    wires = wires_of(model)
    axes = list({wire.axis.name: wire.axis for wire in wires}.values())
    # A folded axis is made of the other axes' ranks.
    recorder = _Recorder([axis for axis in axes if not axis.folded] or axes[:1])
    for wire in wires:
        wire.watch((*wire.watchers, recorder))
    try:
        yield recorder.log
    finally:
        for wire in wires:
            wire.watch(tuple(watcher for watcher in wire.watchers if watcher is not recorder))
