"""Debug mode: the ranks compare each collective before it runs."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from codegen.plan.errors import RanksDiffer
from codegen.plan.placement import Shard
from codegen.runtime.sharding.axis import Axis, Watcher
from codegen.runtime.sharding.installation import Installation
from codegen.runtime.transport import Route
from codegen.runtime.transport.channel import label, text_of


def compare_collectives(installation: Installation) -> None:
    for axis in installation.all_axes:
        axis.watchers.append(_Comparison())


class _Comparison(Watcher):
    def communicates(self, axis: Axis, boundary: str, route: Route, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        shape: list[object] = list(tensor.shape)
        if route.collective == "all_gather":
            shape[arguments[0]] = sum(arguments[1])
        elif route.collective == "all_to_all":
            shape[0] = arguments[0]
        elif arguments and isinstance(arguments[0], Shard):
            shape = list(arguments[-1])
        mine = label(f"issues {route.collective} of {tensor.dtype}{shape} at {boundary}", 512)
        rows = axis.from_each_rank(torch.frombuffer(bytearray(mine), dtype=torch.uint8)).tolist()
        first, *others = (text_of(bytes(row)) for row in rows)
        for rank, text in enumerate(others, 1):
            if text != first:
                raise RanksDiffer(f"on axis {axis.name}, rank 0 {first}, but rank {rank} {text}")


def content_digest(tensor: Tensor) -> str:
    dense = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.view(torch.uint8).numpy().data).hexdigest()[:12]
