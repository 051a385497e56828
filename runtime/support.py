"""What generated code imports. Stored folders depend on these names, so they only ever grow."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pkgutil import resolve_name as load_target
from typing import Any

import torch
from torch import Tensor, nn

__all__ = [
    "Arguments",
    "Outputs",
    "add_bias",
    "default_of",
    "given",
    "load_target",
    "model_class",
    "requested",
    "without_bias",
    "wrapped",
]

live_classes: ContextVar[Mapping[str, type]] = ContextVar("live_classes")


class _Slots:
    """Some of a container's values by name. `rest` is all the others, and can be assigned."""

    def __init__(self, values: dict[Any, Any], keys: Mapping[str, Any]) -> None:
        self._values, self._keys = values, keys

    def __getitem__(self, name: str) -> Any:
        return self._values.get(self._keys[name])

    def __setitem__(self, name: str, value: Any) -> None:
        if self._keys[name] in self._values:
            self._values[self._keys[name]] = value

    @property
    def rest(self) -> dict[Any, Any]:
        return {key: value for key, value in self._values.items() if key not in self._keys.values()}

    @rest.setter
    def rest(self, values: Mapping[Any, Any]) -> None:
        self._values.update(values)


class Arguments(_Slots):
    """Declared inputs that arrive in `*args` or `**kwargs`: by keyword, or else by position.

    A name of digits is that position, and a single name is the first.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *names: str) -> None:
        keys: dict[str, Any] = {}
        for name in names:
            if name.isdecimal():
                keys[name] = int(name)
            elif name in kwargs or not args:
                keys[name] = name
            elif len(names) == 1:
                keys[name] = 0
            else:
                raise TypeError(f"cannot tell which positional argument is {name!r}; pass it by keyword")
        super().__init__({**dict(enumerate(args)), **kwargs}, keys)

    @property
    def args(self) -> list[Any]:
        return [value for key, value in self._values.items() if isinstance(key, int)]

    @property
    def kwargs(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if isinstance(key, str)}


class Outputs(_Slots):
    """A forward's result by output name: a field of that name, or else the value at that position."""

    def __init__(self, result: Any, *names: str) -> None:
        self._result = result
        if isinstance(result, tuple | list):
            self._values = dict(enumerate(result))
            fields = getattr(result, "_fields", ())
            self._keys = {name: fields.index(name) if name in fields else at for at, name in enumerate(names)}
            return
        values = named_values(result)
        present = [key for key, value in values.items() if value is not None] + [None] * len(names)
        super().__init__(values, {name: name if name in values else present[at] for at, name in enumerate(names)})

    def pack(self) -> Any:
        result = self._result
        if isinstance(result, tuple | list):
            return rebuilt(result, list(self._values.values()))
        if dataclasses.is_dataclass(result) and not isinstance(result, type):
            return dataclasses.replace(result, **self._values)
        return type(result)(self._values) if isinstance(result, dict) else self._values[0]


def named_values(result: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result) if field.init}
    return dict(result) if isinstance(result, dict) else {0: result}


def rebuilt(sequence: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def given(**arguments: Any) -> dict[str, Any]:
    """Leave out what is None, so that a decorator which renames a keyword does not find it twice."""
    return {name: value for name, value in arguments.items() if value is not None}


def default_of(cls: Any, name: str) -> Any:
    return inspect.signature(cls.forward).parameters[name].default


def model_class(qualname: str) -> type:
    """A class that no import reaches, taken from the model that is being installed."""
    return live_classes.get()[qualname]


def requested(module: Any, flag: str, value: object) -> bool:
    """Whether the caller, or else the model's config, asks for an optional output."""
    return bool(getattr(getattr(module, "config", None), flag, False) if value is None else value)


def owner_of(module: nn.Module, name: str) -> tuple[Any, str]:
    *steps, attribute = name.split(".")
    return functools.reduce(getattr, steps, module), attribute


@contextlib.contextmanager
def shadowed(module: nn.Module, names: tuple[str, ...], change: Callable[[Any], Any]) -> Iterator[None]:
    """Show the forward other values for these attributes. Registered parameters stay as they are."""
    owners = [owner_of(module, name) for name in names]
    earlier = [vars(owner).get(attribute) for owner, attribute in owners]
    try:
        for owner, attribute in owners:
            vars(owner)[attribute] = change(getattr(owner, attribute))
        yield
    finally:
        for (owner, attribute), value in zip(owners, earlier, strict=True):
            vars(owner).pop(attribute, None)
            if value is not None:
                vars(owner)[attribute] = value


def without_bias(module: nn.Module, *names: str) -> contextlib.AbstractContextManager[None]:
    return shadowed(module, names, torch.zeros_like)


def add_bias(output: Tensor, module: nn.Module, name: str) -> Tensor:
    bias: Tensor = getattr(*owner_of(module, name))
    return output + bias.to(output.dtype)


def wrapped(
    module: nn.Module, target: str, wrapper: Callable[..., Any], /, **keywords: Any
) -> contextlib.AbstractContextManager[None]:
    """Send the calls of a submodule through `wrapper(submodule, its forward, ...)`."""
    inner = module.get_submodule(target)
    return shadowed(inner, ("forward",), lambda forward: functools.partial(wrapper, inner, forward, **keywords))
