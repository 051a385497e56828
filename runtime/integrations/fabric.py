"""Lightning Fabric's DDP strategy, for which each replica of the installed model is one process.

Fabric comes under two package names, so nothing of it is imported. See docs/libraries.md.
"""

import abc
import contextlib
import functools
import gc
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from codegen.runtime.checkpoint.holders import state_on_first_rank
from codegen.runtime.checkpoint.optimizer_state import full_state
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.modules import overridden
from codegen.runtime.training.batches import DataRanks


def setup_module(original: Callable[..., Any], strategy: Any, module: nn.Module) -> Any:
    if isinstance(strategy, _ReplicaStrategy) or not (installation := installation_of(module)):
        return original(strategy, module)
    ranks = strategy.data_ranks = DataRanks(installation)
    strategy.__class__ = type(type(strategy).__name__, (_ReplicaStrategy, type(strategy)), {})
    strategy._ddp_kwargs["process_group"] = ranks.group
    strategy._backward_sync_control = SimpleNamespace(no_backward_sync=_no_backward_sync)
    ranks.shuffle_alike()
    for found in gc.get_objects():  # Fabric keeps no list of the loaders that it has set up
        if type(found).__name__ == "_FabricDataLoader":
            _split_by_replicas(found._dataloader, ranks)
    return strategy.setup_module(module)


class _ReplicaStrategy(abc.ABC):  # as Fabric's are, or the class could not be swapped
    data_ranks: DataRanks

    @property
    def world_size(self) -> int:
        return self.data_ranks.size

    @property
    def global_rank(self) -> int:
        return self.data_ranks.index

    @property
    def is_global_zero(self) -> bool:
        return dist.get_rank() == 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        ranks = self.data_ranks
        return {"num_replicas": ranks.size, "rank": ranks.index} if ranks.size > 1 else None

    def setup_module(self: Any, module: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import FSDPModule  # a slow import

        is_sharded = any(isinstance(inner, FSDPModule) for inner in module.modules())
        return module if is_sharded or self.data_ranks.size == 1 else super().setup_module(module)  # type: ignore[misc]

    def all_reduce(self: Any, tensor: Tensor, group: Any = None, **options: Any) -> Tensor:
        if group not in (None, dist.group.WORLD):
            return super().all_reduce(tensor, group, **options)  # type: ignore[misc]
        return super().all_reduce(tensor, self.data_ranks.group, **options) if self.world_size > 1 else tensor  # type: ignore[misc]

    def all_gather(self: Any, tensor: Tensor, group: Any = None, **options: Any) -> Tensor:
        if group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, **options)  # type: ignore[misc]
        return super().all_gather(tensor, self.data_ranks.group, **options) if self.world_size > 1 else tensor[None]  # type: ignore[misc]

    def get_module_state_dict(self: Any, module: nn.Module) -> Any:
        return state_on_first_rank(module) if installation_of(module) else super().get_module_state_dict(module)  # type: ignore[misc]

    def save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        gathered = functools.partial(full_state, keeps=dist.get_rank() == 0)
        with overridden([(self, "get_optimizer_state", gathered)]):
            super().save_checkpoint(*args, **kwargs)  # type: ignore[misc]


def _no_backward_sync(module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
    return module.no_sync() if enabled and isinstance(module, DistributedDataParallel) else contextlib.nullcontext()


def _split_by_replicas(loader: Any, ranks: DataRanks) -> None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas == dist.get_world_size():
        sampler.num_replicas, sampler.rank = ranks.size, ranks.index
        sampler.num_samples = (math.floor if sampler.drop_last else math.ceil)(len(sampler.dataset) / ranks.size)  # type: ignore[arg-type]
        sampler.total_size = sampler.num_samples * ranks.size
    _seed_workers(loader, ranks)


def _seed_workers(loader: Any, ranks: DataRanks) -> None:
    """`seed_everything(workers=True)` seeds them by the rank."""
    if isinstance(start := loader.worker_init_fn, functools.partial) and "rank" in start.keywords:
        loader.worker_init_fn = functools.partial(start, rank=ranks.index)
