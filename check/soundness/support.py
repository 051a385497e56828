"""What a plan can spell but this release cannot honour. Each is refused by name."""

from collections.abc import Iterator

from codegen.check.soundness.subject import Subject
from codegen.plan.builtins import AXIS_OF
from codegen.plan.contracts import Site
from codegen.plan.experts import EP
from codegen.plan.findings import Finding
from codegen.plan.forms import Form
from codegen.plan.placement import P, Partial
from codegen.plan.records import AXES, Plan, placement_on
from codegen.plan.tp_on_ep import tangled


def find(subject: Subject) -> Iterator[Finding]:
    yield from _features(subject.plan)
    yield from _injections(subject.plan)
    for site in subject.sites.values():
        yield from _entry(site, subject.axes)


def _features(plan: Plan) -> Iterator[Finding]:
    dims = plan.parallel_dims
    if dims.tp_size > 1 and dims.loss_parallel != any(entry.holds_logits for entry in plan.param_plan.values()):
        cause = "loss_parallel and an entry's holds_logits go together, and the plan has only one of them"
        fix = "mark the head's entry with holds_logits and leave its output S(-1), or drop both"
        yield Finding("unsupported", "$.parallel_dims.loss_parallel", cause, fix)
    if dims.tp_on_ep and set(plan.mesh_dim_names) != {EP, "tp"}:
        yield Finding("unsupported", "$.parallel_dims.tp_on_ep", "it needs the axes ep and tp", "set it to false")
    elif dims.tp_on_ep and (found := tangled(plan)):
        cause = f"tp_on_ep lets install leave tp out, but the experts at {found[0]} need it"
        yield Finding("unsupported", "$.parallel_dims.tp_on_ep", cause, "set it to false, and give the mesh a tp axis")
    if plan.special_handlers:
        cause = f"special_handlers are not supported: {sorted(plan.special_handlers)[:5]}"
        yield Finding("unsupported", "$.special_handlers", cause, "give those parameters a placement: SS or C")
    if plan.module_overrides:
        cause = "module_overrides replace modules, so the plan is for another model than the one that it names"
        fix = "replace those modules in your script before install, and empty this list"
        yield Finding("unsupported", "$.module_overrides", cause, fix)
    for axis in AXES:
        # Experts may be spread over a mesh that only install knows.
        if dims.size(axis) > 1 and axis not in (*plan.mesh_dim_names, EP):
            cause = f"{axis}_size is {dims.size(axis)}, but {axis!r} is not in mesh_dim_names"
            yield Finding("inactive-axis", f"$.parallel_dims.{axis}_size", cause, "add the axis, or set its size to 1")


def _injections(plan: Plan) -> Iterator[Finding]:
    for index, rule in enumerate(plan.injections):
        where = f"$.injections[{index}]"
        targets = [target for target in (rule.local_compute_fn, rule.inner_wrapper) if target]
        if not targets:
            yield Finding("unsupported", where, "the rule names no function", "add local_compute_fn or inner_wrapper")
        for target in targets:
            if "." not in target.path and target.path not in AXIS_OF:
                cause = f"there is no built-in injection {target.path!r}"
                yield Finding("unsupported", where, cause, 'name your own: {"_target_": "package.module.function"}')


def _entry(site: Site, axes: tuple[str, ...]) -> Iterator[Finding]:
    entry, contract = site.entry, site.contract
    for name, layout in entry.params.items():
        for axis in axes:
            if isinstance(placement := placement_on(layout, axis), Partial):
                cause = f"parameter {name!r} is {placement} on {axis}, but a parameter cannot be partial"
                yield Finding("unsupported", site.path, cause, "make it R, or shard it")
    for port in contract.ports:
        for placement in (*port.src, *port.dst):
            if isinstance(placement, Partial) and placement != P:
                cause = f"{port.name!r} is {placement}, but the only reduction supported is P(sum)"
                yield Finding("unsupported", site.path, cause, "write P(sum), or reduce it in a local_compute_fn")
    if contract.form != Form.IDENTITY and contract.class_name is None:
        cause = f"this {contract.form} boundary has no class to derive from"
        yield Finding("no-class", site.path, cause, "add its class name to boundary_classes")
    wanted = ["S(-1)" if axis == "tp" else "R" for axis in axes]
    last_dim = [[str(placement) for placement in port.dst] for port in contract.outputs] == [wanted]
    if entry.holds_logits and not (last_dim and "tp" in axes):
        cause = "holds_logits needs one output that stays S(-1) on tp, and R on any other axis"
        yield Finding("unsupported", site.path, cause, "set its out_dst to S(-1)")
    if not entry.boundary:
        for sources, targets in ((entry.in_src, entry.in_dst), (entry.out_src, entry.out_dst)):
            for name in {**sources, **targets}:
                if any(placement_on(sources.get(name), a) != placement_on(targets.get(name), a) for a in axes):
                    cause = f"is_boundary is false, so the transition of {name!r} would never run"
                    yield Finding("not-a-boundary", site.path, cause, "set is_boundary to true, or drop the transition")
