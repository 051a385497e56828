"""The single-process model that an installed one stands for, without its values."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from codegen.runtime.sharding.attributes import LocalView
from codegen.runtime.sharding.modules import unwrapped


def original_class(module: nn.Module) -> Any:
    """Generated classes and FSDP's derive from it, and are made at run time."""
    return next(
        cls
        for cls in type(module).__mro__
        if not cls.__module__.startswith(("codegen", "torch.distributed")) and cls.__qualname__.endswith(cls.__name__)
    )


def whole_config(module: nn.Module) -> Any:
    config = getattr(module, "config", None)
    return config._shared if isinstance(config, LocalView) else config


def outline(module: nn.Module, wholes: Mapping[int, Tensor]) -> Any:
    """A shallow copy, in which `wholes` replace the tensors by their ids. Conversions look up classes and shapes."""
    module = unwrapped(module)
    twin = object.__new__(original_class(module))
    vars(twin).update(vars(module))
    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = {name: wholes.get(id(tensor), tensor) for name, tensor in vars(module)[kind].items()}
    vars(twin)["_modules"] = collections.OrderedDict(
        (name, None if child is None else outline(child, wholes)) for name, child in module._modules.items()
    )
    if "config" in vars(twin):
        vars(twin)["config"] = whole_config(module)
    return twin
