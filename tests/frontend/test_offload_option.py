"""`--offload-experts` in the plan, and in the commands that read one."""

import json
import math
from pathlib import Path

import expert_models as plain
import pytest
from folders import CONFIGS
from plan_schema import VALIDATOR
from profiles import run_of, saved

import codegen
from codegen.cli import main
from codegen.plan import load, paths
from codegen.plan.errors import PlanError
from codegen.plan.files import dumps

MIXTURE = str(CONFIGS / "qwen3_moe")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_an_update_keeps_the_option_and_spreads_the_experts_anew():
    assert main(["freeze", MIXTURE, "--tp", "2", "--offload-experts"]) == 0
    before = Path("plan.json").read_text()
    VALIDATOR.validate(json.loads(before))
    assert main(["freeze", "--update", "plan.json"]) == 0
    assert Path("plan.json").read_text() == before
    assert main(["freeze", "--update", "plan.json", "--tp", "1"]) == 0
    plan = load("plan.json")
    assert plan.axis_sizes == {"ep": 1} and plan.injections[0].local_compute_fn.keywords["offload"] is True
    assert main(["freeze", "--update", "plan.json", "--tp", "2", "--no-offload-experts"]) == 0
    assert load("plan.json") == codegen.freeze(MIXTURE, tp=2)
    assert "offload" not in dumps(load("plan.json")).replace(MIXTURE, "")


def test_a_model_without_experts_to_offload_is_refused(capsys):
    assert main(["freeze", str(CONFIGS / "llama"), "--offload-experts"]) == 2
    assert "nothing to offload: this LlamaForCausalLM ran no mixture-of-experts block" in capsys.readouterr().err
    with pytest.raises(PlanError, match=r"nothing to offload: in layers.0.experts, .* code outside them uses"):
        codegen.freeze(plain.network(plain.Peeking), offload_experts=True)


def test_an_override_keeps_a_layer_on_the_device():
    plan = codegen.freeze(plain.network(plain.Routed), offload_experts=True, overrides={"layers.0": "replicate"})
    assert [rule.match for rule in plan.injections] == [("layers.2.experts",)]
    assert "not offloaded" in plan.replicated["layers.0.experts"]


@pytest.mark.parametrize("tp", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_emit_check_explain_and_trace_show_the_fetch(capsys, tp):
    assert main(["freeze", MIXTURE, "--tp", str(tp), "--offload-experts"]) == 0
    assert main(["emit", "plan.json"]) == main(["check", "plan.json"]) == 0
    code = Path("generated/parallel.py").read_text()
    assert "# fetch, host -> device" in code and "route.fetch_and_run(" in code and "local_experts" not in code

    assert main(["explain", "plan.json", "--html", "page.html"]) == 0
    assert "in host memory" in capsys.readouterr().out and "in host memory" in Path("page.html").read_text()
    assert main(["explain", "plan.json", "--json"]) == 0
    shapes = {name: shape for key, shape in load("plan.json").source.shapes.items() for name in paths.expand(key)}
    stacks = {name: shape for name, shape in shapes.items() if ".experts." in name}
    total = 4 * sum(map(math.prod, stacks.values()))
    assert json.loads(capsys.readouterr().out)["offloaded_bytes_per_rank"] == total // tp

    assert main(["trace", "plan.json", "--decode", "--json"]) == 0
    ops = json.loads(capsys.readouterr().out)
    assert {op["rank"] for op in ops} == set(range(tp))
    fetched = [op for op in ops if (op["name"], op["rank"]) == ("fetch", 0)]
    assert len(fetched) == len(stacks) // 2
    assert sum(op["bytes"] for op in fetched) == total // next(iter(stacks.values()))[0]
    assert main(["trace", "plan.json"]) == 0
    assert "bytes of experts are fetched" in capsys.readouterr().out
    assert main(["trace", "plan.json", "--profile", str(saved(Path("profile.json"), run_of()))]) == 2
    assert "does not cover offloaded experts" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--tp", "2"], ["--ep", "2"]], ids=str)
def test_verify(options):
    assert main(["freeze", MIXTURE, "--offload-experts", *options]) == 0
    assert main(["verify", "plan.json"]) == 0
