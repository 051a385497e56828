"""DDP and FSDP2 take all their ranks for replicas. Where they are not, this refuses before any weight is changed."""

import functools
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from codegen.runtime.training.parameters import follow_fsdp, held_parameters, installation_of


def guard_wrappers() -> None:
    # DDP stores its module after it has chosen a group, and before it broadcasts the first rank's weights.
    register_module_module_registration_hook(_vet_wrapper)


def guard_fsdp(module: ModuleType) -> None:
    """`module` is the one that defines FSDPParamGroup, which `fully_shard` builds before it changes anything."""
    build = module.FSDPParamGroup.__init__

    @functools.wraps(build)
    def checked(group: Any, params: list[Tensor], modules: Any, mesh_info: Any, *args: Any, **kwargs: Any) -> None:
        _require_replicas("fully_shard", params, mesh_info.mesh.mesh.flatten().tolist(), 'mesh=mesh["dp"]')
        installed = held_parameters()
        ours = [id(parameter) in installed for parameter in params]
        build(group, params, modules, mesh_info, *args, **kwargs)
        for managed in (managed for managed, is_ours in zip(group.fsdp_params, ours, strict=True) if is_ours):
            info = managed._module_info
            owners, attributes = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
            for owner, attribute in zip(owners, attributes, strict=True):
                follow_fsdp(owner, attribute, managed)

    module.FSDPParamGroup.__init__ = checked


def _vet_wrapper(wrapper: nn.Module, name: str, inner: nn.Module | None) -> None:
    if inner is None:
        return
    if isinstance(wrapper, DistributedDataParallel) and name == "module" and installation_of(inner):
        # Folded experts are flagged, but DDP goes by names, which change inside another wrapper such as peft's.
        tensors = (*inner.named_parameters(remove_duplicate=False), *inner.named_buffers(remove_duplicate=False))
        wrapper.parameters_to_ignore |= {path for path, tensor in tensors if _left_alone(tensor)}
        wrapper._module_parameters = [p for p in wrapper._module_parameters if not _left_alone(p)]
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        advice = 'process_group=mesh.get_group("dp")'
        _require_replicas("DistributedDataParallel", wrapper._module_parameters, ranks, advice)
    elif name == "_fsdp_wrapped_module" and installation_of(inner):
        raise RuntimeError("FullyShardedDataParallel would drop an installed model's gradient sums; use fully_shard")


def _left_alone(tensor: Tensor) -> bool:
    return getattr(tensor, "_ddp_ignored", False)


def _require_replicas(wrapper: str, parameters: Iterable[Tensor], ranks: Collection[int], advice: str) -> None:
    installed = held_parameters()
    for held in (installed[id(parameter)] for parameter in parameters if id(parameter) in installed):
        for axis in held.cut_axes:
            assert axis.group is not None
            if len(both := sorted(set(ranks) & set(dist.get_process_group_ranks(axis.group)))) > 1:
                raise RuntimeError(
                    f"{wrapper} would mix ranks {both}, which hold different {axis.name} shards of {held.name}; "
                    f"give it only the data-parallel ranks, as in {advice}"
                )
