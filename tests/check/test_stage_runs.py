"""The generated file, the report, `trace`, `verify` and the dry run on plans with stages, against real ranks."""

import json
import re

import attrs
import pytest
import staged_models as models
import torch
from folders import CONFIGS, DATA
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.check.trace import trace
from codegen.check.verify import verify
from codegen.check.verify.subject import mesh_sizes
from codegen.cli import main
from codegen.harness import examples
from codegen.harness.models import build_recorded
from codegen.harness.steps import example_inputs, prefill, training_inputs
from codegen.plan import load, paths, save
from codegen.plan.errors import InstallError
from codegen.plan.records import Stage
from codegen.runtime.collectives.containers import tensors_in


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def named(name):
    return f"staged_models:{name}" if hasattr(models, name) else CONFIGS / name


def installed(folder):
    plan = load(folder / "plan.json")
    torch.manual_seed(0)
    built, sizes = build_recorded(plan.source), mesh_sizes(plan)
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return plan, built, codegen.install(built.model.eval(), folder, mesh)


def real_logs(folder):
    plan, built, _ = installed(folder)
    model, inputs, decode = built.model, example_inputs(built, plan), []
    with codegen.record(model) as forward:
        result = examples.call(model, training_inputs(inputs, plan))
    with codegen.record(model) as backward:
        torch.autograd.backward([tensor.sum() for _, tensor in tensors_in(result) if tensor.requires_grad])
    if following := prefill(model, inputs):
        with torch.no_grad(), codegen.record(model) as decode:
            examples.call(model, following)
    return forward, backward, decode


def listed(code, ranks):
    """What the file says that each rank does on pp: (rank, name, operation, peer), forward and backward."""
    forward, backward = [], []
    for stage, rows in re.findall(r"^# stage (\d+),(.*?)\n\n", code, re.DOTALL | re.MULTILINE):
        joined = re.sub(r"\n# {6,}", " ", rows)
        for pattern, ahead, peer, back in re.findall(r"# {5}(\S+) .*: (\w+) \w+ stage (\d+); backward: (\w+)", joined):
            for path in paths.expand(pattern):
                forward.append((int(stage) % ranks, path, ahead, int(peer) % ranks))
                backward.append((int(stage) % ranks, path, back, int(peer) % ranks))
    for name in re.findall(r"(\S+) +on stages .*;[\s#]+backward: send and receive", code):
        backward += [(rank, name, op, 1 - rank) for rank in range(ranks) for op in ("send", "receive")]
    return sorted(forward), sorted(backward)


def without_rounds(ops):
    return [attrs.evolve(op, round=0) for op in ops]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tied", {}),
        ("functional", {}),
        ("skipping", {"stages": 4}),
        ("penalised", {}),
        ("gpt2", {"stages": 4}),
        slow("t5", {"stages": 4}),
        slow("mixtral", {}),
        slow("vit", {}),
    ],
    ids=str,
)
def test_the_file_and_the_trace_show_the_sends_of_a_real_run(ranks, tmp_path, name, options):
    plan = codegen.freeze(named(name), pp=2, **options)
    code = (codegen.emit(plan, tmp_path) / "parallel.py").read_text()
    logs = ranks(2).run(real_logs, tmp_path)
    assert re.search(r"^mesh +pp=2$", code, re.MULTILINE)
    for at, shown in enumerate(listed(code, 2)):
        ran = [(op.rank, op.boundary, op.name, op.peer) for log in logs for op in log[at] if op.name != "broadcast"]
        if (name, at) == ("t5", 1):  # the bias of its cross-attention is zeros, which have no gradient
            shown = [row for row in shown if row[1] != "decoder.block.0.layer.1"]
        assert shown == sorted(ran) != []
    results = {
        path for pattern in re.findall(r"# {5}(\S+) [\w ]+: broadcast\n", code) for path in paths.expand(pattern)
    }
    assert results == {op.boundary for op in logs[0][0] if op.name == "broadcast"}

    assert without_rounds(trace(plan).ops) == without_rounds(op for log in logs for op in log[0] + log[1])
    if decode := [op for log in logs for op in log[2]]:
        assert trace(plan, decode=True).ops == decode


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}], ids=str)
def test_the_trace_equals_a_real_run_with_another_axis(ranks, tmp_path, options):
    plan = codegen.freeze(CONFIGS / "llama", pp=2, **options)
    logs = ranks(4).run(real_logs, codegen.emit(plan, tmp_path))
    assert without_rounds(trace(plan).ops) == without_rounds(op for log in logs for op in log[0] + log[1])
    assert trace(plan, decode=True).ops == [op for log in logs for op in log[2]]


def test_the_trace_command_lists_sends_and_refuses_an_estimate(tmp_path, capsys):
    save(codegen.freeze(named("stack"), pp=2), path := str(tmp_path / "plan.json"))
    assert main(["trace", path, "--json"]) == 0
    send = {"rank": 0, "boundary": "layers.1", "kind": "comm", "name": "send", "bytes": 320, "round": 0, "peer": 1}
    assert json.loads(capsys.readouterr().out)[0] == send
    assert main(["trace", path]) == 0
    assert re.search(r"layers.1 +comm +send +0 +1 +320", capsys.readouterr().out)
    assert main(["trace", path, "--profile", str(DATA / "profile_v1.json")]) == 2
    assert "python -m codegen layouts" in capsys.readouterr().err


def report_or_refusal(folder):
    try:
        return str(installed(folder)[2])
    except InstallError as error:
        return f"refused: {error}"


def test_the_report_has_the_stages_and_only_edited_ones_get_a_dry_run(ranks, tmp_path):
    plan = codegen.freeze(named("functional"), pp=2)
    text = ranks(2).run(report_or_refusal, codegen.emit(plan, tmp_path))[0]
    assert "stage 1 on rank 1: layers.{2-3}" in text and "dry run" not in text
    assert re.search(r"stages 0 -> 1: forward and backward send_receive via \S+ on pp=2", text)
    assert re.search(r"embed.weight: on several stages; backward send_receive via", text)
    moved = attrs.evolve(plan, stages=(Stage(("embed", "layers.0")), Stage(("layers.{1-3}",))))
    assert "a dry run equalled" in ranks(2).run(report_or_refusal, codegen.emit(moved, tmp_path))[0]


def test_the_dry_run_finds_a_split_whose_obstacle_was_deleted(ranks, tmp_path):
    plan = codegen.freeze(named("sharing_a_cache"), pp=2)
    stages = Stage(("layers.{0-1}",)), Stage(("layers.{2-3}",))
    plan = attrs.evolve(plan, stages=stages, source=attrs.evolve(plan.source, flows=()))
    text = ranks(2).run(report_or_refusal, codegen.emit(plan, tmp_path))[0]
    assert text.startswith("refused") and "in a dry run" in text and "another pipeline stage" in text


class Faulty(models.Layer):
    """Goes wrong once it is installed."""

    fault = None

    def forward(self, x):
        fault = self.fault if "_installed" in vars(self) else None
        x = x / 2 + x.detach() / 2 if fault == "input gradient" else x
        weight = self.up.weight / 2 + self.up.weight.detach() / 2 if fault == "weight gradient" else self.up.weight
        return x + self.down(torch.nn.functional.linear(x, weight, self.up.bias).tanh()) + (fault == "value")


def _faulty(fault):
    model = models.Stack((models.Layer, models.Layer, Faulty, models.Layer))
    model.layers[2].fault = fault
    return model, models.floats()


def wrong_value():
    return _faulty("value")


def wrong_input_gradient():
    return _faulty("input gradient")


def wrong_weight_gradient():
    return _faulty("weight gradient")


@pytest.mark.parametrize(
    ("factory", "stage", "cause"),
    [
        ("wrong_value", "forward", "its result"),
        ("wrong_input_gradient", "backward", "returns to layers.1"),
        ("wrong_weight_gradient", "backward", "layers.2.up.weight"),
    ],
)
def test_verify_names_the_layer_at_fault(ranks, factory, stage, cause):
    (mismatch,) = verify(codegen.freeze(f"{__name__}:{factory}", pp=2), pool=ranks(2)).mismatches
    assert (mismatch.stage, mismatch.boundary) == (stage, "layers.2") and cause in mismatch.cause


class Batched(models.Layer):
    """Its weight's gradient goes wrong in a micro-batch alone."""

    def forward(self, x):
        weight = self.up.weight if len(x) > 1 else self.up.weight / 2 + self.up.weight.detach() / 2
        return x + self.down(torch.nn.functional.linear(x, weight, self.up.bias).tanh())


class WithLoss(models.Stack):
    def forward(self, x):
        return super().forward(x).square().mean()


def wrong_in_a_schedule():
    return WithLoss((models.Layer, Batched, models.Layer, models.Layer)), models.floats()


def test_verify_finds_a_fault_that_only_a_schedule_has(ranks):
    (mismatch,) = verify(codegen.freeze(f"{__name__}:wrong_in_a_schedule", pp=2), pool=ranks(2)).mismatches
    assert (mismatch.stage, mismatch.boundary, mismatch.tensors) == ("schedule", "layers.1.up", ("layers.1.up.weight",))


def test_verify_says_when_it_ran_no_schedule(ranks):
    report = verify(codegen.freeze(named("stack"), pp=2), pool=ranks(2))
    assert report.ok and report.notes == ("no scheduled step was compared, as the model returns no loss",)


@pytest.mark.slow
def test_verify_names_a_boundary_of_tp_on_a_later_stage(ranks):
    plan = json.loads(codegen.plan.files.dumps(codegen.freeze(CONFIGS / "llama", pp=2, tp=2)))
    entry = json.loads(json.dumps(plan["param_plan"]["model.layers.*.mlp"]))
    entry["params"]["up_proj.weight"]["tp"] = "SS(0,2)"
    plan["param_plan"]["model.layers.3.mlp"] = entry
    (mismatch,) = verify(plan, pool=ranks(4)).mismatches
    assert (mismatch.stage, mismatch.boundary) == ("forward", "model.layers.3.mlp")


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("gpt2", 2, {}),
        slow("llama", 2, {"stages": 4}),
        slow("t5", 2, {}),
        slow("llama", 4, {"tp": 2}),
        slow("llama", 4, {"tp": 2, "sequence_parallel": True, "loss_parallel": True}),
        slow("llama", 4, {"cp": 2}),
        slow("llama", 4, {"cp": 2, "loss_parallel": True}),
        slow("qwen3_moe", 4, {"ep": 2}),
        slow("qwen3_moe", 4, {"ep": 2, "tp": 1}),
    ],
    ids=str,
)
def test_verify_passes_a_frozen_plan(ranks, name, size, options):
    report = verify(codegen.freeze(named(name), pp=2, **options), pool=ranks(size))
    assert report.ok and not report.notes, "\n".join(report.lines())
    assert [each.stage for each in report.compared] == ["forward", "backward", "decode", "schedule"]


@pytest.mark.slow
def test_a_shrunk_model_keeps_a_layer_on_each_stage(ranks, tmp_path):
    config = json.loads((CONFIGS / "llama" / "config.json").read_text())
    sizes = {"num_hidden_layers": 16, "intermediate_size": 8192, "vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    plan = codegen.freeze(tmp_path, pp=2, splits=[f"model.layers.{at}" for at in (3, 8, 12)])
    report = verify(plan, pool=ranks(2), memory_gib=0.05)
    assert report.ok and "num_hidden_layers 16 -> 4 (kept layers 0, 3, 8, 12)" in report.shrunk
