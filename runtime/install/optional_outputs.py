"""The outputs that a transformers model gives only on request, and a guard for those that a plan does not cover."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from codegen.runtime.sharding.installation import before_forward
from codegen.runtime.sharding.modules import is_transformer, requested

FLAGS = ("output_attentions", "output_hidden_states")


def refuse_flags(model: nn.Module, flags: Sequence[str]) -> None:
    def guard(module: nn.Module, _: object, kwargs: dict[str, Any]) -> None:
        for flag in flags:
            if requested(module, flag, kwargs.get(flag)):
                raise RuntimeError(refusal(flag))

    for module in filter(is_transformer, model.modules()) if flags else ():
        before_forward(module, guard, with_kwargs=True)


def refusal(flag: str) -> str:
    return (
        f"{flag} is refused: with this plan each rank would return only its part; "
        "gather that output in the plan (see out_on_request), or use a plan from freeze"
    )
