import contextlib
import copy

import pytest
import torch
from equality import assert_same_gradients, tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from training_jobs import assert_same_norm, assert_same_weights, fully_sharded, loss_of, mesh_of, pair, tokens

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


class Around(torch.nn.Module):
    """Changes the parameters' names, as peft does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


def take_steps(parallel, model, mesh, wrapper):
    """Steps of two micro-batches, with an evaluation before the clip, against one process on the global batch."""
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(Around(parallel), process_group=mesh.get_group("dp"))
    else:
        wrapped = fully_sharded(parallel, mesh["dp"])
    parameters = list(wrapped.parameters())
    optimizers = [torch.optim.SGD(side, lr=0.3, momentum=0.9) for side in (parameters, model.parameters())]
    for step in range(3):
        for last in (False, True):
            batch = tokens(4, 5 + 2 * step + last)
            loss_of(model, batch).backward()
            if wrapper == "fsdp":
                wrapped.set_requires_gradient_sync(last or step == 0)
            with wrapped.no_sync() if wrapper == "ddp" and not last else contextlib.nullcontext():
                loss_of(wrapped, batch.chunk(2)[mesh["dp"].get_local_rank()]).backward()
        assert_same_gradients(parallel, model)
        with torch.no_grad():
            torch.testing.assert_close(loss_of(wrapped, batch), loss_of(model, batch))
        order = (2, float("inf"), 2)[step]
        if step < 2:
            norm = codegen.clip_grad_norm_(wrapped, 0.2, order)
        else:
            norm = torch.nn.utils.clip_grad_norm_(parameters, 0.2)
            norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        assert_same_norm(norm, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2, order))
        if wrapper == "fsdp":
            wrapped.reshard()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(parallel, model)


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
