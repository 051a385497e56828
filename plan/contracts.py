"""A plan worked out for each module: its form, its transitions and its gradient sums."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

import attrs

from codegen.plan import gradients, paths
from codegen.plan.forms import Collective, Form, classify_boundary_form
from codegen.plan.gradients import Axes
from codegen.plan.paths import PathTable
from codegen.plan.placement import P, Placement, R, Sharded
from codegen.plan.records import Entry, Injection, Layout, Plan, placement_on, placements_on

Placements = tuple[Placement, ...]  # one for each active axis


@attrs.frozen
class Port:
    """One tensor that enters or leaves a boundary."""

    name: str
    src: Placements
    dst: Placements
    op: Collective | None = None
    shared: Axes = ()
    summed: Axes = ()
    on_request: str | None = None

    @property
    def idle(self) -> bool:
        return self.src == self.dst and not self.shared and not self.summed


@attrs.frozen
class Parameter:
    name: str
    placements: Placements
    summed: Axes

    @property
    def sharded(self) -> bool:
        return any(placement != R for placement in self.placements)


@attrs.frozen
class Contract:
    """All that decides a boundary's generated code. Modules with equal contracts share a class."""

    class_name: str | None
    form: Form
    axes: Axes
    rank_local: Axes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    other_inputs: Port
    other_outputs: Port
    returns_tensor: bool
    deferred_biases: tuple[str, ...]
    split_biases: tuple[str, ...]
    lookup_axis: str | None
    injection: Injection | None

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, self.other_inputs, *self.outputs, self.other_outputs)


@attrs.frozen
class Site:
    """One module that has an entry. `parameters` are those it answers for, named from the module."""

    path: str
    entry: Entry
    contract: Contract
    parameters: tuple[Parameter, ...]

    @property
    def treatment(self) -> Hashable:
        """Equal for modules that the plan treats alike."""
        return self.contract, self.parameters, self.entry.tp_divide_attrs, repr(self.entry.tp_local_attrs)


@attrs.frozen
class Inventory:
    """The modules and parameters of a model, as recorded by freeze or as found live."""

    classes: Mapping[str, str]
    shapes: Mapping[str, tuple[int, ...]]

    @classmethod
    def recorded(cls, plan: Plan) -> "Inventory | None":
        if not plan.source.modules:
            return None
        classes = {path: name for key, name in plan.source.modules.items() for path in paths.expand(key)}
        return cls(classes, {path: shape for key, shape in plan.source.shapes.items() for path in paths.expand(key)})


def resolve(plan: Plan, inventory: Inventory | None = None) -> dict[str, Site]:
    """The plan's sites, outer ones first. With no inventory at all, a path may still hold a `*`."""
    inventory = inventory or Inventory.recorded(plan)
    axes: Axes = plan.mesh_dim_names
    entries = PathTable[Entry](dict(plan.param_plan.items()))
    class_names = PathTable[str](dict(plan.boundary_classes.items()))
    rules = PathTable[Injection]({match: attrs.evolve(r, match=()) for r in plan.injections for match in r.match})
    candidates: Iterable[str] = (
        inventory.classes if inventory else {*entries.keys(), *class_names.keys(), *rules.keys()}
    )

    found: dict[str, tuple[Entry, Contract]] = {}
    contracts: dict[object, Contract] = {}
    for path in sorted(candidates, key=paths.natural_key):
        if (entry := entries.get(path)) is None:
            continue
        around = _rank_local_around(path, found)
        name = class_names.get(path) or (inventory.classes[path] if inventory else None)
        key = (id(entry), name, id(rules.get(path)), around)
        if key not in contracts:
            contracts[key] = _contract(entry, name, rules.get(path), axes, around)
        found[path] = entry, contracts[key]

    parameters = _parameters(found, inventory.shapes if inventory else (), axes)
    return {path: Site(path, entry, contract, tuple(parameters[path])) for path, (entry, contract) in found.items()}


def group_sites(
    plan: Plan, sites: Mapping[str, Site], apart: Callable[[Site], Hashable] = lambda _: None
) -> list[tuple[list[str], Site]]:
    """Equal sites together, unless `apart` differs for them: their patterns, and the first of them."""
    groups: dict[object, list[Site]] = defaultdict(list)
    for site in sites.values():
        groups[site.treatment, apart(site)].append(site)
    inventory = Inventory.recorded(plan)
    among = paths.census(inventory.classes) if inventory else None
    return [(paths.compress((site.path for site in group), among), group[0]) for group in groups.values()]


def _rank_local_around(path: str, found: Mapping[str, tuple[Entry, Contract]]) -> Axes:
    return next((found[outer][1].rank_local for outer in paths.ancestors(path) if outer in found), ())


def _contract(entry: Entry, class_name: str | None, injection: Injection | None, axes: Axes, around: Axes) -> Contract:
    form = classify_boundary_form(entry, axes, injection)
    inside = gradients.rank_local_axes(entry, form.form, axes, around)

    def port(name: str, src: Layout | None, dst: Layout | None, op: Collective | None, entering: bool) -> Port:
        before, after = placements_on(src, axes), placements_on(dst, axes)
        left, entered = (around, inside) if entering else (inside, around)
        if not entering and name in entry.out_reported:
            left = entered = ()  # only the caller sees it, so its gradient arrives complete
        shared, summed = gradients.crossing(before, after, axes, left, entered)
        request = None if entering else entry.out_on_request.get(name)
        return Port(name, before, after, None if form.form == Form.GENERIC else op, shared, summed, request)

    inputs = tuple(
        port(n, entry.in_src.get(n), entry.in_dst.get(n), form.in_ops.get(n), True) for n in entry.input_names
    )
    outputs = tuple(
        port(n, entry.out_src.get(n), entry.out_dst.get(n), form.out_ops.get(n), False) for n in entry.output_names
    )
    return Contract(
        class_name=class_name,
        form=form.form,
        axes=axes,
        rank_local=inside,
        inputs=inputs,
        outputs=outputs,
        other_inputs=port("other arguments", None, None, None, True),
        other_outputs=Port("other results", (), ())
        if entry.returns
        else port("other results", None, None, None, False),
        returns_tensor=entry.returns == "tensor",
        deferred_biases=entry.deferred_bias_params,
        split_biases=entry.split_bias_params,
        lookup_axis=None if form.form == Form.REGION else _lookup_axis(entry, axes),
        injection=injection,
    )


def _lookup_axis(entry: Entry, axes: Axes) -> str | None:
    """Replicated inputs, a table sharded by rows and a partial sum: only an embedding does that."""
    for axis in axes if entry.output_names else ():
        table = placement_on(entry.params.get("weight"), axis)
        replicated = all(placement_on(layout, axis) == R for layout in entry.in_dst.values())
        partial = placement_on(entry.out_src.get(entry.output_names[0]), axis) == P
        alone = all(placement_on(layout, axis) == R for name, layout in entry.params.items() if name != "weight")
        if isinstance(table, Sharded) and table.dim in (0, -2) and replicated and partial and alone:
            return axis
    return None


def _parameters(
    found: Mapping[str, tuple[Entry, Contract]], known: Collection[str], axes: Axes
) -> dict[str, list[Parameter]]:
    """Each parameter under the innermost site around it, whichever entry declares it."""
    declared = {paths.join(path, n): layout for path, (entry, _) in found.items() for n, layout in entry.params.items()}
    # A deferred bias is added after the exit, so it belongs to the code that its sum has become.
    deferred = {
        paths.join(path, name): _after_exit(contract, _rank_local_around(path, found))
        for path, (_, contract) in found.items()
        for name in contract.deferred_biases
    }
    result: dict[str, list[Parameter]] = defaultdict(list)
    for name in sorted({*declared, *deferred, *known}, key=paths.natural_key):
        owner = next((outer for outer in paths.ancestors(name) if outer in found), None)
        if owner is not None:
            placements = placements_on(declared.get(name), axes)
            summed = gradients.parameter_sums(placements, axes, deferred.get(name, found[owner][1].rank_local))
            if summed or name in declared:
                result[owner].append(Parameter(paths.relative(name, owner), placements, summed))
    return result


def _after_exit(contract: Contract, around: Axes) -> Axes:
    """Where the exit sums the output's gradient, the bias lies before that sum and gets all of it."""
    if not contract.outputs:
        return ()
    port = contract.outputs[0]
    pairs = zip(contract.axes, port.dst, strict=True)
    return tuple(axis for axis, placement in pairs if placement != R or (axis in around and axis not in port.summed))
