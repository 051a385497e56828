"""Whether the built-in injections of context parallelism, their schedules and its `Z` shards fit their entries."""

from collections.abc import Iterator

from codegen.check.soundness.subject import Subject
from codegen.plan import paths, schedules
from codegen.plan.context import CALLS, CP, SDPA, kind_of, merge_of
from codegen.plan.contracts import Site
from codegen.plan.errors import suggestion
from codegen.plan.findings import FREEZE_AGAIN, Finding
from codegen.plan.placement import R, Zigzag, part_of

_KEYWORDS = (CALLS, schedules.KEYWORD)


def find(subject: Subject) -> Iterator[Finding]:
    for name, placements in subject.declared.items():
        if any(isinstance(placement, Zigzag) for placement in placements):
            yield Finding("unsupported", name, "Z shards tokens, and this is a parameter", "make it R on cp")
    for site in subject.boundaries:
        yield from _shards(subject, site)
        yield from _parts(subject, site)
        if kind_of(site.contract.injection):
            yield from _wrapper(subject, site)
    yield from _schedules(subject)


def _shards(subject: Subject, site: Site) -> Iterator[Finding]:
    for axis in subject.axes:
        for src, dst in subject.moves((*site.contract.inputs, *site.contract.outputs), axis):
            if (isinstance(src, Zigzag) or isinstance(dst, Zigzag)) and (
                axis != CP or (R not in (src, dst) and src != dst)
            ):
                cause = f"it has {src} -> {dst} on {axis}, but Z is for cp, and moves only to and from R"
                yield Finding("unsupported", site.path, cause, "use S(d), or go by way of R")


def _parts(subject: Subject, site: Site) -> Iterator[Finding]:
    """The layer's arguments give the parts' lengths."""
    if CP in subject.axes:
        layer = min([site, *subject.around(site.path)], key=lambda each: len(each.path))
        known = {part_of(placement) for placement in subject.targets(layer.contract.inputs, CP)} - {None}
        moves = subject.moves((*site.contract.inputs, *site.contract.outputs), CP)
        used = {part_of(placement) for move in moves for placement in move} - {None}
        if not used <= known or known != set(range(len(known))):
            cause = f"it has a Z(d,k), but the inputs of {paths.shown(layer.path)} lack a part of that sequence"
            yield Finding("unsupported", site.path, cause, "give that layer an input for each k, counted from 0")


def _wrapper(subject: Subject, site: Site) -> Iterator[Finding]:
    rule = site.contract.injection
    assert rule and rule.inner_wrapper
    name, keywords = rule.inner_wrapper.path, rule.inner_wrapper.keywords
    if CP not in subject.axes:
        yield Finding("inactive-axis", site.path, f"{name} needs 'cp' in mesh_dim_names", "add the axis, or drop it")
        return
    if rule.local_compute_fn or rule.submodule:
        cause = f"{name} wraps the module's own forward"
        yield Finding("unsupported", site.path, cause, "drop local_compute_fn and inner_target")
    for keyword in sorted(keywords.keys() - set(_KEYWORDS)):
        cause = f"{name} has no keyword {keyword[:80]!r}{suggestion(keyword, _KEYWORDS)}"
        yield Finding("unsupported", site.path, cause, "correct the keyword, or drop it")
    if keywords.get(CALLS) not in (None, SDPA):
        yield Finding("unsupported", site.path, f"`{CALLS}` can only be {SDPA!r}", "correct it, or drop it")
    given, results = subject.targets(site.contract.inputs, CP), subject.sources(site.contract.outputs[:1], CP)
    if not (given and results and all(isinstance(placement, Zigzag) for placement in given | results)):
        yield Finding("impossible-output", site.path, f"{name} takes and gives Z shards on cp", FREEZE_AGAIN)


def _schedules(subject: Subject) -> Iterator[Finding]:
    """A schedule that merges decode attention must deliver every rank's part exactly once."""
    size = subject.plan.parallel_dims.cp_size
    merges = {s.path: merge_of(s.contract.injection, size) for s in subject.boundaries if kind_of(s.contract.injection)}
    for merge in {repr(merge): merge for merge in merges.values()}.values():
        try:
            schedules.check(schedules.schedule_of(merge, size), size)
        except schedules.ScheduleError as error:
            for path in (path for path in merges if merges[path] == merge):
                yield Finding("schedule", path, f"{schedules.KEYWORD}: {error}", error.fix)
