"""Freeze: trace a model, apply each kind of parallelism in turn, and review the finished plan."""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from codegen.frontend.assemble import assemble, by_pattern
from codegen.frontend.context.derive import record_context, shard_context
from codegen.frontend.edges import find_edges
from codegen.frontend.experts.derive import find_experts, place_experts
from codegen.frontend.outcome import Outcome
from codegen.frontend.overrides import Overrides
from codegen.frontend.pipeline.derive import Staging, with_stages
from codegen.frontend.reuse import reused
from codegen.frontend.review import Review
from codegen.frontend.sequence.derive import shard_sequence
from codegen.frontend.tensor.derive import shard_tensors
from codegen.frontend.tensor.vocabulary import keep_logits_sharded
from codegen.frontend.tracing.recording import Recording
from codegen.harness import examples
from codegen.harness.images import image_example
from codegen.harness.models import without_warnings
from codegen.plan import paths
from codegen.plan.errors import PlanError
from codegen.plan.findings import Finding
from codegen.plan.records import Entry, Example, ParallelDims, Plan, Source
from codegen.plan.tp_on_ep import experts_only, tangled
from codegen.runtime.sharding.installation import installation_of


def freeze(
    model: nn.Module,
    dims: ParallelDims,
    example_inputs: Any,
    wishes: Mapping[str, Any],
    find_unsound: Callable[[Plan], Iterable[Finding]],
    factory: str | None = None,
    cp_attention: str | None = None,
    decode_merge: str | None = None,
    more_examples: Sequence[Any] = (),
    offload: bool = False,
    staging: Staging | None = None,
) -> Plan:
    if dims.cp_size == 1 and cp_attention:
        raise PlanError("cp_attention needs cp above 1")
    if installation_of(model):
        raise PlanError("a plan is installed on this model; freeze one that is not sharded")
    overrides = Overrides.read(wishes, model)

    every = list(map(examples.named, more_examples))
    if example_inputs is not None:
        every.insert(0, examples.named(example_inputs))
        first = examples.describe(every[0], model)
    elif specs := examples.guess(model):
        with torch.device("cpu"), without_warnings():
            with_image = image_example(model)
        every[:0] = filter(None, [with_image, examples.make(specs)])
        first = examples.describe(with_image, model) if with_image else Example(specs)
    else:
        raise PlanError(f"cannot tell what a {type(model).__name__} takes; {examples.ADVICE}")
    called = Source(factory=factory, inputs=first.inputs, arguments=first.arguments)

    with (
        torch.inference_mode(),
        contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        without_warnings(),
        warnings.catch_warnings(action="ignore"),
    ):
        places_weights = dims.tp_size > 1 or dims.ep_size > 1 or offload
        record = functools.partial(Recording, model, every, dims.sequence_parallel)
        weights = reused(model, ("weights", dims.sequence_parallel), record) if places_weights else None
        tokens = reused(model, "tokens", lambda: record_context(model, every)) if dims.cp_size > 1 else None
        for scenario, cause in weights.skipped.items() if weights else ():
            logging.getLogger("codegen").warning("the plan may not cover the %s run, which failed: %s", scenario, cause)
        recordings = {"tp": weights if dims.tp_size > 1 else None, "cp": tokens[0] if tokens else None}
        review = Review({axis: recording for axis, recording in recordings.items() if recording}, find_unsound)
        while True:
            outcome = Outcome()
            if weights:
                outcome = _shard_weights(model, weights, dims, overrides, review, offload)
            if tokens:
                shard_context(*tokens, dims, outcome, cp_attention, decode_merge, overrides.kept, review.layers["cp"])
            plan = assemble(model, dims, outcome, Overrides([], {}, ()), called)
            if review.accepts(plan, outcome):
                break
        if overrides.keys:
            plan = assemble(model, dims, outcome, overrides, called)
        if staging and staging.ranks > 1:
            plan = with_stages(plan, weights or Recording(model, every, False), staging)
    return attrs.evolve(plan, source=attrs.evolve(plan.source, unreached=by_pattern(review.unreached())))


def with_tp_on_ep(derive: Callable[[ParallelDims], Plan], ranks: int) -> Plan:
    """The ranks of an ep axis take the same batch, so without tp each would repeat the others' dense work."""
    plan = derive(ParallelDims(tp_size=ranks, ep_size=ranks))
    if tangled(plan) or len(experts_only(plan).param_plan) in (0, len(plan.param_plan)):
        return derive(ParallelDims(ep_size=ranks))
    return attrs.evolve(plan, parallel_dims=attrs.evolve(plan.parallel_dims, tp_on_ep=True))


def _shard_weights(
    model: nn.Module, recording: Recording, dims: ParallelDims, overrides: Overrides, review: Review, offload: bool
) -> Outcome:
    """Experts are found first, so that tp leaves them alone, and are placed last."""
    kept = {recording.tensors[name].name or "" for name in overrides.kept}
    experts = find_experts(recording, dims.ep_size, kept, offload) if dims.ep_size > 1 or offload else Outcome()
    outcome = Outcome(kept=kept | experts.kept, barred=dict(review.weights))
    if dims.tp_size > 1:
        key = "tensors", recording, dims.tp_size, frozenset(outcome.kept), *outcome.barred.items()
        outcome = copy.deepcopy(reused(model, key, functools.partial(shard_tensors, recording, dims.tp_size, outcome)))
        if dims.loss_parallel:
            keep_logits_sharded(recording, outcome)
        if dims.sequence_parallel:
            shard_sequence(recording, outcome, review.layers["tp"])
    outcome.edges = find_edges(recording.graph, outcome.entries)
    place_experts(experts, outcome, bool(kept))
    _place_aliases(model, recording, outcome)
    return outcome


def _place_aliases(model: nn.Module, recording: Recording, outcome: Outcome) -> None:
    """A module or a tensor that has several names is placed alike under each."""
    first: dict[nn.Module, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if (original := first.setdefault(module, path)) in outcome.entries:
            outcome.entries[path] = outcome.entries[original]
        if original in outcome.injections:
            outcome.injections[path] = outcome.injections[original]
    placed = {
        paths.join(path, n): layout for path, entry in outcome.entries.items() for n, layout in entry.params.items()
    }
    for names in recording.names_of().values():
        layout = next((placed[name] for name in names if name in placed), None)
        for name in (name for name in names if layout and name not in placed):
            owner, _, attribute = name.rpartition(".")
            entry = outcome.entries.get(owner, Entry(is_boundary=False))
            outcome.entries[owner] = attrs.evolve(entry, params={**entry.params, attribute: layout or {}})
