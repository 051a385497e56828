"""The trace of a model in all scenarios, and on request the numbers that passed through one of its layers."""

import re
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.frontend.graph import Call, Op, Value
from codegen.frontend.scenarios import scenarios
from codegen.frontend.skeleton import copy_with, skeleton
from codegen.frontend.tracer import Tracer, leaves
from codegen.plan import paths
from codegen.plan.errors import PlanError, first_line
from codegen.runtime.examples import Inputs
from codegen.runtime.shards import named_tensors


@attrs.frozen
class Snapshot:
    """A deep copy, and its tensors with the values that they are in the trace."""

    content: Any
    tensors: list[tuple[Value | None, Tensor]]


Snapshots = dict[tuple[int, str], Snapshot]


class Recording:
    """Use it in inference mode."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self._original = model
        self.scenarios = scenarios(model, inputs)
        self.skipped: dict[str, str] = {}
        self._layer: tuple[str, Snapshots] | None = None
        while True:
            tracer = Tracer(self._start_over())
            self._values = {name: tracer.value(tensor) for name, _, _, tensor in named_tensors(self.model)}
            try:
                self._run(tracer)
                break
            except Exception as error:
                if tracer.scenario == 0:
                    advice = "pass example_inputs that the model accepts"
                    raise PlanError(f"the model failed on its inputs ({first_line(error)}); {advice}") from error
                self.skipped[self.scenarios.pop(tracer.scenario).name] = first_line(error)
        self.graph = tracer.graph
        for call in self.graph.calls[""]:
            for value in call.output_values:
                value.returned = True
        self.by_id = {value.id: value for op in self.graph.ops for value in (*op.inputs, *op.outputs)}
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
        """Numbers are kept for one layer at a time, from a second run that repeats the first."""
        if self._layer is None or not paths.is_under(path, self._layer[0]):
            layer = match.group() if (match := re.match(r".*?\.\d+(?=\.|$)", path)) else path
            self._start_over()
            keeper = _Keeper(self, layer)
            self._run(keeper)
            if [op.name for op in keeper.graph.ops] != [op.name for op in self.graph.ops]:
                raise PlanError("the model does not do the same thing twice on the same input, so it cannot be traced")
            self._layer = layer, keeper.snapshots
        return self._layer[1]

    def _start_over(self) -> nn.Module:
        """A run may leave caches on the modules, or even replace them."""
        self.model = skeleton(self._original)
        self._shared = {id(item): item for item in (*self.model.modules(), *self.model.parameters())}
        return self.model

    def _run(self, tracer: Tracer) -> None:
        for tracer.scenario, scenario in enumerate(self.scenarios):
            scenario.enter(self.model, self.model)
            with tracer.watching():
                scenario.run(self.model, lambda inputs: tracer.give(self._fresh(inputs, tracer)))

    @staticmethod
    def _fresh(inputs: Inputs, tracer: Tracer) -> Inputs:
        with tracer.pause():
            return copy_with(inputs, Tensor.clone)


class _Keeper(Tracer):
    def __init__(self, recording: Recording, layer: str) -> None:
        super().__init__(recording.model)
        self.snapshots: Snapshots = {}
        self._recording, self._layer = recording, layer

    @property
    def needs_numbers(self) -> bool:
        return paths.is_under(self._current.path, self._layer)

    def entered(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> None:
        if paths.is_under(call.path, self._layer):
            self.snapshots[call.index, "entered"] = self._keep((args, kwargs, module_state(module)))
            self.snapshots[call.index, "arguments"] = self._keep_each(leaves((args, kwargs)))

    def left(self, call: Call, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if paths.is_under(call.path, self._layer):
            self.snapshots[call.index, "left"] = self._keep((args, kwargs, module_state(module)))
            self.snapshots[call.index, "results"] = self._keep_each(leaves(result))
            self.snapshots[call.index, "returned"] = self._keep(result)

    def make_up(self, op: Op, func: Any, args: Any, kwargs: Any) -> Any:
        result = super().make_up(op, func, args, kwargs)
        if paths.is_under(op.call.path, self._layer):
            self.snapshots[op.index, "operands"] = self._keep_each(leaves((args, kwargs)))
            kept = [tensor.clone() for tensor in leaves(result)]
            values = self._recording.graph.ops[op.index].outputs
            content = kept[0] if isinstance(result, Tensor) else kept
            self.snapshots[op.index, "made up"] = Snapshot(content, list(zip(values, kept, strict=True)))
        return result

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
        return self._recording.by_id.get(
            here.id
        ) if here else None, tensor.detach() if here and here.hollow else tensor.clone()


def module_state(module: nn.Module) -> dict[tuple[str, str], Tensor | None]:
    """Tensors that modules keep as plain attributes, as a recurrent layer may."""
    return {(path, name): item for path, inner in module.named_modules() for name, item in _plain_state(inner)}


def _plain_state(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    return [(name, item) for name, item in vars(module).items() if item is None or isinstance(item, Tensor)]
