"""Gives each boundary its collectives, its generated forward, and the gradient sums that no forward holds."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from codegen.plan import paths
from codegen.plan.contracts import Contract, Site
from codegen.plan.forms import Form
from codegen.plan.paths import PathTable
from codegen.plan.placement import R
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.engine import Engine
from codegen.runtime.collectives.gradient_sums import ParameterSum, PortSums, UnplannedGradientGuard
from codegen.runtime.install.model_checks import ENGINE
from codegen.runtime.sharding.installation import Installation, after_forward, before_forward
from codegen.runtime.sharding.modules import owner_of


def bind_boundaries(installation: Installation, classes: PathTable[type]) -> None:
    for site, record in installation.boundaries:
        module, contract = record.module, site.contract
        for name, axis in installation.axes.items():
            record.collectives[name] = Collectives(axis, paths.shown(site.path), module)
        for parameter in site.parameters:
            owner, attribute = owner_of(module, parameter.name)
            if parameter.summed and isinstance(getattr(owner, attribute), nn.Parameter):
                hook = ParameterSum(owner, attribute, [record.collectives[axis] for axis in parameter.summed])
                before_forward(module, hook)
                before_forward(owner, hook)
        if contract.form == Form.IDENTITY:
            _hook_ports(module, contract, record.collectives)
        else:
            record.generated_class = classes.get(site.path)
            _swap_class(module, contract, record.generated_class, record.collectives)
        if _mixes_work(site):
            before_forward(module, UnplannedGradientGuard(module, contract, site.path), with_kwargs=True)


def _hook_ports(module: nn.Module, contract: Contract, collectives: Mapping[str, Collectives]) -> None:
    if not all(port.idle for port in (*contract.inputs, contract.other_inputs)):
        before_forward(module, PortSums(module, contract, collectives).before, with_kwargs=True)
    if not all(port.idle for port in (*contract.outputs, contract.other_outputs)):
        after_forward(module, PortSums(module, contract, collectives).after, prepend=True)


def _swap_class(module: nn.Module, contract: Contract, generated: Any, collectives: Mapping[str, Collectives]) -> None:
    parent, bindings = type(module), {**collectives, ENGINE: Engine(collectives, contract.ports)}
    vars(module).update(bindings)
    if contract.injection and contract.injection.inner_target not in (None, "", "self"):
        vars(module.get_submodule(contract.injection.inner_target or "")).update(bindings)
    if hasattr(module, "_can_record_outputs"):
        # transformers finds a model's output recorders by the printed name of its class.
        generated.__module__, generated.__qualname__ = parent.__module__, parent.__qualname__
        generated.__name__ = parent.__name__  # by which Trainer decides whether to shift labels
    module.__class__ = generated


def _mixes_work(site: Site) -> bool:
    """Freeze writes such an entry for a module that runs sharded code between inner boundaries."""
    outputs = site.contract.outputs
    replicated = bool(outputs) and all(placement == R for placement in outputs[0].dst)
    return site.entry.returns is not None and not site.contract.rank_local and replicated
