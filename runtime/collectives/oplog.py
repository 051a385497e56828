"""A record of the operations that an installed model runs."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.runtime.sharding.axis import Axis, Watcher
from codegen.runtime.sharding.installation import require_installation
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


class _Recorder(Watcher):
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.log: list[Op] = []
        self._strides = {axis.name: math.prod(a.size for a in axes[at + 1 :]) for at, axis in enumerate(axes)}
        self._rank = sum(axis.rank * self._strides[axis.name] for axis in axes)
        self._rounds: Counter[str] = Counter()

    def communicates(self, axis: Axis, boundary: str, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        if route.collective == "send_receive":  # a schedule announces its rounds, and then notes each message
            self._rounds[boundary] += arguments[0]
        else:
            self.computes(axis, boundary, "comm", route.collective, tensor)
            self._rounds[boundary] += 1

    def computes(self, axis: Axis, boundary: str, kind: str, name: str, tensor: Tensor, **details: Any) -> None:
        turn = self._rounds[boundary] - details.pop("rounds_ago", 0)
        if (peer := details.get("peer")) is not None:  # from a place on the axis to one on the mesh
            details["peer"] = self._rank + (peer - axis.rank) * self._strides[axis.name]
        details["values"] = tuple(value.clone() for value in details.get("values", ()) if not value.is_meta)
        size = details.pop("bytes", tensor.nbytes)
        self.log.append(Op(self._rank, boundary, kind, name, size, turn, **details))


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[list[Op]]:
    """Collect this rank's operations, forward and backward, for as long as the block runs."""
    installation = require_installation(model)
    # A folded axis is made of the other axes' ranks.
    recorder = _Recorder(installation.batch_axes or installation.all_axes[:1])
    with contextlib.ExitStack() as stack:
        for axis in installation.all_axes:
            axis.watchers.append(recorder)
            stack.callback(axis.watchers.remove, recorder)
        yield recorder.log
