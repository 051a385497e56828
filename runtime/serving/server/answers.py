"""One HTTP request's way through the engine, and its answer in OpenAI's forms."""

import asyncio
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import attrs

from codegen.runtime.serving.server.engine import Engine, Progress, Request
from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.prompts import Prompts
from codegen.runtime.serving.server.protocol import Body, ChatBody
from codegen.runtime.serving.server.text import Detokenizer


@attrs.define
class _Choice:
    request: Request
    text: Detokenizer
    tokens: int = 0
    finish_reason: str | None = None


class Answer:
    """It has `n` choices for each prompt, and holds their slots in the engine until they end or `close` is called."""

    def __init__(self, engine: Engine, prompts: Prompts, body: Body, tokens: list[list[int]]) -> None:
        self._engine, self._body, self._ends = engine, body, prompts.end_tokens
        self._is_chat, self._created = isinstance(body, ChatBody), int(time.time())
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._arrived: asyncio.Queue[tuple[int, Progress]] = asyncio.Queue()
        self._loop, self._choices = asyncio.get_running_loop(), list[_Choice]()
        for index, prompt in enumerate(prompt for prompt in tokens for _ in range(body.n)):
            seed = secrets.randbits(63) if body.seed is None else body.seed + index % body.n
            options = prompts.options(body, prompt)
            request = Request(f"{self._id}-{index}", prompt, options, seed, functools.partial(self._report, index))
            text = Detokenizer(prompts.tokenizer, prompts.stops(body), () if self._is_chat else prompt)
            self._choices.append(_Choice(request, text))
        engine.submit([choice.request for choice in self._choices])

    def close(self) -> None:
        for choice in self._choices:
            self._engine.cancel(choice.request.id)
        self._arrived.put_nowait((0, Progress(error=ApiError(499, "the client has left"))))

    async def whole(self) -> dict[str, Any]:
        texts = [""] * len(self._choices)
        async for index, text in self._pieces():
            texts[index] += text
        choices = [
            self._choice(index, {"message": {"role": "assistant", "content": text}}, text)
            for index, text in enumerate(texts)
        ]
        return self._envelope("chat.completion", choices) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """Server-sent events."""
        async for chunk in self._chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        chunk = functools.partial(self._envelope, "chat.completion.chunk")
        for index in range(len(self._choices) * self._is_chat):
            yield chunk([self._choice(index, {"delta": {"role": "assistant", "content": ""}}, "")])
        try:
            async for index, text in self._pieces():
                yield chunk([self._choice(index, {"delta": {"content": text} if text else {}}, text)])
        except ApiError as error:  # the status has been sent
            yield error.body
            return
        if self._body.stream_options.include_usage:
            yield chunk([]) | {"usage": self._usage()}

    async def _pieces(self) -> AsyncIterator[tuple[int, str]]:
        while not all(choice.finish_reason for choice in self._choices):
            index, progress = await self._arrived.get()
            if progress.error:
                raise progress.error
            choice = self._choices[index]
            if not choice.finish_reason and ((text := self._advance(choice, progress)) or choice.finish_reason):
                yield index, text

    def _advance(self, choice: _Choice, progress: Progress) -> str:
        text = ""
        for token in progress.tokens:
            choice.tokens += 1
            text += "" if token in self._ends else choice.text.add(token)
            if token in self._ends or choice.text.has_stopped:
                choice.finish_reason = "stop"
                self._engine.cancel(choice.request.id)
                break
        if progress.is_last:
            choice.finish_reason = choice.finish_reason or "length"
        return text + choice.text.rest() if choice.finish_reason else text

    def _report(self, index: int, progress: Progress) -> None:
        self._loop.call_soon_threadsafe(self._arrived.put_nowait, (index, progress))

    def _choice(self, index: int, of_chat: dict[str, Any], text: str) -> dict[str, Any]:
        content = of_chat if self._is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": self._choices[index].finish_reason}

    def _envelope(self, of_chat: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = of_chat if self._is_chat else "text_completion"
        return {"id": self._id, "object": kind, "created": self._created, "model": self._body.model, "choices": choices}

    def _usage(self) -> dict[str, int]:
        given = sum(len(choice.request.prompt) for choice in self._choices[:: self._body.n])
        made = sum(choice.tokens for choice in self._choices)
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
