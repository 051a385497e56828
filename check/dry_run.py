"""Before a plan that freeze did not derive is installed, all its ranks are simulated on small inputs."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from codegen.harness import examples
from codegen.harness.comparison import probe_loss, relative_error
from codegen.harness.lengths import lengthened
from codegen.harness.simulation import simulate, twin
from codegen.plan import Plan
from codegen.plan.context import kind_of
from codegen.plan.contracts import Site
from codegen.plan.errors import InstallError, PlanError, first_line
from codegen.plan.placement import R
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.install.optional_outputs import FLAGS, refusal
from codegen.runtime.install.validation import DryRun, Prepared, is_derived
from codegen.runtime.parallel.loss.sharded_logits import full_logits
from codegen.runtime.sharding.modules import is_transformer, named_tensors, owner_of
from codegen.runtime.sharding.parameters import spec_of

Step = Callable[[nn.Module], dict[str, Tensor]]

# Numbers of elements. Of a model that is not small, only the small parameters are copied and differentiated.
_SMALL_MODEL, _SMALL_PARAMETER = 2**26, 2**20
_GRADIENT = "the gradient of "
_PREFIX = "freeze did not derive this plan for this model"


class _NoReference(Exception):
    """The step is at fault, not the plan: the single-process model cannot take it either, for one."""


def dry_run(model: nn.Module, prepared: Prepared) -> DryRun:
    """Raises where the plan gives other results than the whole model."""
    plan, sites = prepared.generated.plan, prepared.sites
    if is_derived(model, prepared.generated):
        return DryRun()
    if not all(map(kind_of, plan.injections)):
        return _skipped(model, sites, "its injected functions decide the result")
    if any(parameter.is_meta for parameter in model.parameters()):
        return _skipped(model, sites, "the model has no weights yet")
    inputs = examples.for_plan(model, plan.source)
    if inputs is None:
        return _skipped(model, sites, "it has no source.inputs")
    inputs = lengthened(inputs, plan)

    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        try:
            stand_in, light = _stand_in(model)
            if _is_guessed(plan) and _caller_sees_shards(twin(stand_in), sites, inputs):
                return _skipped(model, sites, "its caller passes or gets shards")
            difference = functools.partial(_difference, stand_in, prepared)
            problem = difference(functools.partial(_train, inputs, light))
        except _NoReference as error:
            return _skipped(model, sites, f"the model took no example input ({error})")

        def optional(step: Step) -> str:
            try:
                return difference(step)
            except _NoReference:
                return ""

        generates = is_transformer(model) and hasattr(model, "generate") and "input_ids" in inputs
        if generates and not problem:
            problem = optional(functools.partial(_decode, inputs))
        if problem:
            raise InstallError(f"in a dry run, {problem}; `python -m codegen verify` names the boundary at fault")
        flags = FLAGS if is_transformer(model) else ()
        refused = tuple(flag for flag in flags if optional(functools.partial(_train_with, flag, inputs, light)))
    return DryRun((f"{_PREFIX}; a dry run equalled the single-process model", *map(refusal, refused)), refused)


def _is_guessed(plan: Plan) -> bool:
    """Whether the plan leaves open how its model is called."""
    return not (plan.source.inputs or plan.source.model_type)


def _caller_sees_shards(local: nn.Module, sites: Mapping[str, Site], inputs: examples.Inputs) -> bool:
    """Whether a boundary at either end of the model, or one that touches its input or result, has a shard outside."""
    entered: list[tuple[bool, Any]] = []
    left: list[tuple[bool, Any]] = []
    for path, site in sites.items():
        takes = any(placement != R for port in site.contract.inputs for placement in port.src)
        gives = any(placement != R for port in site.contract.outputs for placement in port.dst)
        if site.entry.boundary:
            module = local.get_submodule(path)
            module.register_forward_pre_hook(functools.partial(_note_call, entered, takes), with_kwargs=True)
            module.register_forward_hook(functools.partial(_note_call, left, gives))
    given = examples.fitted(inputs, local)
    try:
        with torch.no_grad():
            result = examples.call(local, given)
    except Exception as error:
        raise _NoReference(first_line(error)) from error
    outer = {id(tensor) for _, tensor in tensors_in([given, result])}
    passed = [tensor for sharded, values in entered if sharded for _, tensor in tensors_in(values)]
    returned = [tensor for sharded, values in left if sharded for _, tensor in tensors_in(values[-1])]
    at_an_end = any(sharded for sharded, _ in entered[:1] + left[-1:])
    return at_an_end or any(id(tensor) in outer for tensor in passed + returned)


def _note_call(calls: list[tuple[bool, Any]], sharded: bool, _: nn.Module, *values: Any) -> None:
    calls.append((sharded, values))


def _skipped(model: nn.Module, sites: Mapping[str, Site], obstacle: str) -> DryRun:
    # Attention weights are a second output, so a plan that declares none leaves each rank its own heads.
    declared = any(len(site.contract.outputs) > 1 for site in sites.values())
    cut = any(p.sharded for site in sites.values() if "att" in site.path.lower() for p in site.parameters)
    refused = ("output_attentions",) if is_transformer(model) and cut and not declared else ()
    note = f"{_PREFIX}, and it had no dry run: {obstacle}; run `python -m codegen verify`"
    return DryRun((note, *map(refusal, refused)), refused, skipped=True)


def _stand_in(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """A copy with noise on its weights, so that zeros and ones hide nothing, and the names of its light parameters."""
    try:
        local = twin(model).eval()
    except Exception as error:
        raise _NoReference(first_line(error)) from error
    small = sum(parameter.numel() for parameter in local.parameters()) <= _SMALL_MODEL
    for _, _, _, tensor in named_tensors(local):
        if small or tensor.numel() <= _SMALL_PARAMETER:
            tensor.data = _widened(tensor.data)
    generator, light = torch.Generator("cpu").manual_seed(0), []
    for name, parameter in local.named_parameters():
        wanted = parameter.is_floating_point() and (small or parameter.numel() <= _SMALL_PARAMETER)
        if wanted or (parameter.is_floating_point() and not parameter.any()):
            scale = 0.5 * max(parameter.shape) ** -0.5 if parameter.dim() > 1 and parameter.numel() else 0.1
            noise = scale * torch.randn(parameter.shape, generator=generator, device="cpu")
            parameter.data = parameter.detach() + noise.to(parameter)
        parameter.requires_grad_(wanted)
        light += [name] * wanted
    return local, light


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_half(tensor) else tensor


class _InSinglePrecision(TorchDispatchMode):
    """In half precision a deep model's rounding looks like a fault. Large weights are widened one use at a time."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aliases = func.is_view or func._schema.is_mutable
        return func(*(args if aliases else map_tensors(_widened, args)), **kwargs or {})


def _train(inputs: examples.Inputs, light: list[str], local: nn.Module) -> dict[str, Tensor]:
    given = examples.fitted(inputs, local)
    floats = {name: value for name, value in given.items() if isinstance(value, Tensor) and value.is_floating_point()}
    leaves = [*map(local.get_parameter, light), *(value.requires_grad_() for value in floats.values())]
    with torch.enable_grad():
        # Copies, since a forward may change its input in place.
        result = examples.call(local, given | {name: value.clone() for name, value in floats.items()})
        loss = probe_loss(result)
        gradients = () if loss is None else torch.autograd.grad(loss, leaves, materialize_grads=True)
    values = {name: tensor.detach() for name, tensor in tensors_in(result)}
    for name, gradient in zip([*light, *(f"input {name}" for name in floats)], gradients, strict=False):
        spec = spec_of(*owner_of(local, name)) if name in light else None
        values[_GRADIENT + name] = spec.gather(gradient) if spec else gradient
    return values


def _train_with(flag: str, inputs: examples.Inputs, light: list[str], local: Any) -> dict[str, Tensor]:
    local.config._attn_implementation = "eager"  # the only one that has attention weights
    return _train({**inputs, flag: True}, light, local)


def _decode(inputs: examples.Inputs, local: Any) -> dict[str, Tensor]:
    """A padded batch and a step on the cache. The tokens are forced, as rounding could change the likeliest."""
    tokens = examples.fitted(inputs, local)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, : tokens.shape[1] // 3] = 0
    settings = type(local.generation_config)(
        max_new_tokens=2, do_sample=False, num_beams=1, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    result = local.generate(tokens, settings, attention_mask=mask, prefix_allowed_tokens_fn=lambda *_: [3])
    return dict(tensors_in(result.logits, "generate's logits"))


def _difference(model: nn.Module, prepared: Prepared, step: Step) -> str:
    """The first thing in which a simulated rank differs from the whole model, or nothing."""
    half = any(map(_is_half, model.parameters()))

    def precise_step(local: nn.Module) -> dict[str, Tensor]:
        with full_logits(), _InSinglePrecision() if half else contextlib.nullcontext():
            return step(local)

    try:
        wanted = precise_step(twin(model))
    except Exception as error:
        raise _NoReference(first_line(error)) from error
    try:
        ranks = simulate(model, prepared, precise_step)
    except Exception as error:
        if isinstance(error, PlanError) and _is_guessed(prepared.generated.plan):
            raise _NoReference(first_line(error)) from error  # the guessed sizes do not fit a cut
        return f"this plan fails ({first_line(error)})"
    gradients = [want for name, want in wanted.items() if name.startswith(_GRADIENT) and want.numel()]
    # Rounding is all there is to a gradient that is zero in theory.
    floor = 1e-3 * max((float(want.abs().max()) for want in gradients), default=0.0)
    tolerance = 5e-2 if half else 2e-3  # the model's own casts still round
    for got in ranks:
        for name, want in wanted.items():
            size = relative_error(got.get(name, want.new_empty(0)), want, floor * name.startswith(_GRADIENT))
            if size > tolerance:
                return f"{name} differs from the single-process model's (relative error {size:.2g})"
    return ""
