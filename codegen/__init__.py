"""Compile a frozen parallel plan for a PyTorch model into readable Python with explicit collectives."""

from codegen import plan
from codegen.api import emit, freeze, full_state_dict, install, record
from codegen.plan import Plan
from codegen.plan.errors import CodegenError, InstallError, PlanError, UnsoundPlanError

__all__ = [
    "CodegenError",
    "InstallError",
    "Plan",
    "PlanError",
    "UnsoundPlanError",
    "emit",
    "freeze",
    "full_state_dict",
    "install",
    "plan",
    "record",
]
