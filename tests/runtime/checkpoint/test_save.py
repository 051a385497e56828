"""save_pretrained: what it writes, the habits around it, and kills."""

import copy
import errno
import itertools
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from checkpoints import assert_bit_equal, check_saved, stored
from equality import installed, on_first_rank, perturbed, tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.harness.ranks import LocalRanks, RankFailure
from codegen.plan.errors import CodegenError
from codegen.runtime.sharding import mesh_group


def _wrapped(folder):
    model = tiny("mixtral", tie_word_embeddings=True)
    parallel = installed(model, folder / "generated")
    parallel.model.layers[0] = checkpoint_wrapper(parallel.model.layers[0])
    parallel.model.layers[1] = torch.compile(parallel.model.layers[1], backend="eager")
    wrapped = torch.compile(parallel, backend="eager")
    assert_bit_equal(codegen.full_state_dict(wrapped), model.state_dict())
    check_saved(folder, model, wrapped)


def test_wrappers_leave_no_trace_in_the_names(ranks, tmp_path):
    ranks(2).run(_wrapped, tmp_path)


def _habits(folder):
    model = tiny("llama")
    parallel = copy.deepcopy(installed(model, folder / "generated"))
    with mock.patch.object(mesh_group, "PATIENCE_SECONDS", 0.05):
        if dist.get_rank() == 0:
            with pytest.raises(CodegenError, match=r"codegen\.save_pretrained\(model, folder\) on every rank"):
                parallel.save_pretrained(folder / "alone")
        dist.barrier()
    with pytest.raises(CodegenError, match="one rank's shard"):
        type(model).save_pretrained(parallel, folder / "alone")
    with pytest.raises(CodegenError, match="push_to_hub is not supported"):
        parallel.save_pretrained(folder / "alone", push_to_hub=True)
    assert not stored(folder / "alone")

    full = codegen.full_state_dict(parallel)
    on_first_rank(lambda: parallel.save_pretrained(folder / "full", state_dict=full))
    parallel.save_pretrained(folder / "all", is_main_process=dist.get_rank() == 0)
    parallel.save_pretrained(folder / "given", state_dict=parallel.state_dict())
    for name in ("full", "all", "given"):
        assert_bit_equal(type(model).from_pretrained(folder / name).state_dict(), model.state_dict())
    parallel.model.save_pretrained(folder / "base")
    assert_bit_equal(stored(folder / "base"), model.model.state_dict())


def test_the_models_own_method_is_right_or_raises(ranks, tmp_path):
    ranks(2).run(_habits, tmp_path)


def _plain_module(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 5), nn.BatchNorm1d(5)).eval()
    codegen.save_pretrained(installed(model, folder / "generated", example_inputs=torch.randn(2, 5)), folder / "saved")
    assert_bit_equal(stored(folder / "saved"), model.state_dict())


def test_a_plain_module_is_saved_as_its_state_dict(ranks, tmp_path):
    ranks(2).run(_plain_module, tmp_path)


def _adapter(folder):
    import peft

    model = tiny("llama")
    parallel = installed(model, folder / "generated")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(parallel, config)
    want = {name: tensor for name, tensor in codegen.full_state_dict(adapted).items() if "lora_" in name}
    codegen.save_pretrained(adapted, folder / "ours")
    adapted.save_pretrained(folder / "habit")
    for name in ("ours", "habit"):
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder / name).state_dict()
        assert_bit_equal({name: loaded[name] for name in want}, want)


def test_an_adapter_loads_in_plain_peft(ranks, tmp_path):
    ranks(2).run(_adapter, tmp_path)


def _replicas_on_their_own_meshes(folder):
    model = tiny("llama")
    on_first_rank(lambda: codegen.emit(codegen.freeze(model, tp=2), folder / "generated"))
    parallel = copy.deepcopy(model)
    codegen.install(parallel, folder / "generated", init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"])
    codegen.save_pretrained(parallel, folder / "saved", max_shard_size="50KB")
    dist.barrier()
    assert_bit_equal(stored(folder / "saved"), model.state_dict())


def test_replicas_on_their_own_meshes_may_share_a_folder(ranks, tmp_path):
    ranks(4).run(_replicas_on_their_own_meshes, tmp_path)


def _full_disk(folder):
    model = tiny("llama")
    parallel = installed(model, folder / "generated")
    codegen.save_pretrained(parallel, folder / "saved")
    before = sorted(os.listdir(folder / "saved"))
    full = mock.patch.object(Path, "open", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(CodegenError, match=r"No space left"):
        codegen.save_pretrained(perturbed(parallel), folder / "saved", max_shard_size="50KB")
    dist.barrier()
    assert sorted(os.listdir(folder / "saved")) == before
    assert_bit_equal(stored(folder / "saved"), model.state_dict())


def test_a_failed_write_raises_on_every_rank_and_changes_nothing(ranks, tmp_path):
    ranks(2).run(_full_disk, tmp_path)


def _die_at_change(step, folder):
    """SIGKILL, just before this process changes the folder for the `step`th time."""
    count = itertools.count()

    def watch(event, args):
        writes = event == "open" and "w" in (args[1] or "")
        changes = writes or event in ("os.rename", "os.link", "os.remove", "os.rmdir")
        if changes and str(args[0]).startswith(str(folder)) and next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def _is_killed(save, step, folder):
    if (child := os.fork()) == 0:
        try:
            _die_at_change(step, folder)
            save()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def _killed_at_every_step(folder, old_size, new_size):
    """Each attempt is a fork, which can only be a process group of one."""
    transformers.logging.disable_progress_bar()
    old = tiny("llama", num_hidden_layers=1, rms_norm_eps=0.5)
    new = perturbed(tiny("llama", num_hidden_layers=1, rms_norm_eps=0.5 if old_size == new_size else 0.25))
    parallel, saved, seen = installed(new, folder / "generated"), folder / "saved", []
    state = codegen.full_state_dict(parallel)
    if dist.get_rank():
        return

    def save():
        with mock.patch.object(dist.distributed_c10d, "_get_default_store", dist.HashStore):
            parallel.save_pretrained(saved, state_dict=state, max_shard_size=new_size)

    for step in itertools.count():
        old.save_pretrained(saved := folder / f"saved{step}", max_shard_size=old_size)
        (saved / "tokenizer.json").write_text("{}")
        killed = _is_killed(save, step, saved)
        loaded = type(old).from_pretrained(saved)
        seen.append(torch.equal(loaded.lm_head.weight, new.lm_head.weight))
        want = new if seen[-1] else old
        assert_bit_equal(loaded.state_dict(), want.state_dict())
        assert loaded.config.rms_norm_eps == want.config.rms_norm_eps

        save()
        assert_bit_equal(stored(saved), new.state_dict())
        assert (saved / "tokenizer.json").read_text() == "{}" and not list(saved.glob(".*"))
        if not killed:
            break
    assert seen == sorted(seen) and not seen[0] and seen[-1]


@pytest.mark.parametrize(
    "sizes",
    [
        ("1GB", "1GB"),
        ("150KB", "150KB"),
        *(pytest.param(sizes, marks=pytest.mark.slow) for sizes in itertools.permutations(("1GB", "150KB"))),
    ],
)
def test_a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new(sizes, ranks, tmp_path):
    ranks(2).run(_killed_at_every_step, tmp_path, *sizes)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(tmp_path):
    seen = []
    for step in itertools.count():
        folder = tmp_path / str(step)
        codegen.save_state({"step": 1, "weight": torch.full((3,), 1)}, folder)
        new = {"step": 2, "weight": torch.full((3,), 2)}
        killed = _is_killed(lambda new=new, folder=folder: codegen.save_state(new, folder), step, folder)
        state = {"step": 0, "weight": torch.full((3,), 0)}
        dcp.load(state, checkpoint_id=folder)
        assert state["weight"].tolist() == [state["step"]] * 3
        seen.append(state["step"])
        if not killed:
            break
    assert seen == sorted(seen) and set(seen) == {1, 2} and len(list(folder.glob("*.distcp"))) == 1


def _dies_in_mid_save(folder, kind, victim):
    parallel = installed(tiny("llama"), folder / "generated")
    saves = {
        "pretrained": lambda: codegen.save_pretrained(parallel, folder / "saved", max_shard_size="50KB"),
        "state": lambda: codegen.save_state(parallel.state_dict(), folder / "saved"),
    }
    saves[kind]()
    perturbed(parallel)
    owner, name = (torch, "save") if kind == "state" else (dist, "send" if victim else "recv")
    count, plain = itertools.count(), getattr(owner, name)

    def fatal(*args, **options):
        if dist.get_rank() == victim and next(count) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return plain(*args, **options)

    with mock.patch.object(owner, name, fatal):
        saves[kind]()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("kind", "victim"), [("pretrained", 0), ("pretrained", 1), ("state", 1)])
def test_a_rank_is_killed_in_mid_save(kind, victim, tmp_path):
    with LocalRanks(2) as ranks, pytest.raises(RankFailure, match=f"rank {victim}: died of signal 9"):
        ranks.run(_dies_in_mid_save, tmp_path, kind, victim)
    state = perturbed(tiny("llama")).state_dict()
    if kind == "state":
        dcp.load(state, checkpoint_id=tmp_path / "saved")
    else:
        state = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict()
    assert_bit_equal(state, tiny("llama").state_dict())
