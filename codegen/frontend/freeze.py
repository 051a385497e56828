"""Freeze: trace a model, and apply each kind of parallelism in turn."""

import contextlib
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from codegen.frontend.assemble import assemble
from codegen.frontend.context.derive import shard_context
from codegen.frontend.edges import find_edges
from codegen.frontend.experts.derive import find_experts, place_experts
from codegen.frontend.outcome import Outcome
from codegen.frontend.overrides import Overrides
from codegen.frontend.sequence.derive import shard_sequence
from codegen.frontend.tensor.derive import shard_tensors
from codegen.frontend.tensor.vocabulary import keep_logits_sharded
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.skeleton import copy_with, real
from codegen.harness import examples
from codegen.harness.models import without_warnings
from codegen.plan import paths
from codegen.plan.errors import PlanError
from codegen.plan.records import Entry, ParallelDims, Plan, Source
from codegen.runtime.sharding.installation import installation_of


def freeze(
    model: nn.Module,
    dims: ParallelDims,
    example_inputs: Any,
    wishes: Mapping[str, Any],
    factory: str | None = None,
    cp_attention: str | None = None,
    decode_merge: str | None = None,
) -> Plan:
    if dims.cp_size == 1 and cp_attention:
        raise PlanError("cp_attention needs cp above 1")
    if installation_of(model):
        raise PlanError("a plan is installed on this model; freeze one that is not sharded")
    overrides = Overrides.read(wishes, model)

    if example_inputs is not None:
        inputs = examples.named(example_inputs)
        specs, arguments = examples.describe(inputs)
    elif specs := examples.guess(model):
        inputs, arguments = examples.make(specs), {}
    else:
        raise PlanError(f"cannot tell what a {type(model).__name__} takes; pass example_inputs")

    outcome = Outcome()
    with (
        torch.inference_mode(),
        contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        without_warnings(),
        warnings.catch_warnings(action="ignore"),
    ):
        if dims.tp_size > 1 or dims.ep_size > 1:
            _shard_weights(model, inputs, dims, overrides, outcome)
        if dims.cp_size > 1:
            shard_context(model, inputs, dims, outcome, cp_attention, decode_merge, overrides.kept)
    return assemble(model, dims, outcome, overrides, Source(factory=factory, inputs=specs, arguments=arguments))


def _shard_weights(
    model: nn.Module, inputs: examples.Inputs, dims: ParallelDims, overrides: Overrides, outcome: Outcome
) -> None:
    """Experts are found first, so that tp leaves them alone, and are placed last."""
    recording = Recording(model, copy_with(inputs, real))
    for scenario, cause in recording.skipped.items():
        logging.getLogger("codegen").warning("the plan may not cover the %s run, which failed: %s", scenario, cause)
    kept = {recording.tensors[name].name or "" for name in overrides.kept}
    experts = find_experts(recording, dims.ep_size, kept) if dims.ep_size > 1 else Outcome()
    outcome.kept = kept | experts.kept
    if dims.tp_size > 1:
        shard_tensors(recording, dims.tp_size, outcome)
        if dims.loss_parallel:
            keep_logits_sharded(recording, outcome)
        if dims.sequence_parallel:
            shard_sequence(recording, outcome)
    outcome.edges = find_edges(recording.graph, outcome.entries)
    place_experts(experts, outcome, bool(kept))
    _place_aliases(model, recording, outcome)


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
