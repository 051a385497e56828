"""Writes the data beside this file. It needs 12cc51d on PYTHONPATH: see README.md."""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import models_12cc51d as models
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.plan.convert import unstructure
from codegen.plan.schedules import schedule_of
from codegen.runtime import support
from codegen.runtime.launch import LocalRanks  # only 12cc51d has it here

P = "P(sum)"
# At tp 2, freeze would replicate a single KV head. More ranks get copies, which are stored differently.
COPIES = {f"{layer}.{name}": {"tp": "C(0,0:4|0:4)"} for layer in ("key", "value") for name in ("weight", "bias")}
FROZEN = {
    "llama_tp": {"tp": 2},
    "llama_sequence_loss": {"tp": 2, "sequence_parallel": True, "loss_parallel": True},
    "llama_cp_all_gather": {"cp": 2, "cp_attention": "all_gather"},
    "llama_cp_ulysses": {"cp": 2, "cp_attention": "ulysses", "decode_merge": "chain"},
    "llama_cp_ring": {"cp": 2, "cp_attention": "ring"},
    "mixtral_ep": {"ep": 2},
    "layer_tp": {"tp": 2, "example_inputs": models.rows()},
    "mixtures_ep": {"ep": 2, "example_inputs": models.rows()},
}
CALLS = """
    tp.all_reduce tp.all_gather tp.reduce_scatter tp.sum_grad tp.share_grad tp.local_rows tp.zero_rows tp.split_bias
    cp.sum_grad cp.share_grad ep.sum_grad ep.share_grad parallel_engine.redistribute
    cp_attention.all_gather cp_attention.ulysses cp_attention.ring
    parallel_experts.route route.dispatch route.local_experts route.combine route.finish
"""


def chain(axis, between, injections=()):
    """A plan by hand, in which the tensor between the first two blocks is placed as `between`."""

    def block(source="R", target="R", bias="deferred_bias_params", inputs=("x",)):
        return {
            "params": {"up.weight": {axis: "S(0)"}, "up.bias": {axis: "S(0)"}, "down.weight": {axis: "S(1)"}},
            "in_src": {name: {axis: source} for name in inputs},
            "in_dst": {name: {axis: "R"} for name in inputs},
            "out_src": {"output": {axis: P}},
            "out_dst": {"output": {axis: target}},
            bias: ["down.bias"],
        }

    first_bias = "split_bias_params" if injections else "deferred_bias_params"
    entries = {
        "first": block(target=between, bias=first_bias),
        "second": block(source=between, bias=first_bias),
        "local": block(),
        "variadic": block(inputs=("x", "0", "shift")),
    }
    return {
        "mesh_dim_names": [axis],
        "parallel_dims": {f"{axis}_size": 2},
        "param_plan": entries,
        "boundary_classes": {"first": "Block", "second": "Block", "local": "Local", "variadic": "Variadic"},
        "injections": list(injections),
        "source": {
            "module_name": models.__name__,
            "classes": {
                "Local": {"module": models.__name__, "qualname": "unreachable.<locals>.Local", "signature": "x"}
            },
        },
    }


def function(name):
    return {"_target_": f"{models.__name__}.{name}", "factor": models.FACTOR}


BY_HAND = {
    "chain_tp": chain("tp", "S(1)"),
    "chain_generic": chain("tp", "SS(0,2)"),
    "chain_cp": chain("cp", "S(1)"),
    "chain_ep": chain("ep", "S(1)"),
    "chain_injected": chain(
        "tp",
        "S(1)",
        [
            {"match": "first", "local_compute_fn": function("compute")},
            {"match": "second", "inner_wrapper": function("scaled")},
            {"match": "local", "inner_wrapper": function("scaled"), "inner_target": "up"},
        ],
    ),
}


def write_folders(scratch):
    for name, options in FROZEN.items():
        codegen.plan.save(codegen.freeze(models.build(name), **options), scratch / f"{name}.json")
    for name, plan in BY_HAND.items():
        (scratch / f"{name}.json").write_text(json.dumps(plan))

    plan = json.loads((scratch / "layer_tp.json").read_text())
    plan["param_plan"]["attention"]["params"] |= COPIES
    (scratch / "layer_tp.json").write_text(json.dumps(plan))

    # One decode schedule is written out instead of named.
    plan = json.loads((scratch / "llama_cp_ring.json").read_text())
    for rule in plan["injections"]:
        rule["inner_wrapper"]["decode_merge"] = unstructure(schedule_of("chain", 2))
    (scratch / "llama_cp_ring.json").write_text(json.dumps(plan))

    for name in models.MODELS:
        folder = codegen.emit(scratch / f"{name}.json", Path("generated", name))
        codegen.plan.save(codegen.plan.load(scratch / f"{name}.json"), scratch / "saved.json")
        assert (scratch / "saved.json").read_bytes() == (folder / "plan.json").read_bytes()
    code = "".join(file.read_text() for file in Path("generated").glob("*/parallel.py"))
    unused = [name for name in (*support.__all__, *CALLS.split()) if f"{name}(" not in code]
    assert not unused, f"no folder calls {unused}"


def write_checkpoints():
    """The paths are relative, because a distributed checkpoint records its own."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    llama = models.build("llama_tp")
    codegen.install(llama, "generated/llama_tp", mesh)
    codegen.save_pretrained(llama, "checkpoints/pretrained")

    full, model = models.build("layer_tp"), models.build("layer_tp")
    codegen.install(model, "generated/layer_tp", mesh)
    full_optimizer, optimizer = models.optimizer_of(full), models.optimizer_of(model)
    for seed in range(2):
        models.train(full, full_optimizer, seed)
        models.train(model, optimizer, seed)
    weights, moments = get_state_dict(model, optimizer)
    codegen.save_state({"model": weights, "optimizer": moments, "step": 2}, "checkpoints/state")
    with warnings.catch_warnings(action="ignore"):  # that the file holds one rank's shards
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"checkpoints/rank{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        state = {"model": full.state_dict(), "optimizer": full_optimizer.state_dict()}
        torch.save(state, "checkpoints/one_process.pt")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    for folder in ("generated", "checkpoints"):
        shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_folders(Path(scratch))
    with LocalRanks(2) as ranks:
        ranks.run(write_checkpoints)
