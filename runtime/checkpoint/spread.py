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
from codegen.runtime.sharding.mesh_group import Team
from codegen.runtime.sharding.spec import Layout, local_part
from codegen.runtime.sharding.split import Cuts


def spread(held: Mapping[str, tuple[Tensor, Cuts]], team: Team) -> tuple[int, dict[str, Tensor]]:
    """The rank that gets the values, and the whole tensors. All ranks must then fetch the same parts in turn."""
    layouts = {name: Layout.of(tensor, cuts) for name, (tensor, cuts) in held.items()}
    own = {name: dict(layout.parts(first_copies=True)) for name, layout in layouts.items()}
    offers = team.gather({name: (layouts[name].shape, str(held[name][0].dtype), list(own[name])) for name in held})
    receiver = min(offers)
    for rank, offer in offers.items():
        for name in sorted(offer.keys() | offers[receiver].keys()):
            if offer.get(name, ())[:2] != offers[receiver].get(name, ())[:2]:
                raise CheckpointError(f"ranks {receiver} and {rank} do not hold the same {name}")

    wholes: dict[str, Tensor] = {}
    for name, (tensor, _) in held.items():
        holders: dict[Box, int] = {}
        for rank, offer in offers.items():
            for box in offer[name][2]:
                holders.setdefault(box, rank)
        if sum(math.prod(boxes.sizes(box)) for box in holders) != math.prod(layouts[name].shape):
            raise CheckpointError(f"the shards of {name} on ranks {list(offers)} do not make up the whole")
        source = functools.partial(_collect, local_part(tensor), own[name], holders, receiver, team.device_type)
        wholes[name] = Deferred(layouts[name].shape, tensor.dtype, source)
    return receiver, wholes


def _collect(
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
