"""Hooks that keep what enters and leaves each boundary, and the gradients of both."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor, nn

from codegen.plan.contracts import Placements, Port, Site
from codegen.runtime.collectives.ports import Outputs, by_key, ports_by_key


@attrs.define
class Sample:
    path: str
    port: Port
    entering: bool
    value: Tensor
    gradient: Tensor | None = None

    @property
    def placements(self) -> Placements:
        return self.port.src if self.entering else self.port.dst


# In execution order, by the boundary, the port, the side, and the number of the call.
Samples = dict[object, Sample]


class Probes:
    """`moved` hears which boundary is running, so that a crash has a place."""

    def __init__(self, model: nn.Module, sites: Mapping[str, Site], moved: Callable[[str], None]) -> None:
        self._samples: Samples = {}
        self._calls: Counter[object] = Counter()
        self._moved = moved
        self._open: list[str] = []
        boundaries = {model.get_submodule(path): site for path, site in reversed(list(sites.items()))}
        for module, site in boundaries.items():
            if site.entry.boundary:
                enter = functools.partial(self._enter, site)
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._leave, site))

    def take(self) -> Samples:
        samples, self._samples, self._calls = self._samples, {}, Counter()
        return samples

    def _enter(self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._open.append(site.path)
        self._moved(site.path)
        values, views = by_key(args, kwargs), dict[int, Tensor]()
        for key, port in ports_by_key(module, site.contract.inputs).items():
            if isinstance(tensor := values.get(key), Tensor):
                if tensor.requires_grad:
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
        self._open.pop()
        if self._open:
            self._moved(self._open[-1])

    def _keep(self, path: str, port: Port, entering: bool, tensor: Tensor) -> None:
        tensor = vars(tensor).get("local", tensor)  # loss parallelism hands on a stand-in for the head's shard
        self._calls[place := (path, port.name, entering)] += 1
        sample = Sample(path, port, entering, tensor.detach().to("cpu", copy=True))
        self._samples[place, self._calls[place]] = sample

        def keep_gradient(gradient: Tensor | None) -> None:
            if not entering:
                self._moved(path)
            sample.gradient = None if gradient is None else gradient.detach().to("cpu", copy=True)

        if tensor.requires_grad:
            tensor.register_hook(keep_gradient)
