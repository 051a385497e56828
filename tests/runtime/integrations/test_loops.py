"""Plain loops under accelerate and Lightning Fabric, against one process with the global batch."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from equality import emit_on_first_rank, tiny, tokens
from expert_parallel import mesh_of as any_mesh
from torch.utils.data import DataLoader
from training_jobs import assert_same_weights, awkward, fully_sharded, launched, loss_of, mesh_of, pair

import codegen

DATA = tokens(16, 9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loops")


def parts(model, replicas=1, scheduler_steps=1, shuffle=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7 ** (1 / scheduler_steps))
    return model, optimizer, DataLoader(DATA, batch_size=2 // replicas, shuffle=shuffle), scheduler


def alone(epochs, shuffle):
    model, optimizer, loader, scheduler = parts(awkward().train(), shuffle=shuffle)
    losses = []
    torch.manual_seed(0)
    for at, batch in (item for _ in range(epochs) for item in enumerate(loader)):
        losses.append(loss := loss_of(model, batch))
        (loss / 2).backward()
        if at % 2:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return model, torch.stack(losses).detach()


def _accelerate(folder, fsdp=False, loader_first=False):
    from accelerate import Accelerator
    from accelerate.utils import gather_object

    replicas = dist.get_world_size() // 2
    shuffle, losses = replicas == 1 and not loader_first, []
    checkpoint, (want, want_losses) = folder / f"accelerate{replicas}{fsdp}{loader_first}", alone(2, shuffle)
    for epoch in range(2):
        model = pair(folder)[0]
        model = fully_sharded(model, mesh_of(2)["dp"]) if fsdp else model
        with launched():
            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        assert (accelerator.num_processes, accelerator.process_index) == (replicas, dist.get_rank() // 2)
        model, optimizer, loader, scheduler = parts(model, replicas, replicas, shuffle)
        torch.manual_seed(dist.get_rank())
        loader = accelerator.prepare(loader) if loader_first else loader
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        if epoch:
            accelerator.load_state(checkpoint)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            losses.append(accelerator.reduce(loss.detach(), "mean"))
        accelerator.save_state(checkpoint)
    torch.testing.assert_close(torch.stack(losses), want_losses, rtol=2e-4, atol=1e-5)
    assert_same_weights(model, want, 1e-3)
    with accelerator.split_between_processes([0, 1]) as own:
        assert own == ([0, 1] if replicas == 1 else [dist.get_rank() // 2])
    assert gather_object([accelerator.process_index]) == list(range(replicas))
    accelerator.save_model(model, checkpoint / "weights")
    dist.barrier()
    codegen.load_weights(fresh := pair(folder)[0], checkpoint / "weights")
    assert_same_weights(fresh, want, 1e-3)


@pytest.mark.parametrize(
    ("size", "options"), [(2, {}), (4, {}), (4, {"fsdp": True, "loader_first": True}), (2, {"loader_first": True})]
)
def test_an_accelerate_loop_trains_saves_and_resumes(ranks, folder, size, options):
    ranks(size).run(_accelerate, folder, **options)


def _fabric(folder, loader_first):
    from lightning_fabric import Fabric

    replicas, losses = dist.get_world_size() // 2, []
    checkpoint, (want, want_losses) = folder / f"fabric{replicas}{loader_first}.pt", alone(2, False)
    for epoch in range(2):
        with launched(), mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test", GROUP_RANK="0"):
            fabric = Fabric(accelerator="cpu", strategy="ddp", devices=dist.get_world_size())
            fabric.launch()
            model, optimizer, loader, scheduler = parts(pair(folder)[0], replicas)
            loader = fabric.setup_dataloaders(loader) if loader_first else loader
            model, optimizer = fabric.setup(model, optimizer)
            loader = loader if loader_first else fabric.setup_dataloaders(loader)
            state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            if epoch:
                fabric.load(checkpoint, state)
            for at, batch in enumerate(loader):
                with fabric.no_backward_sync(model, enabled=not at % 2):
                    fabric.backward((loss := loss_of(model, batch)) / 2)
                if at % 2:
                    fabric.clip_gradients(model, optimizer, max_norm=0.5)
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                losses.append(fabric.all_reduce(loss.detach(), reduce_op="sum") / fabric.world_size)
            assert fabric.all_gather(fabric.global_rank).tolist() == list(range(replicas))
            fabric.save(checkpoint, state)
    torch.testing.assert_close(torch.stack(losses), want_losses, rtol=2e-4, atol=1e-5)
    torch.testing.assert_close(torch.load(checkpoint)["model"], want.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loader_first", [False, True])
@pytest.mark.parametrize("size", [2, 4])
def test_a_fabric_loop_trains_saves_and_resumes(ranks, folder, size, loader_first):
    ranks(size).run(_fabric, folder, loader_first)


def _scaled(folder):
    model, mesh = tiny("qwen3_moe", num_hidden_layers=1), any_mesh(dp=2)
    emit_on_first_rank(model, folder, ep=2)
    codegen.install(parallel := copy.deepcopy(model), folder, mesh)
    fully_sharded(parallel, mesh)
    for side in (parallel, model):
        optimizer, scaler = torch.optim.SGD(side.parameters(), lr=0.5, foreach=False), torch.amp.GradScaler("cpu")
        for overflows in (True, False):
            optimizer.zero_grad()
            scaler.scale(loss_of(side, tokens(2, 7))).backward()
            if overflows and (side is model or dist.get_rank()):
                codegen.local(side.model.layers[0].mlp.experts.down_proj.grad).fill_(torch.inf)
            scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same_weights(parallel, model, 1e-4)


def test_an_overflow_in_one_ranks_folded_experts_skips_the_step_on_all(ranks, tmp_path):
    ranks(2).run(_scaled, tmp_path)
