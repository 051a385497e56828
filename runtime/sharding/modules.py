"""Finding things in a tree of modules, and showing a forward other values for them."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths

_ABSENT = object()


def owner_of(module: nn.Module, name: str) -> tuple[Any, str]:
    *steps, attribute = name.split(".")
    return functools.reduce(getattr, steps, module), attribute


@contextlib.contextmanager
def overridden(values: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Inside, each owner's attribute has this value. Registered parameters stay as they are."""
    # torch 2.11's compiler cannot change `vars`. It can set what exists, and only the net change ever takes place.
    traced = [torch.compiler.is_compiling() and name != "forward" and hasattr(owner, name) for owner, name, _ in values]
    earlier = [
        (owner, name, getattr(owner, name) if sets else vars(owner).get(name, _ABSENT))
        for (owner, name, _), sets in zip(values, traced, strict=True)
    ]
    try:
        for each, sets in zip(values, traced, strict=True):
            _show(*each, sets)
        yield
    finally:
        for each, sets in zip(earlier, traced, strict=True):
            _show(*each, sets)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def log_level(name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(name)
    earlier = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(earlier)


def shadowed(
    module: nn.Module, names: tuple[str, ...], change: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    owners = [_holder(*owner_of(module, name)) for name in names]
    return overridden([(owner, attribute, change(getattr(owner, attribute))) for owner, attribute in owners])


def _holder(owner: Any, attribute: str) -> tuple[Any, str]:
    """A wrapper, such as an adapter's, may only pass on the parameter of a layer inside it."""
    if attribute == "forward" or attribute in owner._parameters or not owner._modules:
        return owner, attribute
    wanted = getattr(owner, attribute)
    return ([inner for inner in owner.modules() if inner._parameters.get(attribute) is wanted] or [owner])[0], attribute


def _show(owner: Any, attribute: str, value: Any, sets: bool) -> None:
    def change() -> None:
        if not sets:
            vars(owner).pop(attribute, None)
            if value is not _ABSENT:
                vars(owner)[attribute] = value
        elif attribute in getattr(owner, "_parameters", ()):
            owner._parameters[attribute] = value
        else:
            setattr(owner, attribute, value)

    if torch.compiler.is_compiling():
        # The compiler forbids side effects under activation checkpointing, and cannot see that this one is undone.
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(change)
    else:
        change()


_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def named_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Every parameter and buffer under each of its names, with its owner and its attribute."""
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield paths.join(path, attribute), module, attribute, tensor


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP, torch.compile and activation checkpointing."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def original_name(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in _WRAPPED)


def is_transformer(module: nn.Module) -> bool:
    return hasattr(module, "main_input_name") and hasattr(module, "config")


def is_diffusers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))


def requested(module: Any, flag: str, value: object) -> bool:
    """Whether the caller, or else the model's config, asks for an optional output."""
    return bool(getattr(getattr(module, "config", None), flag, False) if value is None else value)


def output_dim(layer: nn.Module) -> int:
    """The dimension of a layer's weight that its result has. GPT-2's Conv1D stores a linear layer transposed."""
    return int(isinstance(layer, nn.Embedding) or hasattr(layer, "nf") or getattr(layer, "transposed", False) is True)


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


def generates(module: nn.Module) -> bool:
    """Whether it has transformers' `generate`."""
    return isinstance(module, getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ()))


@functools.cache
def beneath(theirs: type, ours: type) -> type:
    """A class for an object of `theirs`. A user's subclass keeps its overrides, and reaches ours through `super()`."""
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else type(theirs.__name__, (theirs, ours), {})
