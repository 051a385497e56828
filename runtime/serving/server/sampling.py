"""Chooses the tokens of a batch in which each request has its own options and its own random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from codegen.runtime.serving.server.engine import Request

# Takes a request's state and its row of logits. None stands for the likeliest token.
Choose = Callable[[Any, Tensor], Tensor | None]


class Sampler:
    """Draws what `generate()` draws after `torch.manual_seed(seed)`, whatever else is in the batch."""

    def __init__(self, model: Any, request: Request) -> None:
        options = dict(request.options)
        own = options.pop("logits_processor", [])
        config, _ = model._prepare_generation_config(None, **options)
        model._prepare_special_tokens(config, True, model.device)
        self._processors = model._get_logits_processor(
            config, len(request.prompt), logits_processor=own, device=model.device
        )
        self._generator = torch.Generator(model.device).manual_seed(request.seed) if config.do_sample else None
        self.error: Exception | None = None

    def __call__(self, state: Any, logits: Tensor) -> Tensor | None:
        if not (self._processors or self._generator):
            return None
        try:
            so_far = torch.tensor([state.initial_tokens + state.generated_tokens], device=logits.device)
            scores = self._processors(so_far, logits[None])
            if self._generator is None:
                return scores.argmax()
            return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
        except Exception as error:  # it is this request's alone
            self.error = error
            return None


class ByRequest(ContinuousBatchingLogitsProcessor):
    """The manager takes the likeliest token, so this makes the chosen one that. Only the driver needs `choosers`."""

    supported_kwargs: dict[str, type] = {}  # noqa: RUF012
    ignored_kwargs = ()

    def __init__(self, manager: Any) -> None:
        self.choosers: dict[str, Choose] = {}
        self._states: list[Any] = []
        processors = manager.logit_processor
        processors.clear()
        processors.logits_processor.append(self)
        processors.tensors_required, processors.do_processing = 1, True

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: Sequence[Any]) -> Tensor:
        self._states = [each.state for each in requests_with_new_token]
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        for state, logits in zip(self._states, scores, strict=False):
            if (choose := self.choosers.get(state.request_id)) and (token := choose(state, logits)) is not None:
                logits.zero_().index_fill_(0, token.flatten(), 1)
        return scores
