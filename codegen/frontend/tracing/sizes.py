"""Who reads a module's whole-number attributes and its parameters' shapes. A shard would change what they see."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from codegen.frontend.tracing.skeleton import Measured
from codegen.frontend.tracing.tracer import Tracer
from codegen.plan import paths

_NOTE = "_note_a_read"


@contextlib.contextmanager
def watching_sizes(model: nn.Module, tracer: Tracer) -> Iterator[None]:
    def note_attribute(path: str, name: str) -> None:
        if tracer.place not in (None, path):
            tracer.graph.readers[paths.join(path, name)].add(tracer.place or "")

    def note_shape(readers: set[str]) -> None:
        if tracer.place is not None:
            readers.add(tracer.place)

    classes = {module: type(module) for module in model.modules()}
    measured = [parameter for parameter in model.parameters() if isinstance(parameter, Measured)]
    try:
        for path, module in model.named_modules():
            if names := tuple(name for name, value in vars(module).items() if type(value) is int):
                vars(module)[_NOTE] = functools.partial(note_attribute, path)
                module.__class__ = _watched_class(type(module), names)  # type: ignore[arg-type]
        for parameter in measured:
            parameter.on_measure = functools.partial(note_shape, tracer.value(parameter).measured_by)
        yield
    finally:
        for module, cls in classes.items():
            module.__class__ = cls
            vars(module).pop(_NOTE, None)
        for parameter in measured:
            parameter.on_measure = None


def disguised_subclass(cls: type, members: dict[str, Any]) -> type:
    """transformers looks classes up by their printed name."""
    return type(cls.__name__, (cls,), {**members, "__module__": cls.__module__, "__qualname__": cls.__qualname__})


@functools.cache
def _watched_class(cls: type, names: tuple[str, ...]) -> type:
    def watched(name: str) -> property:
        def read(module: nn.Module) -> Any:
            vars(module)[_NOTE](name)
            return vars(module)[name]

        return property(read, lambda module, value: vars(module).update({name: value}))

    return disguised_subclass(cls, {name: watched(name) for name in names})
