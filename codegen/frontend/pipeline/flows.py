"""The order in which layers run, and every tensor that passes from one to another.

It follows the rule of the runtime: code between layers that works on a layer's result runs with the latest layer.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import attrs

from codegen.frontend.tracing import rules
from codegen.frontend.tracing.graph import Call, Op, Value
from codegen.frontend.tracing.recording import Recording
from codegen.plan import paths
from codegen.plan.records import Flow, Pattern


class Dataflow:
    """A single module that runs at several places, such as an embedding, is no layer: each stage that calls it
    holds a copy."""

    def __init__(self, recording: Recording, modules: Sequence[str]) -> None:
        self._recording, self._graph = recording, recording.graph
        self._outermost = [call for calls in self._graph.calls.values() for call in calls if call.parent.index < 0]  # type: ignore[union-attr]
        self._outermost.sort(key=lambda call: call.index)
        runs = [list(_calls_of(set(modules), call)) for call in self._outermost]
        sequences = [[path for path, _ in itertools.groupby(call.path for call in run)] for run in runs]
        repeated = {path for each in sequences for path in each if each.count(path) > 1}
        self._shared = {path for path in repeated if not recording.model.get_submodule(path)._modules}
        self.order = _merged([path for path in each if path not in self._shared] for each in (*sequences, modules))
        self.uses, self.leaves = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        self.writers: set[str] = set()
        self.first_run: list[tuple[Op, str]] = []
        self._made: dict[Value, tuple[str, Call | None]] = {}  # the layer, and its call unless later code made it
        self._flows: dict[tuple[str, str, str], Flow] = {}
        self._names: dict[Value, str] = {}
        self._named = defaultdict[tuple[int, str], set[str]](set)  # by the run of a layer that made the tensors
        self._runs: dict[Value, int] = {}
        self._run = 0
        self._left = self._left_on_modules(set(modules))
        self._shown: set[Value] = set()  # that the runtime sees leave a layer
        for outer, run in zip(self._outermost, runs, strict=True) if self.order else ():
            self._follow(outer, run)

    def flows(self) -> tuple[Flow, ...]:
        """Equal ones between members of the same lists are written once."""
        groups = defaultdict[object, list[Flow]](list)
        for flow in self._flows.values():
            families = paths.family(flow.producer), paths.family(flow.consumer)
            groups[families, attrs.evolve(flow, producer=Pattern(""), consumer=Pattern(""))].append(flow)
        return tuple(flow for group in groups.values() for flow in _folded(group))

    def _left_on_modules(self, modules: set[str]) -> dict[Value, str]:
        left = {}
        for (path, attribute), values in self._recording.left_behind.items():
            layer = next((outer for outer in (path, *paths.ancestors(path)) if outer in modules), None)
            for value in values:
                if layer and self._graph.inside(value.producer, layer):
                    self.leaves[layer].add(paths.join(paths.relative(path, layer), attribute))
                left[value] = attribute
        return left

    def _follow(self, outer: Call, run: list[Call]) -> None:
        layer = next((call.path for call in run if call.path not in self._shared), self.order[0])
        self._run = outer.index
        position, is_usual = outer.start, self._recording.scenarios[outer.scenario].required
        for call in (*run, None):
            for op in self._graph.ops[position : call.start if call else outer.stop]:
                self._between_layers(op, layer, is_usual)
            if call is not None:
                if call.path in self._shared:
                    self.uses[layer].add(call.path)
                else:
                    layer, self._run = call.path, call.index
                self._in_layer(call, layer, is_usual)
                position = call.stop
        for key, values in outer.outputs.items():
            for value in values:
                if value in self._made and value in self._shown:
                    self._note(value, "", key if isinstance(key, str) else "output", is_usual)
                    del self._made[value]

    def _between_layers(self, op: Op, layer: str, is_usual: bool) -> None:
        read = [] if op.name in rules.SHAPE_ONLY else op.inputs
        parameters = [value.name for value in read if value.name and value.weight]
        if op.mutates and parameters:  # each rank does that to what it holds
            return
        self.uses[layer].update(parameters)
        if parameters or any(value in self._made for value in read):
            for value in read:
                self._take(value, layer, None, is_usual)
            self._give(op, layer, None)
            self._shown.update(op.outputs)

    def _in_layer(self, call: Call, layer: str, is_usual: bool) -> None:
        given = call.inputs | call.stored
        arguments = {value for values in given.values() for value in values}
        for name, values in given.items():
            for value in (value for value in values if value in self._made):
                self._shown.add(value)  # by way of a list or a dict that the layers are given
                self._note(value, layer, name, is_usual)
            self.uses[layer].update(value.name for value in values if value.name and value.weight)
        roots = {value.root for value in arguments}
        for op in self._graph.ops_of(call):
            for value in (value for value in op.inputs if value not in arguments):
                self._take(value, layer, call, is_usual)
                if value.name and value.weight and not paths.is_under(value.name, call.path):
                    self._use_foreign(value, call, layer)
            if op.mutates and op.inputs[0].root in roots:
                self.writers.add(call.path)
            self._give(op, layer, call)
        hooked = (inner for inner in call.walk() if inner.hooked)
        self._shown.update(call.output_values, *((*each.input_values, *each.output_values) for each in hooked))
        for value in (value for op in self._graph.ops_of(call) for value in op.outputs):
            if value in self._left:
                self._shown.add(value)
                self._note(value, "", self._left[value], is_usual)
            elif value.stashed and value not in self._shown:
                why = f"{call.path} puts a tensor where other ranks cannot find it, such as in a global list"
                self._note(value, "", "a tensor", is_usual, why)

    def _use_foreign(self, value: Value, call: Call, layer: str) -> None:
        """A tied parameter has a name of the layer's own, too."""
        names = (name for name, each in self._recording.tensors.items() if each is value)
        if value.name and not any(paths.is_under(name, call.path) for name in names):
            self.uses[layer].add(value.name)

    def _give(self, op: Op, layer: str, call: Call | None) -> None:
        for value in op.outputs:
            if value.producer is op or value in self._made:
                self._made[value], self._runs[value] = (layer, call), self._run
        if self._outermost[0].holds(op):
            self.first_run.append((op, layer))

    def _take(self, value: Value, layer: str, call: Call | None, is_usual: bool) -> None:
        """For a tensor that is not one of the layer's arguments."""
        producer, inside = self._made.get(value, (layer, None))
        if producer == layer:
            return
        if call is None and value in self._shown:
            self._note(value, layer, self._left.get(value) or _name_in(inside, value), is_usual)
        else:
            why = f"{layer} reads a tensor of {producer} that it is not passed, as from a cache or an attribute"
            self._note(value, layer, "a tensor", is_usual, why)

    def _note(self, value: Value, consumer: str, name: str, is_usual: bool, unsendable: str | None = None) -> None:
        if (producer := self._made[value][0]) != consumer:
            name = self._name_of(value, name) if consumer and not unsendable else name
            flow = Flow(Pattern(producer), Pattern(consumer), name, value.shape, not is_usual, unsendable)
            self._flows.setdefault((producer, consumer, name), flow)

    def _name_of(self, value: Value, wish: str) -> str:
        """A tensor keeps its first name, and two tensors of one layer never share one."""
        if value not in self._names:
            taken = self._named[self._runs[value], self._made[value][0]]
            names = itertools.chain([wish], (f"{wish} {number}" for number in itertools.count(2)))
            self._names[value] = next(name for name in names if name not in taken)
            taken.add(self._names[value])
        return self._names[value]


def _calls_of(modules: set[str], outer: Call) -> Iterator[Call]:
    """A call of something inside one of the modules counts as a call of that."""
    path = next((path for path in (outer.path, *paths.ancestors(outer.path)) if path in modules), None)
    if path is None:
        for child in outer.children:
            yield from _calls_of(modules, child)
    else:
        yield outer if path == outer.path else attrs.evolve(outer, path=path)


def _merged(sequences: Iterable[list[str]]) -> list[str]:
    """The first sequence, with what it lacks put before the module that follows it in another."""
    order: list[str] = []
    for sequence in sequences:
        at = len(order)
        for path in reversed(dict.fromkeys(sequence)):
            if path in order:
                at = order.index(path)
            else:
                order.insert(at, path)
    return order


def _name_in(call: Call | None, value: Value) -> str:
    for inner in call.walk() if call else ():
        for key in (key for key, values in inner.outputs.items() if value in values):
            output = key if isinstance(key, str) else f"output {key}" if key else "output"
            return output if inner is call else f"{output} of {paths.relative(inner.path, call.path)}"  # type: ignore[union-attr]
    return "a result"


def _folded(group: list[Flow]) -> list[Flow]:
    producers, consumers = (
        paths.compress(side) for side in zip(*((f.producer, f.consumer) for f in group), strict=True)
    )
    folded = attrs.evolve(group[0], producer=Pattern(producers[0]), consumer=Pattern(consumers[0]))
    return [folded] if sorted(folded.pairs()) == sorted((flow.producer, flow.consumer) for flow in group) else group
