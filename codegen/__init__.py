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
    load_weights,
    local,
    pipeline,
    record,
    replay,
    save_pretrained,
    save_state,
    whole,
)
from codegen.plan import Plan
from codegen.plan.errors import (
    CheckpointError,
    CodegenError,
    InstallError,
    PlanError,
    RankFailed,
    RanksDiffer,
    ReplayError,
    ShardedCacheError,
    ShardError,
    TransportError,
    UnsoundPlanError,
)
from codegen.plan.unproven import UnprovenError
from codegen.plan.versions import VERSION

__version__ = VERSION

__all__ = [
    "CheckpointError",
    "CodegenError",
    "InstallError",
    "Plan",
    "PlanError",
    "RankFailed",
    "RanksDiffer",
    "ReplayError",
    "ShardError",
    "ShardedCacheError",
    "TransportError",
    "UnprovenError",
    "UnsoundPlanError",
    "clip_grad_norm_",
    "compile_decode",
    "emit",
    "freeze",
    "from_pretrained",
    "full_state_dict",
    "install",
    "load_weights",
    "local",
    "pipeline",
    "plan",
    "record",
    "replay",
    "save_pretrained",
    "save_state",
    "whole",
]
