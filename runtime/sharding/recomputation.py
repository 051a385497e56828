"""Selective activation checkpointing counts each operator of a forward, and may hand back its earlier result."""

import contextlib
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

_NOTHING = contextlib.nullcontext()


def outside_selective_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """For work that has to run each time, that changes its results in place, or that differs when it is repeated."""
    if is_compiling() or not torch._C._len_torch_dispatch_stack():
        return _NOTHING
    is_inside = type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if is_inside else _NOTHING
