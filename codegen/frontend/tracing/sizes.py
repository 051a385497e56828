"""Who reads a module's integer attributes and its parameters' shapes. A shard would change what they see."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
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

    classes = {}
    for path, module in model.named_modules():
        if names := tuple(name for name, value in vars(module).items() if type(value) is int):
            vars(module)[_NOTE] = functools.partial(note_attribute, path)
            classes[module] = _watched_class(type(module), names)  # type: ignore[arg-type]
    with with_classes(classes), contextlib.ExitStack() as undo:
        for module in classes:
            undo.callback(vars(module).pop, _NOTE)
        for parameter in (parameter for parameter in model.parameters() if isinstance(parameter, Measured)):
            parameter.on_measure = functools.partial(note_shape, tracer.value(parameter).measured_by)
            undo.callback(setattr, parameter, "on_measure", None)
        yield


@contextlib.contextmanager
def with_classes(classes: Mapping[nn.Module, type]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, cls in classes.items():
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = cls
        yield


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
