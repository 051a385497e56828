"""Runs one rank's steps of a schedule."""

import functools
import hashlib
import json
import math
import os
import socket
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from codegen.plan.schedules import Program, check, default_kind, schedule_of
from codegen.plan.schedules.checker import MESSAGES, Action
from codegen.plan.schedules.records import LOCAL_SPACES, PAYLOAD_SHAPES, Step, payloads
from codegen.runtime.collectives.communicator import Communicator
from codegen.runtime.parallel.context.decode import partials
from codegen.runtime.parallel.context.decode.arenas import Arenas, Request
from codegen.runtime.parallel.context.decode.partials import Partial
from codegen.runtime.parallel.context.decode.tiles import Problem, Tiles, scratch_sizes
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Usage

_KEPT_EXECUTORS = 64
# The executor's own scratch buffers. A schedule cannot declare such names.
_TILE, _JOINED, _WORK = "<tile>", "<joined>", ("<weight>", "<query>", "<scores>", "<upcast>")


def usage(decode_merge: Any, axis: Axis) -> Usage:
    steps = schedule_of(decode_merge, axis.size).steps
    routes = [route for op, route in (("send", "send_receive"), ("broadcast",) * 2) if any(s.op == op for s in steps)]
    name = "the plan's own schedule" if isinstance(decode_merge, dict) else decode_merge or default_kind(axis.size)
    return Usage(forward=tuple((axis.name, route) for route in routes), remarks=(f"decoding merges by {name}",))


def run(cp: Communicator, decode_merge: Any, problem: Problem) -> Tensor:
    """The attention over all ranks' keys, as [rows, width]. Outside autograd."""
    forms = [(tensor.shape, tensor.dtype) for tensor in problem[:3]]
    work = functools.partial(workspace_of(cp.axis).executor(cp.axis, decode_merge, problem).run, cp, problem)
    output: Tensor = cp.axis.in_call(cp.boundary, _with_zeros, (decode_merge, forms), work)
    return output


def _with_zeros(axis: Axis, decode_merge: Any, forms: list[tuple[torch.Size, torch.dtype]]) -> None:
    """Take part in a schedule that another rank has started."""
    query, *cached = (torch.zeros((), dtype=dtype, device=axis.device_type).expand(shape) for shape, dtype in forms)
    problem = Problem(query, cached[0][:, :, :0], cached[1][:, :, :0], 1.0, None, (), None)
    workspace_of(axis).executor(axis, decode_merge, problem).run(Communicator(axis, "a failed call"), problem)


class Workspace:
    """What all layers on one axis share."""

    def __init__(self) -> None:
        self.arenas = Arenas()
        self._executors: dict[object, _Executor] = {}
        self._hosts: tuple[bytes, ...] | None = None

    def executor(self, axis: Axis, decode_merge: Any, problem: Problem) -> "_Executor":
        query, keys, values = problem[:3]
        # An executor keeps its written-out schedule alive, so that id stays that schedule's.
        name = id(decode_merge) if isinstance(decode_merge, dict) else decode_merge
        key = name, query.shape, keys.shape[1], values.shape[3], query.dtype, keys.dtype, values.dtype, query.device
        if key not in self._executors:
            by_hosts = (decode_merge or default_kind(axis.size)) == "two_level"
            program = _program(json.dumps(decode_merge), axis.size, self._hosts_of(axis) if by_hosts else None)
            allocations = self.arenas.allocations
            with torch.inference_mode(False), torch.no_grad():  # the buffers outlive the caller's mode
                executor = _Executor(axis, decode_merge, program, problem, self.arenas)
            if self.arenas.allocations > allocations or len(self._executors) >= _KEPT_EXECUTORS:
                self._executors.clear()
            self._executors[key] = executor
        return self._executors[key]

    def _hosts_of(self, axis: Axis) -> tuple[bytes, ...]:
        if self._hosts is None:
            # torchrun numbers its nodes, which tells apart containers that have one name.
            own = hashlib.sha256(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}".encode()).digest()
            rows = axis.from_each_rank(torch.tensor(list(own), dtype=torch.uint8, device="cpu")).tolist()
            self._hosts = tuple(bytes(rows[member]) for member in axis.order or range(axis.size))
        return self._hosts


_workspaces: WeakKeyDictionary[Axis, Workspace] = WeakKeyDictionary()


def workspace_of(axis: Axis) -> Workspace:
    return _workspaces.get(axis) or _workspaces.setdefault(axis, Workspace())


@functools.lru_cache(32)
def _program(decode_merge: str, size: int, hosts: tuple[bytes, ...] | None) -> Program:
    return check(schedule_of(json.loads(decode_merge), size, hosts), size)


class _Executor:
    """A schedule laid out in the arenas for one shape of query. Each step is a method that also logs itself."""

    def __init__(self, axis: Axis, decode_merge: Any, program: Program, problem: Problem, arenas: Arenas) -> None:
        self._kept_alive, self._program, self._steps = decode_merge, program, program.schedule.steps
        self._route, self._members = axis.transport.send_receive, axis.order or range(axis.size)
        self._shape = math.prod(problem.query.shape[:3]), problem.values.shape[3]
        self._lay_out(problem, arenas)
        self._calls = [self._bound(action) for action in program.actions[axis.rank]]
        self._round = 0
        self._cp: Any = None
        self._problem: Any = None
        self._output: Any = None

    def run(self, cp: Communicator, problem: Problem) -> Tensor:
        output = problem.query.new_empty(self._shape)
        self._cp, self._problem, self._output, self._round = cp, problem, output, 0
        try:
            for watcher in cp.axis.watchers if self._program.rounds else ():
                watcher.communicates(
                    cp.axis, cp.boundary, self._route, self._partials[_TILE].packed, (self._program.rounds,)
                )
            for call in self._calls:
                call()
            result: Tensor = self._output
            return result
        finally:
            self._cp = self._problem = self._output = None  # or the cache would live as long as the axis

    def _lay_out(self, problem: Problem, arenas: Arenas) -> None:
        (rows, width), declared = self._shape, self._program.schedule.buffers
        exact = torch.promote_types(problem.query.dtype, torch.float32)
        dtypes = {"float32": exact, "model": problem.query.dtype, "float16": torch.half, "bfloat16": torch.bfloat16}
        used = (name for step in self._steps if step.op != "copy_to" for name in (step.dst, *step.src) if name)
        self._spaces = {name: declared[payloads(name)[0]].space for name in dict.fromkeys(used) if name not in declared}
        self._spaces |= {_TILE: "scratch", _JOINED: "scratch"}
        packed = list(self._spaces)
        requests: dict[str, Request] = {name: (self._spaces[name], rows * (width + 2), exact) for name in packed}
        self._spaces |= {member: self._spaces[name] for name in packed for member in payloads(name)}
        for name, buffer in declared.items():
            if buffer.space in LOCAL_SPACES and name not in self._spaces:
                count = math.prod({"rows": rows, "width": width}.get(extent, extent) for extent in buffer.shape)
                requests[name] = buffer.space, count, dtypes[buffer.dtype]
            self._spaces[name] = buffer.space
        work = dict(zip(_WORK, (rows, *scratch_sizes(problem, exact)), strict=True))
        requests |= {name: ("scratch", count, exact) for name, count in work.items()}

        self._buffers = buffers = arenas.carve(requests, problem.query.device)
        self._partials = {name: Partial.over(buffers[name], rows) for name in packed}
        for name, partial in self._partials.items():
            buffers |= {member: part.view(-1) for member, part in zip(payloads(name), partial[1:], strict=True)}
        self._tiles = Tiles(rows, buffers["<query>"], buffers["<scores>"], buffers["<upcast>"])
        self._weight = buffers["<weight>"].view(rows, 1)

    def _bound(self, action: Action) -> Callable[[], None]:
        steps = [self._steps[index] for index in action]
        if steps[0].op in MESSAGES:
            sends = {self._members[s.peer or 0]: self._buffers[s.src[0]] for s in steps if s.op == "send"}
            receives = {self._members[s.peer or 0]: self._buffers[s.dst] for s in steps if s.dst}
            return functools.partial(self._send_receive, action, sends, receives)
        if steps[0].op == "broadcast":
            return functools.partial(self._broadcast, steps[0])
        return functools.partial(getattr(self, f"_{steps[0].op}"), steps[0].dst, *steps[0].src)

    def _load(self, running: str, cache: str) -> None:
        tile = self._partials[_TILE]
        for later, size in enumerate(self._tiles.attend(self._problem, tile)):
            if self._cp.axis.watchers:
                self._note("memory", "load", _TILE, (cache,), bytes=size, values=tile[1:])
            if later:
                self._merge(_JOINED, running, _TILE)
            self._copy_to(running, _JOINED if later else _TILE)

    def _merge(self, dst: str, *sources: str) -> None:
        result = _JOINED if dst in sources else dst
        partials.merge(self._partials[result], [self._partials[name] for name in sources], self._weight)
        if self._cp.axis.watchers:
            self._note("math", "merge", result, sources)
        if result != dst:
            self._copy_to(dst, result)

    def _copy_to(self, dst: str, src: str) -> None:
        packed = dst in self._partials and src in self._partials
        if packed:
            self._buffers[dst].copy_(self._buffers[src])
        if not packed or self._cp.axis.watchers:
            members = self._program.schedule.members
            for target, source in zip(members(dst), members(src), strict=True):
                if not packed:
                    self._buffers[target].copy_(self._buffers[source])
                self._note("math", "copy", target, (source,))

    def _send_receive(self, action: Action, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        self._route.run(sends, receives)
        if self._cp.axis.watchers:
            for index in action:
                step, self._round = self._steps[index], self._program.round_of[index]
                count = len(PAYLOAD_SHAPES) if step.op == "send" else None
                self._note("comm", step.op, step.dst, step.src, peer=step.peer, payloads=count)
            self._round = max(self._program.round_of[index] for index in action) + 1

    def _write(self, output: str, src: str) -> None:
        partials.normalise(self._output, self._partials[src], self._weight)
        if self._cp.axis.watchers:
            self._note("memory", "write", output, (src,), bytes=self._output.nbytes, values=(self._output,))

    def _broadcast(self, step: Step) -> None:
        self._output = self._cp.axis.run_directly(
            "broadcast", self._cp.boundary, self._output, self._members[step.peer or 0]
        )

    def _note(self, kind: str, name: str, dst: str | None, sources: tuple[str, ...], **details: Any) -> None:
        def shown(buffer: str) -> str:
            return f"{self._spaces[buffer]}:{buffer}"

        ends = {"source": " + ".join(map(shown, sources)) or None, "destination": dst and shown(dst)}
        operand = self._buffers[dst if dst in self._buffers else sources[0]]
        self._cp.note(kind, name, operand, rounds_ago=self._program.rounds - self._round, **ends, **details)
