"""Whether a live model is the one that a plan describes. Nothing here changes it or communicates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from codegen.plan import Plan, paths
from codegen.plan.configs import parse_config
from codegen.plan.contracts import Contract, Inventory, Site, resolve
from codegen.plan.forms import Form
from codegen.plan.paths import PathTable, shown
from codegen.plan.placement import R, Sharded
from codegen.plan.transitions import may_share_dim
from codegen.runtime.sharding.attributes import local_values
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.modules import is_diffusers_model, named_tensors, owner_of
from codegen.runtime.sharding.spec import is_distributed

ENGINE = "parallel_engine"


def live_inventory(model: nn.Module, plan: Plan) -> Inventory:
    """Buffers count only where the plan places them."""
    classes = {path: type(module).__name__ for path, module in model.named_modules(remove_duplicate=False)}
    placed = PathTable({paths.join(key, name): True for key, entry in plan.param_plan.items() for name in entry.params})
    tensors = [(name, tensor) for name, _, _, tensor in named_tensors(model)]
    return Inventory(classes, {n: tuple(t.shape) for n, t in tensors if isinstance(t, nn.Parameter) or placed.get(n)})


def model_mismatches(model: nn.Module, plan: Plan, live: Inventory) -> Iterator[str]:
    """How the model differs from the one that the plan was made for."""
    if installation_of(model):
        yield "a plan is already installed on this model"
        return
    for name, _, _, tensor in named_tensors(model):
        if is_distributed(tensor):
            yield f"{name} is already distributed; install before FSDP or DTensor"
            return
    if recorded := Inventory.recorded(plan):
        yield from _differences("module", recorded.classes, live.classes)
        yield from _differences("parameter", _with_live_labels(model, plan, recorded, live), live.shapes)
    wanted = PathTable[str](dict(plan.boundary_classes.items()))
    for path, name in live.classes.items():
        if (expected := wanted.get(path)) and expected.rpartition(".")[2] != name:
            yield f"{shown(path)} is a {name}, and the plan is for a {expected}"

    settings = config_settings(model)
    for key, value in plan.source.structure.items():
        if type(value) is int and (found := settings.get(key, value)) != value:
            yield f"config.{key} is {found!r}, and the plan is for {value}"
    for pattern, value in plan.source.attributes.items():
        for name in paths.expand(pattern):
            try:
                found = getattr(*owner_of(model, name))
            except AttributeError:
                found = None
            if (list(found) if isinstance(found, tuple) else found) != value:
                yield f"{name} is {found!r}, and the plan is for {value!r}"


def _with_live_labels(model: nn.Module, plan: Plan, recorded: Inventory, live: Inventory) -> dict[str, tuple[int, ...]]:
    """The plan's shapes. A head may have another number of labels, as long as the plan does not shard those."""
    before, now = len(plan.source.config.get("id2label") or "01"), getattr(getattr(model, "config", 0), "num_labels", 0)
    shapes = dict(recorded.shapes)
    if not now or now == before:
        return shapes
    sites = resolve(plan).values()
    placed = {paths.join(site.path, p.name): p.placements for site in sites for p in site.parameters}
    for name, shape in shapes.items():
        sharded = {each.dim % len(shape) for each in placed.get(name, ()) if isinstance(each, Sharded)}
        for dim, (planned, found) in enumerate(zip(shape, live.shapes.get(name, ()), strict=False)):
            if dim not in sharded and planned * now == found * before:
                shapes[name] = (*shape[:dim], found, *shape[dim + 1 :])
    return shapes


def site_mismatches(model: nn.Module, plan: Plan, sites: Mapping[str, Site], classes: PathTable[type]) -> Iterator[str]:
    """What keeps the sites from being bound to this model's modules."""
    emitted = PathTable({path: site.contract for path, site in resolve(plan).items()})
    seen: dict[int, Site] = {}
    for path, site in sites.items():
        module, contract, generated = model.get_submodule(path), site.contract, classes.get(path)
        if seen.setdefault(id(module), site).contract != contract:
            yield f"{shown(path)} and {seen[id(module)].path} are one module, with two different entries"
        if contract.form != Form.IDENTITY:
            if generated is None or emitted.get(path) != contract:
                yield f"{shown(path)}: the generated code does not hold this boundary's contract; give it its own entry"
            elif (parent := generated.__bases__[0]) is not type(module):
                yield f"{shown(path)} is a {_full_name(type(module))}, and the code is for a {_full_name(parent)}"
            if "forward" in vars(module):
                yield f"{shown(path)} has a forward of its own, which would hide the generated one"
            for name in (*contract.axes, ENGINE):
                if hasattr(module, name):
                    yield f"{shown(path)} already has an attribute {name!r}, which generated code needs"
            for cause in (*_bad_target(module, contract), *_bad_nesting(contract)):
                yield f"{shown(path)}: {cause}"
        if contract.lookup_axis and not is_plain_table(module):
            yield f"{shown(path)}: only an nn.Embedding without max_norm or scale_grad_by_freq can be sharded by rows"
        try:
            local_values(module, site.entry, 0, plan.parallel_dims.tp_size)
        except (AttributeError, ValueError) as error:
            yield f"{shown(path)}: {error}"
    yield from _broken_ties(model, plan, sites)


def is_plain_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq


def _bad_target(module: nn.Module, contract: Contract) -> Iterator[str]:
    target = contract.injection.inner_target if contract.injection else None
    if target and target != "self" and target not in dict(module.named_modules(remove_duplicate=False)):
        yield f"inner_target {target!r} is none of its submodules"


def _bad_nesting(contract: Contract) -> Iterator[str]:
    """A bare collective gathers or shards a rank's own tensor, which is right only for the innermost axis."""
    for port in (port for port in contract.ports if port.op):
        at = contract.axes.index("tp")
        for axis, inner in zip(contract.axes[at + 1 :], port.src[at + 1 :], strict=True):
            if may_share_dim(inner, port.src[at]) or may_share_dim(inner, port.dst[at]):
                yield f"tp and {axis} may shard one dimension of {port.name!r}; put tp last in mesh_dim_names"


def _broken_ties(model: nn.Module, plan: Plan, sites: Mapping[str, Site]) -> Iterator[str]:
    untouched = ((R,) * len(plan.mesh_dim_names), ())
    treatment = {paths.join(s.path, p.name): (p.placements, p.summed) for s in sites.values() for p in s.parameters}
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    for first, *others in names.values():
        for other in others:
            if treatment.get(first, untouched) != treatment.get(other, untouched):
                yield f"{first} and {other} are tied, but the plan places or sums them differently"


def _differences(what: str, planned: Mapping[str, object], live: Mapping[str, object]) -> Iterator[str]:
    for path in sorted({*planned, *live}, key=paths.natural_key):
        if path not in live:
            yield f"the model has no {what} {shown(path)}"
        elif path not in planned:
            yield f"the plan was frozen without the {what} {shown(path)}"
        elif planned[path] != live[path]:
            yield f"{what} {shown(path)} is {live[path]}, and the plan is for {planned[path]}"


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def config_settings(model: nn.Module) -> dict[str, Any]:
    """The config of a transformers or diffusers model as JSON values, and nothing for another model."""
    config: Any = model if is_diffusers_model(model) else getattr(model, "config", None)
    # transformers tags the floats that JSON lacks.
    return parse_config(config.to_json_string()) if hasattr(config, "to_json_string") else {}
