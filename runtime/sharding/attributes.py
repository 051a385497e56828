"""The plain attributes that change with the shards: head counts, widths, the padding row."""

import copy
from typing import Any

from torch import nn

from codegen.plan.records import Entry
from codegen.runtime.sharding.modules import owner_of


class LocalView:
    """An object that others share, such as a config, with a few values that are this module's own."""

    def __init__(self, shared: object) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        if name == "_shared":  # while being copied
            raise AttributeError(name)
        return getattr(self._shared, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalView":
        view = LocalView(None)
        vars(view).update(copy.deepcopy(vars(self), memo))
        return view


def local_values(module: nn.Module, entry: Entry, rank: int, ranks: int) -> dict[str, Any]:
    """Raises AttributeError or ValueError where the module does not fit the entry."""
    values: dict[str, Any] = {}
    for name in entry.tp_divide_attrs:
        full = getattr(*owner_of(module, name))
        if type(full) is not int or full % ranks:
            raise ValueError(f"tp_divide_attrs: {name} is {full!r}, which {ranks} ranks cannot divide")
        values[name] = full // ranks
    for name, by_rank in entry.tp_local_attrs.items():
        full = getattr(*owner_of(module, name))
        values[name] = type(full)(by_rank[rank]) if isinstance(full, tuple | list) else by_rank[rank]
    for name in values:
        owner, attribute = owner_of(module, name)
        computed = getattr(type(owner), attribute, None)
        if isinstance(owner, nn.Module) and isinstance(computed, property) and computed.fset is None:
            raise ValueError(f"{name} is a property that cannot be set")
    return values


def set_local(module: nn.Module, name: str, value: Any) -> tuple[Any, str, Any]:
    """Returns the owner, the attribute and its earlier value."""
    owner: Any = module
    *steps, attribute = name.split(".")
    for step in steps:
        inner = getattr(owner, step)
        if not isinstance(inner, nn.Module | LocalView):
            inner = vars(owner)[step] = LocalView(inner)
        owner = inner
    earlier = getattr(owner, attribute)
    setattr(owner, attribute, value)
    return owner, attribute, earlier
