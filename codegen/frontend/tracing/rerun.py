"""Runs one recorded call of a module again, on other tensors and with some of its inner modules taken over."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from codegen.frontend.tracing.graph import Call, Value, calls_of
from codegen.frontend.tracing.recording import Recording, recorded_value
from codegen.frontend.tracing.skeleton import copy_with

# Takes the recorded call, the module's own forward, and the arguments and keywords.
Handler = Callable[[Call, Any, Any, Any], Any]


class Rerun:
    """`change` gives what stands for a recorded tensor in this run, such as one rank's shard of it."""

    def __init__(self, recording: Recording, call: Call, change: Callable[[Value | None, Tensor], Tensor]) -> None:
        self.recording, self.call, self.change = recording, call, change
        self.snapshots = recording.snapshots(call.path)
        self.module, self.running = self.module_of(call), [call]

    def module_of(self, call: Call) -> nn.Module:
        return self.recording.model.get_submodule(call.path)

    def restored(self, index: int, moment: str) -> Any:
        snapshot = self.snapshots[index, moment]
        return copy_with(snapshot, lambda it: self.change(recorded_value(it), it), self.recording.shared())

    @contextlib.contextmanager
    def entered(self, handlers: Mapping[str, Handler]) -> Iterator[tuple[Any, Any]]:
        """Gives the call's arguments and keywords, with the module in the state that it was in then."""
        model = self.recording.model
        args, kwargs, state = self.restored(self.call.index, "entered")
        for (name, attribute), tensor in state.items():
            vars(self.module.get_submodule(name))[attribute] = tensor
        with self.recording.scenarios[self.call.scenario].enter(model, self.module), contextlib.ExitStack() as undo:
            for path, handler in handlers.items():
                inner, calls = model.get_submodule(path), iter(calls_of(path, [self.call]))
                vars(inner)["forward"] = functools.partial(self._handle, handler, inner.forward, calls)
                undo.callback(vars(inner).pop, "forward")
            yield args, kwargs

    def _handle(self, handler: Handler, forward: Any, calls: Iterator[Call], /, *args: Any, **kwargs: Any) -> Any:
        """A call that the recording lacks counts as a part of its caller's."""
        self.running.append(call := next(calls, self.running[-1]))
        result = handler(call, forward, args, kwargs)
        self.running.pop()
        return result
