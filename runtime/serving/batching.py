"""transformers' continuous batching on an installed model.

Its own protocol keeps the ranks in step: the first rank, the *driver*, hands each request and cancellation to the
others, and all run the same scheduler. Here that protocol gets the plan's ranks, and each batch becomes a call.
"""

import copy
import functools
import pickle
import sys
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation.continuous_batching.continuous_api import (
    BackgroundThreadStatus,
    ContinuousBatchingManager,
)
from transformers.generation.continuous_batching.distributed import DistributedHelper
from transformers.generation.continuous_batching.utils import stream_context

from codegen.plan.context import CP
from codegen.plan.errors import InstallError, RankFailed, RanksDiffer, TransportError
from codegen.plan.experts import EP, offloads
from codegen.runtime.install.calls import call
from codegen.runtime.kernels.quantized import Quantized
from codegen.runtime.parallel.experts.region import REGION
from codegen.runtime.parallel.loss.sharded_logits import full_logits
from codegen.runtime.sharding.installation import Installation, record_of
from codegen.runtime.sharding.modules import beneath
from codegen.runtime.transport import host
from codegen.runtime.transport.host_group import HostGroup

_HARD_STOP = BackgroundThreadStatus.HARD_STOP
_TICK_SECONDS = 0.1
# No scheduler reads these, or only the driver's value counts.
_OF_ONE_RANK = ("seed", "max_memory_percent", "max_queue_size", "cpu_group_timeout", "cpu_offload_space")


def build_manager(
    construct: Callable[..., None], manager: Any, model: Any, generation_config: Any, batching_config: Any
) -> None:
    """`construct` is transformers' constructor, which takes the config of the batching."""
    installation = record_of(model).installation
    _refuse_layout(installation)
    settings = {name: value for name, value in vars(batching_config).items() if name not in _OF_ONE_RANK}
    alike = {"generation_config": generation_config.to_dict(), "continuous_batching_config": settings}
    name = agree(installation, "makes a manager for", alike, uuid.uuid4().hex)[0]
    batching_config = copy.copy(batching_config)
    if batching_config.use_cuda_graph is None and _needs_the_host(model, installation):
        batching_config.use_cuda_graph = False
    helper = _Helper(model, name, batching_config.cpu_group_timeout)
    helper.together("makes", lambda: construct(batching_config))
    manager.__class__ = beneath(manager.__class__, _Manager)
    manager.distributed_helper, manager.is_tp_driver = helper, helper.is_tp_driver
    manager.background_thread_status, manager._prompts = _Status(helper), {}
    if model.device.type == "cpu":  # each rank would take this share of the one host's memory
        manager.continuous_batching_config.max_memory_percent /= host.ranks_on_host()
    elif model.device.type == "cuda":
        manager.continuous_batching_config.max_memory_percent *= _share_left_by_experts(model)


def _share_left_by_experts(model: Any) -> float:
    """Of the device's free memory. The cache of offloaded experts has yet to grow to its budget."""
    regions = (vars(module).get(REGION) for module in model.modules())
    caches = {region.offload.cache for region in regions if region and region.offload}
    needed = sum(cache.budget - cache.nbytes for cache in caches)
    return max(0.1, 1 - needed / torch.cuda.mem_get_info(model.device)[0])


def _digest(tokens: Iterable[int]) -> int:
    return hash(tuple(map(int, tokens)))


def _refuse_layout(installation: Installation) -> None:
    lockstep = installation.lockstep
    if installation.pipeline:
        raise InstallError("continuous batching cannot run under pp; call generate(), or freeze with tp or ep")
    if CP in installation.axes:
        raise InstallError(
            "continuous batching cannot run under cp, which shards a sequence and not a paged cache; call generate(), "
            "or freeze with tp or ep"
        )
    if lockstep and lockstep.ranks != installation.replica:
        raise InstallError(
            "continuous batching cannot run with experts that are spread over data-parallel replicas, because each "
            "replica runs its batches when it likes; give each replica its own experts, on an ep axis"
        )
    if lockstep and lockstep.is_inside():
        raise InstallError("continuous batching cannot start inside another call of the model, which its thread awaits")


def _needs_the_host(model: nn.Module, installation: Installation) -> bool:
    """Then a CUDA graph cannot hold a batch."""
    axes = installation.axes.values()
    has_quantized_experts = any(isinstance(each, Quantized) and each.dim() > 2 for each in model.parameters())
    return (
        has_quantized_experts
        or offloads(installation.plan)
        or any(axis.name == EP or not axis.can_be_captured for axis in axes)
    )


def agree(installation: Installation, verb: str, alike: Mapping[str, Any], own: str = "") -> list[str]:
    """A call in which the ranks compare `alike`. Returns each rank's `own`, the driver's first."""
    if (lockstep := installation.lockstep) is None:
        return [own]
    sums = [f"{zlib.crc32(repr(value).encode()):08x}" for value in alike.values()]
    everyone = lockstep.begin(f"{verb} {installation.name}", ",".join([*sums, own]))
    lockstep.end()
    *theirs, owns = zip(*(everyone[rank].split(",") for rank in installation.replica), strict=True)
    for name, by_rank in zip(alike, theirs, strict=True):
        if len(set(by_rank)) > 1:
            raise RanksDiffer(f"the ranks give continuous batching different values of {name}; give all the same")
    return list(owns)


class _Helper(DistributedHelper):
    """transformers' own knows only a mesh's tp axis, and would wait for a rank that has raised."""

    def __init__(self, model: nn.Module, name: str, timeout: float | None) -> None:
        super().__init__(device_mesh=None, cpu_group_timeout=None)
        self._record, self._name = record_of(model), name
        self._axes = [axis for axis in self._record.installation.batch_axes if axis.size > 1]
        ranks = self._record.installation.replica or (self.global_rank,)
        self._group: HostGroup | None = HostGroup(name, ranks, timeout)
        self.tp_size, self.tp_local_rank, self.tp_root_global_rank = len(ranks), self._group.rank, ranks[0]
        self.is_tp_driver = self.infer_if_tp_driver()
        self.dp_rank, self.dp_size = ranks[0], self.world_size // len(ranks)  # dp_rank is only added to the seed
        self.has_ended = False

    def together(self, verb: str, work: Callable[[], Any]) -> Any:
        """If `work` raises on one rank, it does on all."""
        lockstep = self._record.installation.lockstep
        if lockstep is None or lockstep.is_inside():
            return work()
        with full_logits():
            return call(self._record, f"{verb} manager {self._name[:6]} of", work, (), {}, gives_way=True)

    def tp_all_reduce_state(self, payload_size: int, stop_status: int, pause_requested: int = 0) -> tuple[int, ...]:
        """All rounds have this one form, so a rank that has raised can report that in whichever comes next."""
        if self.has_ended or self._group is None:
            return 0, _HARD_STOP, 0
        try:
            state = self._group.max(payload_size, stop_status, pause_requested)
        except TransportError:
            self.has_ended = True
            if stop_status != _HARD_STOP:  # or this rank knows already, and nobody is left to tell
                raise
            return 0, _HARD_STOP, 0
        self.has_ended = state[1] == _HARD_STOP
        return tuple(state)

    def largest(self, value: int = 0) -> int:
        """Raises if a rank has left the loop."""
        value, status, _ = self.tp_all_reduce_state(value, BackgroundThreadStatus.DONT_STOP)
        if status == _HARD_STOP:
            raise RankFailed("another rank failed in the loop of continuous batching, which has ended on all ranks")
        return value

    def tp_broadcast_object_from_rank_0(self, obj: Any) -> Any:
        pickled = pickle.dumps(obj) if self.is_tp_driver else b""
        size = self.largest(len(pickled))
        assert self._group is not None
        return self._group.broadcast(pickled, size)

    def tp_broadcast_from_rank_0(self, value: Tensor) -> Tensor:
        for axis in self._axes:
            value.copy_(axis.exchange("broadcast", value.contiguous(), 0))
        return value

    def tp_all_reduce_min(self, value: Tensor, on_cpu: bool = False) -> Tensor:
        def reduce() -> None:
            for axis in self._axes:
                value.copy_(axis.from_each_rank(value).amin(0))

        self.together("takes a minimum for", reduce)
        return value

    def destroy_cpu_comm_group(self) -> None:
        self._group = None


class _Status(BackgroundThreadStatus):
    def __init__(self, helper: _Helper) -> None:
        super().__init__()
        self._helper = helper

    def pause_and_wait(self) -> None:
        """The pause lasts while any rank holds it. transformers' own waits for good on a rank that never asks."""
        is_held = True
        while is_held:
            with self._condition:
                self._paused = True
                self._condition.notify_all()
                self._condition.wait_for(lambda: not self._paused, _TICK_SECONDS)
                self._paused = is_held = self._pauses_requested > 0
            is_held = bool(self._helper.largest(is_held))


class _Manager(ContinuousBatchingManager):
    distributed_helper: _Helper
    _request_counter: int
    _prompts: dict[str, int]  # digests by request id, on the ranks that submit nothing

    def start(self) -> None:
        if not self.is_running():
            installation = record_of(self.model).installation
            self._request_counter = int(agree(installation, "starts a manager for", {}, str(self._request_counter))[0])
            self.distributed_helper.has_ended = False
        super().start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """A rank with nothing to submit is the first to get here, and must not turn the driver's requests away."""
        is_calm = block and not hard_stop and sys.exception() is None
        is_pausing = self.background_thread_status.is_pause_requested(local=True)
        if is_calm and not is_pausing and not self.is_tp_driver and self.is_running():
            self._generation_thread.join()
        super().stop(block, timeout, keep_for_next_session, hard_stop)

    def add_request(self, input_ids: list[int], request_id: str | None = None, *args: Any, **kwargs: Any) -> str | None:
        """The other ranks submit nothing, but get the id under which the driver's result will come."""
        if self.is_tp_driver:
            return super().add_request(input_ids, request_id, *args, **kwargs)
        if request_id is None:
            with self._request_lock:
                request_id, self._request_counter = f"req_{self._request_counter}", self._request_counter + 1
        self._prompts[request_id] = _digest(input_ids)
        return request_id

    def cancel_request(self, request_id: str) -> None:
        self._prompts.pop(request_id, None)
        super().cancel_request(request_id)

    def register_result_handler(self, request_id: str, callback: Callable[[Any], object]) -> None:
        super().register_result_handler(request_id, lambda result: callback(self._checked(result)))

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Any:
        """If the loop ends, a request that the driver had not handed on never gets a result on the other ranks."""
        if timeout is not None:
            return self._checked(super().get_result(request_id, timeout))
        results = self.output_router.output_queue
        with results.not_empty:
            while not results.queue and self.is_running():
                results.not_empty.wait(_TICK_SECONDS)
        return self._checked(super().get_result(request_id, 0))

    def _checked(self, result: Any) -> Any:
        """Ranks count their requests, so one that has left some out has the id of another prompt."""
        if result is not None and (own := self._prompts.get(result.request_id)) is not None:
            if result.is_finished():
                del self._prompts[result.request_id]
            if own != _digest(result.prompt_ids):
                raise RanksDiffer(
                    f"{result.request_id} has another prompt on the first rank than on this one; add the same requests "
                    "on all ranks, or on the first alone, or give each a request_id"
                )
        return result

    def _generation_loop_body(self, *args: Any, **kwargs: Any) -> bool:
        if not self.is_tp_driver:  # it then sleeps in the next round, from which a new request wakes it at once
            self._wake_up_loop.set()
        return super()._generation_loop_body(*args, **kwargs)

    def _generation_step(self) -> None:
        self.distributed_helper.largest()  # a rank that raised while it scheduled this batch would never come
        super()._generation_step()

    def _get_batch_processor(self) -> Any:
        return self.distributed_helper.together("makes the cache for", super()._get_batch_processor)

    def _build_cache_and_batch_processor(self, *args: Any, **kwargs: Any) -> Any:
        processor, helper = super()._build_cache_and_batch_processor(*args, **kwargs), self.distributed_helper
        cache, runner, scheduler = processor.cache, processor.model_runner, processor.scheduler
        counts = [cache.num_sectors, *(each.blocks_per_sector for each in cache.cache_allocators.values())]
        least, most = helper.tp_all_reduce_min(torch.tensor([counts, [-count for count in counts]], device="cpu"))
        if not torch.equal(least, -most):
            raise InstallError(
                "the ranks hold different numbers of KV heads, and transformers would lay their paged caches out "
                "differently; use a page_size that is a multiple of 32, or a tp size that divides the KV heads"
            )
        runner.compute_batch = functools.partial(_compute_batch, runner.compute_batch, runner, helper)
        scheduler.clear_cancelled_requests = functools.partial(_cancel, scheduler.clear_cancelled_requests, scheduler)
        return processor


def _compute_batch(compute: Callable[..., None], runner: Any, helper: _Helper, model: Any, batch: Any) -> None:
    """All ranks take the driver's tokens. One seed is not enough, as the script's threads draw numbers too."""

    def work() -> None:
        compute(model, batch)
        *_, tokens = runner.inputs_and_outputs.get_cb_kwargs()
        with stream_context(runner.inputs_and_outputs.compute_stream):
            helper.tp_broadcast_from_rank_0(tokens[:, : len(batch["logits_indices"])])

    helper.together("runs a batch for", work)


def _cancel(clear: Callable[[], list[Any]], scheduler: Any) -> list[Any]:
    # Each process walks a set of strings in an order of its own, and the ranks must free the same blocks.
    scheduler._requests_to_cancel = sorted(scheduler._requests_to_cancel)
    if cancelled := clear():  # after a full cache it waits for a request to finish, and none may be left
        scheduler.block_new_requests = False
    return cancelled
