"""Every change that is made to another library: what, why, and how it is undone. See `VERSIONS_TRIED` too.

A `Patch` or a `Hook` holds for the process, changes nothing for models that are not installed, and is undone by
`remove_patches`. An `Override` is set on an installed model's own modules. Each refuses by name if its target changed.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import wrapt
from torch import nn

from codegen.runtime.checkpoint.pickles import open_archive
from codegen.runtime.install.calls import call_module, may_communicate
from codegen.runtime.integrations import (
    accelerate_entries,
    diffusers,
    diffusers_lora,
    fabric,
    peft,
    peft_parameters,
    torch_checkpoint,
    torch_clipping,
    torch_data_parallel,
    torch_inductor,
    torch_modules,
    torch_optim,
    transformers,
    transformers_batching,
    trl,
)
from codegen.runtime.integrations.patching import Hook, InheritedPatch, Override, Patch
from codegen.runtime.parallel.experts import writes
from codegen.runtime.parallel.loss.sharded_logits import sharded_head
from codegen.runtime.parallel.pipeline.apply import apply_function
from codegen.runtime.sharding.installation import installed, record_of
from codegen.runtime.sharding.modules import generates
from codegen.runtime.training.optimizers import after_step, before_step

_ON_NEW_SUBMODULE = "torch.nn.modules.module:register_module_module_registration_hook"
_MODELING = "transformers.modeling_utils"
_CLIP, _GROUP = "torch.nn.utils.clip_grad", "_group_tensors_by_device_and_dtype"
_READS_ALL = "each rank would map the checkpoint's files in full"
_FSDP = "torch.distributed.fsdp._fully_shard"

_TORCH = (
    Patch(
        f"{_CLIP}:{_GROUP}",
        torch_clipping.group_gradients,
        "clip_grad_norm_ and get_total_norm would take the norm of one rank's shards",
        {
            f"{_CLIP}:_get_total_norm": f"{_GROUP} vector_norm _foreach_norm",
            f"{_CLIP}:_clip_grads_with_norm_": "mul_ _foreach_mul_",
            f"{_CLIP}:clip_grad_norm_": "_get_total_norm",
        },
    ),
    Hook(
        "torch.optim.optimizer:register_optimizer_step_pre_hook",
        torch._disable_dynamo(before_step),
        "replicas could drift apart, and an optimizer that needs full tensors would step on shards",
    ),
    Hook(
        "torch.optim.optimizer:register_optimizer_step_post_hook",
        torch._disable_dynamo(after_step),
        "parameters would stay unguarded after a step",
    ),
    Patch(
        "torch.autograd:_engine_run_backward(t_outputs)",
        torch_modules.run_backward,
        "an exception in one rank's backward pass would leave the others waiting",
        {"torch.autograd:backward": "_engine_run_backward", "torch.autograd:grad": "_engine_run_backward"},
    ),
    Patch(
        "torch._functorch.utils:unwrap_dead_wrappers(args)",
        torch_modules.function_arguments,
        "a custom autograd function, such as a chunked loss, would take a shard's size for the vocabulary's",
        {"torch.autograd:Function.apply": "unwrap_dead_wrappers"},
    ),
    Patch(
        "torch.distributed:ProcessGroup.shutdown",
        torch_modules.shut_down,
        "destroy_process_group() would wait for good on the CUDA graphs that torch.compile keeps",
        {"torch.distributed:destroy_process_group": "shutdown"},
    ),
    Patch("torch.nn:Module._apply(self, fn)", torch_modules.apply_to_tensors, "to_empty would leave shards unguarded"),
    Patch("torch:Tensor.__dlpack__(self)", writes.export, "the cache would miss writes to an offloaded expert"),
    Patch("torch:UntypedStorage.resize_", writes.resize, "an offloaded expert could not be freed and restored"),
    Hook(
        "torch.nn.modules.module:register_module_parameter_registration_hook",
        torch_modules.register_parameter,
        "a replaced or reused parameter would be taken for a full one",
    ),
    Hook(_ON_NEW_SUBMODULE, torch_modules.wrap_compiled, "the ranks would not agree on the calls of a compiled model"),
    Patch("torch.optim:Optimizer.__init__(self)", torch_optim.with_state_dict_hooks, "shards would be saved as full"),
    Patch("torch.optim:Optimizer.__setstate__(self)", torch_optim.with_state_dict_hooks, "a copy would lack its hooks"),
    Patch(
        "torch.serialization:_open_zipfile_writer(name_or_buffer)",
        open_archive,
        "torch.save would replace a checkpoint with one rank's shards",
        {"torch.serialization:save": "_open_zipfile_writer"},
    ),
    Patch(
        "torch.amp:GradScaler._unscale_grads_(self, optimizer)",
        torch_optim.unscale_together,
        "only the rank whose shard overflowed would skip the step",
        {"torch.amp:GradScaler.unscale_": "_unscale_grads_ _scale"},
    ),
    Hook(
        _ON_NEW_SUBMODULE,
        torch_data_parallel.check_wrapper,
        "DistributedDataParallel would average different shards",
        {"torch.nn.parallel:DistributedDataParallel.__init__": "module parameters_to_ignore _module_parameters"},
    ),
)

_INDUCTOR = Patch(
    "torch._inductor.scheduler:Scheduler.compute_dependencies(self)",
    torch_inductor.keep_effects_in_order,
    "the ranks' compiled graphs could run their collectives in different orders",
    {"torch._inductor.scheduler:Scheduler.compute_dependencies": "additional_star_deps"},
)

_FULLY_SHARD = (
    Patch(
        f"{_FSDP}._fully_shard:_get_modules_and_states(module, device, ignored_params)",
        torch_data_parallel.extend_ignored_params,
        "fully_shard would take folded experts for replicas, unless the user passed them as ignored_params",
        {"torch.distributed.fsdp:fully_shard": "_get_modules_and_states"},
    ),
    Patch(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup.__init__(self, params, modules, mesh_info)",
        torch_data_parallel.build_fsdp_group,
        "fully_shard would average different shards",
        {f"{_FSDP}._fsdp_param:FSDPParam.__init__": "_module_info"},
    ),
)

_GET_AND_SET = "torch.distributed.checkpoint.state_dict"
_STATE_DICT = (
    Patch(
        f"{_GET_AND_SET}:_gather_state_dict(state_dict)",
        torch_checkpoint.gather_state_dict,
        "StateDictOptions(full_state_dict=True) would leave shards in the state dict",
        {f"{_GET_AND_SET}:_maybe_full_or_cpu_state_dict": "_gather_state_dict"},
    ),
    *(
        Patch(
            f"{_GET_AND_SET}:{name}(full_state_dict, local_state_dict)",
            torch_checkpoint.spread_state_dict,
            "a full tensor would be split as if it were this rank's shard",
            {f"{_GET_AND_SET}:_load_model_state_dict": name},
        )
        for name in ("_broadcast_state_dict", "_distribute_state_dict")
    ),
)

_SAVER, _LOADER = "torch.distributed.checkpoint.state_dict_saver", "torch.distributed.checkpoint.state_dict_loader"
_SAVE = Patch(
    f"{_SAVER}:_save_state_dict(state_dict, storage_writer, process_group, coordinator_rank, no_dist)",
    torch_checkpoint.save,
    "a save by some ranks, or of fused weights to safetensors files, would lack shards",
    {f"{_SAVER}:save": "_save_state_dict"},
)
_TO_SAVE = Patch(
    f"{_SAVER}:_stateful_to_state_dict(state_dict)",
    torch_checkpoint.state_to_save,
    "of a sharded parameter that is saved by itself, one rank's shard would stand for all",
    {f"{_SAVER}:save": "_stateful_to_state_dict"},
)
_LOAD = Patch(
    f"{_LOADER}:_load_state_dict(state_dict, storage_reader, process_group, coordinator_rank, no_dist)",
    torch_checkpoint.load,
    "a load by some ranks would wait for the others",
    {f"{_LOADER}:load": "_load_state_dict"},
)

_TRANSFORMERS = (
    Patch(
        "transformers:GenerationMixin.generate(self, inputs, generation_config, logits_processor, stopping_criteria)",
        transformers.generate,
        "the ranks would sample different tokens, and stop at different times",
    ),
    Patch(
        f"{transformers_batching.MANAGER}.__init__(self, model, generation_config, continuous_batching_config)",
        transformers_batching.build_manager,
        "each rank would batch the requests as they reach it, and sample its own tokens",
    ),
    Patch(
        "transformers:ContinuousMixin.generate_batch(self, inputs)",
        transformers_batching.generate_batch,
        "a rank could get the answers to another rank's prompts",
    ),
    Patch(
        "transformers:PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config)",
        transformers.load_pretrained_model,
        "each rank would read the full weights, and load_adapter would meet shards",
    ),
    Patch(f"{_MODELING}:load_state_dict(checkpoint_file)", transformers.load_state_dict, _READS_ALL),
)

_DIFFUSERS = tuple(
    Patch(f"diffusers.models.{module}:load_state_dict(checkpoint_file)", transformers.load_state_dict, _READS_ALL)
    for module in ("modeling_utils", "model_loading_utils")
)

_STEP_CACHES = (
    Patch(
        "diffusers.hooks.hooks:HookRegistry.register_hook(self, hook, name)",
        diffusers.register_hook,
        "a step cache would judge by one rank's shard",
        {"diffusers.hooks.hooks:HookRegistry.register_hook": "_module_ref forward"},
    ),
    Patch(
        "diffusers.hooks._helpers:TransformerBlockRegistry.get(model_class)",
        diffusers.block_metadata,
        "a step cache would not know a generated class",
    ),
)

_SAVE_ADAPTER = Patch(
    "diffusers.loaders.peft:PeftAdapterMixin.save_lora_adapter(self)",
    diffusers_lora.save_adapter,
    "it would meet shards",
)
_SAVE_LAYERS = Patch(
    "diffusers.loaders.lora_base:LoraBaseMixin.write_lora_layers(state_dict)",
    diffusers_lora.write_layers,
    "a pipeline's save_lora_weights would meet shards",
)

_TRAINER = Patch(
    "transformers.trainer:Trainer.__init__(self)",
    transformers.build_trainer,
    "Trainer would give each rank its own batch, and save one rank's shards",
    {
        "transformers.trainer:Trainer": "_get_dataloader _prepare_inputs _save_checkpoint _load_from_checkpoint "
        "_save_optimizer_and_scheduler _load_optimizer_and_scheduler _load_best_model _load_rng_state "
        "_save_rng_state _inner_training_loop get_total_train_batch_size"
    },
)

_LORA, _NEW_ADAPTER = "peft.tuners.lora.layer", "update_layer(self, adapter_name, r, lora_alpha, config)"
_PEFT = (
    Hook(
        _ON_NEW_SUBMODULE,
        peft.check_wrapper,
        "an adapter other than LoRA would take a shard for the full weight",
        {
            f"{_LORA}:LoraLayer.__init__": "base_layer",
            "peft.utils.other:AuxiliaryTrainingWrapper.__init__": "original_module",
        },
    ),
    Patch(f"{_LORA}:LoraLayer.{_NEW_ADAPTER}", peft.update_layer, "a new adapter would be neither sharded nor summed"),
    Patch(f"{_LORA}:Embedding.{_NEW_ADAPTER}", peft.update_layer, "a new adapter would be neither sharded nor summed"),
    Patch(
        f"{_LORA}:ParamWrapper.{_NEW_ADAPTER}", peft.update_layer, "a new adapter would be neither sharded nor summed"
    ),
    Patch(
        f"{_LORA}:ParamWrapper._get_in_out_features(self)", peft_parameters.features, "it would be sized for a shard"
    ),
    Patch(
        f"{_LORA}:ParamWrapper.get_delta_weight(self, adapter_name)",
        peft_parameters.delta_weight,
        "one rank's factors would be taken for those of all experts",
        {f"{_LORA}:ParamWrapper.update_layer": "num_experts _did_swap_in_out_features"},
    ),
    Patch(
        f"{_LORA}:ParamWrapper._activate_lora(self, active_adapters)",
        peft_parameters.activate,
        "the experts would be parametrized, and lose their gradient sums",
    ),
    Patch("peft:PeftModel.get_nb_trainable_parameters(self)", transformers.num_parameters, "it would count shards"),
    Patch(f"{_LORA}:Embedding._embed(self, input)", peft.embed, "LoRA would look tokens up in one rank's rows"),
    Patch(
        "peft:LoraModel.add_weighted_adapter(self, adapters, weights, adapter_name, combination_type)",
        peft.add_weighted_adapter,
        "adapters would be combined by an SVD of their shards",
    ),
    Patch("peft:PeftModel.__init__(self, model, peft_config)", peft.build_model, "prompts would get wrong gradients"),
    Patch("peft:PeftModel.save_pretrained(self, save_directory)", transformers.save_pretrained, "it would save shards"),
)

_OWN_BATCHES = "each rank would get its own batches, and DDP would average different shards"
_COUNTS_RANKS = "before `prepare`, a script would size its schedule and split its data by ranks"
_OPERATIONS = "accelerate.utils.operations"
_ACCELERATE = (
    Patch("accelerate:Accelerator.prepare(self)", accelerate_entries.prepare, _OWN_BATCHES),
    Patch("accelerate:Accelerator.prepare_model(self, model)", accelerate_entries.prepare, _OWN_BATCHES),
    Patch("accelerate:Accelerator.num_processes(self)", accelerate_entries.num_processes, _COUNTS_RANKS),
    Patch("accelerate:Accelerator.process_index(self)", accelerate_entries.process_index, _COUNTS_RANKS),
    Patch(f"{_OPERATIONS}:_gpu_gather(tensor)", accelerate_entries.gather, "a trainer would gather each reward twice"),
    Patch(f"{_OPERATIONS}:_gpu_gather_object(object)", accelerate_entries.gather_object, "texts would come twice"),
    Patch(
        "accelerate.checkpointing:load_model(model, filename)",
        accelerate_entries.load_model,
        "it would meet shards",
    ),
)


def _fabric(package: str) -> tuple[Patch, ...]:
    return (
        Patch(f"{package}.strategies.ddp:DDPStrategy.setup_module(self, module)", fabric.setup_module, _OWN_BATCHES),
    )


def _trl_trainer(kind: str) -> tuple[Patch, ...]:
    module, why = f"trl.trainer.{kind.lower()}_trainer", "each rank would hold the full reference model"
    return (
        Patch(f"{module}:{kind}Trainer.__init__(self, model)", trl.build_trainer, why),
        Patch(f"{module}:create_model_from_path(model_id)", trl.load_reference, why),
        Patch(f"{module}:hash_module(module)", trl.hash_module, "a cache's key would need the full weights")
        if kind == "DPO"
        else Patch(f"{module}:set_seed(seed, device_specific)", trl.set_seed, "the samples would depend on the layout"),
    )


def _trl_config(kind: str) -> tuple[Patch, ...]:
    target = f"trl.trainer.{kind.lower()}_config:{kind}Config.__post_init__(self)"
    return (Patch(target, trl.note_generation_batch, "a generation batch would be sized for ranks, not for replicas"),)


# By the module whose import they wait for: importing it for the user would cost every job seconds.
PATCHES: dict[str, Sequence[Patch]] = {
    "torch": _TORCH,
    "torch._inductor.scheduler": [_INDUCTOR],
    "torch.distributed.fsdp": _FULLY_SHARD,
    _GET_AND_SET: _STATE_DICT,
    _SAVER: [_TO_SAVE, _SAVE],
    _LOADER: [_LOAD],
    _MODELING: _TRANSFORMERS,
    "transformers.trainer": [_TRAINER],
    "peft": _PEFT,
    "accelerate": _ACCELERATE,
    **{f"{package}.fabric": _fabric(package) for package in ("lightning_fabric", "lightning.fabric")},
    **{f"trl.trainer.{kind.lower()}_trainer": _trl_trainer(kind) for kind in ("DPO", "GRPO", "RLOO")},
    **{f"trl.trainer.{kind.lower()}_config": _trl_config(kind) for kind in ("GRPO", "RLOO")},
    "diffusers.models.modeling_utils": _DIFFUSERS,
    "diffusers.hooks": _STEP_CACHES,
    "diffusers.loaders.peft": [_SAVE_ADAPTER],
    "diffusers.loaders.lora_base": [_SAVE_LAYERS],
}

OVERRIDES = (
    Override(
        "torch.nn:Module._call_impl(self)",
        call_module,
        "the ranks could be in different calls, or be given different inputs",
        {"torch.nn:Module._wrapped_call_impl": "_call_impl"},
        applies=may_communicate,
    ),
    Override(
        "transformers:PreTrainedModel.num_parameters(self)",
        transformers.num_parameters,
        "one rank's shards would be counted",
        applies=lambda module: hasattr(type(module), "num_parameters"),
    ),
    Override(
        "transformers:PreTrainedModel.save_pretrained(self, save_directory)",
        transformers.save_pretrained,
        "one rank's shards would be saved as the model",
        applies=lambda module: hasattr(type(module), "save_pretrained"),
    ),
    Override(
        "transformers:PreTrainedModel.resize_token_embeddings(self, new_num_tokens, pad_to_multiple_of)",
        transformers.resize_token_embeddings,
        "a shard would be taken for the vocabulary",
        applies=lambda module: hasattr(type(module), "resize_token_embeddings"),
    ),
    Override(
        "transformers:GenerationMixin._get_static_cache_init_shape",
        transformers.unknown_cache_shape,
        "a static cache would be made for the heads of all ranks",
        applies=generates,
    ),
    Override(
        "transformers:GenerationMixin.generate",
        transformers.generate,
        "a generate function that was set on the model would sample different tokens on each rank",
        applies=lambda module: generates(module) and "generate" in vars(module),
    ),
    Override(
        "transformers:GenerationMixin.generate",
        transformers.generate_from_full_logits,
        "under loss parallelism a token would be chosen from one rank's logits",
        applies=lambda module: hasattr(module, "generate") and sharded_head(module),
    ),
)

DECODE_OVERRIDES = (
    Override(
        "transformers:GenerationMixin._prepare_cache_for_generation"
        "(self, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)",
        transformers.prepare_cache,
        "compile_decode could not choose the cache for generate()",
        applies=lambda module: record_of(module).decode_step,
    ),
    Override(
        "transformers:PreTrainedModel.get_compiled_call",
        transformers.get_compiled_call,
        "generate() would not run the compiled step",
        applies=lambda module: record_of(module).decode_step,
    ),
)

DECODE_LOOP = Patch(
    "transformers:GenerationMixin._sample"
    "(self, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)",
    transformers.sample,
    "generate() would not run compile_decode's loop",
    {"transformers:GenerationMixin": "_prefill _update_model_kwargs_for_generation"},
)

STAGED_FUNCTIONS = InheritedPatch(
    "torch.autograd.function:_SingleLevelFunction.apply",
    apply_function,
    "a custom autograd function between two layers would lose its gradient",
    {"torch.autograd:Function.apply": "super apply"},
)

_undo: dict[Patch, Callable[[], None]] = {}
_awaited: set[str] = set()


def apply_patches() -> None:
    """Those of the libraries that are imported, and the others once they are. Also checks the overrides."""
    for module in PATCHES:
        if module in sys.modules:
            _patch_library(sys.modules[module])
        elif module not in _awaited:
            _awaited.add(module)
            wrapt.register_post_import_hook(_patch_library, module)


def _patch_library(module: Any) -> None:
    for override in OVERRIDES if module.__name__ == _MODELING else ():
        override.check()
    for patch in PATCHES[module.__name__]:
        apply_once(patch)


def apply_once(patch: Patch) -> None:
    if patch not in _undo:
        _undo[patch] = patch.apply()


def remove_patches() -> None:
    """Puts the imported libraries back as they were. Installed models must not be used until `apply_patches`."""
    while _undo:
        _undo.popitem()[1]()


def override_methods(model: nn.Module, overrides: Sequence[Override] = OVERRIDES) -> None:
    for override in overrides:
        modules = [module for module in model.modules() if installed(module) and override.applies(module)]
        # Without transformers, it is a module of the user's that has such a method.
        if modules and (_MODELING in sys.modules or override.target.startswith("torch")):
            override.check()
        for module in modules:
            override.set_on(module)
