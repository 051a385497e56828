"""The bodies of OpenAI's requests. A parameter that the server does not implement is refused, and never ignored."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from codegen.runtime.serving.server.errors import ApiError

_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Parameters that are not implemented, with the values at which they ask for nothing. Clients send these unasked.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value not in (None, *cls.neutral.get(name, ()))}


class _StreamOptions(_Strict):
    neutral = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Body(_Strict):
    neutral = {"logit_bias": ({},), "service_tier": ("auto", "default")}
    model: str
    n: _Count = 1
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # These name the caller, and ask for nothing.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] * bool(stop) if isinstance(stop, str) else stop

    @classmethod
    def read(cls, data: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:200]
        if first["type"] != "extra_forbidden":
            raise ApiError(400, f"{name or 'the body'}: {first['msg']}", name or None)
        allowed = f", except as {cls.neutral[name][0]!r}" if name in cls.neutral else ""
        raise ApiError(400, f"{name} is not supported{allowed}", name, "unsupported_parameter")


class _Message(_Strict):
    neutral = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""
    name: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(it, dict) and it.get("type") == "text" and type(it.get("text")) is str for it in content):
            raise ValueError("only parts of the type text are supported")
        return "\n".join(part["text"] for part in content)

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it needs a content")
        return self

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


class ChatBody(Body):
    neutral = Body.neutral | {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "parallel_tool_calls": (False, True),
        "store": (False,),
    }
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None

    @pydantic.model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError("max_tokens and max_completion_tokens differ")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


class TextBody(Body):
    neutral = Body.neutral | {"best_of": (1,), "echo": (False,), "suffix": ("",)}
    prompt: list[Any]  # each a text, or a list of token ids
    max_tokens: _Count = 16

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        prompts = [prompt] if _is_prompt(prompt) else prompt
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise ValueError("it must be a text, a list of token ids, or a list of either")
        return prompts


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))
