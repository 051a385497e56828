"""Chooses the modules that run whole on one stage, and records them with their costs and their dataflow."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import attrs
from torch import nn

from codegen.frontend.assemble import with_classes
from codegen.frontend.pipeline.flows import Dataflow
from codegen.frontend.tracing.graph import Op
from codegen.frontend.tracing.recording import Recording
from codegen.plan import paths, stages
from codegen.plan.contracts import Site, resolve
from codegen.plan.errors import PlanError
from codegen.plan.records import Layer, Pattern, Plan


@attrs.frozen
class Staging:
    ranks: int
    count: int
    splits: tuple[str, ...] = ()


def with_stages(plan: Plan, recording: Recording, staging: Staging) -> Plan:
    found = list(_layers(recording, resolve(plan), staging))
    if found == [""]:
        raise PlanError("cannot make stages: the model is a single layer")
    dataflow = Dataflow(recording, found)
    if not dataflow.order:
        raise PlanError("cannot make stages: each of the model's layers runs again after a later one")
    flops = Counter[str]()
    for op, layer in dataflow.first_run:
        flops[layer] += _flops(op)
    layers = {
        path: Layer(Pattern(""), flops[path], tuple(uses), tuple(leaves), path in dataflow.writers)
        for path in dataflow.order
        for uses, leaves in [(sorted(dataflow.uses[path]), sorted(dataflow.leaves[path]))]
    }
    runs = itertools.groupby(layers, layers.__getitem__)
    short = tuple(attrs.evolve(layer, modules=pattern) for layer, run in runs for pattern in stages.in_order(run))
    plan = attrs.evolve(plan, source=attrs.evolve(plan.source, layers=short, flows=dataflow.flows()))
    # The flows follow from the code of the layers, and from the code between them.
    around = dict.fromkeys(outer for path in found for outer in (path, *paths.ancestors(path)))
    plan = with_classes(plan, map(recording.model.get_submodule, around))
    return stages.with_stages(plan, staging.ranks, staging.count, staging.splits)


def _layers(recording: Recording, sites: Mapping[str, Site], staging: Staging) -> Iterator[str]:
    """The members of the model's lists, and the largest other modules with parameters that fit into a stage."""
    model, calls = recording.model, recording.graph.calls
    first_path = {module: path for path, module in model.named_modules()}
    limit = _size(model) / staging.count

    def visit(path: str, module: nn.Module, is_member: bool) -> Iterator[str]:
        children = [(name, child) for name, child in module.named_children() if _size(child)]
        site = sites.get(path)
        is_block = site is not None and bool(site.contract.rank_local or site.contract.injection)
        is_split = any(name != path and paths.is_under(name, path) for name in staging.splits)
        has_list, is_large = any(map(_is_list, module.modules())), _size(module) > limit
        # Sequence parallelism works across the children of a boundary.
        is_group = (
            site is None and _size(module) > limit * (1 if has_list else 1.25) if is_member else has_list or is_large
        )
        # Code that takes a list's members one by one never calls the list.
        is_bypassed = not calls.get(path) and any(calls.get(first_path[inner]) for inner in module.modules())
        if not children or is_block or not (is_split or is_group or is_bypassed or not path):
            yield path
            return
        for name, child in children:
            if first_path[child] == paths.join(path, name):
                yield from visit(first_path[child], child, name.isdecimal() or is_member)

    return visit("", model, False)


def _is_list(module: nn.Module) -> bool:
    """Of layers, and not of the steps of one, as a linear layer and its activation are."""
    return any(
        name.isdecimal() and child and child._modules and _size(child) for name, child in module._modules.items()
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.data.numel() for parameter in module.parameters())


def _flops(op: Op) -> int:
    if op.name == "scaled_dot_product_attention":
        return 4 * math.prod(op.inputs[0].shape) * op.inputs[1].shape[-2]
    if op.weight is None or op.name == "embedding" or not op.outputs:
        return 0
    made, weight = op.outputs[0].shape, op.weight.shape
    if op.name == "convolution":
        return 2 * math.prod(made) * math.prod(weight[1:])
    return (
        2 * math.prod(made) * math.prod(weight[-2:]) // (made[-1] if made and made[-1] in weight[-2:] else weight[-1])
    )
