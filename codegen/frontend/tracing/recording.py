"""The trace of a model in all scenarios, and on request the numbers that passed through one of its layers."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.frontend.tracing.graph import Call, Op, Value
from codegen.frontend.tracing.scenarios import scenarios
from codegen.frontend.tracing.sizes import watching_sizes
from codegen.frontend.tracing.skeleton import copy_with, skeleton
from codegen.frontend.tracing.tracer import Tracer, leaves
from codegen.harness.examples import Inputs
from codegen.plan import paths
from codegen.plan.errors import PlanError, first_line
from codegen.runtime.sharding.modules import named_tensors


@attrs.frozen
class Snapshot:
    """A deep copy, and its tensors with the values that they are in the trace."""

    content: Any
    tensors: list[tuple[Value | None, Tensor]]


_MODULE_FIELDS = frozenset(vars(nn.Module()))
Snapshots = dict[tuple[int, str], Snapshot]


class Recording:
    """Use it in inference mode."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self._original = model
        self.scenarios = scenarios(model, inputs)
        self.skipped: dict[str, str] = {}
        self._layers = _first_of_each_kind(model)
        while True:
            self._start_over()
            tracer = _Keeper(self, self._layers, None)
            self._values = {name: tracer.value(tensor) for name, _, _, tensor in named_tensors(self.model)}
            try:
                self._run(tracer)
                break
            except Exception as error:
                if tracer.scenario == 0:
                    advice = "pass example_inputs that the model accepts"
                    raise PlanError(f"the model failed on its inputs ({first_line(error)}); {advice}") from error
                self.skipped[self.scenarios.pop(tracer.scenario).name] = first_line(error)
        self.graph, self._snapshots = tracer.graph, tracer.snapshots
        for call in self.graph.calls[""]:
            for value in call.output_values:
                value.returned = True
        for (path, _), found in tracer.left_behind.items():
            # What a later call reads again is the module's own state.
            if not any(
                op.index >= stop and self.graph.inside(op, path) for stop, value in found for op in value.consumers
            ):
                for _, value in found:
                    value.stashed = value.producer is not None and value.root.differentiable
        self.replaced = [path for path, module in self.model.named_modules() if id(module) not in self._shared]

    def value_of(self, name: str) -> Value:
        """A parameter or buffer, by any of its names."""
        return self._values[name]

    def names_of(self) -> dict[Value, list[str]]:
        names: dict[Value, list[str]] = {}
        for name, value in self._values.items():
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
            if [op.name for op in keeper.graph.ops] != [op.name for op in self.graph.ops]:
                raise PlanError("the model does not do the same thing twice on the same input, so it cannot be traced")
            self._snapshots |= keeper.snapshots
        return self._snapshots

    def _start_over(self) -> None:
        """A run may leave caches on the modules, or even replace them."""
        self.model = skeleton(self._original)
        self._shared = {id(item): item for item in (*self.model.modules(), *self.model.parameters())}

    def _run(self, tracer: Tracer) -> None:
        for tracer.scenario, scenario in enumerate(self.scenarios):
            scenario.enter(self.model, self.model)
            with watching_sizes(self.model, tracer), tracer.watching():
                scenario.run(self.model, lambda inputs: tracer.give(self._fresh(inputs, tracer)))

    @staticmethod
    def _fresh(inputs: Inputs, tracer: Tracer) -> Inputs:
        with tracer.pause():
            return copy_with(inputs, Tensor.clone)


class _Keeper(Tracer):
    """Keeps the numbers under `layers`. In a second run, `values` holds the first one's values by number."""

    def __init__(self, recording: Recording, layers: Collection[str], values: Mapping[int, Value] | None) -> None:
        super().__init__(recording.model)
        self.snapshots: Snapshots = {}
        self.left_behind: dict[tuple[str, str], list[tuple[int, Value]]] = {}
        self._recording, self._first_values = recording, values
        modules = recording.model.named_modules()
        self._kept = {path for path, _ in modules if any(at in layers for at in (path, *paths.ancestors(path)))}

    @property
    def needs_numbers(self) -> bool:
        return self._current.path in self._kept

    def entered(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> None:
        if call.path in self._kept:
            self.snapshots[call.index, "entered"] = self._keep((args, kwargs, module_state(module)))
            self.snapshots[call.index, "arguments"] = self._keep_each(leaves((args, kwargs)))

    def left(self, call: Call, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        for name, item in vars(module).items():
            for tensor in leaves(item) if name not in _MODULE_FIELDS else ():
                self.left_behind.setdefault((call.path, name), []).append((call.stop, self.value(tensor)))
        if call.path in self._kept:
            self.snapshots[call.index, "left"] = self._keep((args, kwargs, module_state(module)))
            self.snapshots[call.index, "results"] = self._keep_each(leaves(result))
            self.snapshots[call.index, "returned"] = self._keep(result)

    def make_up(self, op: Op, args: Any, kwargs: Any) -> Any:
        if self.needs_numbers:
            self.snapshots[op.index, "operands"] = self._keep_each(leaves((args, kwargs)))
        return super().make_up(op, args, kwargs)

    def ran(self, op: Op, result: Any) -> None:
        if op.faked and self.needs_numbers:
            self.snapshots[op.index, "made up"] = self._keep(result)

    def _keep_each(self, tensors: list[Tensor]) -> Snapshot:
        kept = [self._copy(tensor) for tensor in tensors]
        return Snapshot([tensor for _, tensor in kept], kept)

    def _keep(self, content: Any) -> Snapshot:
        kept: list[tuple[Value | None, Tensor]] = []

        def keep(tensor: Tensor) -> Tensor:
            kept.append(self._copy(tensor))
            return kept[-1][1]

        return Snapshot(copy_with(content, keep, self._recording.shared()), kept)

    def _copy(self, tensor: Tensor) -> tuple[Value | None, Tensor]:
        here = self.known(tensor)
        value = self._first_values.get(here.id) if here and self._first_values else here
        return value, tensor.detach() if here and here.hollow else tensor.clone()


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
    return {(path, name): item for path, inner in module.named_modules() for name, item in _plain_state(inner)}


def _plain_state(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    return [(name, item) for name, item in vars(module).items() if item is None or isinstance(item, Tensor)]
