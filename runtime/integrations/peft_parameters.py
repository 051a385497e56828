"""LoRA that peft puts on a parameter and not on a layer, as it does on stacked experts and their router.

peft adds the factors' product to the weight for each call. Here a rank adds its own shard of that product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from codegen.plan.placement import merged
from codegen.runtime.collectives.guarded_tensors import guard
from codegen.runtime.sharding.installation import installed
from codegen.runtime.sharding.modules import overridden
from codegen.runtime.sharding.parameters import spec_of
from codegen.runtime.sharding.spec import Splits
from codegen.runtime.sharding.split import Split


def features(original: Callable[..., Any], wrapper: Any, *args: Any) -> Any:
    if not (spec := spec_of(wrapper.get_base_layer(), wrapper.parameter_name)):
        return original(wrapper, *args)
    with overridden([(wrapper, "get_param", lambda: torch.empty(spec.shape, device="meta"))]):
        return original(wrapper, *args)


def factor_splits(wrapper: Any, adapter: str) -> tuple[Splits, Splits]:
    """The first factor is [experts * rank, in], and the second [out, rank * experts]."""
    spec = spec_of(wrapper.get_base_layer(), wrapper.parameter_name)
    first, second = [], []
    for axis, split in spec.within_stage.splits if spec and spec.within_stage else ():
        if (role := _roles(wrapper)[split.dim]) == "e":
            rank, experts = wrapper.r[adapter], split.extent
            rows = (tuple((start * rank, stop * rank) for start, stop in own) for own in split.spans)
            shifts = range(0, rank * experts, experts)
            columns = (merged((at + start, at + stop) for at in shifts for start, stop in own) for own in split.spans)
            first.append((axis, Split(0, rank * experts, tuple(rows))))
            second.append((axis, Split(1, rank * experts, tuple(columns))))
        elif role == "i":
            first.append((axis, split.along(1)))
        else:
            second.append((axis, split.along(0)))
    return tuple(first), tuple(second)


def delta_weight(original: Callable[..., Tensor], wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
    if not (spec := spec_of(wrapper.get_base_layer(), wrapper.parameter_name)):
        return original(wrapper, adapter_name, *args, **kwargs)
    is_absent = not len(weight := wrapper.get_param().detach())
    return guard(torch.zeros_like(weight) if is_absent else _local_delta(wrapper, adapter_name), spec)


def activate(original: Callable[..., Any], wrapper: Any, active_adapters: Sequence[str]) -> Any:
    base, adapters = wrapper.get_base_layer(), [name for name in active_adapters if name in wrapper.lora_A]
    if not (installed(base) and adapters):
        return original(wrapper, active_adapters)
    weight = sum((_local_delta(wrapper, adapter) for adapter in adapters), wrapper.get_param())
    return overridden([(base, wrapper.parameter_name, weight)])


def _local_delta(wrapper: Any, adapter: str) -> Tensor:
    first, second, rank = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.r[adapter]
    experts, weight = len(first) // rank, wrapper.get_param()
    factors = second.unflatten(1, (rank, experts)), first.unflatten(0, (experts, rank))
    product = torch.einsum(f"ore,eri->{_roles(wrapper)}", *factors)
    return (product * wrapper.scaling[adapter]).to(weight.device, weight.dtype)


def _roles(wrapper: Any) -> str:
    """Which dimensions of the weight are the experts, the outputs and the inputs."""
    return "oi" if wrapper.get_param().dim() == 2 else "eoi" if wrapper._did_swap_in_out_features else "eio"
