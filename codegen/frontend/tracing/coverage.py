"""Which branches of the model's own code the scenarios take, and which tensors the variables hold there."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from types import FunctionType

from torch import nn

from codegen.frontend.tracing.graph import Value
from codegen.frontend.tracing.tracer import Tracer, passed
from codegen.runtime.install.branches import branches_of, functions_of, with_probes
from codegen.runtime.sharding.modules import setting

_running: ContextVar[tuple["Coverage", Tracer] | None] = ContextVar("coverage", default=None)


class Coverage:
    """Of a library's modules only those at `library_paths` are watched: the scenarios know the others' switches."""

    def __init__(self, model: nn.Module, library_paths: Collection[str]) -> None:
        self.functions: dict[str, dict[str, FunctionType]] = {}
        known: dict[object, dict[str, FunctionType]] = {}
        for path, module in model.named_modules():
            helpers = (getattr(item, "__code__", type(item)) for item in vars(module).values() if callable(item))
            if (key := (type(module), path in library_paths, *helpers)) not in known:
                known[key] = functions_of(module, path in library_paths)
            self.functions[path] = known[key]
        distinct = {function for found in known.values() for function in found.values()}
        self.branches = {function: branches_of(function) for function in distinct}
        # By module, function and branch.
        self.taken: dict[tuple[str, str], dict[int, set[tuple[str, Value]]]] = {}

    @contextlib.contextmanager
    def watching(self, tracer: Tracer) -> Iterator[None]:
        self.taken = {}
        with contextlib.ExitStack() as undo, setting(_running, (self, tracer)):
            for function, branches in self.branches.items():
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = with_probes(function, range(len(branches)), _covered)
            yield


def _covered(function: str, number: int) -> None:
    if running := _running.get():
        coverage, tracer = running
        variables = coverage.taken.setdefault((tracer.current.path, function), {}).setdefault(number, set())
        for name, item in sys._getframe(1).f_locals.items():
            variables.update((name, value) for tensor in passed([item], {}) if (value := tracer.known(tensor)))
