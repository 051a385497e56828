"""A call's arguments and results under the names that a plan gives them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from codegen.plan.contracts import Port
from codegen.runtime.collectives.containers import has_fields, items_of, with_items

Values = dict[Any, Any]  # a call's arguments, by position or keyword


def by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
    return {**dict(enumerate(args)), **kwargs}


def call_with(function: Callable[..., Any], values: Values) -> Any:
    args = [value for key, value in values.items() if isinstance(key, int)]
    return function(*args, **{key: value for key, value in values.items() if isinstance(key, str)})


def ports_by_key(module: nn.Module, inputs: Sequence[Port]) -> dict[int | str, Port]:
    """The declared input that each position and each keyword of a call is, in the order of the signature."""
    parameters = inspect.signature(module.forward).parameters
    by_position = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    found: dict[int | str, Port] = {}
    for port in inputs:
        name = port.name
        if name.isdecimal():
            variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
            position = int(name) + len(by_position) * variadic
            found[position] = port
            name = by_position[position] if position < len(by_position) else name
        elif name not in parameters and len(inputs) == 1:
            found[0] = port
            first = next(iter(parameters.values()), None)
            name = first.name if first and first.kind not in (first.VAR_POSITIONAL, first.VAR_KEYWORD) else name
        found[name] = port
    return {key: found[name] for at, name in enumerate(by_position) if name in found for key in (at, name)} | found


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
        super().__init__(by_key(args, kwargs), keys)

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
            values = items_of(result) or {}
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
        return self._values[0] if items_of(result) is None else with_items(result, self._values)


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


def given(**arguments: Any) -> dict[str, Any]:
    """Leave out what is None, so that a decorator which renames a keyword does not find it twice."""
    return {name: value for name, value in arguments.items() if value is not None}


def default_of(cls: Any, name: str) -> Any:
    return inspect.signature(cls.forward).parameters[name].default
