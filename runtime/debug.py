"""Debug mode: before each step, the ranks compare what they are about to do."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.errors import CodegenError
from codegen.plan.placement import Shard
from codegen.runtime.axis import Axis, Wire
from codegen.runtime.transport import Route

_MESSAGE_BYTES = 512


class RanksDiffer(CodegenError, RuntimeError):
    """The ranks were given different inputs, or issue different collectives."""


class Lockstep:
    def __init__(self, axes: Iterable[Axis], device_type: str) -> None:
        self._axes, self._device_type = list(axes), device_type

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._inputs, with_kwargs=True, prepend=True)
        model.register_forward_hook(lambda *_: self._agree("ends the forward", self._axes))

    def communicates(self, wire: Wire, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        shape: list[object] = list(tensor.shape)
        if route.collective == "all_gather":
            shape[arguments[0]] = sum(arguments[1])
        elif arguments and isinstance(arguments[0], Shard):
            shape = list(arguments[-1])
        self._agree(f"issues {route.collective} of {tensor.dtype}{shape} at {wire.boundary}", [wire.axis])

    def computes(self, wire: Wire, kind: str, name: str, tensor: Tensor) -> None:
        """Local work may differ."""

    def _inputs(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for key, value in (*enumerate(args), *sorted(kwargs.items())):
            for text in _described(f"input {key}", value):
                self._agree(f"has {text}", self._axes)
        self._agree("has no further input", self._axes)

    def _agree(self, message: str, axes: Iterable[Axis]) -> None:
        padded = bytearray(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(self._device_type)[None]
        for axis in axes:
            rows = axis.transport.all_gather.run(mine, 0, [1] * axis.size).tolist()
            texts = [bytes(row).decode(errors="replace").rstrip() for row in rows]
            for rank, text in enumerate(texts):
                if text != texts[0]:
                    raise RanksDiffer(f"on axis {axis.name}, rank 0 {texts[0]}, but rank {rank} {text}")


def content_digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return hashlib.sha256(data.numpy()).hexdigest()[:12]


def _described(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Tensor):
        yield f"{name} = {value.dtype}{list(value.shape)} with content {content_digest(value)}"
    elif isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _described(f"{name}[{key!r}]", item)
    else:
        # A cache holds each rank's own heads, so objects are compared by type only.
        yield f"{name} = {repr(value) if isinstance(value, int | float | str | None) else type(value).__name__}"
