"""Before a plan that freeze did not derive is installed, all its ranks are simulated on one small input."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.errors import InstallError, first_line
from codegen.plan.files import decisions_digest
from codegen.plan.paths import PathTable
from codegen.runtime import examples
from codegen.runtime.comparison import probe_loss, relative_error, tensors_in
from codegen.runtime.generated import Generated
from codegen.runtime.simulation import simulate, twin

# Sharded gradients follow from the others, and small parameters keep the rehearsal light.
_LARGEST_COMPARED = 2**20


def rehearse(model: nn.Module, generated: Generated, sites: Mapping[str, Site], classes: PathTable[type]) -> list[str]:
    """Raises where the plan gives other results than the whole model. Returns notes for the report."""
    plan = generated.plan
    frozen_source = all(generated.manifest.classes.get(name) == record for name, record in plan.source.classes.items())
    if plan.source.derived == decisions_digest(plan) and frozen_source:
        return []
    # The caller of a hand-written plan for a plain module may pass shards, so its inputs cannot be guessed.
    inputs = examples.for_plan(model, plan.source) if plan.source.inputs or plan.source.model_type else None
    obstacle = (
        "its injected functions decide the result" if plan.injections
        else "the model has no weights yet" if any(parameter.is_meta for parameter in model.parameters())
        else "it records no example inputs" if inputs is None
        else None
    )  # fmt: skip
    if obstacle or inputs is None:
        return [f"freeze did not derive this plan, and it was not rehearsed: {obstacle}; run `codegen verify`"]

    sharded = {paths.join(site.path, p.name) for site in sites.values() for p in site.parameters if p.sharded}
    compared = [
        name
        for name, parameter in model.named_parameters()
        if name not in sharded and parameter.is_floating_point() and parameter.numel() <= _LARGEST_COMPARED
    ]

    def step(local: nn.Module) -> dict[str, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            parameters = [local.get_parameter(name).requires_grad_() for name in compared]
            result = examples.call(local.eval(), examples.fitted(inputs, local))
            loss = probe_loss(result) if parameters else None
            gradients = () if loss is None else torch.autograd.grad(loss, parameters, materialize_grads=True)
        named = {f"the gradient of {name}": gradient for name, gradient in zip(compared, gradients, strict=False)}
        return {name: tensor.detach() for name, tensor in tensors_in(result)} | named

    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        try:
            wanted = step(twin(model))
        except Exception as error:
            return [f"freeze did not derive this plan, and the model took no example input: {first_line(error)}"]
        try:
            ranks = simulate(model, plan, sites, classes, step)
        except Exception as error:
            raise InstallError(f"this plan fails in a rehearsal on the model: {first_line(error)}") from error

    exact = all(parameter.element_size() >= 4 for parameter in model.parameters())
    # Rounding is all there is to a gradient that is zero in theory.
    floor = 1e-3 * max((float(want.abs().max()) for name, want in wanted.items() if " " in name), default=0.0)
    for got in ranks:
        for name, want in wanted.items():
            error_size = relative_error(got.get(name, want.new_empty(0)), want, floor if " " in name else 0.0)
            if error_size > (2e-3 if exact else 0.15):
                raise InstallError(
                    f"in a rehearsal, {name} differs from the single-process model's (relative error "
                    f"{error_size:.2g}); `python -m codegen verify` names the first boundary that differs"
                )
    return ["freeze did not derive this plan; a rehearsal on a small input equalled the single-process model"]
