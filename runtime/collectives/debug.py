"""Debug mode: before each step, the ranks compare what they are about to do."""

import hashlib
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.errors import RanksDiffer
from codegen.plan.placement import R, Shard
from codegen.runtime.collectives.containers import named_leaves
from codegen.runtime.sharding.axis import Axis, Watcher
from codegen.runtime.sharding.installation import Installation, after_forward, before_forward
from codegen.runtime.transport import Route
from codegen.runtime.transport.channel import label, text_of

_MESSAGE_BYTES = 512
_DIFFERENCE = "on axis "


def compare_ranks(model: nn.Module, installation: Installation) -> None:
    root = installation.sites.get("")
    ports, names = (root.contract.inputs, root.contract.axes) if root else ((), ())
    given_shards = {name for port in ports for name, placement in zip(names, port.src, strict=True) if placement != R}
    lockstep = Lockstep(installation.axes.values(), given_shards)
    before_forward(model, lockstep.begin, with_kwargs=True, prepend=True)
    after_forward(model, lockstep.end)
    for axis in installation.all_axes:
        axis.watchers.append(lockstep)


class Lockstep(Watcher):
    def __init__(self, axes: Iterable[Axis], given_shards: Collection[str]) -> None:
        """`given_shards` names the axes on which the plan has the caller pass each rank its own input."""
        self._axes = list(axes)
        self._same_inputs = [axis for axis in self._axes if not axis.folded and axis.name not in given_shards]

    def end(self, *_: object) -> None:
        self._agree("ends the forward", self._axes)

    def communicates(self, axis: Axis, boundary: str, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        shape: list[object] = list(tensor.shape)
        if route.collective == "all_gather":
            shape[arguments[0]] = sum(arguments[1])
        elif route.collective == "all_to_all":
            shape[0] = arguments[0]
        elif arguments and isinstance(arguments[0], Shard):
            shape = list(arguments[-1])
        self._agree(f"issues {route.collective} of {tensor.dtype}{shape} at {boundary}", [axis])

    def begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mode = f"training={model.training} and gradients {'on' if torch.is_grad_enabled() else 'off'}"
        self._agree(f"starts a forward with {mode}", self._axes)
        for key, value in (*enumerate(args), *sorted(kwargs.items())):
            for name, leaf in named_leaves(value, f"input {key}"):
                self._agree(f"has {name} = {_described(leaf)}", self._same_inputs)
        self._agree("has no further input", self._same_inputs)

    def _agree(self, message: str, axes: Iterable[Axis]) -> None:
        # A difference travels on along the later axes, or the ranks that did not see it would wait for ever.
        for axis in axes:
            mine = torch.frombuffer(bytearray(label(message, _MESSAGE_BYTES)), dtype=torch.uint8)
            texts = [text_of(bytes(row)) for row in axis.from_each_rank(mine).tolist()]
            found = [text for text in texts if text.startswith(_DIFFERENCE)] + [
                f"{_DIFFERENCE}{axis.name}, rank 0 {texts[0]}, but rank {rank} {text}"
                for rank, text in enumerate(texts)
                if text != texts[0]
            ]
            message = found[0] if found else message
        if message.startswith(_DIFFERENCE):
            raise RanksDiffer(message)


def content_digest(tensor: Tensor) -> str:
    dense = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.view(torch.uint8).numpy().data).hexdigest()[:12]


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)} with content {content_digest(value)}"
    # A cache holds each rank's own heads, so objects are compared by type only.
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
