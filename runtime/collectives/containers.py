"""The one walk over nested values. Tuples, lists, mappings and dataclasses are entered; other objects are not."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def has_fields(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(type(value), "__dataclass_fields__")


def items_of(value: Any) -> dict[Any, Any] | None:
    """A container's values by position, key or field. None for anything else, such as a cache."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if value is None or isinstance(value, Tensor) or not has_fields(value):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: _field(value, field.name) for field in dataclasses.fields(value)}
    return dict(value)


def _field(value: Any, name: str) -> Any:
    """A field may be unset, or refuse to be read, as one of a transformers config does if it varies by layer."""
    try:
        return getattr(value, name)
    except Exception:
        return None


def with_items(container: Any, items: Mapping[Any, Any]) -> Any:
    """A copy with these values. No constructor runs, since it may take other arguments or compute again."""
    old = items_of(container) or {}
    if isinstance(container, tuple | list):
        return getattr(container, "_make", type(container))(list({**old, **items}.values()))
    result = copy.copy(container)
    for key, value in items.items():
        if value is old[key]:
            continue
        if not isinstance(result, Mapping):
            object.__setattr__(result, key, value)
        elif value is None and dataclasses.is_dataclass(result):
            return dataclasses.replace(container, **items)  # only its constructor takes a key out of a ModelOutput
        else:
            result[key] = value  # type: ignore[index]
    return result


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A container in which nothing changes is returned itself, as its owner may still fill it."""
    if isinstance(value, Tensor):
        return change(value)
    if not (old := items_of(value)):
        return value
    new = {key: map_tensors(change, item) for key, item in old.items()}
    changed = {key: item for key, item in new.items() if item is not old[key]}
    return with_items(value, changed) if changed else value


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Everything that is no container, under a name such as `output.hidden_states[2]`."""
    if (items := items_of(value)) is None:
        yield name, value
    for key, item in (items or {}).items():
        yield from named_leaves(item, f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}")


def tensors_in(value: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in named_leaves(value, name) if isinstance(leaf, Tensor))
