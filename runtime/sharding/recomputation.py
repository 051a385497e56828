"""Activation checkpointing runs a forward again. The selective kind counts operators, and may hand back a result."""

import contextlib
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

_NOTHING = contextlib.nullcontext()
is_inner_backward = ContextVar("is_inner_backward", default=False)  # as a reentrant checkpoint starts one


def outside_selective_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """For work that has to run each time, that changes its results in place, or that differs when it is repeated."""
    if is_compiling() or not torch._C._len_torch_dispatch_stack():
        return _NOTHING
    is_inside = type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if is_inside else _NOTHING


def recomputing() -> bool:
    """Whether this forward code runs inside a backward pass, as under activation checkpointing."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def checkpoint_at_hand() -> object:
    """Changes inside a checkpoint, which will run its part again later."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def outside_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """For work that a checkpoint around it will not repeat, and so must not count."""
    if checkpoint_at_hand() is None:
        return _NOTHING
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
