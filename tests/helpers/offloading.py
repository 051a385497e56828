"""A mixture with offloaded experts, under a made-up profile and budget."""

import copy
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import attrs
import torch
import torch.distributed as dist
from expert_parallel import emitted, mesh_of

import codegen
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.records import Offload, Pair, Profile


def profile_with(path, share, device_type="cpu", dtype="float32", **setup):
    """A share of a half or more has the verdict `offload`."""
    here = attrs.evolve(hardware.setup_of([hardware.place(device_type)] * 2, device_type, "gloo"), **setup)
    pair = Pair(share * 1e9, (1 - share) * 1e9)
    files.update(path, Profile(1, (), (Offload(here, dtype, pair, pair, 1.0),)))
    return path


def frozen(model, folder, **layout):
    return emitted(model, Path(folder) / "generated", offload_experts=True, **layout)


def settings(generated, share=None, budget=None, device_type="cpu", **setup):
    """Each rank has a profile of its own."""
    path = generated.parent / f"profile-{dist.get_rank()}.json"
    path.unlink(missing_ok=True)
    variables = {} if budget is None else {"CODEGEN_EXPERT_CACHE": str(budget)}
    if share is not None:
        variables["CODEGEN_PROFILE"] = str(profile_with(path, share, device_type, **setup))
    return mock.patch.dict(os.environ, variables)


def offloaded(model, generated, mesh=None, **options):
    """An installed copy, and its report."""
    parallel, mesh = copy.deepcopy(model), mesh or mesh_of(tp=dist.get_world_size())
    with settings(generated, device_type=mesh.device_type, **options):
        return parallel, codegen.install(parallel, generated, mesh)


def fetches(parallel, *args):
    """Of one call without gradients: the result, and by layer the experts fetched and each needed one's tokens."""
    with codegen.record(parallel) as log, torch.no_grad():
        result = parallel(*args)
    needed = {op.boundary: Counter() for op in log if op.name == "expert"}
    fetched = {layer: [op.expert for op in log if (op.name, op.boundary) == ("fetch", layer)] for layer in needed}
    for op in log:
        if op.name == "expert" and op.tokens:
            needed[op.boundary][op.expert] = op.tokens
    return result, fetched, needed


def count(fetched):
    return sum(map(len, fetched.values()))
