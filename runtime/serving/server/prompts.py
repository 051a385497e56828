"""Turns a request's body into tokens and options of `generate()`."""

import contextlib
import threading
from typing import Any

import attrs
import jinja2
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.protocol import Body, ChatBody, TextBody

_COLDEST = 1e-5  # below this temperature the logits may overflow, and the likeliest token is certain anyway
# A request has one answer, which its own limits end, whatever the model's generation config says.
FIXED_OPTIONS = {
    **dict.fromkeys("max_new_tokens max_time stop_strings guidance_scale penalty_alpha cache_implementation".split()),
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
}
_SHORT_TEXT = 1 << 15  # characters
_UNSETTLED = 64  # tokens at the end of a text's start, which the rest of the text could change


@attrs.frozen
class _Penalties:
    """OpenAI's, for each time that a token is in the answer, and for being there at all."""

    prompt_length: int
    frequency: float
    presence: float

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        return scores - self.frequency * counts - self.presence * (counts > 0)


class Prompts:
    def __init__(self, model: Any, tokenizer: Any, context: int) -> None:
        self.tokenizer, self._context, self._defaults = tokenizer, context, model.generation_config
        config = model.config.get_text_config()
        self._vocabulary, self._one_long_text = config.vocab_size, threading.Lock()
        stated = self._defaults.eos_token_id, getattr(config, "eos_token_id", None), tokenizer.eos_token_id
        ends = next((each for each in stated if each is not None), ())
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)

    def tokens(self, body: Body) -> list[list[int]]:
        """Of each of its prompts."""
        if isinstance(body, ChatBody):
            return [self._checked(self._encoded(self._chat(body), add_special_tokens=False), body, "messages")]
        assert isinstance(body, TextBody)
        return [self._checked(self._encoded(it) if isinstance(it, str) else it, body, "prompt") for it in body.prompt]

    def stops(self, body: Body) -> list[str]:
        own = self._defaults.stop_strings or []
        return [*body.stop, *([own] if isinstance(own, str) else own)]

    def options(self, body: Body, prompt: list[int]) -> dict[str, Any]:
        """What the request leaves out is as in the model's generation config."""
        defaults, temperature = self._defaults, body.temperature
        if temperature is None:
            samples = defaults.do_sample or any(each is not None for each in (body.top_p, body.top_k, body.seed))
            temperature = 0 if not samples else 1 if defaults.temperature is None else defaults.temperature
        options = FIXED_OPTIONS | {
            "max_length": len(prompt) + body.max_tokens if body.max_tokens else self._context,
            "eos_token_id": self.end_tokens or None,
            "pad_token_id": next(iter(self.end_tokens), None),
            "do_sample": temperature >= _COLDEST,
        }
        if options["do_sample"]:
            options["temperature"] = float(temperature)
            options["top_p"] = (defaults.top_p or 1.0) if body.top_p is None else body.top_p
            top_k = (defaults.top_k or 0) if body.top_k is None else body.top_k  # transformers' own is 50
            options["top_k"] = max(top_k, 0)
        if body.repetition_penalty is not None:
            options["repetition_penalty"] = body.repetition_penalty
        if body.frequency_penalty or body.presence_penalty:
            penalties = _Penalties(len(prompt), body.frequency_penalty, body.presence_penalty)
            options["logits_processor"] = LogitsProcessorList([penalties])
        return options

    def _chat(self, body: ChatBody) -> str:
        if not self.tokenizer.chat_template:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        messages = [message.for_template() for message in body.messages]
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise ApiError(400, f"the model's chat template refuses these messages: {error}", "messages") from None

    def _encoded(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A tokenizer takes hundreds of bytes for each character, so it stops at a start that is too long already."""
        length = _SHORT_TEXT
        with self._one_long_text if len(text) > length else contextlib.nullcontext():
            while True:
                tokens = self.tokenizer.encode(text[:length], add_special_tokens=add_special_tokens, verbose=False)
                if length >= len(text) or len(tokens) > self._context + _UNSETTLED:
                    return tokens
                length *= 2

    def _checked(self, tokens: list[int], body: Body, name: str) -> list[int]:
        if not tokens:
            raise ApiError(400, f"{name} has no tokens", name)
        if min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise ApiError(400, f"{name} has a token id outside the model's 0 to {self._vocabulary - 1}", name)
        if len(tokens) + (body.max_tokens or 1) > self._context:
            message = (
                f"the context is limited to {self._context} tokens, and this request has at least {len(tokens)} in its "
                f"{name} and needs {body.max_tokens or 1} for its answer"
            )
            raise ApiError(400, message, name, "context_length_exceeded")
        return tokens
