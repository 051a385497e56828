"""With loss parallelism under cp, the head and the loss run on each rank's share of the tokens.

The head's input and weight are full on every rank. So its logits are deferred, and a rank that is asked for them
computes them without the others.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from codegen.plan.placement import chunk_sizes
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.collectives.differentiable import Collectives, paired
from codegen.runtime.collectives.stand_ins import Deferred, Origin, is_open, require_in_the_graph
from codegen.runtime.kernels.matmul import swap_matmul
from codegen.runtime.kernels.upcast import linear_for
from codegen.runtime.parallel.loss.cross_entropy import can_take, reduced, token_losses, unwidened
from codegen.runtime.sharding.installation import Usage, after_forward, before_forward, record_of
from codegen.runtime.sharding.modules import overridden
from codegen.runtime.sharding.recomputation import checkpoint_at_hand


def share_the_head(model: nn.Module, head: nn.Module, cp: Collectives) -> None:
    deferring = _Head(cp)
    swap_matmul(head, deferring.matmul)
    before_forward(model, deferring.begin)
    after_forward(model, deferring.end, prepend=True, always_call=True)
    gathers = (("cp", "all_gather"),)
    remarks = ("the head and the loss run on each rank's share of the tokens",)
    record_of(head).usages.append(Usage(gathers, (*gathers, ("cp", "all_reduce")), remarks=remarks))


class _Head:
    def __init__(self, cp: Collectives) -> None:
        self._cp, self._is_running, self._checkpoint = cp, False, object()

    def begin(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._is_running, self._checkpoint = True, checkpoint_at_hand()

    def end(self, _: nn.Module, args: object, result: Any) -> Any:
        """Logits that no loss has passed by are wanted in full."""
        if torch.compiler.is_compiling():
            return None
        self._is_running, self._checkpoint = False, None
        return map_tensors(lambda t: t.value.real if isinstance(t, Deferred) and not _is_bypassed(t) else t, result)

    def matmul(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # With fewer tokens than that, the weight's gradient is larger than the logits, and its sum costs more.
        is_long = hidden.shape[:-1].numel() >= hidden.shape[-1]
        # A checkpoint around the head alone would run it again after the model has returned.
        is_usual = checkpoint_at_hand() == self._checkpoint and not torch._C._are_functorch_transforms_active()
        if not (self._is_running and is_long and is_usual and type(hidden) is Tensor):
            return linear_for(weight)(hidden, weight, bias)
        # Copies, since the logits may be read after the optimizer's step.
        operands = [each.clone() for each in (hidden, weight, bias) if each is not None]
        product = _Product(operands[1:])
        origin = Origin(operands, {Tensor.register_hook: _observe, Tensor.retain_grad: _observe})
        origin.shortcuts[functional.cross_entropy] = functools.partial(self._loss, product)
        return Deferred.of(origin, operands[0], product)

    def _loss(self, product: "_Product", logits: Deferred, target: Tensor, *args: Any, **options: Any) -> Any:
        """Loss parallelism adds the option `vocabulary`."""
        cp, vocabulary = self._cp, options.pop("vocabulary", None)
        # Once the model has returned, one rank may take a loss alone. One on sharded logits it may not.
        if (
            not (is_open(logits) and (self._is_running or vocabulary))
            or args
            or not can_take(logits, target, **options)
        ):
            return None
        logits.value.origin.is_bypassed = True
        sizes = chunk_sizes(len(logits), cp.size)
        own = slice(sum(sizes[: cp.rank]), sum(sizes[: cp.rank + 1]))
        rows = paired(logits.rows, lambda full: full[own], lambda gradient: cp.gather(gradient, 0, sizes))
        with overridden([(product, "weights", cp.sum_grad(product.weights))]):
            own_logits = unwidened(logits.steps, rows)
        losses, counted = token_losses(vocabulary, own_logits, target, own, **options)
        return reduced(cp.gather(losses, 0, sizes), counted, logits.dtype, **options)


class _Product:
    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights  # with any bias

    def __call__(self, rows: Tensor) -> Tensor:
        return linear_for(self.weights[0])(rows, *self.weights)


def _is_bypassed(logits: Deferred) -> bool:
    return logits.value.origin.is_bypassed


def _observe(logits: Deferred, hook: Any = None) -> Any:
    """FSDP only wants to know when a backward pass begins."""
    if (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed."):
        logits.value.hooks.append(hook)
        return None if logits.value.origin.is_computed else logits.register_hook(hook)
    require_in_the_graph(logits)
    return None
