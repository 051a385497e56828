"""Keeps DDP and FSDP2 away from the experts that they cannot manage."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from codegen.runtime.sharding.modules import named_tensors, shadowed


def hide_from_fsdp(experts: Sequence[nn.Module]) -> None:
    """fully_shard leaves alone what another kind of data parallelism has claimed."""
    for module in (module for expert in experts for module in expert.modules()):
        from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem  # slow, and seldom needed

        vars(module).setdefault(REGISTRY_KEY, OrderedDict())["replicate"] = RegistryItem()


def hide_from_ddp(model: nn.Module, experts: Sequence[nn.Module]) -> None:
    inside = {module for expert in experts for module in expert.modules()}
    names = [name for name, owner, _, _ in named_tensors(model) if owner in inside]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


@contextlib.contextmanager
def cast_as_fsdp_would(experts: Sequence[nn.Module], around: Sequence[nn.Module]) -> Iterator[None]:
    """Hidden experts get rows in the dtype of the nearest mixed-precision policy, and have to compute in it."""
    states = (module._get_fsdp_state() for module in around if hasattr(type(module), "_get_fsdp_state"))  # type: ignore[operator]
    dtype = next((state._mp_policy.param_dtype for state in states), None)
    with contextlib.ExitStack() as stack:
        for expert in experts if dtype else ():
            names = tuple(n for n, p in expert.named_parameters(remove_duplicate=False) if p.is_floating_point())
            stack.enter_context(shadowed(expert, names, lambda parameter: parameter.to(dtype)))
        yield


def is_under_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))
