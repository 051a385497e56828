"""The public functions. Each imports what it needs when called, so that emit and check stay free of torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from codegen.plan import Plan
from codegen.plan.errors import InstallError, PlanError, UnsoundPlanError, suggestion
from codegen.plan.files import PlanLike
from codegen.plan.records import PARALLELISM, ParallelDims
from codegen.plan.stages import stage_count

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.distributed.device_mesh import DeviceMesh

    from codegen.runtime.install.routes import Report

_FREEZE_OPTIONS = """
    sequence_parallel loss_parallel offload_experts example_inputs more_examples overrides cp_attention decode_merge
    stages splits
""".split()


def freeze(
    model: nn.Module | str | os.PathLike[str],
    *,
    tp: int | None = None,
    cp: int = 1,
    ep: int = 1,
    pp: int = 1,
    stages: int | None = None,
    splits: Iterable[str] = (),
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
    offload_experts: bool = False,
    example_inputs: Any = None,
    more_examples: Iterable[Any] = (),
    overrides: Mapping[str, Any] | None = None,
    cp_attention: str | None = None,
    decode_merge: str | None = None,
    model_class: str | None = None,
) -> Plan:
    """Derive a plan from what the model does. The model is left untouched.

    `model` is a module, on any device, or a name as the command line takes it. `example_inputs` is a
    tensor, a tuple of arguments or a dict of keywords; transformers models need none. `more_examples` lists
    further such inputs, which reach other branches of the model's code. `overrides` maps a
    path pattern to "replicate", or to the keys of an entry or an injection that replace the derived ones.
    `cp_attention` and `decode_merge` replace freeze's choices of how attention spans the `cp` ranks.
    `model_class` names the class to build for a name, such as one with a task's head.
    With `ep` alone, the ranks of an `ep` axis also share the dense layers, unless `tp` is given as 1.
    `pp` ranks hold one stage each, or `stages` in all. `splits` names the first layer of each stage after the first.
    With `offload_experts`, the experts stay in host memory. Without `ep`, the ranks of `tp` and `cp` divide them.
    """
    is_ep_alone = tp is None and cp == 1 and not (sequence_parallel or loss_parallel or overrides)
    tp = 1 if tp is None else tp
    if any(type(size) is not int for size in (tp, cp, ep, pp)):
        raise PlanError(f"tp, cp, ep and pp must be whole numbers, not {tp!r}, {cp!r}, {ep!r} and {pp!r}")
    splits = (splits,) if isinstance(splits, str) else tuple(splits)
    count = stage_count(pp, stages, splits)
    if pp > 1 and offload_experts:
        raise PlanError("offloaded experts do not work with pp; leave one of the two out")
    dims = ParallelDims(tp, cp, ep, bool(sequence_parallel), bool(loss_parallel))
    offload, derived_ep = bool(offload_experts), bool(offload_experts) and ep == 1
    if derived_ep:  # or every rank would hold all experts, and repeat the others' work
        dims = attrs.evolve(dims, ep_size=tp * cp)

    import torch

    from codegen.check.soundness import find_unsound
    from codegen.frontend.freeze import freeze, with_tp_on_ep
    from codegen.frontend.pipeline.derive import Staging
    from codegen.frontend.record import with_call
    from codegen.harness.models import Built, build_named
    from codegen.runtime.integrations.peft import without_adapters

    name, more_examples = None if isinstance(model, torch.nn.Module) else os.fspath(model), list(more_examples)
    if model_class and name is None:
        raise PlanError("model_class chooses the class for a name, and this model is built already")
    with torch.device("meta"):
        built = Built(model) if isinstance(model, torch.nn.Module) else build_named(os.fspath(model), model_class)
    inputs = built.example_inputs if example_inputs is None else example_inputs

    def unsound(plan: Plan) -> list[Any]:
        return find_unsound(plan, signatures={name: record.signature for name, record in plan.source.classes.items()})

    def derive(dims: ParallelDims) -> Plan:
        with without_adapters(built.model) as base:
            choices = cp_attention, decode_merge, more_examples, offload
            staging = Staging(pp, count, splits)
            return freeze(base, dims, inputs, overrides or {}, unsound, built.factory, *choices, staging)

    plan = with_tp_on_ep(derive, ep) if is_ep_alone and ep > 1 else derive(dims)
    if overrides and (findings := unsound(plan)):
        raise UnsoundPlanError("\n".join(["the overrides make the plan unsound:", *map(str, findings)]))
    options = {"model": name, "model_class": model_class, "cp_attention": cp_attention, "decode_merge": decode_merge}
    flags = {"gave_inputs": example_inputs is not None, "offload_experts": offload, "derived_ep": derived_ep}
    return with_call(plan, built, more_examples, overrides or {}, **options, **flags, splits=splits)


def freeze_again(plan: Plan, path: Path, overrides: Mapping[str, Any], changes: Mapping[str, Any]) -> Plan:
    """For `freeze --update`. `changes` replace arguments of the earlier call, and `overrides` add to its own."""
    from codegen.frontend.record import recorded_call

    arguments = recorded_call(plan, path, changes)
    arguments["overrides"] |= overrides
    again = freeze(**arguments)
    if "model" in changes or not (plan.frozen_with and again.frozen_with):
        return again
    # The model keeps its name, wherever it was found from here.
    return attrs.evolve(again, frozen_with=attrs.evolve(again.frozen_with, model=plan.frozen_with.model))


def emit(plan: PlanLike, folder: str | os.PathLike[str] | None = None) -> Path:
    """Write a plan's generated folder, by default `generated/` beside the plan. An unsound plan is refused."""
    from codegen.check.preflight import default_folder, emit_checked

    if folder is None:
        folder = default_folder(plan if isinstance(plan, str | os.PathLike) else "plan.json")
    return emit_checked(plan, Path(folder))


def install(
    model: nn.Module,
    folder: str | os.PathLike[str] | None = None,
    mesh: DeviceMesh | None = None,
    *,
    expert_mesh: DeviceMesh | None = None,
    shared_memory: bool | None = None,
    debug: bool | None = None,
    **freeze_options: Any,
) -> Report:
    """Shard the model in place and bind the generated forwards. Every rank of the mesh must call this.

    Without a `folder`, the mesh's axes give the layout, and the model is frozen with `freeze_options` into the user's
    cache. `expert_mesh` holds the ranks that share one set of experts, where the mesh has no `ep` axis.
    The two switches default to the environment's CODEGEN_SHARED_MEMORY (on) and CODEGEN_DEBUG (off).
    """
    from codegen.check.dry_run import dry_run
    from codegen.check.live import preflight
    from codegen.parallelize import install
    from codegen.runtime.install.validation import Checks

    mesh = _checked_arguments(folder, mesh, freeze_options)
    if folder is None:
        from codegen.cache import cached_folder

        folder = cached_folder(model, mesh, expert_mesh, freeze, freeze_options)
    return install(model, Path(folder), mesh, Checks(preflight, dry_run), expert_mesh, shared_memory, debug)


def from_pretrained(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str] | None = None,
    mesh: DeviceMesh | None = None,
    *,
    model_class: str | type | None = None,
    expert_mesh: DeviceMesh | None = None,
    shared_memory: bool | None = None,
    debug: bool | None = None,
    **options: Any,
) -> Any:
    """An installed model, for which this rank has read only its own slices. Every rank must call this.

    `options` are those of the library's `from_pretrained`, such as `dtype`, and without a `folder` those of `freeze`.
    """
    from codegen.harness.models import build_recorded
    from codegen.runtime.integrations.patches import apply_patches
    from codegen.runtime.loading.pretrained import Request, from_pretrained

    freeze_options = {option: options.pop(option) for option in _FREEZE_OPTIONS if option in options}
    checked = _checked_arguments(folder, mesh, freeze_options)

    def install_on(model: nn.Module) -> Report:
        switches: dict[str, Any] = {"expert_mesh": expert_mesh, "shared_memory": shared_memory, "debug": debug}
        return install(model, folder, mesh, **switches, **freeze_options)

    apply_patches()
    request = Request(os.fspath(name), None if folder is None else Path(folder), model_class, options)
    return from_pretrained(request, checked, install_on, lambda source: build_recorded(source).model)


def _checked_arguments(folder: object, mesh: DeviceMesh | None, freeze_options: Mapping[str, Any]) -> DeviceMesh:
    if mesh is None:
        raise InstallError("pass the DeviceMesh as mesh=, or after the generated folder")
    for option in freeze_options:
        if option not in _FREEZE_OPTIONS:
            hint = "; the mesh's axes give the sizes" if option in PARALLELISM else suggestion(option, _FREEZE_OPTIONS)
            raise InstallError(f"there is no option {option!r}{hint}")
        if folder is not None:
            raise InstallError(f"{option} is an option of freeze, and the plan in {folder} is frozen already")
    return mesh


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Read a safetensors file, or a folder of them, into an installed model in slices. Every rank must call this."""
    from codegen.runtime.loading.weights import load_weights

    load_weights(model, Path(path))


def compile_decode(model: nn.Module) -> list[Any]:
    """Make an installed model's `generate()` run a compiled step for each token after the prompt.

    Every rank must call this. The first token compiles; the list then gains a record of the time that it took.
    """
    from codegen.runtime.integrations.patches import DECODE_LOOP, DECODE_OVERRIDES, apply_once, override_methods
    from codegen.runtime.serving.compiled_step import compile_decode

    compilations = compile_decode(model)
    apply_once(DECODE_LOOP)
    override_methods(model, DECODE_OVERRIDES)
    return compilations


def pipeline(
    model: nn.Module,
    microbatches: int = 8,
    schedule: str = "1f1b",
    *,
    loss: Callable[..., Tensor] | None = None,
    approximate: bool = False,
) -> Callable[..., Tensor]:
    """A training step for a model with stages: `step(**batch)` adds to the gradients, and returns the loss.

    `schedule` is "gpipe", "1f1b", "interleaved" or "zero_bubble". `loss(model, **microbatch)` replaces the model's own.
    With `approximate`, a term that mixes the rows of a batch, such as a router's loss, is that of each micro-batch.
    """
    from codegen.runtime.integrations.pipeline_step import Step, staged_root

    staged_root(model).step = step = Step(model, microbatches, schedule, loss, approximate)
    return step


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a folder that plain transformers loads. Every rank must call this."""
    from codegen.runtime.checkpoint.save import save_pretrained

    save_pretrained(model, Path(folder), **options)


def save_state(state: dict[str, Any], folder: str | os.PathLike[str]) -> None:
    """As `torch.distributed.checkpoint.save`, but a kill leaves the previous checkpoint intact. Every rank calls it."""
    from codegen.runtime.checkpoint.resume import save_state

    save_state(state, Path(folder))


def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Clip as one process would, and return the norm that it would find. Every rank must call this."""
    from codegen.runtime.training.clipping import clip_grad_norm_

    return clip_grad_norm_(model, max_norm, norm_type, error_if_nonfinite)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Full tensors under their original names, on every rank. Every rank must call this."""
    from codegen.runtime.checkpoint.holders import full_state_dict

    return full_state_dict(model)


def whole(parameter: Tensor) -> Any:
    """`with codegen.whole(parameter) as tensor:` gathers it, and shards it again on leaving. Every rank must do so."""
    from codegen.runtime.training.access import whole

    return whole(parameter)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a parameter, a gradient or sharded logits, as a plain tensor that shares its memory."""
    from codegen.runtime.training.access import local

    return local(tensor)


def record(model: nn.Module) -> Any:
    """`with codegen.record(model) as log:` fills a list with this rank's operations."""
    from codegen.runtime.collectives.oplog import record

    return record(model)


def replay(log: Iterable[Any]) -> list[Any]:
    """Run the decode schedules in all ranks' records again, in one process. Returns (write record, output) pairs."""
    from codegen.runtime.parallel.context.decode.replay import replay

    return replay(log)
