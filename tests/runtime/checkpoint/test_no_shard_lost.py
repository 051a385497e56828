"""torch's own ways to save, and saves that only some ranks make or that find the disk full."""

import contextlib
import io
import os
import pickle
import resource
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoints import assert_bit_equal, stored
from equality import perturbed, tiny, tokens, tp_mesh
from safetensors.torch import save_file
from torch import save as imported_early
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import codegen
from codegen import CheckpointError
from codegen.runtime.sharding import mesh_group


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return codegen.emit(codegen.freeze(_model(), tp=3), tmp_path_factory.mktemp("generated"))


def _model():
    """Fused and tied weights, with KV heads that three ranks must copy."""
    return tiny("phi3", num_hidden_layers=1, num_key_value_heads=2, vocab_size=251, tie_word_embeddings=True)


def _pair(generated):
    codegen.install(parallel := _model(), generated, tp_mesh())
    return _model(), parallel


def _stepped(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(tokens(2, 5), labels=tokens(2, 5)).loss.backward()
    optimizer.step()
    return optimizer


def _alone(generated, folder):
    _, parallel = _pair(generated)
    optimizer, state, file = _stepped(parallel), parallel.state_dict(), folder / "best.pt"
    calls = [
        lambda: codegen.save_pretrained(parallel, folder / "out"),
        lambda: codegen.save_state(state, folder / "out"),
        lambda: codegen.full_state_dict(parallel),
        lambda: get_model_state_dict(parallel, options=StateDictOptions(full_state_dict=True)),
        lambda: dcp.save(state, checkpoint_id=folder / "out"),
        lambda: dcp.save(state, checkpoint_id=folder / "out", no_dist=True),
        lambda: dcp.load(state, checkpoint_id=folder / "out"),
        lambda: torch.save(state, file),
        lambda: imported_early({"step": 3, "optimizer": optimizer.state_dict()}, file),
        lambda: torch.save(state, io.BytesIO()),
        lambda: pickle.dumps(state),
    ]
    if dist.get_rank() == 0:
        torch.save("earlier", file)
        impatient = mock.patch.object(mesh_group, "PATIENCE_SECONDS", 0.02)
        for call in calls:
            with impatient, pytest.raises(CheckpointError, match="on every rank"):
                call()
        assert os.listdir(folder) == [file.name] and torch.load(file) == "earlier"
    dist.barrier()
    for call in calls[:3]:
        call()


def test_a_call_on_one_rank_raises_keeps_the_file_and_then_works_on_all(ranks, generated, tmp_path):
    ranks(3).run(_alone, generated, tmp_path)


def _one_file(generated, folder):
    model, parallel = _pair(generated)
    plain, optimizer = _stepped(model), _stepped(parallel)
    want = {"model": model.state_dict(), "moments": plain.state_dict()["state"]}
    state = {"model": parallel.state_dict(), "moments": optimizer.state_dict()["state"]}
    torch.save(state, folder / "all.pt")
    torch.save(state, os.devnull if dist.get_rank() else folder / "first.pt")
    dist.barrier()
    for got in (torch.load(folder / "all.pt"), torch.load(folder / "first.pt"), pickle.loads(pickle.dumps(state))):
        torch.testing.assert_close(got, want)

    optimizer.state[parallel.lm_head.weight]["row_scales"] = torch.ones(2)
    with pytest.raises(CheckpointError, match="each rank has its own row_scales"):
        torch.save(optimizer.state_dict(), folder / "all.pt")
    torch.testing.assert_close(torch.load(folder / "all.pt"), want)
    assert sorted(os.listdir(folder)) == ["all.pt", "first.pt"]


def test_ranks_that_share_a_file_write_full_tensors(ranks, generated, tmp_path):
    ranks(3).run(_one_file, generated, tmp_path)


def _safetensors(generated, folder):
    model, parallel = _pair(generated)
    with pytest.raises(CheckpointError, match="save_distributed=True"):
        dcp.save(parallel.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(folder)))
    (folder / "sharded").mkdir(exist_ok=True)
    save_file({"of another plan": torch.ones(1)}, folder / "sharded" / f"shard-0009{dist.get_rank()}-model.safetensors")
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True, enable_consolidation=True)
    dcp.save(parallel.state_dict(), storage_writer=writer)
    assert_bit_equal(stored(folder), model.state_dict())
    for path in (folder, folder / "sharded"):
        dcp.load(perturbed(parallel).state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(path)))
        assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())


def test_fused_weights_pass_through_torchs_safetensors_writer(ranks, generated, tmp_path):
    ranks(3).run(_safetensors, generated, tmp_path)


def _values_of_each_rank(generated, folder):
    model, parallel = _pair(generated)
    state = {"model": {name: parameter.data for name, parameter in parallel.named_parameters()}}
    codegen.save_state(state | {"seconds": dist.get_rank() / 2, f"position{dist.get_rank()}": dist.get_rank()}, folder)
    for value in (
        dist.get_rank(),
        torch.Generator().manual_seed(dist.get_rank()).get_state(),
        [parallel.state_dict()["model.layers.0.mlp.down_proj.weight"].local[:, :8].clone()],
    ):
        with pytest.raises(CheckpointError, match=r"loop\.own differs between the ranks"):
            codegen.save_state({"loop": {"own": value}}, folder)
    dcp.async_save(state, checkpoint_id=folder / "async").result()
    for side, path in ((perturbed(_model()), folder / "async"), (perturbed(parallel), folder)):
        dcp.load({"model": {name: p.detach() for name, p in side.named_parameters()}}, checkpoint_id=path)
        assert_bit_equal(codegen.full_state_dict(side), model.state_dict())


def test_parameters_are_saved_in_full_and_other_values_that_differ_are_refused(ranks, generated, tmp_path):
    ranks(3).run(_values_of_each_rank, generated, tmp_path)


@contextlib.contextmanager
def _room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _full_disk(generated, folder):
    model, parallel = _pair(generated)
    codegen.save_state(parallel.state_dict(), folder / "state")
    before, write = sorted(os.listdir(folder / "state")), dcp.FileSystemWriter.write_data
    dist.barrier()
    (folder / "state" / "__0_killed_0.distcp").touch()
    for victim, room in ((0, 0), (1, 100), (2, 5000), (1, 20000)):

        def limited(*args, victim=victim, room=room):
            with _room_for(room) if dist.get_rank() == victim else contextlib.nullcontext():
                return write(*args)

        full = mock.patch.object(dcp.FileSystemWriter, "write_data", limited)
        with full, pytest.raises(CheckpointError, match=f"on rank {victim}: .*File too large"):
            codegen.save_state(perturbed(parallel).state_dict(), folder / "state")
        assert sorted(os.listdir(folder / "state")) == before
    with pytest.raises(CheckpointError, match="one folder on a shared disk"):
        codegen.save_state(parallel.state_dict(), folder / ("elsewhere" if dist.get_rank() else "state"))
    dcp.load(parallel.state_dict(), checkpoint_id=folder / "state")
    assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())


def test_a_failed_save_of_the_state_frees_its_room_and_keeps_the_earlier_one(ranks, generated, tmp_path):
    ranks(3).run(_full_disk, generated, tmp_path)
