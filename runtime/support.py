"""What generated code imports. Stored folders depend on these names, so they only ever grow."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pkgutil import resolve_name as load_target
from typing import Any

import torch
from torch import Tensor, nn

from codegen.runtime.collectives.ports import Arguments, Outputs
from codegen.runtime.sharding.modules import owner_of, requested, shadowed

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


def given(**arguments: Any) -> dict[str, Any]:
    """Leave out what is None, so that a decorator which renames a keyword does not find it twice."""
    return {name: value for name, value in arguments.items() if value is not None}


def default_of(cls: Any, name: str) -> Any:
    return inspect.signature(cls.forward).parameters[name].default


def model_class(qualname: str) -> type:
    """A class that no import reaches, taken from the model that is being installed."""
    return live_classes.get()[qualname]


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
