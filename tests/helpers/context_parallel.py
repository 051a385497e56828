"""A model under context parallelism beside the single-process one, on real ranks."""

import copy
import functools
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from equality import assert_same_generation, assert_same_step, emit_on_first_rank, tiny, tokens
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.plan.context import kind_of
from codegen.plan.contracts import resolve


@functools.cache
def mesh_of(*axes):
    names, sizes = zip(*axes, strict=True)
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


def installed(model, folder, **options):
    """Axes that are not named leave all ranks to cp."""
    axes = {"cp": dist.get_world_size() // options.get("tp", 1) // options.get("ep", 1)}
    axes |= {name: options[name] for name in ("ep", "tp") if name in options}
    emit_on_first_rank(model, folder, cp=axes["cp"], **options)
    parallel = copy.deepcopy(model)
    codegen.install(parallel, folder, mesh_of(*axes.items()))
    return parallel


def wrappers(plan):
    return {path: kind for path, site in resolve(plan).items() if (kind := kind_of(site.contract.injection))}


def padded(batch, length):
    """One row padded on the left and one on the right."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, : length // 2] = mask[1, length - length // 3 :] = 0
    return {"input_ids": tokens(batch, length), "attention_mask": mask, "use_cache": False}


def check_architecture(name, folder, changes=None, lengths=(13, 2), **options):
    """Training steps, everything that the model can report, and generation. Returns the plan."""
    warnings.simplefilter("ignore")
    model = tiny(name, **(changes or {}))
    parallel = installed(model, folder, **options)
    for length in lengths:
        assert_same_step(parallel, model, input_ids=tokens(2, length), use_cache=False)
    assert_same_step(parallel, model, **padded(2, lengths[0]))
    assert_same_generation(parallel, model)
    for side in (model, parallel):
        side.set_attn_implementation("eager")
    flags = ["hidden_states"] + ["router_logits"] * hasattr(model.config, "output_router_logits")
    for asked in (flags, ["attentions", *flags]):
        assert_same_step(parallel, model, **padded(3, lengths[0]), **{f"output_{flag}": True for flag in asked})
    return codegen.plan.load(Path(folder) / "plan.json")
