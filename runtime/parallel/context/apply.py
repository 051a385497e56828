"""What install does for context parallelism."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.context import CP, kind_of
from codegen.plan.contracts import Site
from codegen.plan.placement import R, Zigzag, part_of
from codegen.plan.schedules import KEYWORD
from codegen.plan.unproven import UnprovenError
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.ports import Outputs, by_key, ports_by_key
from codegen.runtime.parallel.context.decode import executor
from codegen.runtime.parallel.context.tokens import Pass, Tokens, zigzag
from codegen.runtime.parallel.context.wrapper import ShardedAttention, is_cache, sharded_inputs
from codegen.runtime.parallel.sequence.layers import gather_marks_around, guard_layer_order, mark
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation, Usage, after_forward, before_forward
from codegen.runtime.sharding.modules import is_transformer, requested
from codegen.runtime.sharding.recomputation import recomputing
from codegen.runtime.sharding.split import Split

_ROUTES = {
    "all_gather": (["all_gather"], ["all_gather", "reduce_scatter"]),
    "ulysses": (["all_to_all"], ["all_to_all"]),
    "ring": (["all_to_all"], ["all_to_all"]),
}


def apply_context_parallel(model: nn.Module, installation: Installation) -> None:
    if CP not in installation.axes:
        return
    current, layers, sites, axis = Pass(), list[str](), installation.sites, installation.axes[CP]
    installation.carried.append(current)
    for site, record in installation.boundaries:
        contract, module, at = site.contract, record.module, site.contract.axes.index(CP)
        declared = [side[at] for port in (*contract.inputs, *contract.outputs) for side in (port.src, port.dst)]
        if not any(isinstance(placement, Zigzag) for placement in declared):
            continue
        tokens = record.collectives[CP].tokens = Tokens(record.collectives[CP], current)
        if kind_of(contract.injection):
            vars(module)["cp_attention"] = ShardedAttention(module, site, tokens)
            record.usages.append(_usage(site, axis))
        if shards := {port.name: port.dst[at] for port in contract.outputs if isinstance(port.dst[at], Zigzag)}:
            after_forward(module, _Mark(site, shards, tokens))
        if not any(CP in sites[outer].contract.rank_local for outer in paths.ancestors(site.path) if outer in sites):
            layers.append(site.path)
            gather_marks_around(model, site.path)
            if any(part_of(port.dst[at]) is not None for port in contract.inputs):
                before_forward(module, _OpenJoined(module, site, tokens), with_kwargs=True)
            elif any(port.src[at] == R and isinstance(port.dst[at], Zigzag) for port in contract.inputs):
                before_forward(module, _Open(module, site, tokens), with_kwargs=True)
    attends = any(kind_of(site.contract.injection) for site in sites.values())
    guard_layer_order(model, {path: sites[path] for path in layers}, CP)
    for outer in map(model.get_submodule, {outer for path in layers for outer in paths.ancestors(path)}):
        if outer is model or is_transformer(outer):
            before_forward(outer, functools.partial(_begin, current, attends), with_kwargs=True)


def _usage(site: Site, axis: Axis) -> Usage:
    rule, kind = site.contract.injection, kind_of(site.contract.injection)
    assert rule and rule.inner_wrapper and kind
    forward, backward = (tuple((CP, name) for name in names) for names in _ROUTES[kind])
    decoding = executor.usage(rule.inner_wrapper.keywords.get(KEYWORD), axis)
    return Usage((*forward, *decoding.forward), backward, remarks=(f"{kind} attention", *decoding.remarks))


def _begin(current: Pass, attends: bool, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Notes what an attention module cannot tell from its own arguments."""
    cache = next(filter(is_cache, (*args, *kwargs.values())), None)
    current.training = model.training
    # A cache without attention layers has no length to tell.
    current.has_past = attends and cache is not None and bool(cache.get_seq_length())
    current.reports_attentions = requested(model, "output_attentions", kwargs.get("output_attentions"))
    if torch.is_grad_enabled():
        current.reported_with_grad = current.reports_attentions


class _Open:
    """On a layer that shards an argument. If that is its first tensor, a new sequence begins."""

    def __init__(self, module: nn.Module, site: Site, tokens: Tokens) -> None:
        self._tokens, self._ranks = tokens, tokens.collectives.size
        self._inputs, at = sharded_inputs(module, site.contract), site.contract.axes.index(CP)
        self._full = {key for key, port in ports_by_key(module, site.contract.inputs).items() if port.src[at] == R}

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = by_key(args, kwargs)
        first = next((key for key in self._inputs if key in values), None)
        if first is not None and first in self._full and not recomputing():
            _name, stream = next(tensors_in(values[first]))
            self._tokens.current.split = zigzag(stream.shape[self._inputs[first].dim], self._ranks)


class _OpenJoined(_Open):
    """On a layer whose sequence comes in parts. Their lengths say which tokens of each a rank holds."""

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values, current = by_key(args, kwargs), self._tokens.current
        given = [key for key, z in self._inputs.items() if z.part is not None and torch.is_tensor(values.get(key))]
        arrives_sharded = not self._full.issuperset(given)
        first = {self._inputs[key].part: key for key in reversed(given) if (key in self._full) != arrives_sharded}
        count = len({placement.part for placement in self._inputs.values()} - {None})
        if len(first) < count:
            raise UnprovenError(f"{self._tokens.collectives.boundary}: cp needs all {count} parts of its sequence")
        parts = [(values[first[part]], self._inputs[first[part]].dim) for part in range(count)]
        if not arrives_sharded:
            current.lengths = tuple(full.shape[dim] for full, dim in parts)
            current.split = current.split if recomputing() else zigzag(sum(current.lengths), self._ranks)
        elif recomputing():  # other forwards may have run since this one
            current.lengths = self._tokens.lengths_of(parts)


class _Mark:
    """A model may hand these shards to its caller, as it does hidden states and router logits."""

    def __init__(self, site: Site, shards: Mapping[str, Any], tokens: Tokens) -> None:
        self._names, self._shards, self._tokens = site.entry.output_names, shards, tokens

    def __call__(self, _: nn.Module, args: object, result: Any) -> None:
        tokens, split = self._tokens, self._tokens.current.split
        if split is None or recomputing() or tokens.are_copies(split):
            return
        outputs = Outputs(result, *self._names)
        for name, placement in self._shards.items():
            gather = functools.partial(self._gather, placement.dim, split)
            if placement.part is not None:
                gather = functools.partial(tokens.join, dim=placement.dim, split=tokens.of_part(placement.part))
            for _name, shard in tensors_in(outputs[name]):
                mark(shard, CP, gather)

    def _gather(self, dim: int, split: Split, shard: Tensor) -> Tensor:
        dim %= shard.dim()
        by_sequence = shard.unflatten(dim, (-1, split.sizes[self._tokens.collectives.rank]))  # routers flatten them
        return self._tokens.join(by_sequence, dim + 1, split).flatten(dim, dim + 1)
