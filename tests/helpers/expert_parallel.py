"""A mixture under expert parallelism, on real ranks."""

import copy
import functools

import torch.distributed as dist
from equality import (
    emit_on_first_rank,
)
from torch.distributed.device_mesh import init_device_mesh

import codegen


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def emitted(model, folder, **layout):
    emit_on_first_rank(model, folder, **layout)
    return folder


def spread(model, folder, mesh=None, **options):
    parallel = copy.deepcopy(model)
    report = codegen.install(parallel, folder, mesh or mesh_of(ep=dist.get_world_size()), **options)
    return parallel, report
