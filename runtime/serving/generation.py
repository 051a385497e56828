"""In `generate()` the ranks choose the same tokens and stop together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from codegen.runtime.collectives.generators import share_generator
from codegen.runtime.sharding.axis import Axis

# They look at the tokens only, which are the same on every rank.
_SAFE_CRITERIA = ("MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria", "ConfidenceCriteria", "_Agreed")


def cache_name(inputs: Mapping[str, Any]) -> str:
    """Of the argument that holds a cache, which depends on the version of transformers. Empty if there is none."""
    return next((name for name in ("cache", "past_key_values") if inputs.get(name) is not None), "")


def start_together(axes: Sequence[Axis], device: torch.device, criteria: Sequence[Any]) -> list[Any] | None:
    """Gives all ranks one random state. Returns the stopping criteria to use, or None where these will do."""
    share_generator(axes, device)
    unsafe = [criterion for criterion in criteria if type(criterion).__name__ not in _SAFE_CRITERIA]
    flags = [bool(unsafe), not all(isinstance(criterion, GuardedStreamer) for criterion in unsafe)]
    has_any, has_others = any_rank(axes, torch.tensor(flags)).tolist()
    if not has_any:
        return None
    return [*(criterion for criterion in criteria if criterion not in unsafe), _Agreed(unsafe, axes, not has_others)]


def without_streamers(criteria: Any) -> Any:
    """For a loop that tells the other ranks of a streamer's exception itself."""
    return type(criteria)(each for each in criteria if not (isinstance(each, _Agreed) and each.has_only_streamers))


class GuardedStreamer:
    """Keeps a streamer's exception for later. As a stopping criterion, it then ends the sequences on all ranks."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_streamer"), name)

    def put(self, tokens: Tensor) -> None:
        self._attempt(self._streamer.put, tokens)

    def end(self) -> None:
        self._attempt(self._streamer.end)

    def _attempt(self, method: Callable[..., object], *args: Any) -> None:
        try:
            if self.error is None:
                method(*args)
        except Exception as error:
            self.error = error

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return input_ids.new_full((len(input_ids),), self.error is not None, dtype=torch.bool)


class _Agreed:
    """A clock, or a user's own criterion, stops a sequence on all ranks once it does on one."""

    def __init__(self, criteria: Sequence[Any], axes: Sequence[Axis], has_only_streamers: bool) -> None:
        self._criteria, self._axes, self.has_only_streamers = criteria, axes, has_only_streamers

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        for criterion in self._criteria:
            done = done | criterion(input_ids, scores, **kwargs)
        return any_rank(self._axes, done)


def any_rank(axes: Sequence[Axis], flags: Tensor) -> Tensor:
    counts = flags.int()
    for axis in axes:
        counts = axis.exchange("all_reduce", counts)
    return counts > 0
