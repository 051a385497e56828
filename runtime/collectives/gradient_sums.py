"""The gradient sums that no generated forward holds: those of parameters, and of identity boundaries."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.contracts import Contract
from codegen.plan.records import PP
from codegen.plan.unproven import UnprovenError
from codegen.runtime.collectives.containers import tensors_in
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.collectives.engine import Engine
from codegen.runtime.collectives.ports import Outputs, by_key, ports_by_key
from codegen.runtime.sharding.parameters import spec_of
from codegen.runtime.sharding.spec import is_distributed

# On the parameter itself, so that it goes when the parameter is replaced.
_SUMMED = "_summed_over"


def is_summed(parameter: Tensor | None) -> bool:
    return hasattr(parameter, _SUMMED)


class ParameterSum:
    """Sums one parameter's gradient before it is accumulated.

    It is also a forward pre-hook that attaches itself again: a parameter that is replaced, as FSDP does, would
    otherwise lose the sum without a word. Frozen and copied ones have it beforehand, because torch.compile allows
    no such side effect inside activation checkpointing.
    """

    def __init__(self, owner: nn.Module, attribute: str, over: Sequence[Collectives]) -> None:
        self._owner, self._attribute, self._over = owner, attribute, over
        splits = spec.splits if (spec := spec_of(owner, attribute)) else ()
        self._copies = {axis.name: (split.dim, *split.copies(axis.rank)) for axis, split in splits}
        self.attach()

    def attach(self) -> None:
        self._attach_early(self._owner._parameters.get(self._attribute))

    def __call__(self, *_: object) -> None:
        if torch.is_grad_enabled():
            parameter = self._owner._parameters.get(self._attribute)
            if parameter is not None and parameter.requires_grad:
                self._attach(parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterSum":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        # The owner's copy may be unfinished, but will get this same tensor.
        twin._attach_early(copy.deepcopy(self._owner._parameters.get(self._attribute), memo))
        return twin

    def _attach(self, parameter: Tensor) -> None:
        if not is_summed(parameter):
            setattr(parameter, _SUMMED, self._over)
            parameter.register_hook(self._sum)

    def _attach_early(self, parameter: Tensor | None) -> None:
        if parameter is None or is_summed(parameter) or is_distributed(parameter):
            return
        if parameter.is_floating_point() and not parameter.is_inference():
            trained = parameter.requires_grad
            self._attach(parameter.requires_grad_())
            parameter.requires_grad_(trained)

    def _sum(self, gradient: Tensor | None) -> Tensor | None:
        stages = spec.on(PP) if (spec := spec_of(self._owner, self._attribute)) else None
        is_absent = stages is not None and not stages.sizes[spec.splits[-1][0].rank]  # type: ignore[union-attr]
        for collectives in self._over if gradient is not None and not is_absent else ():
            assert gradient is not None
            if collectives.axis.name not in self._copies:
                gradient = collectives.all_reduce(gradient)
                continue
            # Only the copied indices travel.
            dim, count, slots, local = self._copies[collectives.axis.name]
            slots, local = slots.to(gradient.device), local.to(gradient.device)
            copied = gradient.new_zeros(*gradient.shape[:dim], count, *gradient.shape[dim + 1 :])
            total = collectives.all_reduce(copied.index_copy(dim, slots, gradient.index_select(dim, local)))
            gradient = gradient.index_copy(dim, local, total.index_select(dim, slots))
        return gradient


class PortSums:
    def __init__(self, module: nn.Module, contract: Contract, collectives: Mapping[str, Collectives]) -> None:
        self._contract, self._ports, self._engine = contract, ports_by_key(module, contract.inputs), Engine(collectives)

    def before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return None
        other = self._contract.other_inputs
        return (
            tuple(self._engine.cross(value, self._ports.get(at, other)) for at, value in enumerate(args)),
            {name: self._engine.cross(value, self._ports.get(name, other)) for name, value in kwargs.items()},
        )

    def after(self, _: nn.Module, args: object, result: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        outputs = Outputs(result, *(port.name for port in self._contract.outputs))
        for port in self._contract.outputs:
            outputs[port.name] = self._engine.cross(outputs[port.name], port)
        outputs.rest = self._engine.cross(outputs.rest, self._contract.other_outputs)
        return outputs.pack()


class UnplannedGradientGuard:
    """For a module whose own code mixes replicated and sharded work: no sum covers an argument, such as a
    mask, that needed no gradient when the plan was frozen."""

    def __init__(self, module: nn.Module, contract: Contract, path: str) -> None:
        self._ports, self._path = ports_by_key(module, contract.inputs), path

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for key, value in by_key(args, kwargs).items() if torch.is_grad_enabled() else ():
            # A mapping is a store that layers share, and freeze has followed what goes through it.
            unplanned = key not in self._ports and not isinstance(value, Mapping)
            if unplanned and any(tensor.requires_grad for _, tensor in tensors_in(value)):
                raise UnprovenError(
                    f"{self._path}: argument {key!r} requires a gradient, which the plan does not sum over ranks; "
                    "freeze again with example_inputs that include it"
                )
