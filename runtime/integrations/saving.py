"""What install does so that the usual ways of saving a model do not take a shard for the whole."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint import optimizer_state
from codegen.runtime.checkpoint.local_shard import LocalShard
from codegen.runtime.integrations import transformers as pretrained
from codegen.runtime.integrations.late_imports import when_imported
from codegen.runtime.sharding import parameters as shards
from codegen.runtime.sharding.mesh_group import Team
from codegen.runtime.sharding.spec import is_distributed

_TEAM = "_parallel_team"
_PATIENCE_SECONDS = 20.0


def attach(model: nn.Module, mesh: DeviceMesh) -> None:
    """Called at the end of install."""
    _extend_torch()
    for module in model.modules():
        saves = hasattr(type(module), "save_pretrained")
        if saves or module is model:
            vars(module)[_TEAM] = Team.of(mesh)
        if saves:
            vars(module)["save_pretrained"] = functools.partial(_save_by_habit, module)
            pretrained.attach(module)


def team_of(model: nn.Module) -> Team:
    """The mesh of install, unless FSDP or the experts spread the model over other ranks too."""
    team = next((vars(module)[_TEAM] for module in model.modules() if _TEAM in vars(module)), None)
    if team is None:
        raise CheckpointError(f"no plan is installed on this {type(model).__name__}")
    groups = []
    for tensor, cuts in shards.held_state(model).values():
        groups += [on_axis.wire.axis.group for _, on_axis in cuts]
        groups += tensor.device_mesh.get_all_groups() if is_distributed(tensor) else []
    return team.reaching(groups)


def is_peft_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def _save_by_habit(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    from codegen.runtime.checkpoint import save

    team = team_of(model)
    state_dict = model.state_dict() if state_dict is None else state_dict
    if not any(isinstance(value, LocalShard) or is_distributed(value) for value in state_dict.values()):
        # An empty one is what FSDP's users get on the ranks that are not to write.
        if state_dict and is_main_process and dist.get_rank() == team.ranks[0]:
            save.save_alone(model, Path(save_directory), state_dict, **options)
    elif team.meets_within(_PATIENCE_SECONDS):
        save.save_pretrained(model, Path(save_directory), state_dict=state_dict, **options)
    else:
        raise CheckpointError(
            f"rank {dist.get_rank()} holds only its shards, and not all other ranks called save_pretrained within "
            f"{_PATIENCE_SECONDS:g} s; call codegen.save_pretrained(model, folder) on every rank"
        )


@functools.cache
def _extend_torch() -> None:
    """torch has no hook for the state of optimizers that are yet to be made, nor for gathering another kind of shard.
    Where no tensor is cut, these change nothing."""
    _wrap(torch.optim.Optimizer, "state_dict", optimizer_state.state_dict)
    _wrap(torch.optim.Optimizer, "load_state_dict", optimizer_state.load_state_dict)
    when_imported(
        "torch.distributed.checkpoint.state_dict", lambda module: _wrap(module, "_gather_state_dict", _gather_state)
    )
    nn.modules.module.register_module_module_registration_hook(_notice_peft)


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    plain = getattr(owner, name)
    setattr(owner, name, functools.wraps(plain)(lambda *args, **named: around(plain, *args, **named)))


def _gather_state(plain: Callable[..., Any], state: dict[str, Any], **options: Any) -> Any:
    """For `StateDictOptions(full_state_dict=True)`."""
    keeps = dist.get_rank() in (options.get("ranks_only") or [dist.get_rank()])

    def whole(shard: LocalShard) -> torch.Tensor | None:
        layout = shard.layout_in_whole
        tensor = shards.whole_of(layout.as_held(shard.local), layout.cuts or ())
        return (tensor.cpu() if options.get("cpu_offload") else tensor) if keeps else None

    return plain(tree_map_only(LocalShard, whole, state), **options)


def _notice_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft's wrapper has a `save_pretrained` of its own."""
    if child is not None and is_peft_model(parent) and any(_TEAM in vars(module) for module in child.modules()):
        vars(parent)["save_pretrained"] = functools.partial(_save_by_habit, parent)
