"""DDP and FSDP2 take all their ranks for replicas. Where they are not, this refuses before any weight is changed."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from codegen.runtime.collectives.guarded_tensors import on_shards
from codegen.runtime.collectives.ownership import guard_tensors
from codegen.runtime.kernels.quantized.tensor import Quantized
from codegen.runtime.sharding.installation import installation_of, installed
from codegen.runtime.sharding.modules import named_tensors, overridden
from codegen.runtime.sharding.parameters import installed_parameters
from codegen.runtime.transport.process_group import message_device


def check_wrapper(wrapper: Any, name: str, inner: nn.Module | None) -> None:
    """DDP stores its module after it has chosen a group, and before it broadcasts the first rank's weights."""
    if inner is None:
        return
    if isinstance(wrapper, DistributedDataParallel) and name == "module" and installation_of(inner):
        ignored = _ignored(inner, "ddp")
        wrapper.parameters_to_ignore |= ignored.keys()
        left_out = set(ignored.values())
        wrapper._module_parameters = [p for p in wrapper._module_parameters if p not in left_out]
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        advice = 'process_group=mesh.get_group("dp")'
        _require_replicas("DistributedDataParallel", wrapper._module_parameters, ranks, advice)
    elif name == "_fsdp_wrapped_module" and installation_of(inner):
        raise RuntimeError("FullyShardedDataParallel would drop an installed model's gradient sums; use fully_shard")


def extend_ignored_params(
    original: Callable[..., Any], module: Any, device: torch.device, ignored_params: Any, *args: Any, **kwargs: Any
) -> Any:
    """Adds to the `ignored_params` that `fully_shard` was given."""
    roots = [module] if isinstance(module, nn.Module) else module
    ours = {tensor for root in roots for tensor in _ignored(root, "fsdp").values()}
    return original(module, device, {*ours, *(ignored_params or ())} if ours else ignored_params, *args, **kwargs)


def build_fsdp_group(
    original: Callable[..., None],
    group: Any,
    params: list[Tensor],
    modules: Any,
    mesh_info: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    _require_replicas("fully_shard", params, mesh_info.mesh.mesh.flatten().tolist(), 'mesh=mesh["dp"]')
    known = installed_parameters()
    owners: list[Any] = [known.get(id(parameter)) for parameter in params]
    original(group, params, modules, mesh_info, *args, **kwargs)
    for managed, ours in zip(group.fsdp_params, owners, strict=True):
        info = managed._module_info
        places = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
        for owner, attribute in places if ours else ():
            # A module that was added after install, such as a new head, gets its record here.
            ours.installation.add(owner, ours.name.rpartition(".")[0]).fsdp_parameters[attribute] = managed
            guard_tensors(owner)


def _ignored(model: nn.Module, wrapper: str) -> dict[str, Tensor]:
    """Quantized weights never change, and both wrappers would handle them as floats."""
    return {
        name: tensor
        for name, owner, _, tensor in named_tensors(model)
        if isinstance(tensor, Quantized) or ((record := installed(owner)) and wrapper in record.ignored_by)
    }


def _require_replicas(wrapper: str, parameters: Iterable[Tensor], ranks: Collection[int], advice: str) -> None:
    known = installed_parameters()
    for found in filter(None, map(known.get, map(id, parameters))):
        for axis in found.spec.axes:
            assert axis.group is not None
            if len(both := sorted(set(ranks) & set(dist.get_process_group_ranks(axis.group)))) > 1:
                raise RuntimeError(
                    f"{wrapper} would mix ranks {both}, which hold different {axis.name} shards of {found.name}; "
                    f"give it only the data-parallel ranks, as in {advice}"
                )


@contextlib.contextmanager
def synchronised_once(model: nn.Module) -> Iterator[None]:
    """For many forward and backward passes on the module inside any DDP. Replicas then need not run as many.

    FSDP gathers the parameters first, and keeps them. At the end the gradients are averaged, unless that is off.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]
    states: list[Any] = [module._get_fsdp_state() for module in sharded]
    for state in states:
        state._lazy_init()
    groups = [each for state in states for each in _groups_of(state)]
    kept = {"post_forward_mesh_info": None, "reshard_after_backward": False, "reduce_grads": False}
    settings = [(group, name, value) for group in groups for name, value in kept.items()]
    with overridden(
        [*settings, *((state._state_ctx, "is_last_backward", False) for state in states if state._is_root)]
    ):
        for module in sharded:
            module.unshard()
        yield
    for state in (state for state in states if state._is_root):
        state._root_post_backward_final_callback()
    for wrapper in model.modules():
        if isinstance(wrapper, DistributedDataParallel) and wrapper.require_backward_grad_sync:
            _average([each for each in wrapper._module_parameters if each.requires_grad], wrapper.process_group)


def _groups_of(state: Any) -> list[Any]:
    """Before torch 2.13 a module has at most one."""
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


@on_shards
def _average(parameters: list[Any], group: Any) -> None:
    device = message_device(group)
    is_used = torch.tensor([each.grad is not None for each in parameters], dtype=torch.uint8, device=device)
    dist.all_reduce(is_used, dist.ReduceOp.MAX, group)
    pending = []
    for parameter in itertools.compress(parameters, is_used.tolist()):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        pending.append(dist.all_reduce(parameter.grad.div_(group.size()), group=group, async_op=True))
    for work in pending:
        work.wait()
