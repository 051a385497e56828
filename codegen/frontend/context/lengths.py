"""Finds Python code in a layer that switches on at some length, such as a window. A shard's length would mislead it.

The layer runs without numbers, on the example's length and on a far greater one, and must do the same on both. What
cannot run that way shows nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from codegen.frontend.context.calls import INTERFACE
from codegen.frontend.context.layers import Fault, Layer, length_of
from codegen.frontend.tracing.graph import Call
from codegen.frontend.tracing.recording import Recording, Snapshot
from codegen.frontend.tracing.skeleton import copy_with
from codegen.plan import paths
from codegen.plan.context import SDPA
from codegen.runtime.parallel.context.interception import intercepted
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.wrapper import is_cache

_DOUBLINGS = 20
_META = torch.device("meta")

Step = tuple[Call, object]


def require_any_length(recording: Recording, layer: Layer) -> None:
    """Raises a Fault."""
    for call in {call.scenario: call for call in reversed(layer.long)}.values():
        short = _Run(recording, layer, call, 1, None)
        completes = short.completes()
        for doublings in range(_DOUBLINGS, 0, -1):  # a layer may have a limit
            if _Run(recording, layer, call, 2**doublings, short.steps).completes() or not completes:
                break


class _Run(TorchDispatchMode):
    """On `times` as many tokens as `call` had, and on the meta device."""

    def __init__(self, recording: Recording, layer: Layer, call: Call, times: int, expected: list[Step] | None) -> None:
        super().__init__()
        self._recording, self._layer, self._call, self._times, self._expected = recording, layer, call, times, expected
        self._snapshots, self._running = recording.snapshots(layer.path), [call]
        self._paused = False
        self.steps: list[Step] = []

    def completes(self) -> bool:
        model, layer = self._recording.model, self._layer
        module = model.get_submodule(layer.path)
        self._recording.scenarios[self._call.scenario].enter(model, module)
        args, kwargs, _ = self._lengthened(self._snapshots[self._call.index, "entered"])
        args = [None if is_cache(value) else value for value in args]
        kwargs = {name: None if is_cache(value) else value for name, value in kwargs.items()}
        inside = {call.path for call in self._call.walk() if paths.is_under(call.path, layer.path)} - {layer.path}
        with contextlib.ExitStack() as undo:
            for inner in module.modules():  # they may keep what they compute
                undo.enter_context(mock.patch.dict(vars(inner)))
                undo.enter_context(mock.patch.dict(inner._buffers))
            for path in inside:
                inner, calls = model.get_submodule(path), iter(layer.calls_of(path, [self._call]))
                vars(inner)["forward"] = functools.partial(self._forward, inner, inner.forward, calls)
            try:
                with self:
                    self._forward(module, module.forward, iter([self._call]), *args, **kwargs)
            except Fault:
                raise
            except Exception:
                return False
        return True

    def _forward(self, module: nn.Module, forward: Any, calls: Iterator[Call], /, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        self._running.append(call := next(calls, self._running[-1]))
        if call.path in layer.cuts or call.path in layer.routers:
            with mock.patch.object(self, "_paused", True):
                result = self._lengthened(self._snapshots[call.index, "returned"])
        elif taken := layer.attentions.get(call.path):
            with intercepted(module, None if taken.kind == INTERFACE else SDPA, self._attend):
                result = forward(*args, **kwargs)
        else:
            result = forward(*args, **kwargs)
        self._note("return")
        self._running.pop()
        return result

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        covers = query.shape[2] == key.shape[2] == length_of(self._call) * self._times
        self._note((covers, terms.scale, terms.causal, terms.softcap, terms.mask is None))
        return query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or self._paused):  # torch leaves out some views that would change nothing
            self._note((func, [item for item in tree_leaves((args, kwargs)) if isinstance(item, float)]))
        args, kwargs = tree_map(_on_meta, (args, kwargs or {}))
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            kwargs["device"] = _META
        return func(*args, **kwargs)

    def _note(self, step: object) -> None:
        at, expected = len(self.steps), self._expected or []
        self.steps.append((self._running[-1], step))
        if at < len(expected) and step != expected[at][1]:
            # Where one run entered a module and the other did not, their caller has decided.
            call = min(self._running[-1], expected[at][0], key=lambda each: len(each.path))
            raise Fault(call, "it runs other code on a longer sequence")

    def _lengthened(self, snapshot: Snapshot) -> Any:
        dims = {id(tensor): self._layer.dim_of(value) for value, tensor in snapshot.tensors if value}

        def longer(tensor: Tensor) -> Tensor:
            shape = [
                extent * (self._times if dim == dims.get(id(tensor)) else 1) for dim, extent in enumerate(tensor.shape)
            ]
            return torch.empty(shape, dtype=tensor.dtype, device=_META)

        return copy_with(snapshot.content, longer, self._recording.shared())


def _on_meta(item: Any) -> Any:
    if isinstance(item, Tensor) and not item.is_meta:
        return torch.empty(item.shape, dtype=item.dtype, device=_META)
    return _META if isinstance(item, torch.device) else item
