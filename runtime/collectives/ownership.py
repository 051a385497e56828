"""A boundary's own code works on the shards, so its tensors are unguarded for as long as it runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from codegen.runtime.collectives.gradient_sums import ParameterSum, is_summed
from codegen.runtime.collectives.guarded_tensors import REACHED, UNGUARDED, Guarded, guard, unguard
from codegen.runtime.sharding.installation import InstalledModule, after_forward, before_forward, installed, record_of
from codegen.runtime.sharding.modules import overridden

# For each boundary that is running, outermost first: its record, and the tensors that it has unguarded.
_running: list[tuple[InstalledModule, list[Any]]] = []


def guard_tensors(module: nn.Module) -> None:
    """Guard a module's own parameters and buffers, which may have been replaced."""
    if record := installed(module):
        for hook in record.hooks:
            if isinstance(hook, ParameterSum):
                hook.attach()
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and (attribute in record.specs or is_summed(tensor)):
                vars(guard(tensor, record.specs.get(attribute))).setdefault(REACHED, False)


@contextlib.contextmanager
def replacing_tensors(module: nn.Module) -> Iterator[None]:
    """For code that moves or casts a module's own tensors."""
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        unguard(tensor)
    try:
        yield
    finally:
        guard_tensors(module)


def own(record: InstalledModule, owners: list[nn.Module]) -> None:
    """While this module runs, the tensors of the `owners` are the shards that they are."""
    if owners and not record.owned and not record.generated_class:
        before_forward(record.module, _before)
        after_forward(record.module, _after, prepend=True, always_call=True)
    record.owned += [owner for owner in owners if owner not in record.owned]


def owning(generated: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """A generated forward, around which a user's hooks still see guarded tensors. `plain` is the class's own."""

    def with_attributes(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        record = module._installed
        with overridden(record.local_attributes * record.is_wrapped + record.inner_attributes):
            return generated(module, *args, **kwargs)

    @functools.wraps(generated)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        record: Any = module._installed
        run = with_attributes if record.inner_attributes or record.is_wrapped else generated
        if is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return run(module, *args, **kwargs)
        if record.replicated_because and not record.is_wrapped:
            return plain(module, *args, **kwargs)
        _enter(record)
        try:
            return run(module, *args, **kwargs)
        finally:
            _leave()

    return forward


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """While another simulated rank runs. Where a rank is in its model is state of the whole process."""
    boundaries, stage = _running[:], (Guarded.is_in_stage, Guarded.between_layers)
    _running[:], Guarded.is_in_stage, Guarded.between_layers = [], False, None
    try:
        yield
    finally:
        _running[:], (Guarded.is_in_stage, Guarded.between_layers) = boundaries, stage


def leave_all() -> None:
    """An interrupt skips the hooks."""
    while _running:
        _leave()


def _before(module: nn.Module, _: object) -> None:
    if not is_compiling():
        _enter(record_of(module))


def _after(module: nn.Module, *_: object) -> None:
    if not is_compiling() and _running and _running[-1][0].module is module:
        _leave()


def _enter(record: InstalledModule) -> None:
    opened = []
    for owner in record.owned:
        for tensor in (*owner._parameters.values(), *owner._buffers.values()):
            if cls := UNGUARDED.get(guarded := type(tensor)):
                opened.append((tensor, guarded))
                tensor.__class__ = cls
    _running.append((record, opened))


def _leave() -> None:
    record, opened = _running.pop()
    for tensor, guarded in opened:
        tensor.__class__ = guarded
    for owner in () if opened or _running else record.owned:  # FSDP has put its gathered parameters there
        guard_tensors(owner)
