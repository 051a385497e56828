"""Completes the gradients of experts, and keeps every rank's backward pass in step, whatever its experts did."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn

from codegen.plan.experts import EP
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.sharding.modules import overridden
from codegen.runtime.sharding.parameters import spec_of
from codegen.runtime.sharding.spec import is_distributed


@attrs.frozen
class Sums:
    """`replicas` hold the same experts and see other tokens. `caller` calls experts that are modules of their own."""

    group: Collectives
    replicas: Sequence[Collectives] = ()
    divisor: int = 1
    caller: nn.Module | None = None

    @contextlib.contextmanager
    def watching(self, modules: Sequence[nn.Module]) -> Iterator[Sequence[Tensor]]:
        """Shows these modules stand-ins for their parameters, through which the gradients pass together."""
        places = [
            (owner, name, parameter)
            for module in modules
            for owner in module.modules()
            for name in owner._parameters
            if (parameter := getattr(owner, name)) is not None and parameter.requires_grad  # with any adapter's part
        ]
        if any(is_distributed(parameter) for _, _, parameter in places):
            raise RuntimeError(f"{self.group.boundary}: give fully_shard the layer or the block, not one expert")
        replicated = [not (spec := spec_of(owner, name)) or not spec.on(EP) for owner, name, _ in places]
        stand_ins = _Entry.apply(self, replicated, *(parameter for _, _, parameter in places)) if places else ()
        with overridden([(owner, name, each) for (owner, name, _), each in zip(places, stand_ins, strict=True)]):
            yield stand_ins

    def complete(
        self, parameters: Sequence[Tensor], replicated: Sequence[bool], gradients: Sequence[Tensor | None]
    ) -> Iterator[Tensor | None]:
        used = [True] * len(gradients)
        if self.caller is not None:  # one process leaves None to an expert that it never calls
            device = "cpu" if parameters[0].is_meta else parameters[0].device
            counts = torch.tensor([gradient is not None for gradient in gradients], dtype=torch.int32, device=device)
            for ranks in (self.group, *self.replicas):
                counts = ranks.all_reduce(counts)
            # FSDP needs its ranks to have gradients for the same parameters.
            for group in self.group.axis.data_groups if hasattr(self.caller, "_is_fsdp_managed_module") else ():
                dist.all_reduce(counts, group=group)
            used = counts.bool().tolist()
        for parameter, is_replicated, is_used, gradient in zip(parameters, replicated, used, gradients, strict=True):
            if not is_used:
                yield None
                continue
            total = torch.zeros_like(parameter) if gradient is None else gradient
            for ranks in (*[self.group] * is_replicated, *(self.replicas if total.numel() else ())):
                total = ranks.all_reduce(total)
            yield total / self.divisor if self.divisor > 1 else total


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Sums, replicated: Sequence[bool], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sums, ctx.replicated, ctx.parameters = sums, replicated, parameters
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.sums.complete(ctx.parameters, ctx.replicated, gradients)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *others: Tensor) -> Tensor:
        # Activation checkpointing replays from the first saved tensor that is needed, and up to the last.
        # With this one, a rank that did no work replays the same collectives as the others.
        ctx.save_for_backward(result.new_empty(0))
        ctx.others = len(others)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (_,) = ctx.saved_tensors
        return gradient, *[None] * ctx.others


def tied(result: Tensor, others: Sequence[Tensor]) -> Tensor:
    """The same result, whose backward pass goes on to the others even where it does not depend on them."""
    return _Tie.apply(result, *others) if torch.is_grad_enabled() else result
