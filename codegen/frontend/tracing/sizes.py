"""Who reads a module's integer attributes and its parameters' shapes. A shard would change what they see."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from codegen.frontend.tracing.skeleton import Measured
from codegen.frontend.tracing.tracer import Tracer
from codegen.plan import paths

_ANSWER = "_answer_a_read"


@contextlib.contextmanager
def watching_sizes(model: nn.Module, tracer: Tracer) -> Iterator[None]:
    def note_attribute(name: str, value: Any) -> Any:
        if type(value) is int and tracer.place not in (None, name.rpartition(".")[0]):
            tracer.graph.readers[name].add(tracer.place or "")
        return value

    def note_shape(readers: set[str]) -> None:
        if tracer.place is not None:
            readers.add(tracer.place)

    with_integers = {path: module for path, module in model.named_modules() if int in map(type, vars(module).values())}
    with answering_reads(with_integers, note_attribute), contextlib.ExitStack() as undo:
        for parameter in (parameter for parameter in model.parameters() if isinstance(parameter, Measured)):
            parameter.on_measure = functools.partial(note_shape, tracer.value(parameter).measured_by)
            undo.callback(setattr, parameter, "on_measure", None)
        yield


@contextlib.contextmanager
def answering_reads(modules: Mapping[str, nn.Module], answer: Callable[[str, Any], Any]) -> Iterator[None]:
    """Whoever reads a public attribute of these modules gets `answer(its path, its value)`."""
    with contextlib.ExitStack() as undo:
        for path, module in modules.items():
            vars(module)[_ANSWER] = lambda name, value, path=path: answer(paths.join(path, name), value)
            undo.callback(vars(module).pop, _ANSWER)
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = _answering_class(type(module))  # type: ignore[arg-type]
        yield


@functools.cache
def _answering_class(cls: type) -> type:
    def read(module: nn.Module, name: str) -> Any:
        found = cls.__getattribute__(module, name)  # type: ignore[call-arg,arg-type]
        return vars(module)[_ANSWER](name, found) if not name.startswith("_") and name in vars(module) else found

    # transformers looks classes up by their printed name.
    disguise = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), {"__getattribute__": read, **disguise})
