"""Hooks that keep what enters and leaves each boundary and what leaves each layer of a stage, with their gradients."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from codegen.plan import Plan, paths
from codegen.plan.contracts import Placements, Port, Site
from codegen.plan.placement import R
from codegen.plan.stages import layers_of
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.ports import Outputs, by_key, ports_by_key
from codegen.runtime.parallel.pipeline.staged import Staged


@attrs.define
class Sample:
    path: str
    port: Port
    entering: bool
    value: Tensor
    gradient: Tensor | None = None
    is_of_layer: bool = False  # which declares no placement

    @property
    def placements(self) -> Placements:
        return self.port.src if self.entering else self.port.dst


# In execution order, by the boundary, the port, the side, and the number of the call.
Samples = dict[object, Sample]


class Probes:
    """`moved` hears which boundary is running, so that a crash has a place."""

    def __init__(self, model: nn.Module, plan: Plan, sites: Mapping[str, Site], moved: Callable[[str], None]) -> None:
        self._samples: Samples = {}
        self._calls: Counter[object] = Counter()
        self._moved = moved
        self._open: list[str] = []
        self._handles: list[RemovableHandle] = []
        boundaries = {model.get_submodule(path): site for path, site in reversed(list(sites.items()))}
        for module, site in boundaries.items():
            if site.entry.boundary:
                enter = functools.partial(self._enter, site)
                self._watch(module, enter, functools.partial(self._leave, site))
        replicated = (R,) * len(plan.mesh_dim_names)
        for path in layers_of(plan):
            if not any(at in sites and sites[at].entry.boundary for at in (path, *paths.ancestors(path))):
                module, port = model.get_submodule(path), Port("output", replicated, replicated)
                leave = functools.partial(self._leave_layer, path, port)
                self._watch(module, functools.partial(self._begin, path), leave)

    def _watch(self, module: nn.Module, enter: Callable[..., Any], leave: Callable[..., None]) -> None:
        self._handles.append(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        self._handles.append(module.register_forward_hook(leave))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def take(self) -> Samples:
        samples, self._samples, self._calls = self._samples, {}, Counter()
        return samples

    def _enter(self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._begin(site.path)
        values, views = by_key(args, kwargs), dict[int, Tensor]()
        for key, port in ports_by_key(module, site.contract.inputs).items():
            if isinstance(tensor := values.get(key), Tensor):
                if tensor.requires_grad and not isinstance(tensor, Staged):
                    # A view gets only the part of the gradient that comes through this boundary.
                    tensor = views.setdefault(id(tensor), tensor.view_as(tensor))
                self._keep(site.path, port, True, tensor)
        values = {key: views.get(id(value), value) for key, value in values.items()}
        return tuple(values[at] for at in range(len(args))), {name: values[name] for name in kwargs}

    def _leave(self, site: Site, module: nn.Module, args: object, result: Any) -> None:
        outputs = Outputs(result, *site.entry.output_names)
        for port in site.contract.outputs:
            # An output that nobody asked for is left as it lies.
            if not port.on_request and isinstance(tensor := outputs[port.name], Tensor):
                self._keep(site.path, port, False, tensor)
        self._end()

    def _leave_layer(self, path: str, port: Port, module: nn.Module, args: object, result: Any) -> None:
        if first := next(iter(tensors_in(result)), None):
            self._keep(path, port, False, first[1], is_of_layer=True)
        self._end()

    def _begin(self, path: str, *_: object) -> None:
        self._open.append(path)
        self._moved(path)

    def _end(self) -> None:
        self._open.pop()
        if self._open:
            self._moved(self._open[-1])

    def _keep(self, path: str, port: Port, entering: bool, tensor: Tensor, is_of_layer: bool = False) -> None:
        self._calls[place := (path, port.name, entering)] += 1
        if isinstance(tensor, Staged):  # a boundary around several layers
            return
        tensor = vars(tensor).get("local", tensor)  # loss parallelism hands on a stand-in for the head's shard
        sample = Sample(path, port, entering, tensor.detach().to("cpu", copy=True), is_of_layer=is_of_layer)
        self._samples[place, self._calls[place]] = sample

        def keep_gradient(gradient: Tensor | None) -> None:
            if not entering:
                self._moved(path)
            sample.gradient = None if gradient is None else gradient.detach().to("cpu", copy=True)

        if tensor.requires_grad:
            tensor.register_hook(keep_gradient)
