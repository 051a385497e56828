"""Keeps offloaded experts in host memory, and pins that memory for a CUDA device."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.cuda import _pin_memory_utils

from codegen.plan.errors import InstallError
from codegen.runtime.parallel.experts.cache import ExpertCache
from codegen.runtime.parallel.experts.parts import parts_of
from codegen.runtime.parallel.experts.writes import is_private
from codegen.runtime.sharding.installation import installed, record_of


def keep_on_host(holder: nn.Module, device_type: str, cache: ExpertCache) -> None:
    """From now on `to` and `cuda` may cast this module's tensors, but do not move them."""
    record_of(holder).stays_on_host = True
    vars(holder)["_apply"] = functools.partial(_apply, holder, device_type, cache)
    move_to_host(holder, device_type)


def host_tensors(model: nn.Module) -> Iterator[Tensor]:
    """The parameters and buffers of the model's offloaded experts."""
    holders = (module for module in model.modules() if (record := installed(module)) and record.stays_on_host)
    return (tensor for holder in holders for tensor in _tensors_of(holder))


def move_to_host(module: nn.Module, device_type: str) -> None:
    """In place, so that an optimizer still holds the parameters."""
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in (tensor for tensor in _tensors_of(module) if not tensor.is_meta):
            if not tensor.is_cpu:
                with torch.inference_mode(tensor.is_inference()):
                    gradient, tensor.grad = tensor.grad, None
                    tensor.data = tensor.data.cpu()
                    tensor.grad = None if gradient is None else gradient.cpu()
            for part in parts_of([tensor]) if device_type == "cuda" else ():
                if part.numel() and is_private(part) and not part.is_pinned():
                    _pin(part.untyped_storage())


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    for owner in module.modules():
        if (record := installed(owner)) and record.fsdp_parameters:
            raise InstallError(
                f"{record.path} holds offloaded experts, which fully_shard would keep on the device; "
                "fold ep over the data-parallel ranks, so that it leaves them alone"
            )
        yield from (each for each in (*owner._parameters.values(), *owner._buffers.values()) if each is not None)


def _pin(storage: torch.UntypedStorage) -> None:
    """Where it lies. `pin_memory()` would make a copy, in a block that is rounded up to a power of two."""
    address = storage.data_ptr()
    _pin_memory_utils.pin_memory(address, storage.nbytes())
    weakref.finalize(storage, _pin_memory_utils.unpin_memory, address).atexit = False  # CUDA has ended by then


def _apply(
    holder: nn.Module, device_type: str, cache: ExpertCache, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    def on_host(tensor: Tensor) -> Tensor:
        wanted = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        if wanted.device.type in ("cpu", "meta"):
            return fn(tensor)
        if tensor.is_meta:  # as in `to_empty`
            return torch.empty_like(tensor, dtype=wanted.dtype, device="cpu")
        return tensor.to("cpu", wanted.dtype)

    cache.clear()  # a script that moves the model away wants the device's memory back
    type(holder)._apply(holder, on_host, recurse)
    move_to_host(holder, device_type)
    return holder
