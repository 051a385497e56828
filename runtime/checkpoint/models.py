"""What saving and loading need to know about a model, without importing its library."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from codegen.plan.errors import CheckpointError
from codegen.runtime.sharding.attributes import LocalView
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.modules import unwrapped
from codegen.runtime.sharding.parameters import held_state


class FullState(dict[str, Any]):
    """A state dict that is ready to be written: a library's own `save_pretrained` may have it as it is."""


def group_of(model: nn.Module) -> MeshGroup:
    """The mesh of install, unless FSDP or the experts shard the model over other ranks too."""
    if not (installation := installation_of(model)) or not (group := installation.group):
        raise CheckpointError(f"no plan is installed on this {type(model).__name__}")
    specs = [spec for _, spec in held_state(model).values() if spec]
    meshes = {spec.dtensor.mesh for spec in specs if spec.dtensor}
    groups = [axis.group for spec in specs for axis, _ in spec.splits]
    return group.reaching([*groups, *(each for mesh in meshes for each in mesh.get_all_groups())])


def is_peft_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def original_class(module: nn.Module) -> Any:
    """Generated classes and FSDP's derive from it, and are made at run time."""
    return next(
        cls
        for cls in type(module).__mro__
        if not cls.__module__.startswith(("codegen", "torch.distributed")) and cls.__qualname__.endswith(cls.__name__)
    )


def full_config(module: nn.Module) -> Any:
    config = getattr(module, "config", None)
    return config._shared if isinstance(config, LocalView) else config


def outline(module: nn.Module, full_tensors: Mapping[int, Tensor]) -> Any:
    """The single-process model as a shallow copy, in which `full_tensors` replace the tensors by their ids."""
    module = unwrapped(module)
    twin = object.__new__(original_class(module))
    vars(twin).update(vars(module))
    for kind in ("_parameters", "_buffers"):
        vars(twin)[kind] = {name: full_tensors.get(id(tensor), tensor) for name, tensor in vars(module)[kind].items()}
    vars(twin)["_modules"] = {
        name: None if child is None else outline(child, full_tensors) for name, child in module._modules.items()
    }
    if "config" in vars(twin):
        vars(twin)["config"] = full_config(module)
    return twin
