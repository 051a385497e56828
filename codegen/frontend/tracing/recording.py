"""The trace of a model in all scenarios, and on request the numbers that passed through one of its layers."""

import gc
import itertools
import re
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from codegen.frontend.tracing.coverage import Coverage
from codegen.frontend.tracing.graph import Op, Value
from codegen.frontend.tracing.scenarios import scenarios
from codegen.frontend.tracing.sizes import watching_sizes
from codegen.frontend.tracing.skeleton import copy_with, hidden_tensors, real, skeleton
from codegen.frontend.tracing.tracer import Tracer, passed
from codegen.harness.examples import ADVICE, Inputs
from codegen.plan import paths
from codegen.plan.errors import PlanError, first_line
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.sharding.modules import named_tensors

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_RECORDED = "_recorded_as"
# Deep copies of what a call or an operator saw, by its index and the moment.
Snapshots = dict[tuple[int, str], Any]


def recorded_value(tensor: Tensor) -> Value | None:
    """The value in the trace that a snapshot's tensor is a copy of."""
    return vars(tensor).get(_RECORDED)


class Recording:
    """Use it in inference mode. `tensors` holds each parameter and buffer under all of its names."""

    def __init__(self, model: nn.Module, inputs: Sequence[Inputs], shards_tokens: bool) -> None:
        self._original = model
        self.scenarios = scenarios(model, copy_with(inputs, real))
        self.skipped: dict[str, str] = {}
        self._layers = _first_of_each_kind(model)
        layers = [path for path, _ in model.named_modules() if shards_tokens and _layer_of(path) == path]
        self.coverage = Coverage(model, {outer for path in layers for outer in (path, *paths.ancestors(path))})
        while True:
            self._start_over()
            tracer = _Keeper(self, self._layers, None)
            try:
                with self.coverage.watching(tracer):
                    self._run(tracer)
                break
            except Exception as error:
                if self.scenarios[tracer.scenario].required:
                    raise PlanError(f"the model failed on its inputs ({first_line(error)}); {ADVICE}") from error
                self.skipped[self.scenarios.pop(tracer.scenario).name] = first_line(error)
        self.graph, self.tensors, self._snapshots = tracer.graph, tracer.tensors, tracer.snapshots
        for value in self.graph.results(""):
            value.returned = True
        self.left_behind: dict[tuple[str, str], list[Value]] = {}  # by module and attribute, for others to read
        for (path, name), found in tracer.left_behind.items():
            # What a later call reads again is the module's own state.
            if not any(
                op.index >= stop and self.graph.inside(op, path) for stop, value in found for op in value.consumers
            ):
                self.left_behind[path, name] = [value for _, value in found if value.producer]
                for _, value in found:
                    value.stashed = value.producer is not None and value.root.differentiable
        self.replaced = [path for path, module in self.model.named_modules() if id(module) not in self._shared]

    def names_of(self) -> dict[Value, list[str]]:
        names: dict[Value, list[str]] = {}
        for name, value in self.tensors.items():
            names.setdefault(value, []).append(name)
        return names

    def shared(self) -> dict[int, Any]:
        """A memo for deep copies that must not copy the model."""
        return dict(self._shared)

    def snapshots(self, path: str) -> Snapshots:
        """Numbers are kept for one layer of each kind. Those of another take a second run."""
        if not any(paths.is_under(path, layer) for layer in self._layers):
            self._start_over()
            self._layers = self._layers | {_layer_of(path) or path}
            values = {value.id: value for op in self.graph.ops for value in (*op.inputs, *op.outputs)}
            keeper = _Keeper(self, {_layer_of(path) or path}, values)
            self._run(keeper)
            for first, second in itertools.zip_longest(self.graph.ops, keeper.graph.ops):
                if first is None or second is None or first.name != second.name:
                    place = (first or second).call.path or "the model"
                    raise PlanError(f"{place} does not do the same thing twice on one input, so it cannot be traced")
            self._snapshots |= keeper.snapshots
        return self._snapshots

    def _start_over(self) -> None:
        """A run may leave caches on the modules, or even replace them."""
        self.model = skeleton(self._original)
        self._shared = {id(item): item for item in (*self.model.modules(), *self.model.parameters())}

    def _run(self, tracer: "_Keeper") -> None:
        for tracer.scenario, scenario in enumerate(self.scenarios):
            with scenario.enter(self.model, self.model), watching_sizes(self.model, tracer), tracer.watching():
                scenario.run(self.model, tracer.give)
            if scenario.name != "generate":  # which may keep its cache for the next call
                tracer.note_survivors()


class _Keeper(Tracer):
    """Keeps the numbers under `layers`. In a second run, `values` holds the first one's values by number."""

    def __init__(self, recording: Recording, layers: Collection[str], values: Mapping[int, Value] | None) -> None:
        super().__init__(recording.model)
        self._alive: weakref.WeakValueDictionary[Value, Tensor] = weakref.WeakValueDictionary()
        self.tensors = {name: self.own(name, tensor) for name, _, _, tensor in named_tensors(recording.model)}
        self.snapshots: Snapshots = {}
        self.left_behind: dict[tuple[str, str], list[tuple[int, Value]]] = {}
        self._recording, self._first_values = recording, values
        modules = recording.model.named_modules()
        self._kept = {path for path, _ in modules if any(at in layers for at in (path, *paths.ancestors(path)))}
        self.needs_numbers = False

    def note_survivors(self) -> None:
        """A tensor that outlives the run was put somewhere, such as in a global list. Attributes are judged apart."""
        on_modules = {value for found in self.left_behind.values() for _, value in found}

        def survivors() -> list[Value]:
            return [v for v in self._alive if v.producer and v.root.differentiable and v not in on_modules]

        for generation in (1, 2):  # a full collection is slow
            if survivors():
                gc.collect(generation)
        for value in survivors():
            value.stashed = True
        self._alive.clear()

    def _new(self, tensor: Tensor) -> Value:
        self._alive[value := super()._new(tensor)] = tensor
        return value

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        super()._enter(path, module, args, kwargs)
        self.needs_numbers = path in self._kept
        if self.needs_numbers:
            with self.pause():
                self.snapshots[self.current.index, "entered"] = self._copy_all((args, kwargs, module_state(module)))
                self.snapshots[self.current.index, "arguments"] = list(map(self._copy, passed(args, kwargs)))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        call = self.current
        super()._leave(module, args, kwargs, result)
        self.needs_numbers = self.current.path in self._kept
        with self.pause():
            for name, item in vars(module).items():
                for tensor in passed([item], {}) if name not in _MODULE_FIELDS else ():
                    self.left_behind.setdefault((call.path, name), []).append((call.stop, self.value(tensor)))
            if call.path in self._kept:
                state = hidden_tensors((args, kwargs, module_state(module)), self._recording.shared())
                self.snapshots[call.index, "state"] = list(map(self._copy, state))
                self.snapshots[call.index, "results"] = [self._copy(tensor) for _, tensor in tensors_in(result)]
                self.snapshots[call.index, "returned"] = self._copy_all(result)

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        if self.needs_numbers:
            self.snapshots[op.index, "operands"] = list(map(self._copy, passed(args, kwargs)))
        return super().make_up(op, args, kwargs)

    def ran(self, op: Op, result: Any) -> None:
        if op.faked and self.needs_numbers:
            self.snapshots[op.index, "made up"] = self._copy_all(result)

    def _copy_all(self, content: Any) -> Any:
        return copy_with(content, self._copy, self._recording.shared())

    def _copy(self, tensor: Tensor) -> Tensor:
        here = self.known(tensor)
        copy = tensor.detach() if here and here.hollow else tensor.clone()
        vars(copy)[_RECORDED] = self._first_values.get(here.id) if here and self._first_values else here
        return copy


def _layer_of(path: str) -> str | None:
    """The outermost member of a list that holds this module."""
    match = re.match(r"(.*?\.)?\d+(?=\.|$)", path)
    return match.group() if match else None


def _first_of_each_kind(model: nn.Module) -> set[str]:
    """Layers by their classes and shapes, and the largest modules that hold no layers."""
    modules = dict(model.named_modules())
    layers = [path for path in modules if _layer_of(path) == path]
    around = {outer for path in layers for outer in paths.ancestors(path)}
    kinds: dict[object, str] = {}
    for path in layers:
        inside = [*map(type, modules[path].modules()), *(p.shape for p in modules[path].parameters())]
        kinds.setdefault((paths.family(path), *inside), path)
    return {*kinds.values(), *(path for path in modules if path not in around and _layer_of(path) is None)}


def module_state(module: nn.Module) -> dict[tuple[str, str], Tensor | None]:
    """Tensors that modules keep as plain attributes, as a recurrent layer may."""
    held = ((path, name, item) for path, inner in module.named_modules() for name, item in vars(inner).items())
    return {(path, name): item for path, name, item in held if item is None or isinstance(item, Tensor)}
