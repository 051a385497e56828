"""The Trainer's accelerator, for which each replica of the installed model is one process."""

from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from codegen.runtime.training.batches import DataRanks


class ReplicaAccelerator(Accelerator):
    """Trainer splits data, counts tokens and scales the loss by what these members say."""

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
        if evaluation_mode or wrapped or self.num_processes == 1:
            return model
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        model = DistributedDataParallel(model, process_group=self.data_ranks.group, **options)
        if self.ddp_handler:
            self.ddp_handler.register_comm_hook(model)
        return model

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
