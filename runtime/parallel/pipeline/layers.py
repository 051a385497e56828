"""Which modules run on one stage, and what must hold around such a module while it runs there."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from codegen.runtime.collectives.gradient_sums import is_summed
from codegen.runtime.collectives.guarded_tensors import UNGUARDED
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.installation import Installation, InstalledModule, installed
from codegen.runtime.sharding.modules import unwrapped

# The hooks of these modules belong to the layer. All others are the script's, and every rank runs them.
_OWN_HOOKS = ("codegen.", "torch.")
_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def staged_record(module: nn.Module) -> InstalledModule | None:
    """Also for a wrapper around such a module, as of an adapter, of torch.compile or of activation checkpointing."""
    if (record := installed(module)) and record.stages:
        return record
    inner = module._modules.get("base_layer") or module._modules.get("original_module")
    inner = unwrapped(module) if inner is None else inner
    return None if inner is module else staged_record(inner)


def outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
    if staged_record(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_layers(child)


def modules_in(module: nn.Module) -> list[nn.Module]:
    """Unlike `modules()`, it builds no names, since each replay lists each layer."""
    found = [module]
    for each in found:
        found += [child for child in each._modules.values() if child is not None]
    return list(dict.fromkeys(found))


class ScriptHook(NamedTuple):
    table: dict[int, Any]
    key: int
    hook: Callable[..., Any]
    is_before: bool


def script_hooks(modules: list[nn.Module]) -> list[ScriptHook]:
    """On these modules, and on all modules. Their order is the same on all ranks."""
    tables = [(vars(nn.modules.module)[f"_global{kind}"], kind) for kind in _TABLES]
    tables += [(table, kind) for module in modules for kind in _TABLES if (table := vars(module)[kind])]
    return [
        ScriptHook(table, key, hook, kind == _TABLES[0])
        for table, kind in tables
        for key, hook in table.items()
        if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_OWN_HOOKS)
    ]


@contextlib.contextmanager
def hooks_through(hooks: list[ScriptHook], call: Callable[..., Any]) -> Iterator[None]:
    """Inside, `call(its number, ...)` takes the place of each hook."""
    for number, each in enumerate(hooks):
        each.table[each.key] = functools.partial(call, number)
    try:
        yield
    finally:
        for each in hooks:
            if each.key in each.table:  # a hook may remove itself
                each.table[each.key] = each.hook


class Unguarded:
    """The tensors of a layer that only pp shards. On their stage they are whole, so it pays nothing for the guards."""

    def __init__(self, modules: list[nn.Module]) -> None:
        held = (
            each for module in modules for table in (module._parameters, module._buffers) for each in table.values()
        )
        guarded: dict[int, Any] = {id(each): each for each in held if type(each) in UNGUARDED}
        self._classes: list[tuple[Tensor, Any]] = [
            (each, type(each))
            for each in guarded.values()
            if each._shard_spec and each._shard_spec.within_stage is None and not is_summed(each)
        ]

    def switch(self, is_unguarded: bool) -> None:
        for tensor, guarded in self._classes:
            tensor.__class__ = UNGUARDED[guarded] if is_unguarded else guarded


def share_scalar_buffers(module: nn.Module, installation: Installation) -> None:
    """All ranks hold those, such as a batch norm's count, and only a layer's stage changes them."""
    axis = installation.pipeline
    assert axis is not None
    for record in list(installation.modules.values()) if module.training else ():
        for buffer in record.module._buffers.values() if record.stages else ():
            if buffer is not None and not buffer.dim() and not buffer.is_meta:
                source = record.stages[0] % axis.size
                own = buffer if source == axis.rank else None
                buffer.data.copy_(links.broadcast(axis, record.path, own, Form.of(buffer), source))
