"""Keeps DDP and FSDP2 away from the experts that they cannot manage."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from codegen.runtime.shards import named_tensors


def hide_from_fsdp(experts: Sequence[nn.Module]) -> None:
    """fully_shard leaves alone what another kind of data parallelism has claimed."""
    for module in (module for expert in experts for module in expert.modules()):
        from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem  # slow, and seldom needed

        vars(module).setdefault(REGISTRY_KEY, OrderedDict())["replicate"] = RegistryItem()


def hide_from_ddp(model: nn.Module, experts: Sequence[nn.Module]) -> None:
    inside = {module for expert in experts for module in expert.modules()}
    names = [name for name, owner, _, _ in named_tensors(model) if owner in inside]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def is_under_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))
