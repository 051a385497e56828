"""Every path, pattern, parameter and argument that a plan names must exist, and be decided once."""

import functools
from collections.abc import Collection, Iterator

from codegen.check.soundness.subject import Subject
from codegen.emitter.signatures import VARIADIC, parse_signature
from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.errors import PlanError, suggestion
from codegen.plan.findings import FREEZE_AGAIN, Finding
from codegen.plan.placement import R
from codegen.plan.records import Injection, placement_on, placements_on


def find(subject: Subject) -> Iterator[Finding]:
    if subject.inventory:
        yield from _modules(subject, subject.inventory.classes)
        yield from _parameters(subject)
    yield from _injections(subject)
    yield from _edges(subject)
    for site in subject.sites.values():
        yield from _declarations(subject, site)
        yield from _arguments(subject, site)


def _unmatched(pattern: str, known: Collection[str], families: Collection[str]) -> list[str]:
    """The parts of a pattern that stand for nothing."""
    if "*" not in pattern:
        return [path for path in paths.expand(pattern) if path not in known]
    return [] if pattern in families or paths.select(pattern, known) else [pattern]


def _modules(subject: Subject, modules: Collection[str]) -> Iterator[Finding]:
    plan, families = subject.plan, paths.census(modules)
    hint = functools.cache(lambda family: "" if family in families else suggestion(family, families))
    for key, table in (("param_plan", plan.param_plan), ("boundary_classes", plan.boundary_classes)):
        for pattern in table:
            for path in _unmatched(pattern, modules, families):
                cause = f"this key of {key} matches no module{hint(paths.family(path))}"
                yield Finding("no-match", path, cause, f"correct the path, or {FREEZE_AGAIN}")
    # Install compares live classes itself, by more than their names.
    for path, site in () if subject.is_live else subject.sites.items():
        named, recorded = site.contract.class_name or "", subject.class_of(path) or ""
        if named.rpartition(".")[2] != recorded:
            cause = f"boundary_classes says {named!r}, but the model has {recorded!r} here"
            yield Finding("wrong-class", path, cause, f"correct boundary_classes, or {FREEZE_AGAIN}")


def _parameters(subject: Subject) -> Iterator[Finding]:
    named = [*subject.declared, *(name for pair in subject.plan.tied_pairs for name in pair)]
    for path, site in subject.sites.items():
        named += [paths.join(path, name) for name in (*site.entry.deferred_bias_params, *site.entry.split_bias_params)]
    missing = [name for name in named if name not in subject.shapes]
    families = paths.census(subject.shapes if missing else ())
    hint = functools.cache(lambda family: "" if family in families else suggestion(family, families))
    for name in missing:
        cause = f"the model has no such parameter{hint(paths.family(name))}"
        yield Finding("no-match", name, cause, f"correct the name, or {FREEZE_AGAIN}")


def _injections(subject: Subject) -> Iterator[Finding]:
    claimed: dict[str, tuple[int, Injection]] = {}
    for index, rule in enumerate(subject.plan.injections):
        if not rule.match:
            yield Finding("no-match", f"$.injections[{index}]", "the rule has no match", "give it a module path")
        for pattern in rule.match:
            for path in _unmatched(pattern, subject.sites, ()):
                cause = f"injections[{index}] matches no module that has an entry in param_plan"
                yield Finding("no-match", path, cause, "correct the match, or add an entry for the module")
            for path in paths.select(pattern, subject.sites):
                if (first := claimed.setdefault(path, (index, rule))[0]) != index:
                    cause = f"injections[{first}] and injections[{index}] both match this module"
                    yield Finding("conflict", path, cause, "narrow one match, or merge the two rules")


def _edges(subject: Subject) -> Iterator[Finding]:
    for index, edge in enumerate(subject.plan.dataflow):
        where, ends = f"$.dataflow[{index}]", edge.pairs()
        if not ends or "*" in edge.producer + edge.consumer:
            cause = "producer and consumer must be explicit index sets of one length, or a single path"
            yield Finding("no-match", where, cause, FREEZE_AGAIN)
        elif subject.inventory and not subject.is_live:
            for path in [path for pair in ends for path in pair if path not in subject.inventory.classes][:1]:
                yield Finding("no-match", where, f"the model has no module {path!r}", FREEZE_AGAIN)


def _declarations(subject: Subject, site: Site) -> Iterator[Finding]:
    entry = site.entry
    for name, layout in entry.params.items():
        parameter = paths.join(site.path, name)
        if placements_on(layout, subject.axes) != subject.declared[parameter]:
            cause = "two entries give this parameter different placements"
            yield Finding("conflict", parameter, cause, "declare it in one entry only")
    layouts = (*entry.out_src.items(), *entry.out_dst.items()) if entry.boundary else ()
    placed = [name for name, layout in layouts if any(placement_on(layout, axis) != R for axis in subject.axes)]
    for name in (*placed, *entry.out_on_request):
        if name not in entry.output_names:
            cause = f"{name!r} is not one of the outputs{suggestion(name, entry.output_names)}"
            yield Finding("no-match", site.path, cause, "correct the name, or add it to out_names")


def _arguments(subject: Subject, site: Site) -> Iterator[Finding]:
    class_name = site.contract.class_name or ""
    if (signature := subject.signatures.get(class_name)) is None:
        return
    try:
        kinds = {parameter.name: parameter.kind for parameter in parse_signature(signature)}
    except PlanError as error:
        yield Finding("no-match", site.path, f"class {class_name!r}: {error}", FREEZE_AGAIN)
        return
    named = [name for name, kind in kinds.items() if kind not in VARIADIC]
    has_args, has_kwargs = (kind in kinds.values() for kind in VARIADIC)
    inputs = site.entry.input_names
    means_the_first = len(inputs) == 1 and (named or has_args)
    for name in (*(() if means_the_first else inputs), *site.entry.out_on_request.values()):
        if name not in named and not (has_args if name.isdecimal() else has_kwargs):
            cause = f"the forward of {class_name!r} has no argument {name!r}{suggestion(name, named)}"
            yield Finding("no-match", site.path, cause, f"use one of {named}")
