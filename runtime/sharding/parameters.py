"""Sharded parameters and buffers: finding their specs, sharding them in place, and gathering them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.runtime.sharding.axis import Axis
from codegen.runtime.sharding.installation import Installation, installed, installed_modules
from codegen.runtime.sharding.modules import named_tensors, original_name, unwrapped
from codegen.runtime.sharding.spec import ShardSpec


def spec_of(owner: nn.Module, attribute: str) -> ShardSpec | None:
    """None where the plan does not shard this tensor."""
    return record.specs.get(attribute) if (record := installed(owner)) else None


def current_spec(owner: nn.Module, attribute: str, held: Tensor) -> ShardSpec:
    """That of any tensor, replicated or not, as it is held now."""
    return spec.like(held) if (spec := spec_of(owner, attribute)) else ShardSpec.of(held)


def shard_in_place(tensor: Tensor, spec: ShardSpec, view: bool = False) -> None:
    """The object stays, with its class, so ties and an optimizer that was built earlier still hold it."""
    gradient, full = tensor.grad, tensor.detach()
    tensor.grad = None
    # A change of dtype drops the gradient accumulator, in which an earlier backward left the old shape.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = full.new_empty(0, dtype=torch.float16 if full.dtype != torch.float16 else torch.float32)
        tensor.data = spec.shard(full, view)
    if gradient is not None:
        tensor.grad = spec.shard(gradient)


class InstalledParameter(NamedTuple):
    name: str
    parameter: Tensor
    planned: ShardSpec | None  # as install made it
    installation: Installation

    @property
    def spec(self) -> ShardSpec:
        return self.planned.like(self.parameter) if self.planned else ShardSpec.of(self.parameter)


def trained_parameters(owner: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """After a forward, a module may show FSDP's gathered copy in place of the parameter that has the gradient."""
    managed = record.fsdp_parameters if (record := installed(owner)) else {}
    for attribute, parameter in owner._parameters.items():
        if parameter is not None:
            yield attribute, managed[attribute].sharded_param if attribute in managed else parameter


def installed_parameters() -> dict[int, InstalledParameter]:
    """By id, for code that is given only tensors. Found anew, since adapters, casts and FSDP replace parameters."""
    found: dict[int, InstalledParameter] = {}
    seen: set[nn.Module] = set()
    for record in installed_modules():
        for path, owner in record.module.named_modules(seen, record.path):
            for attribute, parameter in trained_parameters(owner):
                if id(parameter) not in found or not found[id(parameter)].planned:
                    name, spec = paths.join(path, attribute), spec_of(owner, attribute)
                    found[id(parameter)] = InstalledParameter(name, parameter, spec, record.installation)
    return found


def axes_of(parameters: Iterable[InstalledParameter]) -> list[Axis]:
    """The axes of these parameters' models, with one for each process group."""
    installations = dict.fromkeys(parameter.installation for parameter in parameters)
    return list({axis.group: axis for each in installations for axis in each.all_axes if axis.size > 1}.values())


def held_state(model: nn.Module) -> dict[str, tuple[Any, ShardSpec | None]]:
    """The state dict's own tensors, under their original names, with their specs. Other values have none."""
    state = unwrapped(model).state_dict(keep_vars=True)  # first, as FSDP then puts its shards back
    specs = {id(t): spec.like(t) for _, owner, name, t in named_tensors(model) if (spec := spec_of(owner, name))}
    return {
        original_name(name): (value, specs.get(id(value)) or ShardSpec.of(value) if isinstance(value, Tensor) else None)
        for name, value in state.items()
    }


def full_state_dict(model: nn.Module, keep: Callable[[Tensor], Any] = lambda tensor: tensor) -> dict[str, Any]:
    """Full tensors under their original names, on every rank. All ranks must call this."""
    state: dict[str, Any] = {}
    full: dict[int, Any] = {}
    for name, (value, spec) in held_state(model).items():
        if id(value) not in full:
            full[id(value)] = keep(spec.gather(value.detach(), name)) if spec else value
        state[name] = full[id(value)]
    return state


def full_gradients(model: nn.Module) -> dict[str, Tensor | None]:
    """Each parameter's full gradient, under its original name. All ranks must call this."""
    return {
        name: None if tensor.grad is None else spec.gather(tensor.grad, name)
        for name, (tensor, spec) in held_state(model).items()
        if spec and isinstance(tensor, nn.Parameter)
    }
