"""Settings that slow one side of a pair more than the other."""

import os
import re
import sys
import threading
import tracemalloc
from collections.abc import Sequence
from pathlib import Path

from codegen.plan.errors import PlanError


def skews() -> list[str]:
    """Those of this process. torch's build is among them once torch has been imported."""
    torch, coverage = sys.modules.get("torch"), sys.modules.get("coverage")
    monitoring = getattr(sys, "monitoring", None)
    status = Path("/proc/self/status")
    hooks = sys.gettrace(), sys.getprofile(), threading.gettrace(), threading.getprofile()
    found = {
        "a debug build of Python": hasattr(sys, "gettotalrefcount"),
        "a debug build of torch": torch and torch.version.debug,
        "Python's debug allocator": sys.flags.dev_mode or "debug" in os.environ.get("PYTHONMALLOC", ""),
        "a tracer or profiler": any(hook is not None for hook in hooks)
        or (monitoring and any(map(monitoring.get_tool, range(6))))
        or (status.exists() and re.search(rb"TracerPid:\s*[1-9]", status.read_bytes())),
        "coverage": os.environ.get("COVERAGE_PROCESS_START")
        or os.environ.get("COVERAGE_RUN")
        or (coverage and hasattr(coverage, "Coverage") and coverage.Coverage.current()),
        "tracemalloc": tracemalloc.is_tracing(),
        "TORCH_DISTRIBUTED_DEBUG=DETAIL": os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL",
        "CUDA_LAUNCH_BLOCKING=1": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
    }
    return [name for name, active in found.items() if active]


def refuse(found: Sequence[str]) -> None:
    if found:
        raise PlanError(f"{', '.join(found)} would skew the measurement; --allow-debug-build measures anyway")
