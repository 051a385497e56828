"""Chooses the transport of a process group."""

from collections.abc import Callable, Mapping
from functools import partial

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from codegen.runtime.transport.base import Transport
from codegen.runtime.transport.gloo_latency import stop_preemption
from codegen.runtime.transport.process_group import all_gather_object, process_group_transport
from codegen.runtime.transport.profile.agreement import agree
from codegen.runtime.transport.profile.decisions import Decisions
from codegen.runtime.transport.rendezvous import Unavailable, connect
from codegen.runtime.transport.shared_memory import shared_memory_transport
from codegen.runtime.transport.symmetric_memory import with_symmetric_memory

Build = Callable[[Mapping[str, Decisions]], Transport]  # the decisions, by dtype, must be equal on all ranks


def backend_of(group: ProcessGroup, device_type: str) -> str:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device_type not in backends:
        raise ValueError(f"the process group has no backend for {device_type} tensors, only for {', '.join(backends)}")
    return backends[device_type]


def open_transport(group: ProcessGroup, device_type: str, *, shared_memory: bool | None = None) -> Transport:
    """The fastest transport that all ranks of `group` can use, tuned by the profile. Every one must call this."""
    with torch.inference_mode(False), torch.device("cpu"):
        build, note = connect_transport(group, device_type, shared_memory)
        plain, backend, gather = build({}), backend_of(group, device_type), partial(all_gather_object, group)
        decisions, notes = agree(gather, device_type, backend, plain.all_reduce.transport, plain.offers)
        overlaps = {dtype: decided.overlap for dtype, decided in decisions.items()}
        tuned = attrs.evolve(
            build(decisions) if decisions else plain, note=note, profile_notes=notes, overlaps=overlaps
        )
        has_peers = (device_type, backend) == ("cuda", "nccl") and group.size() > 1
        return with_symmetric_memory(tuned, group, shared_memory) if has_peers else tuned


def connect_transport(group: ProcessGroup, device_type: str, shared_memory: bool | None) -> tuple[Build, str]:
    """What builds the transport, and why there is no faster one."""
    backend, note = backend_of(group, device_type), ""
    if (device_type, backend) == ("cpu", "gloo"):
        try:
            return partial(shared_memory_transport, connect(group, shared_memory)), ""
        except Unavailable as reason:
            note = f"no shared memory: {reason}"
            stop_preemption()
    return partial(process_group_transport, group, device_type, backend), note
