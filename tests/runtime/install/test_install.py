"""What install refuses, on every rank alike, and the meshes that it takes."""

import importlib
import shutil
import sys
from unittest import mock

import hand_written_models as toys
import pytest
import torch
import torch.distributed as dist
from hand_written import (
    DATA,
    P,
    assert_same_step,
    causal_lm,
    emitted,
    entry,
    floats,
    installed,
    mesh_of,
    plan,
    refusal,
    seeded,
)
from hand_written_models import block, stack
from torch import nn

import codegen
from codegen.check import dry_run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    frozen = codegen.freeze(toys.Stack(), tp=2, example_inputs=floats(2, 7, 5))
    return codegen.emit(frozen, tmp_path_factory.mktemp("frozen") / "generated")


def alike(messages):
    assert len(set(messages)) == 1
    return messages[0]


def on_mesh(folder, sizes):
    return refusal(seeded(toys.Stack), folder, mesh_of(**sizes))


@pytest.mark.parametrize(
    ("size", "sizes", "text"),
    [
        (2, {"dp": 2}, "needs a mesh axis 'tp'"),
        (2, {"cp": 2}, "'cp' has size 2"),
        (3, {"tp": 3}, "'tp' has size 3"),
        (4, {"cp": 2, "tp": 2}, "'cp' has size 2"),
    ],
)
def test_a_wrong_mesh(ranks, folder, size, sizes, text):
    assert text in alike(ranks(size).run(on_mesh, folder, sizes))


def with_fault(folder, fault, at):
    model = seeded(toys.Stack)
    if dist.get_rank() in at:
        match fault:
            case "class":
                model = seeded(toys.Stack, toys.Gated)
            case "shape":
                model = seeded(toys.Stack, hidden=9)
            case "weights":
                model.second.up.weight.data[3, 2] += 1
            case "frozen":
                model.second.gain.requires_grad_(False)
            case "buffer":
                model.register_buffer("noise", torch.ones(2))
            case "forward":
                model.first.forward = model.first.forward
            case "folder":
                folder = folder / "absent"
    return refusal(model, folder)


@pytest.mark.parametrize(
    ("fault", "at", "text"),
    [
        ("class", [0, 1], "module first is Gated"),
        ("class", [1], "on rank 1: module first is Gated"),
        ("shape", [0], "on rank 0: parameter second.down.weight is (5, 9)"),
        ("weights", [1], "ranks 0 and 1 hold different values of second.up.weight"),
        ("frozen", [1], "different values of second.gain"),
        ("buffer", [0], "different values of noise"),
        ("forward", [1], "on rank 1: first has a forward of its own"),
        ("folder", [1], "is not a complete generated folder"),
    ],
)
def test_a_wrong_model(ranks, folder, fault, at, text):
    assert text in alike(ranks(2).run(with_fault, folder, fault, at))


def with_one_other_value(folder, at):
    model = seeded(toys.Stack)
    model.register_buffer("table", torch.ones(1501, 67, dtype=torch.bfloat16))
    model.table.view(-1)[at] += dist.get_rank()
    return refusal(model, folder)


@pytest.mark.parametrize("at", [1, 50_001, -1])
def test_every_value_of_a_large_tensor_is_compared(ranks, folder, at):
    assert "different values of table" in alike(ranks(2).run(with_one_other_value, folder, at))


def each_its_own(*folders):
    return refusal(seeded(toys.Stack), folders[dist.get_rank()])


@pytest.mark.parametrize("name", ["parallel.py", "plan.json"])
def test_edited_files(ranks, folder, tmp_path, name):
    edited = shutil.copytree(folder, tmp_path / "edited")
    (edited / name).write_text((edited / name).read_text().replace("tp", "cp", 1))
    assert f"on rank 1: {edited / name} was edited" in alike(ranks(2).run(each_its_own, folder, edited))


def test_ranks_with_different_plans(ranks, folder, tmp_path):
    assert "different plans" in alike(ranks(2).run(each_its_own, folder, emitted(plan(stack()), tmp_path)))


def twice(folder):
    full = seeded(toys.Stack)
    model, _ = installed(full, folder)
    messages = refusal(model, folder), refusal(nn.Sequential(model), folder)
    assert_same_step(model, full, floats(2, 7, 5))
    return messages


def test_a_second_install(ranks, folder):
    assert set(alike(ranks(2).run(twice, folder))) == {"a plan is already installed on this model"}


def from_source(folder, accepted):
    sys.modules.pop("changing_model", None)
    model = seeded(importlib.import_module("changing_model").Block)
    return installed(model, folder)[1].boundaries[0].form if accepted else refusal(model, folder)


def test_stale_source(ranks, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = shutil.copy(toys.__file__, tmp_path / "changing_model.py")
    generated = emitted(plan({"": ("Block", block())}, module="changing_model"), tmp_path)
    source.write_text(source.read_text() + "\n# A comment is no change.\n")
    assert ranks(2).run(from_source, generated, True) == ["tp_collective"] * 2
    source.write_text(source.read_text().replace("torch.tanh", "torch.sigmoid"))
    assert "the source of Block has changed" in alike(ranks(2).run(from_source, generated, False))


def test_a_missing_inner_target(ranks, tmp_path):
    rule = {"match": "first", "inner_wrapper": {"_target_": "hand_written_models.scaled"}, "inner_target": "absent"}
    assert "'absent'" in alike(ranks(2).run(on_mesh, emitted(plan(stack(), [rule]), tmp_path), {}))


def test_a_bare_collective_on_an_outer_shard(ranks, tmp_path):
    both, inner = {"tp": "S(1)", "cp": "S(1)"}, {"cp": "S(1)"}
    entries = {"norm": ("Scale", entry(ins={"x": (both, inner)}, outs={"output": (inner, inner)}))}
    generated = emitted(plan(entries, tp=2, cp=2), tmp_path)
    assert "put tp last" in alike(ranks(4).run(on_mesh, generated, {"tp": 2, "cp": 2}))


def with_zeros(folder, name, dtype):
    model = seeded(toys.Stack, toys.Gated).to(dtype)
    nn.init.zeros_(model.get_parameter(name))
    return refusal(model, folder)


@pytest.mark.parametrize(("zero", "dtype"), [("first.down.weight", torch.float32), ("norm.weight", torch.bfloat16)])
def test_zeros_hide_nothing_from_the_dry_run(ranks, tmp_path, zero, dtype):
    unfused = "C(0,0:8|8:14)"  # the right sizes, but gate and value lie one after the other
    placements = {"up.weight": unfused, "up.bias": unfused, "down.weight": "S(1)"}
    gated = entry(placements, {"x": ("R", "R")}, {"output": (P, "R")}, deferred_bias_params=["down.bias"])
    message = alike(ranks(2).run(with_zeros, emitted(plan({"first": ("Gated", gated)}), tmp_path), zero, dtype))
    assert "in a dry run, output differs" in message


@pytest.mark.parametrize("factor", [1, 2])
def test_an_injection_leaves_the_dry_run_on(ranks, tmp_path, factor):
    rule = {"match": "second", "inner_wrapper": {"_target_": "hand_written_models.scaled", "factor": factor}}
    for up, problem in (("S(0)", "no problem"), ("C(0,4:7|0:4)", "in a dry run")):
        entries = stack("R")
        entries["first"][1]["params"] |= {"up.weight": {"tp": up}, "up.bias": {"tp": up}}
        folder = emitted(plan(entries, [rule]), tmp_path / problem)
        assert problem in alike(ranks(2).run(dry_run_verdict, folder))


def dry_run_verdict(folder):
    try:
        notes = installed(seeded(toys.Stack), folder)[1].notes
    except codegen.InstallError as error:
        return str(error)
    return "no problem" if "a dry run equalled" in notes[0] else notes[0]


def test_shards_between_boundaries_have_a_dry_run_on_guessed_inputs(ranks, tmp_path):
    entries = stack() | {"second": ("Block", block(x=("S(0)", "R")))}
    assert "in a dry run" in alike(ranks(2).run(on_mesh, emitted(plan(entries), tmp_path), {}))


@pytest.mark.parametrize(
    "first",
    [
        ("Block", block(output=(P, P), split_bias_params=["down.bias"])),
        ("Embedding", entry({"weight": "S(0)"}, {"input": ("R", "R")}, {"output": (P, P)})),
    ],
)
def test_work_that_needs_a_forward_on_an_identity_boundary(tmp_path, first):
    with pytest.raises(codegen.UnsoundPlanError, match="gets no forward"):
        emitted(plan({"first": first, "second": ("Block", block(x=(P, "R")))}), tmp_path)


def deep_in_half_precision(folder):
    with mock.patch.multiple(dry_run, _SMALL_MODEL=0, _SMALL_PARAMETER=64):
        return installed(causal_lm("qwen3", noise=0.5).bfloat16(), folder)[1].notes


def test_rounding_in_a_large_half_precision_model_is_no_fault(ranks, tmp_path):
    generated = codegen.emit(DATA / "hyperparallel_qwen3_tp2.json", tmp_path / "generated")
    assert "a dry run equalled" in ranks(2).run(deep_in_half_precision, generated)[0][0]


def with_other_heads(folder):
    switched = causal_lm("bloom", n_head=4, apply_residual_connection_post_layernorm=True)
    notes = installed(causal_lm("bloom", n_head=4), folder)[1].notes, installed(switched, folder)[1].notes
    return refusal(causal_lm("bloom", n_head=2), folder), *(" ".join(each) for each in notes)


def test_a_frozen_plan_on_other_settings_of_equal_shapes(ranks, tmp_path):
    frozen = codegen.freeze(causal_lm("bloom", n_head=4), tp=2)
    message, same, switched = alike(ranks(2).run(with_other_heads, codegen.emit(frozen, tmp_path / "generated")))
    assert "num_heads is 2, and the plan is for 4" in message
    assert "dry run" not in same and "a dry run equalled" in switched


def on_other_mesh(folder, order, sizes):
    mesh, full = mesh_of(order, **sizes), seeded(toys.Stack)
    model, report = installed(full, folder, mesh)
    replica = mesh.get_coordinate()[[*sizes].index("dp")] if "dp" in sizes else 0
    assert_same_step(model, full, floats(2, 7 + replica, 5, seed=replica))
    torch.testing.assert_close(codegen.full_state_dict(model), full.state_dict(), rtol=0, atol=0)
    return report.boundaries[0].form, report.boundaries[0].fallback, len(model.first.up.weight)


@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"tp": 2, "dp": 2}])
def test_data_parallel_axes(ranks, folder, sizes):
    assert {found[:2] for found in ranks(4).run(on_other_mesh, folder, None, sizes)} == {("tp_collective", None)}


def test_a_mesh_in_another_order_than_its_group(ranks, tmp_path):
    found = ranks(3).run(on_other_mesh, emitted(plan(stack(), tp=3), tmp_path), (1, 2, 0), {})
    forms, reasons, rows = zip(*found, strict=True)
    assert (alike(forms), rows) == ("generic", (1, 3, 3))
    assert "[1, 2, 0]" in alike(reasons)


def test_a_live_classification_that_differs(ranks, tmp_path):
    found = ranks(2).run(on_other_mesh, emitted(plan(stack(), tp=1), tmp_path), None, {"dp": 2, "tp": 1})
    assert alike(found) == ("generic", "on this mesh the form is identity", 7)
