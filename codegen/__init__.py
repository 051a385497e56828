"""Compile a frozen parallel plan for a PyTorch model into readable Python with explicit collectives."""

from codegen import plan
from codegen.api import (
    clip_grad_norm_,
    compile_decode,
    emit,
    freeze,
    from_pretrained,
    full_state_dict,
    install,
    record,
    replay,
    save_pretrained,
    save_state,
)
from codegen.plan import Plan
from codegen.plan.errors import CodegenError, InstallError, PlanError, UnsoundPlanError

__all__ = [
    "CodegenError",
    "InstallError",
    "Plan",
    "PlanError",
    "UnsoundPlanError",
    "clip_grad_norm_",
    "compile_decode",
    "emit",
    "freeze",
    "from_pretrained",
    "full_state_dict",
    "install",
    "plan",
    "record",
    "replay",
    "save_pretrained",
    "save_state",
]
