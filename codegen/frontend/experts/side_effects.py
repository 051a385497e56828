"""Measures what a block's code can write to besides its tensors: globals, closures, classes and other objects."""

import contextlib
import logging
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.runtime.install.branches import functions_of

State = dict[str, float]

_DEPTH, _MOST_ITEMS = 4, 256
_MODULE_FIELDS = frozenset(vars(nn.Module()))


def outside_state(block: nn.Module, experts: str) -> State:
    """The numbers that the code around the experts can reach, and the sizes of the containers, by their places."""
    modules = ((path, module) for path, module in block.named_modules() if not paths.is_under(path, experts))
    return {place: number for path, module in modules for place, number in _state_of(path, module).items()}


def written_otherwise(once: tuple[State, State], twice: tuple[State, State]) -> str | None:
    """Takes the states before and after two runs. A place must get the same value in both, or change by as much."""

    def differs(place: str) -> bool:
        (start, end), (other_start, other_end) = ([state.get(place, 0) for state in run] for run in (once, twice))
        return end != other_end and not math.isclose(end - start, other_end - other_start, rel_tol=1e-3)

    return next(filter(differs, twice[1]), None)


def _state_of(path: str, module: nn.Module) -> State:
    found: State = {}
    functions = functions_of(module, libraries=True)
    names = {name for function in functions.values() for name in function.__code__.co_names}

    def visit(place: str, item: Any, depth: int) -> None:
        if isinstance(item, int | float):
            found[place] = item
        elif isinstance(item, Tensor):
            found[place] = 0 if item.is_meta or item.numel() > 2**16 else float(item.sum().real.nan_to_num())
        elif depth and not isinstance(item, str | bytes | logging.Logger) and item is not torch:
            if isinstance(item, Mapping) or hasattr(item, "append") or isinstance(item, set):
                with contextlib.suppress(TypeError):
                    found[f"len({place})"] = len(item)
            for key, inner in _parts(item, names).items():
                visit(f"{place}.{key}", inner, depth - 1)

    for name, function in functions.items():
        for key in names.intersection(function.__globals__):
            visit(key, function.__globals__[key], _DEPTH)
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                visit(f"{name}.{key}", cell.cell_contents, _DEPTH)
    visit(paths.join("self", path), module, _DEPTH)
    visit(type(module).__name__, type(module), _DEPTH)
    return found


def _parts(item: Any, names: set[str]) -> Mapping[Any, Any]:
    """Of a class or a Python module, only what the code names. A list that grows shows in its length."""
    if isinstance(item, dict | list | tuple):
        items = item if isinstance(item, dict) else dict(enumerate(item))
        return items if len(items) <= _MOST_ITEMS else {}
    own = getattr(item, "__dict__", {})
    if isinstance(item, type | ModuleType):
        return {name: own[name] for name in names.intersection(own)}
    return {name: value for name, value in own.items() if name not in _MODULE_FIELDS}
