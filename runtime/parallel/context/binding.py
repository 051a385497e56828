"""What install does for context parallelism."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.context import CP, kind_of
from codegen.plan.contracts import Site
from codegen.plan.placement import R, Zigzag
from codegen.plan.schedules import KEYWORD
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.engine import collectives_for
from codegen.runtime.collectives.ports import Outputs
from codegen.runtime.install.model_checks import INSTALLED
from codegen.runtime.parallel.context import decode
from codegen.runtime.parallel.context.tokens import Pass, Tokens, attach_tokens, deal, recomputing
from codegen.runtime.parallel.context.wrapper import ShardedAttention, input_dims, is_cache
from codegen.runtime.parallel.loss.gathered_logits import take_lean_loss
from codegen.runtime.parallel.sequence.layers import gather_marks_around, guard_layer_order, mark
from codegen.runtime.sharding.axis import Axis, Usage
from codegen.runtime.sharding.modules import is_transformer, requested

_ROUTES = {
    "all_gather": (["all_gather"], ["all_gather", "reduce_scatter"]),
    "ulysses": (["all_to_all"], ["all_to_all"]),
    "ring": (["all_to_all"], ["all_to_all"]),
}


def bind(model: Any, sites: Mapping[str, Site], axes: Mapping[str, Axis]) -> None:
    """Called once all sites are bound, if the plan has this axis."""
    current, layers = Pass(), list[str]()
    first_paths = {model.get_submodule(path): path for path in reversed(list(sites))}
    for module, path in first_paths.items():
        site, contract = sites[path], sites[path].contract
        at = contract.axes.index(CP)
        declared = [side[at] for port in (*contract.inputs, *contract.outputs) for side in (port.src, port.dst)]
        if not any(isinstance(placement, Zigzag) for placement in declared):
            continue
        if not (on_axis := vars(module).get(CP)):
            on_axis = collectives_for(axes[CP], paths.shown(path), module)
            vars(model)[INSTALLED].append(on_axis.wire)
        tokens = attach_tokens(on_axis, current)
        if kind_of(contract.injection):
            vars(module)["cp_attention"] = ShardedAttention(module, site, tokens)
        if shards := {port.name: port.dst[at] for port in contract.outputs if isinstance(port.dst[at], Zigzag)}:
            module.register_forward_hook(_Mark(site, shards, tokens))
        if not any(CP in sites[outer].contract.rank_local for outer in paths.ancestors(path) if outer in sites):
            layers.append(path)
            gather_marks_around(model, path)
            if any(port.src[at] == R and isinstance(port.dst[at], Zigzag) for port in contract.inputs):
                module.register_forward_pre_hook(_Open(module, site, current, axes[CP].size), with_kwargs=True)
    attends = any(kind_of(site.contract.injection) for site in sites.values())
    guard_layer_order(model, {path: sites[path] for path in layers}, CP)
    for outer in map(model.get_submodule, {outer for path in layers for outer in paths.ancestors(path)}):
        if outer is model or is_transformer(outer):
            outer.register_forward_pre_hook(_Begin(current, attends), with_kwargs=True)
    if "tp" not in axes and (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
        take_lean_loss(model, head)


def usage(site: Site, axes: Mapping[str, Axis]) -> Usage:
    """For a site with one of this axis's built-in injections."""
    rule, kind = site.contract.injection, kind_of(site.contract.injection)
    assert rule and rule.inner_wrapper and kind
    forward, backward = (tuple((CP, name) for name in names) for names in _ROUTES[kind])
    decoding = decode.usage(rule.inner_wrapper.keywords.get(KEYWORD), axes[CP])
    return Usage((*forward, *decoding.forward), backward, (f"{kind} attention", *decoding.remarks))


class _Begin:
    """Notes what an attention module cannot tell from its own arguments."""

    def __init__(self, current: Pass, attends: bool) -> None:
        self._current, self._attends = current, attends

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        current, cache = self._current, next(filter(is_cache, (*args, *kwargs.values())), None)
        current.training = model.training
        # A cache without attention layers has no length to tell.
        current.has_past = self._attends and cache is not None and bool(cache.get_seq_length())
        current.reports_attentions = requested(model, "output_attentions", kwargs.get("output_attentions"))
        if torch.is_grad_enabled():
            current.reported_with_grad = current.reports_attentions


class _Open:
    """On a layer that cuts an argument. If that is its first tensor, a new sequence begins."""

    def __init__(self, module: nn.Module, site: Site, current: Pass, ranks: int) -> None:
        self._current, self._ranks = current, ranks
        at = site.contract.axes.index(CP)
        self._dims = input_dims(module, site.contract.inputs, at)
        self._cut = input_dims(module, tuple(port for port in site.contract.inputs if port.src[at] == R), at)

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values: dict[Any, Any] = dict(enumerate(args)) | kwargs
        first = next((key for key in self._dims if key in values), None)
        if first in self._cut and not recomputing():
            _name, stream = next(tensors_in(values[first]))
            self._current.deal = deal(stream.shape[self._cut[first]], self._ranks)


class _Mark:
    """A model may hand these shards to its caller, as it does hidden states and router logits."""

    def __init__(self, site: Site, shards: Mapping[str, Any], tokens: Tokens) -> None:
        self._names, self._shards, self._tokens = site.entry.output_names, shards, tokens

    def __call__(self, _: nn.Module, args: object, result: Any) -> None:
        tokens, dealt = self._tokens, self._tokens.current.deal
        if dealt is None or recomputing() or tokens.are_copies(dealt):
            return
        outputs = Outputs(result, *self._names)
        for name, placement in self._shards.items():

            def whole(shard: Tensor, dim: int = placement.dim) -> Tensor:
                # Routers flatten the batch into the sequence.
                apart = shard.unflatten(dim, (-1, dealt.sizes[tokens.collectives.rank]))
                dim %= shard.dim()
                return tokens.join(apart, dim + 1, dealt).flatten(dim, dim + 1)

            map_tensors(lambda tensor, whole=whole: mark(tensor, CP, whole), outputs[name])  # type: ignore[misc]
