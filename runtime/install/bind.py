"""Changing a model that has been found to fit: shards, attributes, classes and hooks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.forms import Form
from codegen.plan.paths import PathTable
from codegen.plan.placement import R
from codegen.runtime.collectives.differentiable import Collectives, ModelInput
from codegen.runtime.collectives.engine import Engine, collectives_for
from codegen.runtime.collectives.gradient_sums import ParameterSum, PortSums, UnplannedGradientGuard
from codegen.runtime.collectives.overlap import overlap_backward
from codegen.runtime.install.model_checks import ENGINE, INSTALLED
from codegen.runtime.parallel.context import binding as context
from codegen.runtime.parallel.experts import binding as experts
from codegen.runtime.parallel.loss.gathered_logits import take_lean_loss
from codegen.runtime.parallel.loss.sharded_logits import keep_logits_sharded
from codegen.runtime.parallel.sequence.layers import guard_layer_order, report_whole_activations, stream_dim
from codegen.runtime.sharding import parameters as shards
from codegen.runtime.sharding.attributes import local_values, set_local
from codegen.runtime.sharding.axis import Axis, Wire
from codegen.runtime.sharding.installation import mark_places
from codegen.runtime.sharding.modules import owner_of

BINDINGS = {"ep": experts, "cp": context}


def bind(
    model: nn.Module,
    sites: Mapping[str, Site],
    classes: PathTable[type],
    axes: Mapping[str, Axis],
    release: bool = True,
) -> None:
    """With `release` off, shards stay views of the whole weights."""
    sites = experts.without_sums(sites)
    wires: list[Wire] = []
    bound: set[int] = set()
    model_input = ModelInput()
    if any(stream_dim(site, sites) is not None for site in sites.values()):
        model.register_forward_pre_hook(model_input, with_kwargs=True)
    for path, site in sites.items():
        module = model.get_submodule(path)
        if id(module) in bound:
            continue
        bound.add(id(module))
        collectives = {name: collectives_for(axis, paths.shown(path), module) for name, axis in axes.items()}
        for on_axis in collectives.values():
            wires.append(on_axis.wire)
            on_axis.model_input = model_input
        _place_parameters(module, site, collectives, bound, release)
        if tp := collectives.get("tp"):
            for name, value in local_values(module, site.entry, tp.rank, tp.size).items():
                set_local(module, name, value)
        if site.contract.form == Form.IDENTITY:
            _hook_ports(module, site, collectives)
        else:
            _swap_class(module, site, classes.get(path), collectives)
        if site.entry.holds_logits:
            keep_logits_sharded(model, module, collectives["tp"])
        if (dim := stream_dim(site, sites)) is not None:
            report_whole_activations(model, path, dim, collectives["tp"])
        if _mixes_work(site):
            module.register_forward_pre_hook(UnplannedGradientGuard(module, site.contract, path), with_kwargs=True)
    if tp_sites := {path: site for path, site in sites.items() if "tp" in site.contract.axes}:
        guard_layer_order(model, tp_sites)
    for path, site in tp_sites.items():
        if site.contract.form == Form.TP_COLLECTIVE and _sums_an_input(site):
            overlap_backward(model.get_submodule(path))
    if head := _gathered_head(model, sites):
        take_lean_loss(model, model.get_submodule(head))
    vars(model)[INSTALLED] = wires
    mark_places(model, sites, axes, wires)
    for name, binding in BINDINGS.items():
        if name in axes:
            binding.bind(model, sites, axes)


def wires_of(model: nn.Module) -> list[Wire]:
    return [wire for module in model.modules() for wire in vars(module).get(INSTALLED, ())]


def _gathered_head(model: nn.Module, sites: Mapping[str, Site]) -> str | None:
    """The widest linear layer whose result is gathered."""
    widths = {
        path: sum(tp.output_widths)
        for path, site in sites.items()
        if (tp := vars(model.get_submodule(path)).get("tp")) and tp.output_widths and site.contract.outputs
        if all(placement == R for placement in site.contract.outputs[0].dst)
    }
    return max(widths, key=widths.__getitem__, default=None)


def _place_parameters(
    module: nn.Module, site: Site, collectives: Mapping[str, Collectives], done: set[int], release: bool
) -> None:
    for parameter in site.parameters:
        owner, attribute = owner_of(module, parameter.name)
        tensor = getattr(owner, attribute)
        if parameter.sharded:
            # A tied tensor is cut once, so its whole shape is kept for the other owners.
            whole_shape = vars(tensor).setdefault("_parallel_whole_shape", tensor.shape)
            cuts = shards.plan_cuts(whole_shape, parameter.placements, collectives)
            shards.remember(owner, attribute, cuts)
            if id(tensor) not in done:
                done.add(id(tensor))
                shards.shrink(tensor, cuts, release)
        if parameter.summed and isinstance(tensor, nn.Parameter):
            hook = ParameterSum(owner, attribute, [collectives[axis] for axis in parameter.summed])
            for user in {module, owner}:
                user.register_forward_pre_hook(hook)


def _hook_ports(module: nn.Module, site: Site, collectives: Mapping[str, Collectives]) -> None:
    contract = site.contract
    if not all(port.idle for port in (*contract.inputs, contract.other_inputs)):
        module.register_forward_pre_hook(PortSums(module, contract, collectives).before, with_kwargs=True)
    if not all(port.idle for port in (*contract.outputs, contract.other_outputs)):
        module.register_forward_hook(PortSums(module, contract, collectives).after, prepend=True)


def _swap_class(module: nn.Module, site: Site, generated: Any, collectives: Mapping[str, Collectives]) -> None:
    contract, parent = site.contract, type(module)
    bindings = {**collectives, ENGINE: Engine(collectives, contract.ports)}
    vars(module).update(bindings)
    if contract.injection and contract.injection.inner_target not in (None, "", "self"):
        vars(module.get_submodule(contract.injection.inner_target or "")).update(bindings)

    whole_inputs = all(port.src == port.dst for port in contract.inputs)
    plain_linear = parent.forward is nn.Linear.forward and contract.injection is None and whole_inputs
    for pieces, on_axis in shards.cuts_of(module, "weight"):
        if on_axis.wire.axis.name == contract.lookup_axis:
            rows = pieces.indices(on_axis.rank)
            table = torch.full((pieces.extent, 1), -1, device="cpu")
            table[rows, 0] = torch.arange(len(rows), device="cpu")
            on_axis.row_of_token = table
            assert isinstance(module, nn.Embedding)
            if module.padding_idx is not None:
                module.padding_idx = row if (row := int(table[module.padding_idx])) >= 0 else None
        elif plain_linear and pieces.dim == 0:
            on_axis.output_widths = pieces.sizes  # saves each gather a round of asking for them

    if hasattr(module, "_can_record_outputs"):
        # transformers finds a model's output recorders by the printed name of its class.
        generated.__module__, generated.__qualname__ = parent.__module__, parent.__qualname__
        generated.__name__ = parent.__name__  # by which Trainer decides whether to shift labels
    module.__class__ = generated


def _sums_an_input(site: Site) -> bool:
    """With an all_reduce. A gathered input's sum is a reduce_scatter."""
    return any("tp" in port.summed and port.op is None for port in site.contract.inputs)


def _mixes_work(site: Site) -> bool:
    """Freeze writes such an entry for a module that runs sharded code between inner boundaries."""
    outputs = site.contract.outputs
    whole = bool(outputs) and all(placement == R for placement in outputs[0].dst)
    return site.entry.returns is not None and not site.contract.rank_local and whole
