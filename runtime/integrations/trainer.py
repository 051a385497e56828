"""What changes in a transformers Trainer that is given an installed model. See docs/trainer.md."""

import contextlib
import copy
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from codegen.plan.errors import InstallError
from codegen.runtime.checkpoint.holders import state_on_first_rank
from codegen.runtime.checkpoint.optimizer_state import full_state, load_full_state
from codegen.runtime.checkpoint.save import save_pretrained
from codegen.runtime.integrations.accelerate import count_replicas
from codegen.runtime.integrations.trl import note_replicas, with_generation_batch
from codegen.runtime.kernels.quantized import Quantized
from codegen.runtime.loading.pretrained import reload
from codegen.runtime.sharding.installation import Installation, installed
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import beneath, overridden, setting, unwrapped
from codegen.runtime.training.batches import current_data_ranks


def adapt(trainer: Any, installation: Installation) -> None:
    """Called on every rank once Trainer's own constructor is done."""
    _refuse_other_parallelism(trainer)
    accelerator = trainer.accelerator
    if trainer.args.world_size != dist.get_world_size():
        # accelerate overlooks a job on CPUs unless `use_cpu` is set, and every rank would then write the files.
        trainer.args = _seen_as(trainer.args, dist.get_rank(), dist.get_world_size())
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.__class__ = beneath(trainer.__class__, ReplicaTrainer)
    count_replicas(accelerator, installation)
    note_replicas(accelerator.data_ranks)
    trainer.args = with_generation_batch(trainer.args, accelerator.num_processes)
    trainer.gather_function = functools.partial(
        accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )


class ReplicaTrainer(Trainer):
    args: Any

    def train(self, *args: Any, **kwargs: Any) -> Any:
        floats = [parameter for parameter in self.model.parameters() if not isinstance(parameter, Quantized)]
        is_quantized = len(floats) < len(list(self.model.parameters()))
        is_adapted = any(record and record.is_adapter for record in map(installed, self.model.modules()))
        if is_quantized and not is_adapted and all(parameter.requires_grad for parameter in floats):
            raise InstallError(
                "the model's quantized weights cannot train, so only the few others would; add a LoRA adapter, or load "
                "the model with dequantize=True"
            )
        return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """In micro-batches, once `codegen.pipeline` has been called on the model."""
        asked = next(filter(None, map(installed, self.model.modules()))).step
        if asked is None or type(self).compute_loss is not Trainer.compute_loss:
            if asked is not None:  # it may log, or count, each time that it is called
                asked.explain(f"{type(self).__name__} has a compute_loss of its own")
            return super().training_step(model, inputs, num_items_in_batch)
        if vars(self).get("_scheduled", (None,))[:2] != (asked, model):
            self._scheduled = asked, model, asked.like(model, self._loss_for_backward)
        model.train()
        inputs, scaler = self._prepare_inputs(inputs), self.accelerator.scaler
        loss = self._scheduled[2](inputs, num_items_in_batch) * self.accelerator.gradient_accumulation_steps
        return loss / scaler.get_scale() if scaler else loss

    def _loss_for_backward(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Any:
        """What Trainer's own step would call `backward` on."""
        accelerator, losses = self.accelerator, list[Any]()
        keep = (accelerator, "backward", lambda loss, **_: losses.append(loss))
        with overridden([keep, (self, "_prepare_inputs", dict)]):
            super().training_step(model, inputs, num_items_in_batch)
        loss = losses[0] / accelerator.gradient_accumulation_steps
        return accelerator.scaler.scale(loss) if accelerator.scaler else loss

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Trainer adds up the ranks' figures."""
        return super().floating_point_ops(inputs) / self.accelerator.data_ranks.ranks_in_replica

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Samplers and the workers' seeds go by the rank, which here must be the replica's number."""
        seen = _seen_as(self.args, self.accelerator.process_index, self.accelerator.num_processes)
        with overridden([(self, "args", seen)]):
            return super()._get_dataloader(*args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        self.accelerator.data_ranks.require_same_batch(inputs)
        return super()._prepare_inputs(inputs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # after an evaluation it shows gathered copies, which get no gradient
        return super().create_optimizer(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        MeshGroup.of_job().meet("save_model")
        with self._weights_saved(Path(output_dir or self.args.output_dir)):
            super().save_model(output_dir, _internal_call)
        dist.barrier()

    @contextlib.contextmanager
    def _weights_saved(self, folder: Path) -> Iterator[None]:
        """Trainer saves on one rank. All ranks do their part first, and leave it the rest."""
        model = unwrapped(self.model)
        if isinstance(model, PreTrainedModel) or hasattr(model, "peft_config"):
            save_pretrained(model, folder)
            with overridden([(model, "save_pretrained", lambda *_, **__: None)]):
                yield
        else:
            state = state_on_first_rank(model)
            with overridden([(self.model, "state_dict", lambda: state)]):
                yield

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        dist.barrier()  # a callback may have kept one rank for longer than a save waits
        super()._save_checkpoint(*args, **kwargs)
        dist.barrier()  # any rank may read it next

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with setting(current_data_ranks, self.accelerator.data_ranks):
            result = super()._inner_training_loop(*args, **kwargs)
        dist.barrier()  # as above, for the save that usually follows
        return result

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with setting(current_data_ranks, self.accelerator.data_ranks):
            return super().evaluation_loop(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if dist.get_rank() == 0 and (own := Path(output_dir, "rng_state_0.pth")).is_file():
            shutil.copyfile(own, own.with_name("rng_state.pth"))  # where one process looks

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = full_state(self.optimizer, self.args.should_save)
        if self.args.should_save:
            torch.save(state, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, SCHEDULER_NAME).is_file():
            load_full_state(self.optimizer, Path(checkpoint, OPTIMIZER_NAME))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._saves_full_model:
            reload(self.model, Path(resume_from_checkpoint))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self._saves_full_model:
            reload(self.model, Path(self.state.best_model_checkpoint))
        else:
            super()._load_best_model()

    @property
    def _saves_full_model(self) -> bool:
        model = unwrapped(self.model)
        return isinstance(model, PreTrainedModel) and not getattr(model, "_hf_peft_config_loaded", False)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """After a job of another size, all ranks of a replica take the state of one rank of that job."""
        if checkpoint is None:
            return
        rank, saved = dist.get_rank(), len(list(Path(checkpoint).glob("rng_state_*.pth"))) or 1
        if saved != dist.get_world_size():
            rank = self.accelerator.process_index * saved // self.accelerator.num_processes
        with overridden([(self, "args", _seen_as(self.args, rank, saved))]):
            super()._load_rng_state(checkpoint)


def _refuse_other_parallelism(trainer: Any) -> None:
    args = trainer.args
    refused = {
        "fsdp": trainer.is_fsdp_enabled or args.fsdp,
        "deepspeed": trainer.is_deepspeed_enabled,
        "parallelism_config": getattr(trainer.accelerator, "parallelism_config", None),
        "dispatch_batches": args.accelerator_config.dispatch_batches,
        "auto_find_batch_size": args.auto_find_batch_size,
        "use_liger_kernel": args.use_liger_kernel,
        "save_on_each_node": args.save_on_each_node,
        "several GPUs in one process": args.n_gpu > 1,
    }
    if names := [name for name, used in refused.items() if used]:
        raise ValueError(
            f"Trainer cannot use {', '.join(names)} with an installed model. Ranks beyond the plan's run DDP; "
            'for FSDP, call fully_shard(model, mesh=mesh["dp"]) before you build the Trainer'
        )


def _seen_as(args: Any, rank: int, size: int) -> Any:
    """A copy of the arguments. accelerate's state is shared by the process, and stays as it is."""
    seen, state = copy.copy(args), object.__new__(type(args.distributed_state))
    vars(state).update(vars(args.distributed_state), process_index=rank, num_processes=size)
    if state.distributed_type == DistributedType.NO:
        state.distributed_type = DistributedType.MULTI_CPU
        state.local_process_index = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    seen.distributed_state = state
    return seen
