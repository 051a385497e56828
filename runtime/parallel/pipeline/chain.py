"""The backward pass of a plain call. Each transfer is an autograd node on every rank, and a token runs through them.

So a `backward()` from any result runs all transfers, in reverse and in the same order on all ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from codegen.plan.errors import ShardError
from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.parallel.pipeline import links
from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.axis import Axis

# Where every chain begins. A pass that asks for only some gradients asks for these too, or it would skip transfers.
ORIGINS: dict[torch.device, Tensor] = {}


class Chain:
    """No node may refer to it. That would be a cycle through the graph, which the garbage collector cannot see."""

    def __init__(self, axis: Axis, device: torch.device, on_backward: Callable[[], None]) -> None:
        self._axis, self._on_backward = axis, on_backward
        if device not in ORIGINS:
            with torch.inference_mode(False):
                ORIGINS[device] = torch.zeros(0, device=device, requires_grad=True)
        self.token = ORIGINS[device]

    def after(self, tensors: Sequence[Tensor], gradient_of: Callable[[Tensor], Tensor | None] | None = None) -> None:
        """These get their gradients only after all later transfers, and then also what `gradient_of` gives."""
        gradients = (lambda: [*map(gradient_of, tensors)]) if gradient_of else (lambda: [None] * len(tensors))
        self.token = on_shards(_After.apply)(on_shards(gradients), self.token, *tensors)

    def move(self, boundary: str, value: Tensor | None, form: Form, source: int, target: int) -> Tensor | None:
        axis = self._axis

        def send(tensor: Tensor | None, ends: tuple[int, int]) -> Tensor | None:
            return next(iter(links.exchange(axis, boundary, tensor, form, ends[:1], ends[1:])), None)

        if not form.requires_grad:
            return send(value, (source, target))
        with torch.enable_grad():  # later code may want the gradient, even if this code does not
            return self._step(value, lambda it: send(it, (source, target)), lambda it: send(it, (target, source)))

    def enter(self, boundary: str, tensor: Tensor, source: int) -> Tensor:
        axis, form = self._axis, Form.of(tensor)

        def back(gradient: Tensor | None) -> Tensor:
            own = None if source != axis.rank else form.zeros() if gradient is None else gradient
            return links.broadcast(axis, boundary, own, form, source)

        entered = self._step(tensor, Tensor.detach, back)
        assert entered is not None
        return entered

    def end(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The same tensors, with gradients. Only the rank that has computed one passes its gradient on."""
        self.token, *results = _End.apply(self._on_backward, self.token, *tensors)
        return results

    def _step(self, tensor: Tensor | None, ahead: Callable[[Any], Any], back: Callable[[Any], Any]) -> Tensor | None:
        result: Tensor | None
        self.token, result = _Step.apply(self.token, tensor, ahead, back)
        return result


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], list[Tensor | None]], token: Tensor, *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return token.clone()

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> Any:
        return None, token, *ctx.gradients()


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, tensor: Tensor | None, ahead: Any, back: Any) -> Any:
        ctx.back = back
        ctx.set_materialize_grads(False)
        return token.clone(), ahead(tensor)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, gradient: Tensor | None) -> Any:
        return token, ctx.back(gradient), None, None


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[], None], token: Tensor, *tensors: Tensor) -> Any:
        ctx.on_backward, ctx.device = on_backward, token.device
        ctx.set_materialize_grads(False)
        return token.clone(), *(each.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ShardError("pp has no gradients of gradients; leave out create_graph, or use a plan without stages")
        ctx.on_backward()
        wanted = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return None, torch.zeros(0, device=ctx.device), *(each if is_needed else None for each, is_needed in wanted)
