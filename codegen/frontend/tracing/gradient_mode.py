"""Lets a trace, which runs in inference mode, take the branches that code takes when gradients are on."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from codegen.frontend.tracing.tracer import Tracer


@contextlib.contextmanager
def as_with_gradients() -> Iterator[None]:
    real, register_hook, retain_grad = torch._C.TensorBase.requires_grad, Tensor.register_hook, Tensor.retain_grad

    def tracer() -> Tracer | None:
        mode = _get_current_dispatch_mode()
        return mode if isinstance(mode, Tracer) and not mode.paused else None

    def requires_grad(tensor: Tensor) -> bool:
        return tensor.is_floating_point() if tracer() else real.__get__(tensor)  # type: ignore[attr-defined]

    def hook(tensor: Tensor, function: Any) -> Any:
        if running := tracer():
            running.add_custom(tensor, tensor)
            return mock.Mock()
        return register_hook(tensor, function)

    with (
        torch.enable_grad(),
        mock.patch.object(Tensor, "requires_grad", property(requires_grad, real.__set__)),  # type: ignore[attr-defined]
        mock.patch.object(Tensor, "register_hook", hook),
        mock.patch.object(Tensor, "retain_grad", lambda it: hook(it, None) if tracer() else retain_grad(it)),
    ):
        yield
