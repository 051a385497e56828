"""Recording a call of freeze in its plan, and making that call again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from codegen.harness import examples
from codegen.harness.models import Built, build_recorded
from codegen.plan import Plan, schedules
from codegen.plan.configs import config_digest, config_file, located, read_config
from codegen.plan.context import kind_of
from codegen.plan.convert import unstructure
from codegen.plan.errors import PlanError
from codegen.plan.experts import offloads
from codegen.plan.files import decisions_digest
from codegen.plan.records import PARALLELISM, PP, Example, FreezeCall, Override
from codegen.plan.versions import versions


def with_call(plan: Plan, built: Built, more: Sequence[Any], overrides: Mapping[str, Any], **options: Any) -> Plan:
    """`more` are the examples after the first, which the plan's source has already."""
    file = config_file(options["model"]) if options["model"] and not built.factory else None
    call = FreezeCall(
        **options,
        more_examples=tuple(examples.describe(examples.named(each), built.model) for each in more if each is not None),
        overrides=tuple(Override(pattern, unstructure(wish)) for pattern, wish in overrides.items()),
        versions=versions("torch", (plan.source.module_name or "").partition(".")[0]),
        config_digest=config_digest(read_config(file)) if file else None,
        decisions_digest=decisions_digest(plan),
    )
    return attrs.evolve(plan, frozen_with=call)


def recorded_call(plan: Plan, path: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `codegen.freeze` was given, with these changes."""
    call, dims, source = plan.frozen_with or _inferred(plan), plan.parallel_dims, plan.source
    given = [Example(source.inputs, source.arguments)] * call.gave_inputs + list(call.more_examples)
    if not all(example.inputs for example in given):
        raise PlanError(f"{path} was frozen on inputs that a plan cannot record; call codegen.freeze with them again")
    inputs = [examples.make(example.inputs) | example.arguments for example in given]
    derived = {"tp": dims.tp_on_ep, "ep": call.derived_ep}
    arguments: dict[str, Any] = {
        **{axis: dims.size(axis) for axis in PARALLELISM if not derived.get(axis)},
        "sequence_parallel": dims.sequence_parallel,
        "loss_parallel": dims.loss_parallel,
        "offload_experts": call.offload_experts,
        "model_class": call.model_class,
        "example_inputs": inputs.pop(0) if call.gave_inputs else None,
        "more_examples": inputs,
        "overrides": {override.match: override.by for override in call.overrides},
    }
    if changes.get("cp", dims.cp_size) > 1:
        arguments |= {"cp_attention": call.cp_attention, "decode_merge": call.decode_merge}
    if plan.stages and (ranks := changes.get(PP, dims.pp_size)) > 1 and not changes.keys() & {"stages", "splits"}:
        per_rank = max(len(plan.stages) // dims.pp_size, 1)
        arguments |= {"splits": call.splits} if call.splits else {"stages": per_rank * ranks}
    if name := changes.get("model") or source.factory or (call.model and located(call.model, path)):
        return {**arguments, **changes, "model": name}
    if not (source.config or source.model_type):
        raise PlanError(f"{path} does not say how to build its model; name the model too, or call codegen.freeze again")
    with torch.device("meta"):
        built = build_recorded(attrs.evolve(source, architecture=changes.get("model_class", source.architecture)))
    if "model_class" not in changes and source.architecture and type(built.model).__name__ != source.architecture:
        raise PlanError(f"{path} is for a {source.architecture} of your own; call codegen.freeze on that again")
    return {**arguments, **changes, "model": built.model, "model_class": None}


def _inferred(plan: Plan) -> FreezeCall:
    """A plan without the record shows most of its options."""
    wrappers = [
        (kind, rule.inner_wrapper) for rule in plan.injections if (kind := kind_of(rule)) and rule.inner_wrapper
    ]
    kinds = {kind for kind, _ in wrappers}
    return FreezeCall(
        gave_inputs=bool(plan.source.inputs) and not plan.source.factory,
        offload_experts=offloads(plan),
        cp_attention=kinds.pop() if len(kinds) == 1 else None,
        decode_merge=next((wrapper.keywords.get(schedules.KEYWORD) for _, wrapper in wrappers), None),
    )
