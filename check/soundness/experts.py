"""Whether the built-in injections of expert parallelism fit their entries."""

from collections.abc import Iterator

from codegen.check.soundness.shards import alike
from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.builtins import builtin_axis
from codegen.plan.contracts import Site
from codegen.plan.errors import PlanError
from codegen.plan.experts import EP, LISTED, Settings, held_by, kind_of, settings_of, shares, stacked_placement
from codegen.plan.findings import FREEZE_AGAIN, Finding
from codegen.plan.placement import Placement, R, Sharded


def find(subject: Subject) -> Iterator[Finding]:
    regions = {site.path: site for site in subject.boundaries if builtin_axis(site.contract.injection) == EP}
    inside: dict[str, list[str]] = {path: [] for path in regions}
    for name in dict.fromkeys([*subject.shapes, *subject.declared]) if regions else ():
        if (region := next((at for at in paths.ancestors(name) if at in regions), None)) is not None:
            inside[region].append(name)
    for path, site in regions.items():
        try:
            settings = settings_of(site.contract.injection)
        except PlanError as error:
            yield Finding("unsupported", path, str(error), "correct the injection, or " + FREEZE_AGAIN)
            continue
        if EP not in subject.axes:
            cause = "its injection spreads experts, but 'ep' is not in mesh_dim_names"
            yield Finding("inactive-axis", path, cause, "add the axis, or drop the injection")
            continue
        yield from _ports(subject, site)
        listed = kind_of(site.contract.injection) == LISTED
        yield from (_listed if listed else _stacked)(subject, path, settings, inside[path])


def _ports(subject: Subject, site: Site) -> Iterator[Finding]:
    ports = (*site.contract.inputs, *site.contract.outputs)
    for placement in sorted(subject.sources(ports, EP) | subject.targets(ports, EP), key=str):
        cause = f"a tensor is {placement} on ep, but the injection takes and gives all tokens"
        yield Finding("impossible-output", site.path, cause, "make its inputs and outputs R on ep")


def _stacked(subject: Subject, path: str, settings: Settings, names: list[str]) -> Iterator[Finding]:
    count = settings.experts
    if all(subject.placement(name, EP) == R for name in names):
        yield Finding("bad-cut", path, "its injection spreads experts, but no parameter is sharded on ep", FREEZE_AGAIN)
    for name in names:
        shape, found = subject.shapes.get(name, ()), subject.placement(name, EP)
        extent = shape[0] if shape else count
        if found != R and extent % count:
            cause = f"its first dimension of {extent} does not run over {count} experts"
            yield Finding("bad-cut", name, cause, "correct the injection's count of experts, or " + FREEZE_AGAIN)
        elif found != R or (len(shape) > 1 and extent == count):
            yield from _placed(subject, name, stacked_placement(count, subject.sizes[EP], extent), extent)
        yield from _replicated_elsewhere(subject, name)


def _listed(subject: Subject, path: str, settings: Settings, names: list[str]) -> Iterator[Finding]:
    container, ranks = paths.join(path, settings.container), subject.sizes[EP]
    members: dict[str, list[str]] = {}
    for name in names:
        if paths.is_under(name, container) and "." in (relative := paths.relative(name, container)):
            members.setdefault(relative.partition(".")[0], []).append(name)
        elif subject.placement(name, EP) != R:
            yield Finding("bad-cut", name, "it is sharded on ep, but belongs to no expert", "make it R on ep")
    if len(members) != settings.experts:
        cause = f"its injection is for {settings.experts} experts, and {paths.shown(container)} has {len(members)}"
        yield Finding("bad-cut", path, cause, FREEZE_AGAIN)
        return
    owners = (rank for rank, own in enumerate(shares(settings.experts, ranks)) for _ in own)
    for member, owner in zip(sorted(members, key=paths.natural_key), owners, strict=True):
        for name in members[member]:
            yield from _placed(subject, name, held_by(owner, ranks), 1)
            yield from _replicated_elsewhere(subject, name)


def _placed(subject: Subject, name: str, wanted: Placement, extent: int) -> Iterator[Finding]:
    found = subject.placement(name, EP)
    first_dim = isinstance(found, Sharded) and found.dim in (0, -(subject.rank_of(name) or 0))
    if not first_dim or not alike(found, wanted, extent, subject.sizes[EP]):
        yield Finding("bad-cut", name, f"it is {found} on ep, but its injection needs {wanted}", f"make it {wanted}")


def _replicated_elsewhere(subject: Subject, name: str) -> Iterator[Finding]:
    for axis in (axis for axis in subject.axes if axis != EP and subject.placement(name, axis) != R):
        cause = f"it is {subject.placement(name, axis)} on {axis}, but under ep each expert runs on one rank"
        yield Finding("bad-cut", name, cause, f"make it R on {axis}")
