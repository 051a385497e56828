"""A plan together with its model on the meta device."""

import math
from pathlib import Path

import attrs
import torch
from torch import nn

from codegen.emitter import render, resolve_classes, write
from codegen.harness.models import Built, build_named, build_recorded
from codegen.plan import Plan
from codegen.plan.errors import PlanError
from codegen.plan.experts import EP
from codegen.runtime.install import model_checks as fit
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.model_checks import config_settings
from codegen.runtime.parallel.experts.folding import unfoldable


def weightless(plan: Plan, name: str | None) -> tuple[Plan, Built]:
    """The named model or else the recorded one, and the plan with a source that builds it."""
    with torch.device("meta"):
        built = build_named(name) if name else build_recorded(plan.source)
    if mismatch := next(fit.model_mismatches(built.model, plan, fit.live_inventory(built.model, plan)), None):
        raise PlanError(f"the model is not the one that the plan is for: {mismatch}")
    built.model.eval()
    return with_source_of(plan, built), built


def with_source_of(plan: Plan, built: Built) -> Plan:
    cls = type(built.model)
    source = attrs.evolve(
        plan.source,
        factory=built.factory,
        config=config_settings(built.model),
        architecture=cls.__name__,
        module_name=plan.source.module_name or cls.__module__,
    )
    return attrs.evolve(plan, source=source)


def mesh_sizes(plan: Plan) -> dict[str, int]:
    """The smallest mesh. Experts are folded over the other axes, and over replicas where those have too few ranks."""
    return plan.pipeline_size | stage_sizes(plan)


def stage_sizes(plan: Plan) -> dict[str, int]:
    """The part of that mesh which runs one stage."""
    sizes = plan.axis_sizes
    others = {axis: size for axis, size in sizes.items() if axis != EP}
    if EP not in sizes or not others or not plan.source.derived or any(unfoldable(plan)):
        return sizes
    replicas = sizes[EP] // math.gcd(sizes[EP], math.prod(others.values()))
    return others if replicas == 1 else {"dp": replicas, **others}


def emit_unchecked(plan: Plan, folder: Path) -> Generated:
    """Sound or not."""
    write(render(plan, resolve_classes(plan)[0]), folder)
    return Generated.read(folder)


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
