"""The ways into transformers' continuous batching."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from codegen.plan.errors import InstallError
from codegen.runtime.integrations.patching import changes_in
from codegen.runtime.sharding.installation import Installation, installed

PACKAGE = "transformers.generation.continuous_batching"
MANAGER = f"{PACKAGE}.continuous_api:ContinuousBatchingManager"
# Checked when a manager is made and not at install, since most jobs never make one.
_RELIES_ON = {
    f"{PACKAGE}.cache:hook_cached_tensor_meta": "",  # without it, the cache has the config's heads and not this rank's
    MANAGER: "_generation_loop_body _generation_step _get_batch_processor _build_cache_and_batch_processor",
    f"{MANAGER}.__init__": "distributed_helper is_tp_driver background_thread_status _wake_up_loop _request_counter",
    f"{PACKAGE}.continuous_api:BackgroundThreadStatus.pause_and_wait": "_condition _paused",
    f"{PACKAGE}.distributed:DistributedHelper": "tp_all_reduce_state tp_all_reduce_min tp_broadcast_from_rank_0 "
    "tp_broadcast_object_from_rank_0 destroy_cpu_comm_group",
    f"{PACKAGE}.model_runner:ModelRunner.compute_batch": "get_cb_kwargs compute_stream stream_context",
    f"{PACKAGE}.scheduler:Scheduler.reset": "_requests_to_cancel block_new_requests",
}


def build_manager(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(manager, *args, **kwargs).arguments
    if not _installation(given["model"]):
        return original(manager, *args, **kwargs)
    from codegen.runtime.serving import batching  # which imports transformers

    def construct(config: Any) -> None:
        original(**given | {"continuous_batching_config": config})

    configs = given["generation_config"], given["continuous_batching_config"]
    return batching.build_manager(construct, manager, given["model"], *configs)


def generate_batch(original: Callable[..., Any], model: nn.Module, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Every rank returns the answers to the first rank's prompts, so they must be its own too."""
    if installation := _installation(model):
        from codegen.runtime.serving import batching  # which imports transformers

        prompts = [[int(token) for token in prompt] for prompt in inputs]
        alike = {"inputs": prompts, "max_new_tokens": kwargs.get("max_new_tokens")}
        batching.agree(installation, "generates a batch with", alike)
    return original(model, inputs, *args, **kwargs)


def _installation(model: nn.Module) -> Installation | None:
    """Refuses an installed model if transformers is not as expected."""
    if not ((record := installed(model)) and record.installation.group):
        return None
    if changed := next(changes_in(_RELIES_ON), None):
        raise InstallError(
            f"continuous batching cannot run on an installed model with transformers "
            f"{sys.modules['transformers'].__version__}, which lacks what it needs ({changed[0].partition(':')[2]}); "
            "use transformers 5.27, or call generate()"
        )
    return record.installation
