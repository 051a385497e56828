"""The proof of a finished plan's gradients: each is followed through the trace, and through the sums that install adds.

On one axis a tensor is replicated or it is not. A rank holds either the full gradient of a replicated tensor, or a
share of it. Every sum needs shares, everything else that leaves the ranks' own work needs the full gradient, and the
two must never be added up. No numbers are involved, so the size of the weights costs nothing.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from codegen.frontend.layers import TOKENS
from codegen.frontend.tracing import rules
from codegen.frontend.tracing.graph import CUSTOM, Call, Graph, Op, Value
from codegen.frontend.tracing.recording import Recording
from codegen.plan import paths
from codegen.plan.context import CP
from codegen.plan.contracts import Port, Site
from codegen.plan.forms import Form
from codegen.plan.placement import P, R, Shard
from codegen.plan.records import Plan


class Held(enum.IntEnum):
    """What the ranks hold of a tensor. An operator's result is held as the highest of its operands."""

    REPLICA = 0
    SHARD = 1
    PARTIAL = 2


class _Gradient(enum.Enum):
    FULL = enum.auto()
    SHARE = enum.auto()


_FULL, _SHARE = _Gradient.FULL, _Gradient.SHARE
_STREAM = Shard(TOKENS)


@attrs.define(eq=False)
class _Node:
    """A node of the autograd graph. A source comes with the gradient that it gets, or None for the node's own."""

    path: str
    held: Held
    sources: Sequence[tuple["_Node", _Gradient | None]] = ()
    needs: _Gradient | None = None
    leaf: str | None = None
    gets: set[_Gradient] = attrs.field(factory=set)

    @property
    def differentiable(self) -> bool:
        return bool(self.sources or self.leaf)


@attrs.define(eq=False)
class _Memory:
    """A tensor that crosses a boundary stops being a view of those that it shared memory with."""

    time: int
    written: _Node | None = None
    has_twin: bool = False  # the trace takes two tensors for one, which the boundary has parted


@attrs.frozen
class _Tensor:
    node: _Node
    memory: _Memory
    time: int


class Flow:
    """`flaws` holds a reason for each module at fault, and `seen` how each module's own code finds its tensors."""

    def __init__(self, recording: Recording, plan: Plan, sites: Mapping[str, Site], axis: str) -> None:
        self.flaws: dict[str, str] = {}
        self.seen: dict[str, dict[Value, Held]] = defaultdict(dict)
        self._plan, self._sites, self._axis, self._at = plan, sites, axis, plan.mesh_dim_names.index(axis)
        self._graph: Graph = recording.graph
        self._parameters = recording.tensors
        self._nodes: list[_Node] = []
        self._tensors: dict[Value, _Tensor] = {}
        self._kept: dict[str, dict[Value, _Tensor]] = defaultdict(dict)  # results, as their boundary still has them
        self._streams: set[_Node] = set()  # shards of the tokens that a boundary has returned
        self._written: dict[Value, int] = {}
        self._clock, self._done = itertools.count(), 0

        self._add_parameters()
        outside = self._graph.calls[""][0].parent
        assert outside is not None
        for call in outside.children:
            self._run(call)
            for value in call.output_values:
                self._read(value, "").gets.add(_FULL)
        for value, tensor in self._tensors.items():
            if value.stashed:
                self._current(tensor, tensor.node.path).gets.add(_FULL)
        self._backward()

    def is_in_boundary(self, path: str) -> bool:
        return not self._sites.keys().isdisjoint((path, *paths.ancestors(path)))

    def is_rank_local(self, path: str) -> bool:
        site = next((self._sites[at] for at in (path, *paths.ancestors(path)) if at in self._sites), None)
        return site is not None and self._axis in site.contract.rank_local

    def _add_parameters(self) -> None:
        declared = [(paths.join(path, p.name), p) for path, site in self._sites.items() for p in site.parameters]
        sharded = {self._parameters.get(name) for name, p in declared if p.placements[self._at] != R}
        summed = {self._parameters.get(name) for name, p in declared if self._axis in p.summed}
        for name, value in self._graph.tensors.items():
            held, needs = Held.SHARD if value in sharded else Held.REPLICA, _SHARE if value in summed else _FULL
            self._bind(value, self._node(name.rpartition(".")[0], held, needs=needs, leaf=value.weight))

    def _run(self, call: Call) -> None:
        self._run_ops(call.start)
        site, around = self._sites.get(call.path), call.parent.path if call.parent else ""
        for value in call.input_values:
            self._read(value, around)
        outer = self._enter(call, site) if site else {}
        for value in call.input_values:
            self._read(value, call.path)
        for child in call.children:
            self._run(child)
        self._run_ops(call.stop)
        for value in call.output_values:
            self._read(value, call.path)
        if site:
            self._leave(call, site, outer)
        elif not self.is_in_boundary(call.path):  # install gathers the hidden states that such a module returns
            for value in (value for value in call.output_values if self._tensors[value].node in self._streams):
                gathered = self._node(call.path, Held.REPLICA, [(self._tensors[value].node, _SHARE)], _FULL)
                self._bind(value, gathered)
        for value in call.output_values:
            self._read(value, around)

    def _run_ops(self, stop: int) -> None:
        for op in self._graph.ops[self._done : stop]:
            self._run_op(op)
        self._done = max(self._done, stop)

    def _run_op(self, op: Op) -> None:
        path, operands = op.call.path, [self._read(value, op.call.path) for value in op.inputs]
        if op.name in rules.SHAPE_ONLY:
            node = self._node(path, Held.REPLICA if "new" in op.name else min(operands[0].held, Held.SHARD))
        else:
            node = self._combine(path, operands, op.name != "detach" and any(v.floating for v in op.outputs))
            if op.weight and sum(operand.held != Held.REPLICA for operand in operands[:3]) > 1:
                by_row = any(o.held for o, v in zip(operands, op.inputs, strict=True) if not v.weight)
                node.held = Held.PARTIAL if by_row else node.held
            node.needs = _FULL if op.name == CUSTOM else None  # its backward need not be linear
        for value in op.outputs:
            shared = (self._tensors[v].memory for v in op.inputs if v.root is value.root)
            memory = next(shared, None)
            if memory and op.mutates:
                if memory.has_twin:
                    self.flaws[path] = "a tensor that a block also holds under another name is changed in place"
                memory.written, memory.time = node, next(self._clock)
                self._written[value.root] = memory.time
            self._bind(value, node, memory)
            self._read(value, path)

    def _enter(self, call: Call, site: Site) -> dict[Value, _Tensor]:
        """Returns what the code around the boundary will find again."""
        contract, outer = site.contract, dict[Value, _Tensor]()
        record = self._plan.source.classes.get(contract.class_name or "")
        unsummed = record.without_grad if record and contract.form != Form.IDENTITY else ()
        ports = {port.name: port for port in contract.inputs}
        for name, values in call.inputs.items():
            port = ports.get(name, contract.other_inputs)
            port = attrs.evolve(port, shared=(), summed=()) if name in unsummed else port
            for value in (value for value in values if value not in outer):
                before = self._read(value, call.parent.path if call.parent else "")
                if (after := self._cross(before, port, call.path)) is not before:
                    outer[value] = self._tensors[value]
                    self._bind(value, after)
        for value in self._kept[call.path].keys() - call.input_values:
            outer[value], self._tensors[value] = self._tensors[value], self._kept[call.path][value]
        for name in contract.deferred_biases:
            bias = self._parameters[paths.join(call.path, name)]
            outer[bias] = self._tensors[bias]
            self._bind(bias, self._node(call.path, Held.REPLICA))
        return outer

    def _leave(self, call: Call, site: Site, outer: Mapping[Value, _Tensor]) -> None:
        contract, crossed = site.contract, dict[Value, _Node]()
        biases = [outer[self._parameters[paths.join(call.path, name)]].node for name in contract.deferred_biases]
        by_name = {port.name: port for port in contract.outputs}
        for at, (key, values) in enumerate(call.outputs.items()):
            port = contract.outputs[at] if at < len(contract.outputs) else contract.other_outputs
            port = by_name.get(key, port) if isinstance(key, str) else port
            if site.entry.holds_logits:  # the loss treats the shards as if they were gathered
                port = attrs.evolve(port, dst=(R,) * len(port.dst))
            for value in values:
                before = self._read(value, call.path)
                if (after := self._cross(before, port, call.path, () if at else biases)) is not before:
                    crossed[value], self._kept[call.path][value] = after, self._tensors[value]
                if after.held and (
                    self._axis == CP or (self._plan.parallel_dims.sequence_parallel and _STREAM in port.dst)
                ):
                    self._streams.add(after)
        self._tensors.update(outer)
        roots = [value.root for value in (*call.input_values, *call.output_values)]
        for value, node in crossed.items():
            self._bind(value, node, _Memory(next(self._clock), has_twin=roots.count(value.root) > 1))

    def _cross(self, node: _Node, port: Port, path: str, biases: Sequence[_Node] = ()) -> _Node:
        """As the generated forward does: share the gradient, move the tensor, add the biases, sum the gradient."""
        src, dst = (port.src[self._at], port.dst[self._at]) if port.src else (R, R)
        if self._axis in port.shared:
            node = self._node(path, node.held, [(node, _SHARE)], _FULL)
        if src != dst:
            held = Held.REPLICA if dst == R else Held.PARTIAL if dst == P else Held.SHARD
            node = self._node(path, held, [(node, _FULL if src == R else _SHARE)], _FULL)
        if biases:
            node = self._combine(path, [node, *biases])
        if self._axis in port.summed:
            if node.held and node.differentiable:
                self.flaws[path] = "the gradients of different shards would be summed"
            node = self._node(path, node.held, [(node, _FULL)], _SHARE)
        return node

    def _backward(self) -> None:
        for node in reversed(self._nodes):
            if not (node.gets and node.differentiable):
                continue
            if node.held == Held.REPLICA and (len(node.gets) > 1 or (node.needs and node.needs not in node.gets)):
                cause = "would count on every rank" if node.needs == _SHARE else "would not be summed over the ranks"
                name = paths.relative(node.leaf, node.path) if node.leaf else "a tensor in it"
                self.flaws.setdefault(node.path, f"the gradient of {name}, or a part of it, {cause}")
                continue
            for source, gradient in node.sources:
                source.gets |= {gradient} if gradient else node.gets

    def _read(self, value: Value, path: str) -> _Node:
        if (tensor := self._tensors.get(value)) is None:
            leaf = "an input" if value.differentiable else None
            tensor = self._bind(value, self._node("", Held.REPLICA, needs=_FULL, leaf=leaf))
        if tensor.memory.time < self._written.get(value.root, -1):
            self.flaws[path] = "a tensor is changed in place on one side of a boundary, and read on the other"
        node = self._current(tensor, path)
        if node.held:
            self.seen[path][value] = max(node.held, self.seen[path].get(value, node.held))
        return node

    def _current(self, tensor: _Tensor, path: str) -> _Node:
        """With what was written to its memory through another view."""
        written = tensor.memory.written
        return (
            self._combine(path, [tensor.node, written]) if written and tensor.time < tensor.memory.time else tensor.node
        )

    def _bind(self, value: Value, node: _Node, memory: _Memory | None = None) -> _Tensor:
        memory = memory or _Memory(next(self._clock))
        tensor = self._tensors[value] = _Tensor(node, memory, next(self._clock))
        return tensor

    def _combine(self, path: str, operands: Sequence[_Node], differentiable: bool = True) -> _Node:
        """Work that differs across ranks gives each of its replicated operands a share of the gradient."""
        held = max((operand.held for operand in operands), default=Held.REPLICA)
        return self._node(path, held, [(operand, _SHARE if held else None) for operand in operands if differentiable])

    def _node(
        self,
        path: str,
        held: Held,
        sources: Sequence[tuple[_Node, _Gradient | None]] = (),
        needs: _Gradient | None = None,
        leaf: str | None = None,
    ) -> _Node:
        self._nodes.append(_Node(path, held, [each for each in sources if each[0].differentiable], needs, leaf))
        return self._nodes[-1]
