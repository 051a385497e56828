"""Lets many freezes of one model share the work that does not depend on the layout."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from codegen.runtime.sharding.modules import setting

T = TypeVar("T")
_kept = ContextVar[dict[tuple[nn.Module, object], Any] | None]("kept", default=None)


def reusing() -> contextlib.AbstractContextManager[None]:
    """Inside the block, a model must not change, and must always be frozen on the same examples."""
    return setting(_kept, {})


def reused(model: nn.Module, key: object, make: Callable[[], T]) -> T:
    if (kept := _kept.get()) is None:
        return make()
    if (model, key) not in kept:
        kept[model, key] = make()
    found: T = kept[model, key]
    return found
