"""An accelerator for which each replica of the installed model is one process. See docs/libraries.md."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from codegen.plan.errors import InstallError
from codegen.runtime.checkpoint.holders import state_on_first_rank
from codegen.runtime.checkpoint.optimizer_state import full_state
from codegen.runtime.sharding.installation import Installation, installation_of
from codegen.runtime.sharding.modules import beneath, overridden
from codegen.runtime.training.batches import DataRanks

_OWN_PARALLELISM = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)


def count_replicas(accelerator: Any, installation: Installation) -> None:
    """All ranks must call this. What the accelerator has prepared so far is brought into line."""
    if isinstance(accelerator, ReplicaAccelerator):
        return
    dispatches = any(isinstance(loader, DataLoaderDispatcher) for loader in accelerator._dataloaders)
    if dispatches or accelerator.dataloader_config.dispatch_batches:
        raise InstallError(
            "accelerate would give each rank its own part of a batch; leave out dispatch_batches, and prepare the "
            "installed model before an iterable dataset's loader, or together with it"
        )
    if accelerator.distributed_type in _OWN_PARALLELISM or accelerator.parallelism_config:
        raise InstallError(
            "an installed model cannot use accelerate's FSDP, DeepSpeed, Megatron or parallelism_config; "
            'for FSDP, call fully_shard(model, mesh=mesh["dp"]) before you prepare it'
        )
    accelerator.__class__ = beneath(accelerator.__class__, ReplicaAccelerator)
    ranks = accelerator.data_ranks = DataRanks(installation)
    accelerator.dataloader_config.dispatch_batches = False
    ranks.shuffle_alike()
    for loader in accelerator._dataloaders:
        for part in (loader.batch_sampler, loader.sampler, loader.dataset):
            if hasattr(part, "process_index"):
                part.num_processes, part.process_index = ranks.size, ranks.index
                part.even_batches = getattr(part, "even_batches", False) and ranks.size > 1
    for scheduler in accelerator._schedulers:
        _step_by_replicas(scheduler, ranks)


class ReplicaAccelerator(Accelerator):
    """Scripts and trainers split data, count tokens and scale the loss by what these members say."""

    data_ranks: DataRanks

    @property
    def num_processes(self) -> int:
        return self.data_ranks.size

    @property
    def process_index(self) -> int:
        return self.data_ranks.index

    @property
    def use_distributed(self) -> bool:
        return self.data_ranks.size > 1

    @property
    def is_main_process(self) -> bool:
        return dist.get_rank() == 0

    def wait_for_everyone(self) -> None:
        dist.barrier()

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        # Evaluation mode does all but the wrapping, for which accelerate would take the whole world.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        wrapped = any(isinstance(module, DistributedDataParallel | FSDPModule) for module in model.modules())
        is_trained = any(parameter.requires_grad for parameter in model.parameters())
        if evaluation_mode or wrapped or not is_trained or self.num_processes == 1:
            return model
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        model = DistributedDataParallel(model, process_group=self.data_ranks.group, **options)
        if self.ddp_handler:
            self.ddp_handler.register_comm_hook(model)
        return model

    def prepare_scheduler(self, scheduler: Any) -> Any:
        return _step_by_replicas(super().prepare_scheduler(scheduler), self.data_ranks)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        with _as_replica(self.data_ranks), super().split_between_processes(inputs, apply_padding) as own:
            pass
        yield own

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """As under accelerate's own FSDP, all ranks call this, and the first gets the tensors."""
        if not installation_of(model):
            return super().get_state_dict(model, unwrap)
        prefix = "module." * (isinstance(model, DistributedDataParallel) and not unwrap)
        return OrderedDict((prefix + name, value) for name, value in state_on_first_rank(model).items())

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        with _as_rank():
            super().save(obj, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        states = [
            (each, functools.partial(full_state, each.optimizer, self.is_main_process)) for each in self._optimizers
        ]
        with _as_rank(), overridden([(optimizer, "state_dict", state) for optimizer, state in states]):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()  # any rank may read it next
        return folder

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self.data_ranks.gather, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object and all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data)):
            return super().gather_for_metrics(input_data)
        if self.num_processes == 1:
            return input_data
        items = [item for part in self.data_ranks.gather_objects(input_data) for item in part]
        state = self.gradient_state
        return items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(mine: Tensor) -> Tensor:
            parts = self.data_ranks.gather(mine[None])
            total = parts.amax(0) if reduction == "max" else parts.sum(0)
            return total / len(parts) if reduction == "mean" else total

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def padded(mine: Tensor) -> Tensor:
            if not -mine.dim() <= dim < mine.dim():
                return mine
            shape = list(mine.shape)
            shape[dim] = int(self.data_ranks.gather(torch.tensor(shape[dim], device=mine.device)).max()) - shape[dim]
            return torch.cat([mine, mine.new_full(shape, pad_index)][:: -1 if pad_first else 1], dim)

        return recursively_apply(padded, tensor, error_on_other_type=True) if self.num_processes > 1 else tensor


class _ReplicaScheduler(AcceleratedScheduler):
    """accelerate steps a scheduler once for each process that has a batch of its own."""

    data_ranks: DataRanks

    def step(self, *args: Any, **kwargs: Any) -> None:
        with _as_replica(self.data_ranks):
            super().step(*args, **kwargs)


def _step_by_replicas(scheduler: Any, ranks: DataRanks) -> Any:
    scheduler.__class__, scheduler.data_ranks = beneath(scheduler.__class__, _ReplicaScheduler), ranks
    return scheduler


def _as_replica(ranks: DataRanks) -> contextlib.AbstractContextManager[None]:
    return _with_state(num_processes=ranks.size, process_index=ranks.index)


def _as_rank() -> contextlib.AbstractContextManager[None]:
    """accelerate overlooks a job on CPUs unless `cpu` is set, and every rank would then write the files."""
    return _with_state(process_index=dist.get_rank())


@contextlib.contextmanager
def _with_state(**values: int) -> Iterator[None]:
    """All of accelerate's state objects share their values, and an accelerator's copies them whenever it is made."""
    try:
        with overridden([(PartialState(), name, value) for name, value in values.items()]):
            yield
    finally:
        AcceleratorState()
