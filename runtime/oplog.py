"""A record of the operations that an installed model runs."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.plan.errors import InstallError
from codegen.runtime.axis import Wire
from codegen.runtime.bind import wires_of
from codegen.runtime.fit import INSTALLED
from codegen.runtime.transport import Route


@attrs.frozen
class Op:
    """`bytes` is the size of this rank's operand. `round` counts the boundary's earlier collectives."""

    rank: int
    boundary: str
    kind: str
    name: str
    bytes: int
    round: int
    expert: int | None = None
    tokens: int | None = None


class _Recorder:
    def __init__(self, rank: int) -> None:
        self.log: list[Op] = []
        self._rank = rank
        self._rounds: Counter[str] = Counter()

    def communicates(self, wire: Wire, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        self.computes(wire, "comm", route.collective, tensor)
        self._rounds[wire.boundary] += 1

    def computes(self, wire: Wire, kind: str, name: str, tensor: Tensor, **details: Any) -> None:
        turn = self._rounds[wire.boundary]
        self.log.append(Op(self._rank, wire.boundary, kind, name, tensor.nbytes, turn, **details))


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[list[Op]]:
    """Collect this rank's operations, forward and backward, for as long as the block runs."""
    if not any(INSTALLED in vars(module) for module in model.modules()):
        raise InstallError("no plan is installed on this model")
    wires = wires_of(model)
    rank = 0
    for axis in {wire.axis.name: wire.axis for wire in wires}.values():
        rank = rank * axis.size + axis.rank
    recorder = _Recorder(rank)
    for wire in wires:
        wire.watch((*wire.watchers, recorder))
    try:
        yield recorder.log
    finally:
        for wire in wires:
            wire.watch(tuple(watcher for watcher in wire.watchers if watcher is not recorder))
