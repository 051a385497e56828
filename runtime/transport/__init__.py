"""Chooses how the collectives of a process group travel. See docs/transports.md."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from weakref import WeakKeyDictionary

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from codegen.plan.errors import TransportError
from codegen.runtime.transport.base import Route, Transport
from codegen.runtime.transport.channel import Channel
from codegen.runtime.transport.gloo_latency import stop_preemption
from codegen.runtime.transport.process_group import process_group_transport
from codegen.runtime.transport.profile.agreement import agree
from codegen.runtime.transport.profile.decisions import Decisions
from codegen.runtime.transport.rendezvous import Unavailable, connect
from codegen.runtime.transport.shared_memory import shared_memory_transport

__all__ = ["Route", "Transport", "TransportError", "backend_of", "open_transport"]

_channels: WeakKeyDictionary[ProcessGroup, Channel] = WeakKeyDictionary()


def backend_of(group: ProcessGroup, device_type: str) -> str:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device_type not in backends:
        raise ValueError(f"the process group has no backend for {device_type} tensors, only for {', '.join(backends)}")
    return backends[device_type]


def open_transport(group: ProcessGroup, device_type: str, *, shared_memory: bool | None = None) -> Transport:
    """The fastest transport that all ranks of `group` can use, tuned by the profile. Every one must call this."""
    build, note = connect_transport(group, device_type, shared_memory)
    transport, backend = build({}), backend_of(group, device_type)
    with torch.inference_mode(False), torch.device("cpu"):
        decisions, notes = agree(group, device_type, backend, transport.all_reduce.transport, transport.offers)
    overlaps = {dtype: decided.overlap for dtype, decided in decisions.items()}
    return attrs.evolve(build(decisions) if decisions else transport, note=note, profile_notes=notes, overlaps=overlaps)


def connect_transport(
    group: ProcessGroup, device_type: str, shared_memory: bool | None
) -> tuple[Callable[[Mapping[str, Decisions]], Transport], str]:
    """What makes the transport from decisions, which must be equal on all ranks, and why there is no faster one."""
    backend = backend_of(group, device_type)
    through_group = partial(process_group_transport, group, device_type, backend)
    if (device_type, backend) != ("cpu", "gloo"):
        return through_group, ""

    if shared_memory is None:
        off = os.environ.get("CODEGEN_SHARED_MEMORY", "").strip().lower() in ("0", "false", "no", "off")
        refusal = "turned off by CODEGEN_SHARED_MEMORY" if off else ""
    else:
        refusal = "" if shared_memory else "turned off by shared_memory=False"
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            channel = _channels[group] = connect(group, _channels.get(group), refusal)
    except Unavailable as reason:
        stop_preemption()
        return through_group, f"no shared memory: {reason}"
    return partial(shared_memory_transport, channel), ""
