"""Finds Python code in a layer that switches on at some length, such as a window. A shard's length would mislead it.

The layer runs without numbers, on the example's length and on a far greater one, and must do the same on both. What
cannot run that way shows nothing.
"""

import contextlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codegen.frontend.context.layers import Fault, Layer
from codegen.frontend.tracing.graph import Call, Value
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.rerun import Rerun
from codegen.harness.meta import META, on_meta
from codegen.plan import paths
from codegen.runtime.parallel.context.interception import intercepted
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.wrapper import is_cache

_DOUBLINGS = 20

Event = tuple[Call, object]


def require_any_length(recording: Recording, layer: Layer) -> None:
    """Raises a Fault."""
    for call in layer.samples:
        short = _Run(recording, layer, call, 1, None)
        completes = short.completes()
        for doublings in range(_DOUBLINGS, 0, -1):  # a layer may have a limit
            if _Run(recording, layer, call, 2**doublings, short.events).completes() or not completes:
                break


class _Run(TorchDispatchMode):
    """On `times` as many tokens as `call` had, and on the meta device."""

    def __init__(
        self, recording: Recording, layer: Layer, call: Call, times: int, expected: list[Event] | None
    ) -> None:
        super().__init__()
        self._layer, self._call, self._times, self._expected = layer, call, times, expected
        self._rerun = Rerun(recording, call, self._lengthened)
        self._paused = False
        self.events: list[Event] = []

    def completes(self) -> bool:
        module, path = self._rerun.module, self._layer.path
        inside = {call.path for call in self._call.walk() if paths.is_under(call.path, path)} - {path}
        with contextlib.ExitStack() as undo:
            for inner in module.modules():  # they may keep what they compute
                undo.enter_context(mock.patch.dict(vars(inner)))
                undo.enter_context(mock.patch.dict(inner._buffers))
            args, kwargs = undo.enter_context(self._rerun.entered(dict.fromkeys(inside, self._forward)))
            args = [None if is_cache(value) else value for value in args]
            kwargs = {name: None if is_cache(value) else value for name, value in kwargs.items()}
            try:
                with self:
                    self._forward(self._call, module.forward, args, kwargs)
            except Fault:
                raise
            except Exception:
                return False
        return True

    def _forward(self, call: Call, forward: Any, args: Any, kwargs: Any) -> Any:
        if call.path in self._layer.gathered or call.path in self._layer.routers:
            with mock.patch.object(self, "_paused", True):
                result = self._rerun.restored(call.index, "returned")
        elif taken := self._layer.attentions.get(call.path):
            with intercepted(self._rerun.module_of(call), taken.calls, self._attend):
                result = forward(*args, **kwargs)
        else:
            result = forward(*args, **kwargs)
        self._note("return")
        return result

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        covers = query.shape[2] == key.shape[2] == self._layer.length(self._call) * self._times
        self._note((covers, terms.scale, terms.causal, terms.softcap, terms.mask is None))
        return query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or self._paused):  # torch leaves out some views that would change nothing
            self._note((func, [item for item in tree_leaves((args, kwargs)) if isinstance(item, float)]))
        args, kwargs = on_meta((args, kwargs or {}))
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            kwargs["device"] = META
        return func(*args, **kwargs)

    def _note(self, event: object) -> None:
        at, expected = len(self.events), self._expected or []
        self.events.append((self._rerun.running[-1], event))
        if at < len(expected) and event != expected[at][1]:
            # Where one run entered a module and the other did not, their caller has decided.
            call = min(self._rerun.running[-1], expected[at][0], key=lambda each: len(each.path))
            raise Fault(call, "it runs other code on a longer sequence")

    def _lengthened(self, value: Value | None, tensor: Tensor) -> Tensor:
        tokens = self._layer.dim_of(value)
        shape = [extent * (self._times if dim == tokens else 1) for dim, extent in enumerate(tensor.shape)]
        return torch.empty(shape, dtype=tensor.dtype, device=META)
