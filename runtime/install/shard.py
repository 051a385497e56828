"""Replaces each parameter and buffer that the plan shards by this rank's shard."""

import ctypes

import torch
from torch import nn

from codegen.plan import paths
from codegen.runtime.sharding.installation import Installation, record_of
from codegen.runtime.sharding.modules import owner_of
from codegen.runtime.sharding.parameters import shard_in_place
from codegen.runtime.sharding.spec import ShardSpec


def shard_parameters(installation: Installation, view: bool) -> None:
    """With `view`, the shards keep sharing the full weights' memory."""
    specs: dict[int, ShardSpec] = {}  # a tied tensor is sharded once
    for site, record in installation.boundaries:
        for parameter in (parameter for parameter in site.parameters if parameter.sharded):
            owner, attribute = owner_of(record.module, parameter.name)
            tensor = getattr(owner, attribute)
            if id(tensor) not in specs:
                placements = zip(installation.axes.values(), parameter.placements, strict=True)
                specs[id(tensor)] = ShardSpec.planned(tensor, placements, paths.join(site.path, parameter.name))
                shard_in_place(tensor, specs[id(tensor)], view)
            record_of(owner).specs[attribute] = specs[id(tensor)]


def release_memory(model: nn.Module) -> None:
    for parameter in model.parameters():
        # One replicated parameter that is a view would keep a whole checkpoint mapped.
        storage = parameter.untyped_storage()
        if not parameter.is_meta and (storage.nbytes() > parameter.nbytes or not storage.resizable()):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc otherwise keeps the freed pages
