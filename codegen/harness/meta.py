"""An operator's arguments without their numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from codegen.runtime.collectives.containers import named_leaves

META = torch.device("meta")


def described(args: Any, kwargs: Any) -> object:
    """Equal for two calls of an operator whose results have equal shapes, strides and dtypes."""
    return tuple(
        (name, item.shape, item.stride(), item.dtype, item.is_meta)
        if isinstance(item, Tensor)
        else (name, type(item), item)
        for name, item in named_leaves((args, kwargs), "")
    )


def on_meta(arguments: Any) -> Any:
    def move(item: Any) -> Any:
        if isinstance(item, Tensor) and not item.is_meta:
            return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=META)
        return META if isinstance(item, torch.device) else item

    return tree_map(move, arguments)
