"""diffusers' step caches, which wrap a module's forward and compare or reuse its arguments and results.

A cache that measures them gets the full tensors, and so skips the steps that it would skip in one process.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from codegen.plan.contracts import Placements
from codegen.plan.errors import InstallError
from codegen.plan.placement import Partial, R
from codegen.runtime.collectives.engine import Engine
from codegen.runtime.collectives.ports import Outputs, by_key, call_with, ports_by_key
from codegen.runtime.install.changes import KnownForward, has_replaced_forward
from codegen.runtime.sharding.installation import InstalledModule, installed
from codegen.runtime.sharding.modules import overridden

# These reuse results element by element, which is right on any shard. The others decide by norms of the tensors.
_ELEMENTWISE = ("faster_cache", "pyramid_attention_broadcast", "taylorseer_cache")
_MEASURING = ("first_block_cache", "mag_cache", "sea_cache")
_MOVES = "_cache_moves"


def block_metadata(original: Callable[..., Any], model_class: type) -> Any:
    """diffusers knows a block by its exact class."""
    return original(next(cls for cls in model_class.__mro__ if not cls.__module__.startswith("codegen")))


def register_hook(original: Callable[..., None], registry: Any, hook: Any, name: str) -> None:
    module = registry._module_ref
    record, kind = installed(module), type(hook).__module__.removeprefix("diffusers.hooks.")
    if record and record.installation.pipeline and kind in _MEASURING:
        raise InstallError(f"the blocks of {kind} share a decision, which would not reach the other pipeline stages")
    if not (record and record.watched) or has_replaced_forward(module):
        return original(registry, hook, name)
    if kind in _ELEMENTWISE:
        original(registry, hook, name)
        _wrap(module, operator.call)
    elif kind in _MEASURING and _can_gather(record):
        moves = vars(module).get(_MOVES) or vars(module).setdefault(_MOVES, _Moves(record))
        _wrap(module, moves.on_shards)
        original(registry, hook, name)
        _wrap(module, moves.on_full_tensors)
    else:
        original(registry, hook, name)
    return None


def _wrap(module: nn.Module, run: Callable[..., Any]) -> None:
    module.forward = functools.update_wrapper(KnownForward(run, module.forward), module.forward)


def _can_gather(record: InstalledModule) -> bool:
    """Whether the plan says how all of its arguments and results are sharded."""
    if not record.own_site or record.watched.block not in (None, record):
        return False
    return not any(isinstance(each, Partial) for port in record.own_site.contract.ports for each in port.dst)


class _Moves:
    """Between one module's shards and the full tensors. Caches may be stacked, and removed in any order."""

    def __init__(self, record: InstalledModule) -> None:
        assert record.own_site
        self._contract, self._engine = record.own_site.contract, Engine(record.collectives)
        self._inputs = ports_by_key(record.module, self._contract.inputs)
        self.are_full = False

    def on_full_tensors(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(True, forward, by_key(args, kwargs))

    def on_shards(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(False, forward, by_key(args, kwargs))

    def _run(self, wants_full: bool, forward: Callable[..., Any], values: dict[Any, Any]) -> Any:
        if wants_full == self.are_full:
            return call_with(forward, values)
        for key in [key for key in values if key in self._inputs]:
            values[key] = self._moved(values[key], self._inputs[key].src, to_full=wants_full)
        with overridden([(self, "are_full", wants_full)]):
            outputs = Outputs(call_with(forward, values), *(port.name for port in self._contract.outputs))
        for port in self._contract.outputs:
            outputs[port.name] = self._moved(outputs[port.name], port.dst, to_full=not wants_full)
        return outputs.pack()

    def _moved(self, value: Any, placements: Placements, to_full: bool) -> Any:
        sharded = {axis: str(each) for axis, each in zip(self._contract.axes, placements, strict=True) if each != R}
        moves = {axis: (shard, "R") if to_full else ("R", shard) for axis, shard in sharded.items()}
        return self._engine.redistribute(value, **moves)
