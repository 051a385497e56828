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
from codegen.plan.errors import (
    CheckpointError,
    CodegenError,
    InstallError,
    PlanError,
    RanksDiffer,
    ReplayError,
    ShardedCacheError,
    TransportError,
    UnsoundPlanError,
)

__all__ = [
    "CheckpointError",
    "CodegenError",
    "InstallError",
    "Plan",
    "PlanError",
    "RanksDiffer",
    "ReplayError",
    "ShardedCacheError",
    "TransportError",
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
