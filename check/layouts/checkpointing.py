"""The kinds of activation checkpointing that `layouts` tries."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from codegen.check.workload import ATTENTION, FusedAttention

aten = torch.ops.aten
_MATMULS = (aten.mm, aten.addmm, aten._grouped_mm)
_FUSED_ATTENTION = (
    ATTENTION,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_efficient_attention,
)


def selective_contexts() -> Any:
    """For `checkpoint`'s `context_fn`. As torchtitan does, it keeps attention and every other matmul."""
    counts = {False: 0, True: 0}

    def policy(context: Any, func: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        is_matmul = func.overloadpacket in _MATMULS
        counts[context.is_recompute] += is_matmul
        keeps = func.overloadpacket in _FUSED_ATTENTION or (is_matmul and counts[context.is_recompute] % 2)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def checkpointed(forward: Callable[..., Any], kind: str, /, *args: Any, **kwargs: Any) -> Any:
    """For a layer on meta tensors."""

    def fused(*args: Any) -> Any:
        with FusedAttention():  # which the backward pass would run without
            return forward(*args, **kwargs)

    contexts: dict[str, Any] = {"context_fn": selective_contexts} if kind == "selective" else {}
    return checkpoint(fused, *args, use_reentrant=False, preserve_rng_state=False, **contexts)
