"""Writes freeze's decisions down as a plan, with what they were derived from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs
from torch import Tensor, nn

from codegen.emitter.signatures import signature_of
from codegen.emitter.source import describe
from codegen.frontend.outcome import Outcome
from codegen.frontend.overrides import Overrides
from codegen.plan import paths
from codegen.plan.experts import EP, is_offloaded
from codegen.plan.files import decisions_digest, dumps
from codegen.plan.placement import R
from codegen.plan.records import (
    AXES,
    TP,
    Axis,
    ClassRecord,
    Entry,
    Injection,
    ParallelDims,
    Pattern,
    Plan,
    Source,
    placement_on,
)
from codegen.runtime.install.model_checks import config_settings, live_inventory

T = TypeVar("T")

_STRUCTURE = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")


def assemble(model: nn.Module, dims: ParallelDims, outcome: Outcome, overrides: Overrides, called: Source) -> Plan:
    """`called` says how the model was built and called. The digest is of the plan without the user's own keys."""
    entries = overrides.applied(outcome.entries)
    modules = dict(model.named_modules(remove_duplicate=False))
    among = paths.census(modules)
    touched = [m for path, m in modules.items() if any(p in entries for p in (path, *paths.ancestors(path)))]
    hosts = [modules[path.rpartition(".")[0]] for path, entry in entries.items() if _is_open(entry)]
    names = _class_names([*touched, *hosts])
    has_experts = any(map(is_offloaded, outcome.injections.values()))  # which need their axis even on one rank
    derived = Plan(
        mesh_dim_names=tuple(Axis(axis) for axis in AXES if dims.size(axis) > 1 or (axis == EP and has_experts)),
        injections=_rules(outcome.injections, among),
        parallel_dims=dims,
        param_plan=by_pattern(outcome.entries, among),
        boundary_classes=by_pattern({path: names[type(modules[path])] for path in entries}, among),
        tied_pairs=tuple(_tied_pairs(model)),
        dataflow=outcome.edges,
        replicated=by_pattern(outcome.replicated, among),
    )
    replaced = {path for rule in overrides.injections for match in rule.match for path in paths.select(match, modules)}
    rules = _rules({path: rule for path, rule in outcome.injections.items() if path not in replaced}, among)
    plan = attrs.evolve(derived, param_plan=by_pattern(entries, among), injections=rules + overrides.injections)
    inventory, config = live_inventory(model, plan), config_settings(model)
    source = attrs.evolve(
        called,
        module_name=type(model).__module__,
        model_type=config.get("model_type"),
        architecture=type(model).__name__,
        structure={key: config[key] for key in _STRUCTURE if type(config.get(key)) is int},
        config=config,
        modules=by_pattern(inventory.classes),
        shapes=by_pattern(inventory.shapes),
        units=by_pattern({name: units for name, units in outcome.units.items() if max(units) > 1}),
        attributes=by_pattern(outcome.attributes),
        classes={name: _class_record(cls) for cls, name in names.items()},
        derived=decisions_digest(derived),
    )
    return attrs.evolve(plan, source=source)


def with_classes(plan: Plan, modules: Iterable[nn.Module]) -> Plan:
    """Records the source of these modules too, so that check notices a change to it."""
    classes = dict(plan.source.classes)
    for cls in dict.fromkeys(map(type, modules)):
        if (record := _class_record(cls)) not in classes.values():
            classes.setdefault(f"{cls.__module__}.{cls.__name__}" if cls.__name__ in classes else cls.__name__, record)
    return attrs.evolve(plan, source=attrs.evolve(plan.source, classes=classes))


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
    return tuple(attrs.evolve(rule, match=(pattern,)) for pattern, rule in by_pattern(table, among).items())


def by_pattern(table: Mapping[str, T], among: Mapping[str, int] | None = None) -> dict[Pattern, T]:
    texts: dict[int, str] = {}
    for value in table.values():
        if id(value) not in texts:
            texts[id(value)] = dumps(value)
    values = {texts[id(value)]: value for value in table.values()}
    compressed = paths.compress_table({path: texts[id(value)] for path, value in table.items()}, among)
    return {Pattern(pattern): values[text] for pattern, text in compressed.items()}
