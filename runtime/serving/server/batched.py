"""The engine that runs requests together, on transformers' continuous batching."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from codegen.plan.errors import InstallError, first_line
from codegen.runtime.serving.server.engine import TICK_SECONDS, Engine, Progress, Request
from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.sampling import ByRequest, Sampler
from codegen.runtime.serving.server.settings import Limits
from codegen.runtime.sharding.modules import log_level

_PAGE = 32
_CPU_CACHE_TOKENS = 16384  # transformers would fill most of the host's memory
_BATCH_TOKENS = {"cpu": 256, "cuda": 2048}  # a longer prompt runs in parts, between which the other requests go on
_TRIAL_PROMPTS, _TRIAL_TOKENS = (5, 11, 19), 3
_WINDOW, _LONGEST_TRIED_WINDOW = re.compile("window|attention_chunk|index_topk"), 1024
_STOP_SECONDS = 5.0
_without_log = functools.partial(log_level, "ContinuousBatchingLogger", logging.CRITICAL)


class BatchedEngine(Engine):
    """Raises unless a trial batch gives the logits of the model's plain forward."""

    def __init__(self, model: Any, limits: Limits, context: int) -> None:
        super().__init__(limits, context)
        model.generate_batch([])  # which names a transformers that is too old, before its config fails
        _refuse_long_rope(model, context)
        self._model, self._reported = model, dict[str, int]()
        greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
        self._manager = model.init_continuous_batching(greedy, _batching_config(model, limits, context))
        self._by_request = ByRequest(self._manager)
        try:
            self._try_a_batch()
        except Exception:
            model.destroy_cached_continuous_batching_manager()
            raise
        cache = self._manager.batch_processor.cache
        if not cache.can_hold_request(context):
            self.context = cache.max_single_request_tokens

    def _try_a_batch(self) -> None:
        model, manager, rows = self._model, self._manager, dict[str, list[Tensor]]()
        vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
        room = min(self.context, self.limits.cache_tokens or self.context) - _TRIAL_TOKENS
        for length in (*_TRIAL_PROMPTS, *_past_the_windows(model, self.context)):
            name, length = f"trial {length}", max(1, min(length, room))
            self._by_request.choosers[name] = functools.partial(_record, rows.setdefault(name, []))
            manager.add_request(torch.randint(vocabulary, (length,), generator=generator).tolist(), name, _TRIAL_TOKENS)
        with _without_log():
            manager.start()
            manager.stop(keep_for_next_session=True)
        if error := manager.background_thread_status.fatal_error:
            raise InstallError(f"transformers cannot batch this model ({first_line(error)})")
        self._by_request.choosers.clear()
        errors: dict[bool, list[Tensor]] = {}  # of the short prompts, and of the long one
        options = {"use_cache": False} | ({"logits_to_keep": _TRIAL_TOKENS} if model._supports_logits_to_keep() else {})
        for result in iter(manager.get_result, None):
            tokens = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=model.device)
            want = model(input_ids=tokens, **options).logits[0, -_TRIAL_TOKENS:].float()
            rounding = torch.finfo(model.dtype).eps / 2 * want.abs().mean(1)  # logits may lie far from zero
            error = ((torch.stack(rows[result.request_id]) - want).std(1) - rounding) / want.std(1)
            errors.setdefault(len(result.prompt_ids) > max(_TRIAL_PROMPTS), []).append(error)
        # The median, as rounding may send a token to another expert.
        tolerance = 1e-3 if model.dtype.itemsize >= 4 else 0.1
        if not all(torch.cat(each).median() <= tolerance for each in errors.values()):
            raise InstallError("in a batch, this model's logits differ from those of a request alone")

    def _start(self, request: Request) -> None:
        self._by_request.choosers[request.id], self._reported[request.id] = Sampler(self._model, request), 0
        count, ends = request.options["max_length"] - len(request.prompt), request.options["eos_token_id"]
        self._manager.add_request(request.prompt, request.id, count, streaming=True, eos_token_id=ends)

    def _forget(self, request_id: str) -> None:
        self._manager.cancel_request(request_id)
        del self._by_request.choosers[request_id], self._reported[request_id]

    def _run(self, on_ready: Callable[[], object]) -> None:
        manager = self._model.init_continuous_batching()  # the trial's, with the attention switched for it again
        with _without_log():  # of a failure, which is raised here
            manager.start()
            try:
                on_ready()
                while manager.is_running() and not self.is_stopping:
                    if output := manager.get_result(timeout=TICK_SECONDS):
                        self._pass_on(output)
                if error := manager.background_thread_status.fatal_error:
                    raise error
                self._close()
            finally:
                manager.stop(timeout=_STOP_SECONDS, hard_stop=True)

    def _pass_on(self, output: Any) -> None:
        with self._lock:
            sampler: Any = self._by_request.choosers.get(output.request_id)
            if sampler is None:  # it was cancelled, or this is not the first rank
                return
            tokens = output.generated_tokens[self._reported[output.request_id] :]
            self._reported[output.request_id] += len(tokens)
        if problem := output.error or (sampler.error and first_line(sampler.error)):
            progress = Progress(is_last=True, error=ApiError(500, f"the request has failed: {problem}"))
        else:
            progress = Progress(tokens, output.is_finished())
        self._report(output.request_id, progress)


def _batching_config(model: Any, limits: Limits, context: int) -> Any:
    """On a GPU, the cache takes the free memory by default."""
    tokens = limits.cache_tokens
    if tokens is None and model.device.type == "cpu":
        tokens = max(min(limits.batch * context, _CPU_CACHE_TOKENS), limits.context or 0)
    return ContinuousBatchingConfig(
        page_size=_PAGE,
        num_blocks=tokens and -(-tokens // _PAGE),
        max_batch_tokens=max(_BATCH_TOKENS[model.device.type], limits.batch),
        max_requests_per_batch=limits.batch,
        # Each request's sampler runs on the host, and needs the request's last token.
        use_cuda_graph=False,
        use_async_batching=False,
        disable_nccl_graph_mixing=False,
    )


def _past_the_windows(model: Any, context: int) -> list[int]:
    """A prompt's length for the trial, if attention changes after some number of tokens."""
    settings = vars(model.config.get_text_config()).items()
    windows = {name: size for name, size in settings if _WINDOW.search(name) and type(size) is int and size < context}
    for name, size in windows.items():
        if size > _LONGEST_TRIED_WINDOW and name != "sliding_window":  # which is the one that a paged cache knows
            raise InstallError(f"a batch may not keep to {name}={size}; pass --max-context {size} to batch")
    longest = max((size for size in windows.values() if size <= _LONGEST_TRIED_WINDOW), default=0)
    return [longest * 3 // 2 + max(_TRIAL_PROMPTS) + 1] if longest > 0 else []


def _refuse_long_rope(model: Any, context: int) -> None:
    """A short trial does not show this."""
    config = model.config.get_text_config()
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *(each for each in ropes.values() if isinstance(each, dict))):
        if rope.get("rope_type") == "longrope" and context > (most := rope["original_max_position_embeddings"]):
            raise InstallError(
                f"a request of more than {most} tokens would change the rotary embedding of its whole batch; "
                f"pass --max-context {most} to batch"
            )


def _record(rows: list[Tensor], state: Any, logits: Tensor) -> None:
    rows.append(logits.clone())
