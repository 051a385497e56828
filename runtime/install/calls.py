"""Makes the outermost forward a call that the ranks agree on: the same module, inputs, random state and result."""

import traceback
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from codegen.plan import Plan
from codegen.plan.errors import InstallError, RanksDiffer
from codegen.plan.placement import R
from codegen.runtime.collectives import generators
from codegen.runtime.collectives.communicator import Communicator
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.gradient_sums import is_summed
from codegen.runtime.collectives.ownership import guard_tensors, leave_all, own
from codegen.runtime.collectives.sketches import Sketch, settle
from codegen.runtime.install.changes import review_changes, takes_full_tensors, watch_for_changes
from codegen.runtime.parallel.pipeline.staged import running
from codegen.runtime.sharding.installation import Installation, InstalledModule, installed, record_of
from codegen.runtime.sharding.lockstep import MARK
from codegen.runtime.sharding.modules import overridden, owner_of

_SAME_INPUTS = "give all ranks on the plan's axes the same inputs, and split the data only over a dp axis"
_INTEGERS = (torch.int64, torch.int32, torch.bool)
_OUTPUT_SAMPLE, _OUTPUT_TOLERANCE = 2048, 0.1


def guard_model(model: nn.Module, installation: Installation) -> None:
    """Guard the parameters, and give each boundary those that its own code uses."""
    for module in model.modules():
        guard_tensors(module)
    for site, record in installation.boundaries:
        inside = site.contract.rank_local or site.contract.injection
        owners = record.module.modules() if inside else (owner_of(record.module, p.name)[0] for p in site.parameters)
        own(record, [owner for owner in dict.fromkeys(owners) if _has_guarded(owner)])
    watch_for_changes(model, installation)
    record_of(model).communicators = [Communicator(axis, "inputs") for axis in _same_input_axes(record_of(model))]
    installation.generators.extend(generators.held_by(model))


def _has_guarded(module: nn.Module) -> bool:
    return bool(record_of(module).specs) or any(map(is_summed, module._parameters.values()))


def may_communicate(module: nn.Module) -> bool:
    """Whether a call of this module has to be agreed on. A single layer inside a block gathers its own weights."""
    record = record_of(module)
    inner = filter(None, map(installed, module.modules()))
    return any(each.own_site or each.stages for each in inner) or bool(
        module._modules and record.rank_local and record.watched
    )


def call_module(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    record: Any = module._installed
    if is_compiling():
        _expect_same_ids(record, args, kwargs)
        if record.owned and not record.generated_class:  # its hooks cannot unguard anything in a graph
            with torch._C.DisableTorchFunctionSubclass():
                return original(module, *args, **kwargs)
        return original(module, *args, **kwargs)
    if (lockstep := record.installation.lockstep) and not lockstep.is_inside():
        return call(record, "calls", lambda: _run(original, record, args, kwargs), args, kwargs)
    tokens = kwargs.get("input_ids") if running.get() is None else None
    if lockstep and record.communicators and tokens is not None:  # a step of `generate()`
        complaint = "the ranks chose different tokens; give all of them the same logits processors"
        Sketch({"input_ids": tokens}).expect_same_values(_same_input_axes(record), complaint)
    return _run(original, record, args, kwargs) if record.replicated_because else original(module, *args, **kwargs)


def _run(original: Callable[..., Any], record: InstalledModule, args: Any, kwargs: Any) -> Any:
    with overridden(record.full_attributes if record.replicated_because else ()):
        return original(record.module, *args, **kwargs)


def call(
    record: InstalledModule,
    verb: str,
    work: Callable[[], Any],
    args: Any,
    kwargs: Mapping[str, Any],
    gives_way: bool = False,
) -> Any:
    """Runs `work` as the outermost call of a module. `args` and `kwargs` are what the ranks must agree on."""
    installation, lockstep, module = record.installation, record.installation.lockstep, record.module
    assert lockstep is not None
    covers_model = _covers_model(installation.plan)
    path, axes = record.path or "the model", _same_input_axes(record)
    watched = record.watched
    if record.path and watched and watched.sees_shards and (covers_model or watched.block not in (None, record)):
        if _is_in_graph_break():
            return work()
        raise InstallError(f"{path} takes or gives one rank's shard, so it cannot be called by itself; call the model")
    inputs = Sketch({**{f"input {at}": value for at, value in enumerate(args)}, **dict(sorted(kwargs.items()))})
    mode = f"{'training' if module.training else 'eval'} mode, gradients {'on' if torch.is_grad_enabled() else 'off'}"
    device = next(module.parameters(), torch.empty(0)).device
    try:
        changes, refusal = review_changes(installation), None
    except InstallError as error:
        changes, refusal = [], error
    mine = inputs.outline, str(zlib.crc32(repr(changes).encode())), generators.digest(device, installation.generators)

    what = f"{verb} {installation.name}{f' at {path}' * bool(record.path)} ({mode})"
    everyone = lockstep.begin(what, " ".join(mine), is_forward=True, gives_way=gives_way)
    try:
        if refusal:
            raise refusal
        outlines, changed, states = zip(*(everyone[rank].split() for rank in installation.replica), strict=True)
        if axes and len(set(outlines)) > 1:
            given = ", ".join(f"{name} = {text}" for name, text in inputs.descriptions.items())[:400]
            raise RanksDiffer(f"the ranks call {path} with different shapes or options, here {given}; {_SAME_INPUTS}")
        if len(set(changed)) > 1:
            raise RanksDiffer("the ranks have changed the model in different ways; add hooks and layers on all ranks")
        if len(set(states)) > 1:
            generators.share_all(installation.batch_axes, device, installation.generators)
        inputs.expect_same_values(axes, f"the ranks call {path} with different values of {{}}; {_SAME_INPUTS}")
        result = work()
        for _, tensor in tensors_in(result) if torch.is_grad_enabled() else ():
            if node := tensor.grad_fn:
                node.metadata[MARK] = lockstep  # type: ignore[index]
        checked = covers_model and takes_full_tensors(record)
        outputs = Sketch({"output": result} if checked else {}, _OUTPUT_SAMPLE)
    except BaseException as error:
        leave_all()
        lockstep.end(error)
        raise

    def compare(outlines: Mapping[int, str]) -> None:
        complaint = (
            f"{{}} of {path} differs between the ranks. Either it is one rank's shard, as can happen when a submodule "
            "is called by itself, or the ranks' hooks, weights or random numbers differ"
        )
        if len({outlines[rank] for rank in installation.replica}) > 1:
            raise RanksDiffer(complaint.replace("{}", "the shape of an output"))
        outputs.expect_same_values(installation.batch_axes, complaint, _OUTPUT_TOLERANCE)
        if verb != "calls":
            settle(lockstep)

    lockstep.end(None, outputs.outline, compare)
    return result


def _is_in_graph_break() -> bool:
    """Whether an outer module is running too. Only a compiled one runs without a call."""
    return sum(frame.f_code.co_name == call_module.__name__ for frame, _ in traceback.walk_stack(None)) > 1


def _covers_model(plan: Plan) -> bool:
    """Only the caller of a hand-written plan's model may pass shards in or take shards out."""
    return plan.source.model_type is not None or bool(plan.dataflow or plan.stages)


def _same_input_axes(record: InstalledModule) -> list[Any]:
    installation = record.installation
    inner = (each for each in map(installed, record.module.modules()) if each and each.own_site)
    first = None if _covers_model(installation.plan) else next(inner, None)
    ports = first.own_site.contract.inputs if first and first.own_site else ()
    return installation.batch_axes if all(side == R for port in ports for side in port.src) else []


def _expect_same_ids(record: InstalledModule, args: Any, kwargs: Any) -> None:
    """A graph cannot hold a call, but it can compare integers."""
    ids = [
        tensor for tensor in (*args, *kwargs.values()) if isinstance(tensor, Tensor) and not tensor.is_floating_point()
    ]
    if ids and record.communicators:
        sums = [(each.flatten().long() * torch.arange(1, each.numel() + 1, device=each.device)).sum() for each in ids]
        for communicator in record.communicators:
            communicator.expect_equal(torch.stack(sums).sum(), f"they differ between the ranks; {_SAME_INPUTS}")
