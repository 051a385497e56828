"""Keeps DDP and FSDP2 away from experts that differ between data-parallel ranks."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from codegen.runtime.shards import named_tensors


def exempt(model: nn.Module, experts: Sequence[nn.Module]) -> None:
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    inside = {module for expert in experts for module in expert.modules()}
    for module in inside:
        # fully_shard leaves alone what another kind of data parallelism has claimed.
        vars(module).setdefault(REGISTRY_KEY, OrderedDict())["replicate"] = RegistryItem()
    names = [name for name, owner, _, _ in named_tensors(model) if owner in inside]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
