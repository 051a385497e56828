"""What generated code imports. Stored folders depend on these names, so they only ever grow."""

import contextlib
import copy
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
            fields = getattr(result, "_fields", ())
            keys = [fields.index(name) if name in fields else at for at, name in enumerate(names)]
            values = dict(enumerate(result))
        elif has_fields(result):
            values = named_values(result)
            keys = _field_keys(values, names)
        elif result is None or isinstance(result, Tensor) or not names:
            keys, values = list(range(len(names))), {0: result}
        else:
            raise TypeError(f"cannot find {names[0]!r} in a {type(result).__name__}; return a tuple, dict or dataclass")
        if len(set(keys)) < len(keys):
            raise TypeError(f"two of the outputs {list(names)} are one field of the result; use the fields' names")
        super().__init__(values, dict(zip(names, keys, strict=True)))

    def pack(self) -> Any:
        result = self._result
        if isinstance(result, tuple | list):
            return rebuilt(result, list(self._values.values()))
        return with_fields(result, self._values) if has_fields(result) else self._values[0]


def _field_keys(values: Mapping[Any, Any], names: tuple[str, ...]) -> list[Any]:
    present = [key for key, value in values.items() if value is not None]
    keys = []
    for at, name in enumerate(names):
        if name in values or at >= len(present) or (at and present[at] in names):
            keys.append(name)
        elif at and any(other in values for other in names):
            # It may be an optional field that is absent, or another name for this one.
            raise TypeError(f"the result has no field {name!r}, and {present[at]!r} is in its place; declare both")
        else:
            keys.append(present[at])
    return keys


def has_fields(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(type(value), "__dataclass_fields__")


def named_values(result: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name, None) for field in dataclasses.fields(result)}
    return dict(result) if isinstance(result, Mapping) else {0: result}


def with_fields(original: Any, values: Mapping[Any, Any]) -> Any:
    """A copy with these values. No constructor runs, since it may take other arguments or compute again."""
    result, old = copy.copy(original), named_values(original)
    for key, value in values.items():
        if value is old[key]:
            continue
        if not isinstance(result, Mapping):
            object.__setattr__(result, key, value)
        elif value is None and dataclasses.is_dataclass(result):
            return dataclasses.replace(original, **values)  # only its constructor takes a key out of a ModelOutput
        else:
            result[key] = value  # type: ignore[index]
    return result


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
    owners = [_holder(*owner_of(module, name)) for name in names]
    earlier = [vars(owner).get(attribute) for owner, attribute in owners]
    try:
        for owner, attribute in owners:
            _show(owner, attribute, change(getattr(owner, attribute)))
        yield
    finally:
        for (owner, attribute), value in zip(owners, earlier, strict=True):
            _show(owner, attribute, value)


def _holder(owner: Any, attribute: str) -> tuple[Any, str]:
    """A wrapper, such as an adapter's, may only pass on the parameter of a layer inside it."""
    if attribute == "forward" or attribute in owner._parameters or not owner._modules:
        return owner, attribute
    wanted = getattr(owner, attribute)
    return ([inner for inner in owner.modules() if inner._parameters.get(attribute) is wanted] or [owner])[0], attribute


def _show(owner: Any, attribute: str, value: Any) -> None:
    def change() -> None:
        vars(owner).pop(attribute, None)
        if value is not None:
            vars(owner)[attribute] = value

    if torch.compiler.is_compiling():
        # The compiler forbids side effects under activation checkpointing, and cannot see that this one is undone.
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(change)
    else:
        change()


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
