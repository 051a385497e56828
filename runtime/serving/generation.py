"""In `generate()` the ranks choose the same tokens and stop together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from codegen.runtime.sharding.axis import Axis
from codegen.runtime.training.streams import share_generator

# They look at the tokens only, which are the same on every rank.
_SAFE_CRITERIA = ("MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria", "ConfidenceCriteria")


def generate_together(model: nn.Module, axes: Sequence[Axis]) -> None:
    for module in model.modules() if axes else ():  # a model may leave generation to one inside it
        # Every way into generate() passes here once, after its settings are merged and before it draws a token.
        if hasattr(type(module), "_get_stopping_criteria"):
            vars(module)["_get_stopping_criteria"] = _Start(module, list(axes))
        if hasattr(type(module), "_get_static_cache_init_shape"):
            vars(module)["_get_static_cache_init_shape"] = _unknown_shape


def _unknown_shape() -> None:
    """The config counts the whole model's heads, so a static cache has to wait for this rank's first keys."""


class _Start:
    def __init__(self, model: Any, axes: list[Axis]) -> None:
        self._model, self._axes = model, axes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        criteria = type(self._model)._get_stopping_criteria(self._model, *args, **kwargs)
        share_generator(self._axes, self._model.device)
        unsafe = [criterion for criterion in criteria if type(criterion).__name__ not in _SAFE_CRITERIA]
        if not _any_rank(self._axes, torch.tensor([bool(unsafe)])).item():
            return criteria
        safe = [criterion for criterion in criteria if type(criterion).__name__ in _SAFE_CRITERIA]
        return type(criteria)([*safe, _Agreed(type(criteria)(unsafe), self._axes)])


class _Agreed:
    """A clock, or a user's own criterion, stops a sequence on all ranks once it does on one."""

    def __init__(self, criteria: Any, axes: list[Axis]) -> None:
        self._criteria, self._axes = criteria, axes

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return _any_rank(self._axes, self._criteria(input_ids, scores, **kwargs))


def _any_rank(axes: Sequence[Axis], flags: Tensor) -> Tensor:
    counts = flags.int()
    for axis in axes:
        counts = axis.transport.all_reduce.run(counts.to(axis.device_type))
    return counts.to(flags.device) > 0
