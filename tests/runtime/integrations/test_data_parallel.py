import copy

import pytest
import torch
from data_parallel_steps import take_steps
from equality import tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from training_jobs import assert_same_weights, fully_sharded, mesh_of, pair

import codegen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def train(folder, wrapper, reentrant=None, mesh=None, **options):
    mesh = mesh or mesh_of(2)
    parallel, model = pair(folder, mesh=mesh, **options)
    if reentrant is not None:
        parallel.gradient_checkpointing_enable({"use_reentrant": reentrant})
    take_steps(parallel, model, mesh, wrapper)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sequence_parallel": True, "loss_parallel": True, "reentrant": False}, {"reentrant": True}],
    ids=["plain", "sequence", "reentrant"],
)
def test_dp2_tp2_equals_one_process(ranks, folder, wrapper, options):
    ranks(4).run(train, folder, wrapper, **options)


def other_axes(folder, name, inner, layout):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", inner))
    if torch.distributed.get_rank() == 0:
        codegen.emit(codegen.freeze(tiny(name, num_hidden_layers=2), **layout), folder)
    torch.distributed.barrier()
    for wrapper in ("ddp", "fsdp"):
        model = tiny(name, num_hidden_layers=2).train()
        parallel = copy.deepcopy(model)
        codegen.install(parallel, folder, mesh)
        take_steps(parallel, model, mesh, wrapper)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inner", "layout"),
    [("mixtral", "tp", {"tp": 2, "ep": 4}), ("mixtral", "tp", {"tp": 2, "ep": 2}), ("llama", "cp", {"cp": 2})],
)
def test_folded_experts_and_context_parallelism(ranks, tmp_path, name, inner, layout):
    ranks(4).run(other_axes, tmp_path, name, inner, layout)


def mistakes(folder):
    parallel, model = pair(folder)
    mesh = mesh_of(2)
    for wrap in (
        DistributedDataParallel,
        lambda m: DistributedDataParallel(torch.nn.Sequential(copy.deepcopy(m))),
        lambda m: DistributedDataParallel(m, process_group=mesh.get_group("tp")),
        lambda m: fully_sharded(copy.deepcopy(m), None),
        lambda m: fully_sharded(m, mesh),
    ):
        with pytest.raises(RuntimeError, match=r"would mix ranks \[\d, \d\], which hold different tp shards of model"):
            wrap(parallel)
    assert_same_weights(parallel, model, tolerance=0)
    DistributedDataParallel(model)
    assert_same_weights(DistributedDataParallel(parallel, device_mesh=mesh["dp"]), model, tolerance=0)
    with pytest.raises(RuntimeError, match="use fully_shard"):
        FullyShardedDataParallel(pair(folder)[0], mesh.get_group("dp"), device_id=torch.device("cpu"))


def test_data_parallelism_across_shards_is_refused_and_harms_nothing(ranks, folder):
    ranks(4).run(mistakes, folder)
