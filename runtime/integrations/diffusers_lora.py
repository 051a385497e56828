"""diffusers' own ways to save a LoRA. All ranks call them, and the first one writes full tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

from codegen.runtime.checkpoint.holders import meet_holders
from codegen.runtime.checkpoint.local_shard import LocalShard
from codegen.runtime.checkpoint.models import group_of
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.modules import overridden


def save_adapter(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not installation_of(model):
        return original(model, *args, **kwargs)
    (group := group_of(model)).meet("save_lora_adapter", "call it on every rank")
    state = _gathered({name: value for name, value in model.state_dict().items() if "lora_" in name})
    with overridden([(model, "state_dict", lambda: state)]):
        group.attempt(
            "save the adapter", lambda: dist.get_rank() == group.ranks[0] and original(model, *args, **kwargs)
        )
    return None


def write_layers(original: Callable[..., None], state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
    if not (specs := [value.spec for value in state_dict.values() if isinstance(value, LocalShard)]):
        return original(state_dict, *args, **kwargs)
    meet_holders(specs, "save_lora_weights")
    state = _gathered(state_dict)
    return original(state, *args, **kwargs) if dist.get_rank() == 0 else None


def _gathered(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.gathered() if isinstance(value, LocalShard) else value for name, value in state.items()}
