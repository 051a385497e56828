"""The facts that `explain` shows. The table, the page and the JSON all print this one record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from codegen.check.explain import sizes
from codegen.check.explain.experts import exchange_bytes
from codegen.check.explain.memory import memory_of
from codegen.check.explain.stages import StageReport, fullest_rank, stage_reports
from codegen.check.soundness import find_unsound
from codegen.check.soundness.subject import Subject
from codegen.plan import paths
from codegen.plan.contracts import Parameter, Port, Site, group_sites
from codegen.plan.experts import is_offloaded, kind_of, offloads
from codegen.plan.findings import Finding
from codegen.plan.placement import Placement, R
from codegen.plan.records import Pattern, Plan
from codegen.plan.transitions import collective


@attrs.frozen
class Transition:
    side: str
    tensor: str
    axis: str
    src: str
    dst: str
    collective: str
    on_request: str | None
    bytes_per_token: int | None

    def __str__(self) -> str:
        asked = f", if {self.on_request}" if self.on_request else ""
        return f"{self.side} {self.tensor}: {self.src} -> {self.dst}, {self.collective} on {self.axis}{asked}"


@attrs.frozen
class Group:
    """Modules that the plan treats alike. Bytes are for all of them together."""

    patterns: list[str]
    modules: list[str]
    class_name: str | None
    form: str
    injected: list[str]
    offloaded: bool
    parameters: dict[str, str]
    transitions: list[Transition]
    unmoved: list[str]
    gradient_sums: list[str]
    parameter_bytes_per_rank: int | None
    bytes_per_token: int | None


@attrs.frozen
class Report:
    """Sizes are None where the plan does not record the shapes. `replicated` maps each reason to its modules.

    With stages, `parameter_bytes_per_rank` is for the fullest rank, and the other sizes are for all stages together.
    """

    model: str | None
    mesh: dict[str, int]
    dtype: str
    boundaries: list[Group]
    parameter_bytes_outside_boundaries: int | None
    parameter_bytes_per_rank: int | None
    parameter_bytes: int | None
    bytes_per_token: int | None
    replicated: dict[str, list[str]]
    findings: list[Finding]
    method: str = sizes.METHOD
    offloaded_bytes_per_rank: int | None = 0  # the part of a rank's parameters that stays in host memory
    stages: list[StageReport] = attrs.field(factory=list)
    memory: dict[str, int | None] = attrs.field(factory=dict)  # of the fullest rank, by part
    memory_method: str = ""

    @property
    def total_memory(self) -> int | None:
        return sizes.total(self.memory.values())

    @property
    def total_of_rows(self) -> int | None:
        held = (group.parameter_bytes_per_rank for group in self.boundaries)
        return sizes.total([*held, self.parameter_bytes_outside_boundaries])

    @property
    def title(self) -> str:
        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh.items()) or "no active axis"
        return f"{self.model or 'plan'}: {mesh}, {self.dtype}"


def build_report(plan: Plan) -> Report:
    subject = Subject(plan, None, {})
    held = sizes.parameter_bytes(subject)
    by_site: dict[str | None, int] = defaultdict(int)
    for name, (_, local) in held.items():
        by_site[next((site.path for site in subject.around(name)), None)] += local

    tied_to = {paths.family(b): paths.family(a) for a, b in plan.tied_pairs if held and b not in held}

    def placed(site: Site, parameter: Parameter) -> str:
        twin = tied_to.get(paths.family(paths.join(site.path, parameter.name)))
        return layout_text(subject.axes, parameter.placements) + (f", tied to {twin}" if twin else "")

    groups = []
    for patterns, first in group_sites(plan, subject.sites):
        members = [site for site in subject.sites.values() if site.treatment == first.treatment]
        # With no inventory, nobody knows how many layers a `*` stands for.
        countable = not any("*" in site.path for site in members)
        moved = (_bytes_per_token(subject, site) for site in members)
        injection = first.contract.injection
        targets = (injection.local_compute_fn, injection.inner_wrapper) if injection else ()
        transitions = list(_transitions(subject, first))
        groups.append(
            Group(
                patterns=[paths.shown(pattern) for pattern in patterns],
                modules=[site.path for site in members],
                class_name=first.contract.class_name,
                form=str(first.contract.form),
                injected=[target.path for target in targets if target],
                offloaded=is_offloaded(injection),
                parameters={p.name: placed(first, p) for p in first.parameters if p.sharded},
                transitions=transitions,
                unmoved=list(_unmoved(first)),
                gradient_sums=list(_gradient_sums(first)),
                parameter_bytes_per_rank=sum(by_site[site.path] for site in members) if held else None,
                bytes_per_token=sizes.total(moved) if countable or not (transitions or injection) else None,
            )
        )
    replicated: dict[str, list[str]] = defaultdict(list)
    for pattern, reason in plan.replicated.items():
        replicated[reason].append(paths.shown(pattern))
    source = plan.source
    mesh = {axis: size for axis, size in plan.axis_sizes.items() if not (axis == "ep" and plan.has_derived_ep)}
    mesh = {"ep": plan.parallel_dims.ep_size} if plan.parallel_dims.tp_on_ep else mesh
    local_bytes = {name: local for name, (_, local) in held.items()}
    on_a_rank = fullest_rank(plan, local_bytes) if held else None
    memory, memory_method = memory_of(plan, on_a_rank)
    return Report(
        model=source.architecture or source.model_type or source.factory or source.modules.get(Pattern("")),
        mesh=plan.pipeline_size | mesh,
        dtype=sizes.dtype_of(subject),
        boundaries=groups,
        parameter_bytes_outside_boundaries=by_site[None] if held else None,
        parameter_bytes_per_rank=on_a_rank,
        parameter_bytes=sum(full for full, _ in held.values()) if held else None,
        bytes_per_token=sizes.total(group.bytes_per_token for group in groups),
        replicated=dict(replicated),
        findings=find_unsound(plan),
        offloaded_bytes_per_rank=sizes.offloaded_bytes(subject, held) if offloads(plan) else 0,
        stages=stage_reports(plan, local_bytes),
        memory=memory,
        memory_method=memory_method,
    )


def layout_text(axes: Sequence[str], placements: Sequence[Placement]) -> str:
    placed = [(axis, placement) for axis, placement in zip(axes, placements, strict=True) if placement != R]
    return ", ".join(f"{axis} {placement}" if len(axes) > 1 else str(placement) for axis, placement in placed) or "R"


def _bytes_per_token(subject: Subject, site: Site) -> int | None:
    moved = [transition.bytes_per_token for transition in _transitions(subject, site)]
    if injection := site.contract.injection:  # any other function does its own communication
        is_built_in = kind_of(injection) and not injection.inner_wrapper
        moved.append(exchange_bytes(subject, site) if is_built_in else None)
    return sizes.total(moved)


def _transitions(subject: Subject, site: Site) -> Iterator[Transition]:
    for side, ports in (("entry", site.contract.inputs), ("exit", site.contract.outputs)):
        for port in ports:
            for axis, src, dst in zip(subject.axes, port.src, port.dst, strict=True):
                if src != dst:
                    moved = sizes.bytes_per_token(subject, site, port, side == "entry", axis)
                    kind = collective(src, dst)
                    yield Transition(side, port.name, axis, str(src), str(dst), kind, port.on_request, moved)


def _unmoved(site: Site) -> Iterator[str]:
    """The tensors that cross the boundary in parts, with no transition."""
    for side, ports in (("entry", site.contract.inputs), ("exit", site.contract.outputs)):
        for port in ports:
            if port.src == port.dst and set(port.src) - {R}:
                yield f"{side} {port.name}: stays {layout_text(site.contract.axes, port.src)}"


def _gradient_sums(site: Site) -> Iterator[str]:
    """One line for each set of axes, naming the tensors and parameters whose gradients are summed over it."""
    names: dict[tuple[str, ...], list[str]] = defaultdict(list)
    tensors: list[Port | Parameter] = [*site.contract.ports, *site.parameters]
    if site.contract.lookup_axis:  # token ids have no gradient
        tensors = tensors[len(site.contract.inputs) :]
    for tensor in tensors:
        if tensor.summed:
            names[tensor.summed].append(tensor.name)
    return (f"{'+'.join(axes)}: {', '.join(summed)}" for axes, summed in names.items())
