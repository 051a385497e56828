"""The compiler backend for a decode step. It cuts the step at its collectives, and compiles equal segments once.

A model's layers repeat, so a handful of segments make up the step. The collectives run between them, outside the
compiler, and so keep their order on every rank.
"""

import contextlib
import copy
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import SymInt, Tensor, fx
from torch._guards import TracingContext
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils._python_dispatch import transform_subclass

from codegen.runtime.collectives.communicator import EXPECT_EQUAL_SIZES, FUNCTIONS
from codegen.runtime.kernels.decode import EXAMPLE, rewrite_for_one_token
from codegen.runtime.kernels.joined_weights import join_linears, joined
from codegen.runtime.kernels.quantized.tensor import Quantized
from codegen.runtime.serving.tape import Tape, kernels_of
from codegen.runtime.sharding.modules import setting

OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # the guards have checked them
    "alignment_asserts": False,
    # torch keeps no graph with an ordered effect, as one might hold an object. Ours hold only numbers.
    "unsafe_marked_cacheable_functions": {"torch.ops.higher_order.with_effects": "codegen"},
}
_runs: ContextVar[list["Run"] | None] = ContextVar("runs", default=None)


@attrs.define(eq=False)
class Program:
    """One graph of dynamo's. `again` leaves out the checks that depend on shapes alone."""

    first: fx.GraphModule
    again: fx.GraphModule
    joins: list[list[int]]
    segments: int  # that are distinct
    is_steady: bool = False  # it has been seen to follow itself, with the same arguments
    host_waits: list[str] | None = None  # on a device, once known

    def __call__(self, *arguments: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableAutocast():
            complete = (*arguments, *(joined([arguments[at] for at in parts]) for parts in self.joins))
            results = self.first.forward(*complete)
        if (runs := _runs.get()) is not None:
            runs.append(Run(self, arguments, complete, results))
        return results


@attrs.define(eq=False)
class Run:
    """A call of a program, which dynamo's guards have let through."""

    program: Program
    arguments: tuple[Any, ...]
    complete: tuple[Any, ...]  # with the joined weights
    results: Sequence[Any]
    _tape: Tape | None = attrs.field(init=False, default=None)

    def repeats(self, other: "Run") -> bool:
        pairs = zip(self.arguments, other.arguments, strict=True)
        return self.program is other.program and all(a is b or (type(a) is int and a == b) for a, b in pairs)

    def again(self, from_tape: bool = False) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableAutocast():
            if from_tape and self._tape is None:
                self.results = (taping := _Taping(self.program.again)).run(*self.complete)
                self._tape = taping.tape
            elif from_tape and self._tape and self._tape.is_complete:
                self._tape.replay()
            else:
                return self.program.again.forward(*self.complete)
            return [result.clone() for result in self.results]


@contextlib.contextmanager
def recorded_runs() -> Iterator[list[Run]]:
    runs: list[Run] = []
    with setting(_runs, runs):
        yield runs


def compile_in_segments(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    traced = copy.deepcopy(module.graph)  # dynamo reads its own again
    joins = join_linears(traced, inputs)
    rewrite_for_one_token(traced)
    builder = _Builder(module, traced)
    for nodes in _cut(traced):
        builder.add(nodes)
    graph = builder.finish()
    first = fx.GraphModule(module, copy.deepcopy(graph))
    for check in graph.find_nodes(op="call_function", target=FUNCTIONS[EXPECT_EQUAL_SIZES]):
        graph.erase_node(check)
    return Program(first, fx.GraphModule(module, graph), joins, len(builder.segments))


def _cut(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Runs of nodes, of which each is a segment or one collective."""
    users_left = {node: len(node.users) for node in graph.nodes}
    live = {node for node in graph.find_nodes(op="placeholder") if node.users and _is_awkward(node)}
    nodes: list[fx.Node] = []
    for node in graph.nodes:
        if node.op in ("placeholder", "output", "get_attr"):
            continue
        if node.target in FUNCTIONS and _can_cross(live):
            yield from filter(None, (nodes, [node]))
            nodes = []
        else:
            nodes.append(node)
        for source in node.all_input_nodes:
            users_left[source] -= 1
            if not users_left[source]:
                live.discard(source)
        if node.users and _is_awkward(node):
            live.add(node)
    if nodes:
        yield nodes


def _is_awkward(node: fx.Node) -> bool:
    """Whether it may keep a cut from falling where it is still needed."""
    value = node.meta.get(EXAMPLE, node)
    if isinstance(value, Tensor):
        return bool(value._version or fx.experimental.symbolic_shapes.has_free_unbacked_symbols(value))
    return not isinstance(value, SymInt) or not value.node.has_hint()


def _can_cross(live: set[fx.Node]) -> bool:
    """A segment's inputs are tensors and sizes. It takes a tensor that is written to for its memory's only view."""
    values: list[Any] = [node.meta.get(EXAMPLE) for node in live]
    if not all(isinstance(value, Tensor) and value._version for value in values):
        return False
    return max(Counter(value.untyped_storage()._cdata for value in values).values(), default=1) == 1


@attrs.define(eq=False)
class _Segment:
    module: fx.GraphModule
    inputs: list[Any]
    outputs: Sequence[Any]
    calls: list[fx.Node] = attrs.field(factory=list)
    kernels: tuple[dict[str, Any], list[str]] | None = attrs.field(factory=lambda: ({}, []))  # for a tape
    run: Any = None

    def compile(self, examples: list[Any]) -> None:
        def compile_inner(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            has_work = any(node.op == "call_function" for node in module.graph.nodes)
            compiled = compile_fx_inner(module, *args, **kwargs)
            self.kernels = kernels_of(compiled) if has_work else self.kernels
            return compiled

        with torch._functorch.config.patch(enable_autograd_cache=False):  # a hit there would skip `compile_inner`
            compiled: Any = compile_fx(self.module, examples, compile_inner, OPTIONS)
        self.run = functools.partial(compiled)
        self.run.__name__, self.run.__module__, self.run.segment = "segment", __name__, self  # as the graph names it


class _Taping(fx.Interpreter):
    def __init__(self, program: fx.GraphModule) -> None:
        super().__init__(program)
        self.tape = Tape()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem:
            return target(*args)
        if not hasattr(target, "segment"):
            return self.tape.run(target, args, kwargs)
        self.tape.is_complete &= target.segment.kernels is not None
        with self.tape.watching(*target.segment.kernels or ({}, [])):
            return target(*args)


class _Builder:
    """Builds the graph that calls segments and collectives in turn."""

    def __init__(self, module: fx.GraphModule, traced: fx.Graph) -> None:
        self._module, self._graph = module, fx.Graph()
        self._fake_mode: Any = TracingContext.get().fake_mode
        given, self._output = traced.find_nodes(op="placeholder"), traced.output_node()
        self._nodes = {node: self._graph.placeholder(node.name) for node in given}
        # A rewrite may have changed a result's strides, so dynamo's example of it does not count.
        self._values = {node: node.meta[EXAMPLE] for node in given}
        sizes = (node for node in reversed(given) if isinstance(self._values[node], SymInt))
        self._sizes = {self._values[node].node.expr: node for node in sizes}
        self._symbols: dict[Any, Any] = {}
        self.segments: dict[str, _Segment] = {}

    def add(self, nodes: list[fx.Node]) -> None:
        if len(nodes) == 1 and (node := nodes[0]).target in FUNCTIONS:
            arguments = fx.map_arg(node.args, self._nodes.__getitem__)
            self._nodes[node] = self._graph.call_function(FUNCTIONS[node.target], arguments)
            self._values[node] = node.meta.get(EXAMPLE)
            return
        inside = set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        inputs = [self._first_of_its_size(source) for source in sources if source.op != "get_attr"]
        symbols = fx.experimental.symbolic_shapes.free_symbols([self._values[node] for node in inputs])
        inputs = list(dict.fromkeys([*inputs, *(self._sizes[s] for s in sorted(symbols, key=str) if s in self._sizes)]))
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        segment = self._segment(self._graph_of(inputs, sources, nodes, outputs), inputs)
        segment.calls.append(call := self._graph.call_function(print, tuple(self._nodes[node] for node in inputs)))
        for at, (node, value) in enumerate(zip(outputs, segment.outputs, strict=True)):
            self._nodes[node] = self._graph.call_function(operator.getitem, (call, at))
            self._values[node] = value

    def finish(self) -> fx.Graph:
        self._graph.output(fx.map_arg(self._output.args[0], self._nodes.__getitem__))
        # Every other rank starts in the middle, and finds its neighbour's half in the cache that they share.
        segments = list(self.segments.values())
        first = dist.get_rank() % 2 * len(segments) // 2
        for segment in segments[first:] + segments[:first]:
            with self._fake_mode:
                examples = [*map(self._fresh, segment.inputs)]
            segment.compile(examples)
            for call in segment.calls:
                call.target = segment.run
        return self._graph

    def _first_of_its_size(self, node: fx.Node) -> fx.Node:
        """Each layer's cache has a size of its own, which tracing has found to equal the others."""
        value = self._values[node]
        return self._sizes.get(value.node.expr, node) if isinstance(value, SymInt) else node

    def _graph_of(self, inputs: list[fx.Node], sources: Any, nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
        """With no name that tells one layer from another."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
        for source in sources:
            is_constant = source.op == "get_attr"
            copies[source] = graph.node_copy(source) if is_constant else copies[self._first_of_its_size(source)]
        for at, node in enumerate(nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"value_{at}")
        graph.output(tuple(copies[node] for node in outputs))
        for node in graph.nodes:
            node.meta[EXAMPLE] = None
        return graph

    def _segment(self, graph: fx.Graph, inputs: list[fx.Node]) -> _Segment:
        values = [self._values[node] for node in inputs]
        key = f"{graph.python_code('self').src} {[*map(_layout, values)]}"
        if key not in self.segments:
            module = fx.GraphModule(self._module, graph)
            with self._fake_mode, torch.no_grad():
                self.segments[key] = _Segment(module, values, module(*map(self._fresh, values)))
        return self.segments[key]

    def _fresh(self, value: Any) -> Any:
        """A new example, with one symbol for all the sizes that are known by now to be equal."""
        if isinstance(value, SymInt):
            if (size := value.node.expr) not in self._symbols:
                self._symbols[size] = self._fake_mode.shape_env.create_symintnode(size, hint=value.node.hint)
            return self._symbols[size]
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, Quantized):
            return transform_subclass(value, lambda _, part: self._fresh(part))
        shape, strides = ([*map(self._fresh, sizes)] for sizes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


def _layout(value: Any) -> Any:
    if isinstance(value, Quantized):
        return type(value), value.dtype, value.stride(), value.transposed, [*map(_layout, value.parts)]
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else value
