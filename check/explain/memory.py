"""The memory of the fullest rank, by part."""

import attrs

from codegen.plan.files import layout_digest
from codegen.plan.records import Memory, Plan

_ADVICE = "`python -m codegen layouts -o` writes a plan with an estimate of every part."


def memory_of(plan: Plan, parameter_bytes: int | None) -> tuple[dict[str, int | None], str]:
    """The parts, and what they hold for. Without an estimate of `layouts`, only some follow from the plan."""
    if plan.estimated and plan.estimated.digest == layout_digest(plan):
        return attrs.asdict(plan.estimated.memory), f"Estimated by layouts, at the peak of {plan.estimated.job}."
    parts: dict[str, int | None] = dict.fromkeys(attrs.fields_dict(Memory))
    if parameter_bytes is not None:
        parts |= {"weights": parameter_bytes, "gradients": parameter_bytes, "optimizer": 2 * parameter_bytes}
    stale = "The plan has changed since layouts made its estimate. " * bool(plan.estimated)
    return parts, f"{stale}For training all weights with AdamW in the plan's dtype, without FSDP2. {_ADVICE}"
