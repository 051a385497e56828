"""diffusers' step caches, which wrap a module's forward and compare or reuse its arguments and results.

A cache that measures them gets the full tensors, and so skips the steps that it would skip in one process.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from codegen.plan.contracts import Placements
from codegen.plan.placement import Partial, R, RangeShard, Shard
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.engine import Engine
from codegen.runtime.collectives.ports import Outputs, by_key, call_with, ports_by_key
from codegen.runtime.install.changes import KnownForward, is_replacement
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
    if not (record and record.watched) or is_replacement(module, vars(module).get("forward")):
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
        self._contract, self._collectives = record.own_site.contract, record.collectives
        self._inputs = ports_by_key(record.module, self._contract.inputs)
        self._ranges: dict[tuple[str, int], RangeShard] = {}
        self.are_full = False

    def on_full_tensors(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(True, forward, by_key(args, kwargs))

    def on_shards(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(False, forward, by_key(args, kwargs))

    def _run(self, wants_full: bool, forward: Callable[..., Any], values: dict[Any, Any]) -> Any:
        if wants_full == self.are_full:
            return call_with(forward, values)
        there, back = (self._gather, self._shard)[:: 1 if wants_full else -1]
        for key in [key for key in values if key in self._inputs]:
            port = self._inputs[key]
            values[key] = map_tensors(functools.partial(there, port.name, port.src), values[key])
        with overridden([(self, "are_full", wants_full)]):
            outputs = Outputs(call_with(forward, values), *(port.name for port in self._contract.outputs))
        for port in self._contract.outputs:
            outputs[port.name] = map_tensors(functools.partial(back, port.name, port.dst), outputs[port.name])
        return outputs.pack()

    def _gather(self, name: str, placements: Placements, shard: Tensor) -> Tensor:
        for axis, placement in self._sharded(placements)[::-1]:
            if isinstance(placement, Shard):  # it follows its weight's shards, which may be uneven
                stops = [*itertools.accumulate(self._collectives[axis].exchange_sizes(shard, placement.dim))]
                ranges = tuple(((start, stop),) * (start < stop) for start, stop in itertools.pairwise([0, *stops]))
                placement = self._ranges[name, stops[-1]] = RangeShard(placement.dim, ranges)
            shard = Engine(self._collectives).redistribute(shard, **{axis: (str(placement), "R")})
        return shard

    def _shard(self, name: str, placements: Placements, full: Tensor) -> Tensor:
        for axis, placement in self._sharded(placements):
            if isinstance(placement, Shard):
                placement = self._ranges.get((name, full.shape[placement.dim]), placement)
            full = Engine(self._collectives).redistribute(full, **{axis: ("R", str(placement))})
        return full

    def _sharded(self, placements: Placements) -> Sequence[tuple[str, Any]]:
        return [(axis, each) for axis, each in zip(self._contract.axes, placements, strict=True) if each != R]
