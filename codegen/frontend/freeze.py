"""Freeze: trace a model, find its blocks, and write down the plan with what it was derived from."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from codegen.emitter.signatures import signature_of
from codegen.emitter.source import describe
from codegen.frontend.context.derive import shard_context
from codegen.frontend.edges import find_edges
from codegen.frontend.experts.derive import Experts, find_experts
from codegen.frontend.overrides import Overrides
from codegen.frontend.sequence.derive import shard_sequence
from codegen.frontend.tensor.blocks import GATHERED, Outcome, find_blocks, split_leftovers
from codegen.frontend.tensor.vocabulary import keep_logits_sharded, shard_vocabularies
from codegen.frontend.tracing.recording import Recording
from codegen.frontend.tracing.skeleton import copy_with, real
from codegen.harness import examples
from codegen.plan import paths
from codegen.plan.errors import PlanError
from codegen.plan.files import decisions_digest, dumps
from codegen.plan.placement import R
from codegen.plan.records import (
    AXES,
    TP,
    Axis,
    ClassRecord,
    Edge,
    Entry,
    Injection,
    ParallelDims,
    Pattern,
    Plan,
    Source,
    placement_on,
)
from codegen.runtime.install.model_checks import config_settings, live_inventory
from codegen.runtime.sharding.installation import installation_of

T = TypeVar("T")

_STRUCTURE = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")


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
        raise PlanError("a plan is installed on this model; freeze a whole one")
    overrides = Overrides.read(wishes, model)

    if example_inputs is not None:
        inputs = examples.named(example_inputs)
        specs, arguments = examples.describe(inputs)
    elif specs := examples.guess(model):
        inputs, arguments = examples.make(specs), {}
    else:
        raise PlanError(f"cannot tell what a {type(model).__name__} takes; pass example_inputs")

    traced = dims.tp_size > 1 or dims.ep_size > 1
    outcome, edges = _derive(model, inputs, dims, overrides) if traced else (Outcome(), ())
    if dims.cp_size > 1:
        with _tracing():
            edges = shard_context(model, inputs, dims, outcome, edges, cp_attention, decode_merge, overrides.kept)
    entries = overrides.applied(outcome.entries)
    modules = dict(model.named_modules(remove_duplicate=False))
    among = paths.census(modules)
    touched = [m for path, m in modules.items() if any(p in entries for p in (path, *paths.ancestors(path)))]
    hosts = [modules[path.rpartition(".")[0]] for path, entry in entries.items() if _is_open(entry)]
    names = _class_names([*touched, *hosts])
    derived = Plan(
        mesh_dim_names=tuple(Axis(axis) for axis in AXES if dims.size(axis) > 1),
        injections=_rules(outcome.injections, among),
        parallel_dims=dims,
        param_plan=_by_pattern(outcome.entries, among),
        boundary_classes=_by_pattern({path: names[type(modules[path])] for path in entries}, among),
        tied_pairs=tuple(_tied_pairs(model)),
        dataflow=edges,
        replicated=_by_pattern(outcome.reasons, among),
    )
    replaced = {path for rule in overrides.injections for match in rule.match for path in paths.select(match, modules)}
    rules = _rules({path: rule for path, rule in outcome.injections.items() if path not in replaced}, among)
    plan = attrs.evolve(derived, param_plan=_by_pattern(entries, among), injections=rules + overrides.injections)
    inventory, config = live_inventory(model, plan), config_settings(model)
    source = Source(
        module_name=type(model).__module__,
        model_type=config.get("model_type"),
        architecture=type(model).__name__,
        structure={key: config[key] for key in _STRUCTURE if type(config.get(key)) is int},
        config=config,
        factory=factory,
        inputs=specs,
        arguments=arguments,
        modules=_by_pattern(inventory.classes),
        shapes=_by_pattern(inventory.shapes),
        units=_by_pattern({name: units for name, units in outcome.units.items() if max(units) > 1}),
        attributes=_by_pattern(outcome.attributes),
        classes={name: _class_record(cls) for cls, name in names.items()},
        derived=decisions_digest(derived),
    )
    return attrs.evolve(plan, source=source)


def _derive(
    model: nn.Module, inputs: examples.Inputs, dims: ParallelDims, overrides: Overrides
) -> tuple[Outcome, tuple[Edge, ...]]:
    """In the outcome, reasons are by module."""
    with _tracing():
        recording = Recording(model, copy_with(inputs, real))
        kept = {recording.value_of(name).name or "" for name in overrides.kept}
        experts = find_experts(recording, dims.ep_size, kept) if dims.ep_size > 1 else Experts()
        outcome = _shard_tensors(recording, dims, kept | experts.tensors) if dims.tp_size > 1 else Outcome()
    for use, cause in recording.skipped.items():
        logging.getLogger("codegen").warning("the plan may not cover the %s run, which failed: %s", use, cause)
    edges = find_edges(recording.graph, outcome.entries)
    experts.lay_over(outcome, bool(kept))
    _place_aliases(model, recording, outcome)
    return outcome, edges


def _shard_tensors(recording: Recording, dims: ParallelDims, kept: set[str]) -> Outcome:
    outcome = find_blocks(recording, dims.tp_size, kept)
    shard_vocabularies(recording, dims.tp_size, outcome)
    split_leftovers(recording, dims.tp_size, outcome)
    if dims.loss_parallel:
        keep_logits_sharded(recording, outcome)
    reasons = _reasons(recording, outcome)
    outcome.reasons = reasons | (shard_sequence(recording, outcome.entries) if dims.sequence_parallel else {})
    return outcome


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The model's complaints about made-up numbers are not the user's business, and neither is its use of chance."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with (
            torch.inference_mode(),
            contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logger.setLevel(level)


def _reasons(recording: Recording, outcome: Outcome) -> dict[str, str]:
    """A reason for each module with a matrix that stays whole."""
    reasons = {}
    sharded = {recording.value_of(name) for name in outcome.units}
    products = {op.weight.weight: op.name for op in recording.graph.ops if op.weight}
    for name, value in recording.graph.tensors.items():
        if not value.weight or (value in sharded and not outcome.reasons.get(name, "").startswith(GATHERED)):
            continue
        if name in outcome.reasons:
            reasons[name] = outcome.reasons[name]
        elif products.get(name) == "embedding":
            reasons[name] = "it is not a table of the input's tokens, so a reduction would cost more than it saves"
        elif name in products:
            reasons[name] = "every rank needs its whole result, so a split would cost a collective of its own"
        elif len(value.shape) > 1 and not value.consumers:
            reasons[name] = "it did not run on the example inputs"
    return {name.rpartition(".")[0]: reason for name, reason in reasons.items()}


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


def _is_open(entry: Entry) -> bool:
    """Whether shards pass through the code of the module around it."""
    return any(placement_on(layout, TP) != R for layout in (*entry.in_src.values(), *entry.out_dst.values()))


def _tied_pairs(model: nn.Module) -> Iterator[tuple[str, str]]:
    first: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if first.setdefault(parameter, name) != name:
            yield first[parameter], name


def _class_names(modules: list[nn.Module]) -> dict[type, str]:
    names: dict[type, str] = {}
    for cls in dict.fromkeys(map(type, modules)):
        names[cls] = f"{cls.__module__}.{cls.__name__}" if cls.__name__ in names.values() else cls.__name__
    return names


def _class_record(cls: Any) -> ClassRecord:
    return describe(cls.__module__, cls.__qualname__) or ClassRecord(
        cls.__module__, cls.__qualname__, signature_of(cls.forward)
    )


def _rules(table: Mapping[str, Injection], among: Mapping[str, int]) -> tuple[Injection, ...]:
    return tuple(attrs.evolve(rule, match=(pattern,)) for pattern, rule in _by_pattern(table, among).items())


def _by_pattern(table: Mapping[str, T], among: Mapping[str, int] | None = None) -> dict[Pattern, T]:
    texts: dict[int, str] = {}
    for value in table.values():
        if id(value) not in texts:
            texts[id(value)] = dumps(value)
    values = {texts[id(value)]: value for value in table.values()}
    compressed = paths.compress_table({path: texts[id(value)] for path, value in table.items()}, among)
    return {Pattern(pattern): values[text] for pattern, text in compressed.items()}
