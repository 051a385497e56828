"""What 12cc51d wrote still installs and loads. These tests use the public interface only, as its users did."""

import contextlib
import json
import logging
import os
import platform
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import equality
import hand_written
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from folders import DATA
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook

import codegen

RELEASED = DATA / "released" / "12cc51d"
GENERATED, CHECKPOINTS = RELEASED / "generated", RELEASED / "checkpoints"
sys.path.append(str(RELEASED))  # at import, so that the ranks find the stored folders' classes too

import models_12cc51d as models  # noqa: E402

EDITED = {"layer_tp", "llama_cp_ring", *(name for name in models.MODELS if name.startswith("chain"))}


def mesh_for(folder):
    (axis,) = json.loads((folder / "plan.json").read_text())["mesh_dim_names"]
    return hand_written.mesh_of(**{axis: 2})


def installed(name, folder=None):
    model, folder = models.build(name), folder or GENERATED / name
    codegen.install(model, folder, mesh_for(folder))
    return model


@contextlib.contextmanager
def signs_of_a_dry_run():
    """Yields a list that ends up with each warning, and the class of each module that ran."""
    signs, handler, logger = [], BufferingHandler(1000), logging.getLogger("codegen")
    handler.setLevel(logging.WARNING)
    with (
        mock.patch.object(logger, "handlers", [handler]),
        register_module_forward_pre_hook(lambda module, _: signs.append(type(module).__name__)),
    ):
        yield signs
    signs += [record.getMessage() for record in handler.buffer]


@contextlib.contextmanager
def matrices_in_memory():
    """Yields a set that gains the shape of each matrix that becomes a parameter with values of its own."""
    shapes = set()

    def note(module, name, parameter):
        if type(parameter) is nn.Parameter and not parameter.is_meta and parameter.dim() > 1:
            shapes.add(parameter.shape)

    with register_module_parameter_registration_hook(note):
        yield shapes


def assert_same_loss(model, full):
    ids = equality.tokens(2, 7)
    got, want = (side(input_ids=ids, labels=ids) for side in (model, full))
    got.loss.backward()
    want.loss.backward()
    equality.assert_same_outputs((got.loss, got.logits), (want.loss, want.logits))
    equality.assert_same_outputs(codegen.local(got.logits), want.logits.chunk(2, -1)[dist.get_rank()])
    equality.assert_same_gradients(model, full)


def equals_one_process(name, folder):
    full = models.build(name)
    with signs_of_a_dry_run() as signs:
        model = installed(name, folder)
    assert bool(signs) == (name in EDITED), signs

    if not isinstance(full, transformers.PreTrainedModel):
        full = models.as_injected(full) if name == "chain_injected" else full
        hand_written.assert_same_step(model, full, models.rows().requires_grad_())
        return
    if name == "llama_sequence_loss":
        assert_same_loss(model, full)
    else:
        for side in (model, full):
            side.set_attn_implementation("eager" if name == "llama_tp" else "sdpa")
        asked = {"output_attentions": name == "llama_tp", "use_cache": False}
        equality.assert_same_step(model, full, input_ids=equality.tokens(2, 9), **asked)
    assert equality.assert_same_generation(model, full)


@pytest.mark.parametrize("name", models.MODELS)
def test_a_folder_installs_unchanged(ranks, name):
    ranks(2).run(equals_one_process, name, GENERATED / name)


@pytest.mark.parametrize("name", models.MODELS)
def test_a_plan_keeps_its_bytes_and_emits_code_that_installs(ranks, tmp_path, name):
    stored = GENERATED / name / "plan.json"
    codegen.plan.save(codegen.plan.load(stored), tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_bytes() == stored.read_bytes()
    ranks(2).run(equals_one_process, name, codegen.emit(tmp_path / "plan.json"))


def loads_in_slices(name, checkpoint):
    with matrices_in_memory() as seen_in_one_process:
        full = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with matrices_in_memory() as seen, signs_of_a_dry_run() as signs:
        model = codegen.from_pretrained(checkpoint, GENERATED / name, mesh_for(GENERATED / name))
    assert not signs

    sharded = {
        p.shape for key, p in full.named_parameters() if p.dim() > 1 and p.shape != model.get_parameter(key).shape
    }
    assert sharded and sharded <= seen_in_one_process  # so a full weight would be seen
    # On some rank, one weight's shard may have the shape of another full weight.
    assert not (seen & sharded) - {parameter.shape for parameter in model.parameters()}
    torch.testing.assert_close(codegen.full_state_dict(model), full.state_dict(), rtol=0, atol=0)
    assert equality.assert_same_generation(model, full)


def test_a_saved_model_loads_in_slices(ranks):
    ranks(2).run(loads_in_slices, "llama_tp", CHECKPOINTS / "pretrained")


@pytest.mark.parametrize("name", ["llama_sequence_loss", "mixtral_ep"])
def test_other_folders_load_in_slices(ranks, tmp_path, name):
    models.build(name).save_pretrained(tmp_path)
    ranks(2).run(loads_in_slices, name, tmp_path)


def assert_resumed(model, optimizer):
    """The weights are those of one process, also after a step, which takes the right moments."""
    full, stored = models.build("layer_tp"), torch.load(CHECKPOINTS / "one_process.pt", weights_only=True)
    full_optimizer = models.optimizer_of(full)
    full.load_state_dict(stored["model"])
    full_optimizer.load_state_dict(stored["optimizer"])
    torch.testing.assert_close(codegen.full_state_dict(model), full.state_dict(), rtol=0, atol=1e-5)
    models.train(full, full_optimizer, seed=2)
    models.train(model, optimizer, seed=2)
    torch.testing.assert_close(codegen.full_state_dict(model), full.state_dict(), rtol=0, atol=1e-5)


def resume_from_pickles():
    model = installed("layer_tp")
    optimizer = models.optimizer_of(model)
    rank = dist.get_rank()
    own, other = (torch.load(CHECKPOINTS / f"rank{each}.pt", weights_only=True) for each in (rank, 1 - rank))
    with pytest.raises((codegen.CheckpointError, RuntimeError), match="another rank"):
        model.load_state_dict(other["model"])
    with pytest.raises(codegen.CheckpointError, match="another rank"):
        optimizer.load_state_dict(other["optimizer"])
    model.load_state_dict(own["model"])
    optimizer.load_state_dict(own["optimizer"])
    assert_resumed(model, optimizer)


def test_pickled_shards_load_on_their_own_rank_only(ranks):
    ranks(2).run(resume_from_pickles)


def resume_from_distributed_checkpoint():
    model = installed("layer_tp")
    optimizer = models.optimizer_of(model)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": 0}
    dcp.load(state, checkpoint_id=CHECKPOINTS / "state")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_resumed(model, optimizer)
    return state["step"]


def test_a_distributed_checkpoint_resumes(ranks):
    assert ranks(2).run(resume_from_distributed_checkpoint) == [2, 2]


def hardware_as_released():
    """Profiles are keyed by this text. If it were spelled differently today, every stored one would be ignored."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    numbers = "/".join(fields[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields)
    return " ".join(filter(None, (fields.get("model name"), numbers, platform.machine()))) + f", {os.cpu_count()} cores"


def routes_with(profile):
    model, folder = models.build("chain_tp"), GENERATED / "chain_tp"
    with mock.patch.dict(os.environ, CODEGEN_PROFILE=str(profile)):
        report = codegen.install(model, folder, mesh_for(folder))
    hand_written.assert_same_step(model, models.build("chain_tp"), models.rows())
    return str(report)


def test_install_follows_a_profile(ranks, tmp_path):
    profile = json.loads((DATA / "profile_v1.json").read_text())
    for run in profile["runs"]:
        run["setup"]["hardware"] = [hardware_as_released()]
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    for report in ranks(2).run(routes_with, tmp_path / "profile.json"):
        assert "(measured for float32)" in report and "ignored" not in report
