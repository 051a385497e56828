"""Tensors whose parts lie on several ranks, fetched by one of them a block at a time."""

import functools
import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from codegen.plan.errors import CheckpointError
from codegen.runtime.checkpoint.deferred import Deferred
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.boxes import Box
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.sharding.spec import ShardSpec, local_part
from codegen.runtime.transport.process_group import message_device


def collect(held: Mapping[str, tuple[Tensor, ShardSpec]], group: MeshGroup) -> tuple[int, dict[str, Tensor]]:
    """The rank that gets the values, and the full tensors. All ranks must then fetch the same parts in turn."""
    own = {name: dict(spec.parts(without_copies=True)) for name, (_, spec) in held.items()}
    offers = group.gather({name: (spec.shape, str(spec.dtype), list(own[name])) for name, (_, spec) in held.items()})
    receiver = min(offers)
    for rank, offer in offers.items():
        for name in sorted(offer.keys() | offers[receiver].keys()):
            if offer.get(name, ())[:2] != offers[receiver].get(name, ())[:2]:
                raise CheckpointError(f"ranks {receiver} and {rank} do not hold the same {name}")

    full_tensors: dict[str, Tensor] = {}
    for name, (tensor, spec) in held.items():
        holders: dict[Box, int] = {}
        for rank, offer in offers.items():
            for box in offer[name][2]:
                holders.setdefault(box, rank)
        if sum(math.prod(boxes.sizes(box)) for box in holders) != math.prod(spec.shape):
            raise CheckpointError(f"the shards of {name} on ranks {list(offers)} do not make up the full tensor")
        source = functools.partial(_fetch, local_part(tensor), own[name], holders, receiver, message_device())
        full_tensors[name] = Deferred(spec.shape, spec.dtype, source)
    return receiver, full_tensors


def _fetch(
    local: Tensor, own: Mapping[Box, Box], holders: Mapping[Box, int], receiver: int, device: str, box: Box, out: Tensor
) -> None:
    me = dist.get_rank()
    for part, holder in holders.items():
        if me not in (holder, receiver) or (shared := boxes.overlap(part, box)) is None:
            continue
        if me == holder:
            values = boxes.view(boxes.view(local, own[part]), shared, part)
        else:
            values = torch.empty(boxes.sizes(shared), dtype=local.dtype, device=device)
            dist.recv(_as_bytes(values), holder)
        if me == receiver:
            boxes.view(out, shared, box).copy_(values)
        else:
            dist.send(_as_bytes(values.to(device).contiguous()), receiver)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
