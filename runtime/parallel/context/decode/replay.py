"""The steps of decode schedules in an op log, run again in one process."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from codegen.plan.errors import ReplayError
from codegen.plan.schedules.records import payloads
from codegen.runtime.collectives.oplog import Op
from codegen.runtime.parallel.context.decode import partials
from codegen.runtime.parallel.context.decode.partials import Partial


def replay(log: Iterable[Op]) -> list[tuple[Op, Tensor]]:
    """Each `write` in the records of all ranks, with the output that its steps give, as [rows, width].

    Only the numbers of the `load` records go in. Every copy, message and merge is done again.
    """
    steps: dict[int, deque[Op]] = defaultdict(deque)
    for op in log:
        if op.source or op.destination:
            steps[op.rank].append(op)
    machine = _Machine()
    while any(steps.values()):
        before = sum(map(len, steps.values()))
        for own in steps.values():
            while own and machine.take(own[0]):
                own.popleft()
        if sum(map(len, steps.values())) == before:
            op = next(own[0] for own in steps.values() if own)
            raise ReplayError(f"{op.boundary}: rank {op.rank} waits for a send that the log of rank {op.peer} lacks")
    return sorted(machine.written, key=lambda pair: pair[0].rank)


class _Machine:
    def __init__(self) -> None:
        self.written: list[tuple[Op, Tensor]] = []
        self._buffers: dict[tuple[int, str], Tensor] = {}
        self._messages: dict[object, deque[Partial]] = defaultdict(deque)

    def take(self, op: Op) -> bool:
        """False if the step has to wait."""
        source = op.source or ""
        match op.name:
            case "load":
                self._store(op, _packed(_values(op)))
            case "copy":
                self._buffers[op.rank, op.destination or ""] = self._buffer(op, source)
            case "send":
                self._messages[op.rank, op.peer].append(self._partial(op, source))
            case "receive":
                if not self._messages[op.peer, op.rank]:
                    return False
                self._store(op, self._messages[op.peer, op.rank].popleft())
            case "merge":
                sources = [self._partial(op, name) for name in source.split(" + ")]
                result = Partial.over(torch.empty_like(sources[0].packed), len(sources[0].m))
                partials.merge(result, sources, torch.empty_like(result.m))
                self._store(op, result)
            case "write":
                partial = self._partial(op, source)
                output = torch.empty_like(partial.o, dtype=_values(op)[0].dtype)
                partials.normalise(output, partial, torch.empty_like(partial.m))
                self.written.append((op, output))
        return True

    def _buffer(self, op: Op, name: str) -> Tensor:
        if (op.rank, name) not in self._buffers:
            raise ReplayError(f"{op.boundary}: rank {op.rank}'s {op.name} reads {name}, which no earlier record fills")
        return self._buffers[op.rank, name]

    def _partial(self, op: Op, name: str) -> Partial:
        return _packed([self._buffer(op, member) for member in payloads(name)])

    def _store(self, op: Op, partial: Partial) -> None:
        for member, part in zip(payloads(op.destination or ""), partial[1:], strict=True):
            self._buffers[op.rank, member] = part


def _packed(parts: Sequence[Tensor]) -> Partial:
    return Partial.over(torch.cat([part.flatten() for part in parts]), len(parts[0]))


def _values(op: Op) -> tuple[Tensor, ...]:
    if not op.values:
        raise ReplayError(f"{op.boundary}: the {op.name} record holds no numbers; a trace has none")
    return op.values
