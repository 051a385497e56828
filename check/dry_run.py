"""Before a plan that freeze did not derive is installed, all its ranks are simulated on small inputs."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from codegen.check.made_up import with_made_up_weights
from codegen.harness import examples
from codegen.harness.comparison import MODEL, UPCAST_MODEL, Results, first_mismatch, is_half, probe_loss, shards_of
from codegen.harness.simulation import on_one_rank, simulate, twin, with_own_functions
from codegen.harness.weights import perturb
from codegen.plan import Plan
from codegen.plan.contracts import Site
from codegen.plan.errors import InstallError, PlanError, first_line
from codegen.plan.placement import R
from codegen.plan.tp_on_ep import as_simulated
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.collectives.guarded_tensors import on_shards, unguard
from codegen.runtime.install.changes import has_own_code
from codegen.runtime.install.optional_outputs import FLAGS, refusal
from codegen.runtime.install.validation import DryRun, Prepared, is_derived
from codegen.runtime.parallel.loss.sharded_logits import full_logits
from codegen.runtime.parallel.pipeline.chain import ORIGINS
from codegen.runtime.sharding.modules import is_transformer, named_tensors

# Numbers of elements. Of a model that is not small, only the small parameters are copied and differentiated.
_SMALL_MODEL, _SMALL_PARAMETER = 2**26, 2**20
_PREFIX = "freeze did not derive this plan for this model"


class _NoReference(Exception):
    """The step is at fault, not the plan: the single-process model cannot take it either, for one."""


class _NotSimulated(Exception):
    """An injected function needs what simulated ranks do not have, such as a process group."""


def dry_run(model: nn.Module, prepared: Prepared) -> DryRun:
    """Raises where the plan gives other results than one process."""
    plan, sites = prepared.generated.plan, prepared.sites
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    if is_derived(model, prepared.generated) and not has_own_code(model):
        return DryRun()
    if is_meta:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            model, prepared = with_made_up_weights(model, prepared)
        plan, sites = prepared.generated.plan, prepared.sites
    inputs = examples.for_plan(model, plan)
    if inputs is None:
        return _skipped(model, sites, "it has no source.inputs")

    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        try:
            stand_in = _stand_in(model)
            if _is_guessed(plan) and _caller_sees_shards(twin(stand_in), sites, inputs):
                return _skipped(model, sites, "its caller passes or gets shards")
            mismatch = functools.partial(_mismatch, stand_in, prepared)
            problem = mismatch(functools.partial(_train, inputs))
        except _NoReference as error:
            return _skipped(model, sites, f"the model took no example input ({error})")
        except _NotSimulated as error:
            return _skipped(model, sites, f"an injected function cannot run on simulated ranks ({error})")

        def optional(step: Callable[[nn.Module], Results]) -> str:
            try:
                return mismatch(step)
            except (_NoReference, _NotSimulated):
                return ""

        generates = is_transformer(model) and hasattr(model, "generate") and "input_ids" in inputs
        if generates and not problem:
            problem = optional(functools.partial(_decode, inputs))
        if problem:
            advice = "`python -m codegen verify` names the boundary at fault"
            raise InstallError(f"the plan does not equal one process: in a dry run, {problem}; {advice}")
        flags = FLAGS if is_transformer(model) else ()
        refused = tuple(flag for flag in flags if optional(functools.partial(_train_with, flag, inputs)))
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
    sharded = any(p.sharded for site in sites.values() if "att" in site.path.lower() for p in site.parameters)
    refused = ("output_attentions",) if is_transformer(model) and sharded and not declared else ()
    note = f"{_PREFIX}, and it had no dry run: {obstacle}; run `python -m codegen verify`"
    return DryRun((note, *map(refusal, refused)), refused, skipped=True)


def _stand_in(model: nn.Module) -> nn.Module:
    """A copy with noise on its weights, so that zeros and ones hide nothing."""
    try:
        local = twin(model).eval()
    except Exception as error:
        raise _NoReference(first_line(error)) from error
    small = sum(parameter.numel() for parameter in local.parameters()) <= _SMALL_MODEL
    small = small and all(parameter.nbytes <= parameter.untyped_storage().nbytes() for parameter in local.parameters())
    for _, _, _, tensor in named_tensors(local):
        if light := small or tensor.numel() <= _SMALL_PARAMETER:
            tensor.data = _upcast(tensor.data)
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(light and tensor.is_floating_point())
    perturb(parameter for parameter in local.parameters() if parameter.requires_grad or not parameter.any())
    return local


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if is_half(tensor) else tensor


class _InSinglePrecision(TorchDispatchMode):
    """In half precision a deep model's rounding looks like a fault. Large weights are upcast one use at a time."""

    @on_shards
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aliases = func.is_view or func._schema.is_mutable
        return func(*(args if aliases else map_tensors(_upcast, args)), **kwargs or {})


class _WithoutProcessGroups(TorchDispatchMode):
    @on_shards
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _NotSimulated("it communicates through torch.distributed")
        return func(*args, **kwargs or {})


def _train(inputs: examples.Inputs, local: nn.Module) -> Results:
    given, floats = examples.differentiable(examples.fitted(inputs, local))
    leaves: dict[str, Tensor] = {name: it for name, it in local.named_parameters() if it.requires_grad}
    leaves |= floats
    with torch.enable_grad():
        result = examples.call(local, given)
        loss = probe_loss(result)
        wanted = [*leaves.values(), *ORIGINS.values()]  # or the pass would skip transfers between stages
        gradients = () if loss is None else torch.autograd.grad(loss, wanted, materialize_grads=True)
    outputs = {name: tensor.detach() for name, tensor in tensors_in(result)}
    return Results(outputs, dict(zip(leaves, map(unguard, gradients), strict=False)), shards_of(local))


def _train_with(flag: str, inputs: examples.Inputs, local: Any) -> Results:
    local.config._attn_implementation = "eager"  # the only one that has attention weights
    return _train({**inputs, flag: True}, local)


def _decode(inputs: examples.Inputs, local: Any) -> Results:
    """A padded batch and a step on the cache. The tokens are forced, as rounding could change the likeliest."""
    tokens = examples.fitted(inputs, local)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, : tokens.shape[1] // 3] = 0
    settings = type(local.generation_config)(
        max_new_tokens=2, do_sample=False, num_beams=1, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    result = local.generate(tokens, settings, attention_mask=mask, prefix_allowed_tokens_fn=lambda *_: [3])
    return Results.of(result.logits, "generate's logits")


def _is_raised_by(error: Exception, injected: Iterable[Site]) -> bool:
    """Whether an injected function itself has failed, and not a forward that it calls."""
    rules = filter(None, (site.contract.injection for site in injected))
    targets = (target for rule in rules for target in (rule.local_compute_fn, rule.inner_wrapper) if target)
    functions = {target.path.rpartition(".")[2] for target in targets}
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((name != "forward" for name in reversed(names) if name == "forward" or name in functions), False)


def _mismatch(model: nn.Module, prepared: Prepared, step: Callable[[nn.Module], Results]) -> str:
    """The first thing in which a simulated rank differs from one process, or nothing."""
    half = any(map(is_half, model.parameters()))

    tolerance, injected = UPCAST_MODEL if half else MODEL, with_own_functions(prepared)

    def precise_step(local: nn.Module) -> Results:
        with (
            full_logits(),
            _InSinglePrecision() if half else contextlib.nullcontext(),
            _WithoutProcessGroups() if injected else contextlib.nullcontext(),
        ):
            return step(local)

    try:
        full = precise_step(twin(model))
    except Exception as error:
        raise _NoReference(first_line(error)) from error
    try:
        generated = attrs.evolve(prepared.generated, plan=as_simulated(prepared.generated.plan))
        ranks = simulate(model, attrs.evolve(prepared, generated=generated), precise_step)
    except _NotSimulated:
        raise
    except Exception as error:
        if _is_raised_by(error, injected.values()):
            raise _NotSimulated(first_line(error)) from error
        if isinstance(error, PlanError) and _is_guessed(prepared.generated.plan):
            raise _NoReference(first_line(error)) from error  # the guessed sizes do not fit a shard
        return f"this plan fails ({first_line(error)})"
    mismatch = first_mismatch(full, ranks, tolerance)
    if mismatch and injected:  # a function may change the result on purpose, but then also in one process
        with contextlib.suppress(Exception):
            mismatch = first_mismatch(precise_step(on_one_rank(model, prepared)), ranks, tolerance)
    return str(mismatch or "")
