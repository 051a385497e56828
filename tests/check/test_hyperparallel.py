"""A plan in HyperParallel's own spelling, and its variants: right, or refused."""

import json

import pytest
import torch
from folders import DATA
from hand_written import P, assert_same_step, causal_lm, emitted, entry, installed, refusal, tokens

from codegen.cli import main


@pytest.fixture
def data():
    return json.loads((DATA / "hyperparallel_qwen3_tp2.json").read_text())


def attentions(data):
    return {path: found for path, found in data["param_plan"].items() if path.endswith("self_attn")}


def compare(folder, has_attentions=False, **changes):
    full, ids = causal_lm("qwen3", **changes), tokens()
    model, _ = installed(full, folder)
    assert model.model.layers[0].self_attn.q_proj.weight.shape == (32, 64)
    assert_same_step(model, full, ids, labels=ids, output_hidden_states=True, output_attentions=has_attentions)
    assert torch.equal(*(each.generate(ids, max_new_tokens=4, do_sample=False) for each in (model, full)))
    if not has_attentions:
        for called in (model, model.model):
            with pytest.raises(RuntimeError, match="output_attentions is refused"):
                called(ids, output_attentions=True)


def refused(folder, **changes):
    return refusal(causal_lm("qwen3", noise=0, **changes), folder)


def test_as_it_is(ranks, data, tmp_path):
    folder = emitted(data, tmp_path)
    assert main(["check", str(tmp_path / "plan.json")]) == 0
    ranks(2).run(compare, folder)
    ranks(2).run(compare, folder, tie_word_embeddings=True)


def test_with_attention_weights_declared(ranks, data, tmp_path):
    for found in attentions(data).values():
        found["out_src"]["weights"], found["out_dst"]["weights"] = {"tp": "S(1)"}, {"tp": "R"}
        found["out_on_request"] = {"weights": "output_attentions"}
    ranks(2).run(compare, emitted(data, tmp_path), has_attentions=True)


def unchanged(module, forward, *args, **kwargs):
    return forward(*args, **kwargs)


def test_attention_weights_are_guarded_without_a_dry_run(ranks, data, tmp_path):
    data["injections"] = [{"match": "model.layers.0.mlp", "inner_wrapper": {"_target_": f"{__name__}.unchanged"}}]
    ranks(2).run(compare, emitted(data, tmp_path))


def test_attention_biases(ranks, data, tmp_path):
    assert "o_proj.bias" in ranks(2).run(refused, emitted(data, tmp_path), attention_bias=True)[0]
    for found in attentions(data).values():
        found["params"] |= {f"{name}_proj.bias": {"tp": "S(0)"} for name in "qkv"}
        found["deferred_bias_params"] = ["o_proj.bias"]
    ranks(2).run(compare, emitted(data, tmp_path), attention_bias=True)


def test_a_tie_that_the_plan_shards_on_one_side(ranks, data, tmp_path):
    del data["param_plan"]["lm_head"], data["boundary_classes"]["lm_head"]
    assert "are tied" in ranks(2).run(refused, emitted(data, tmp_path), tie_word_embeddings=True)[0]


def test_an_entry_for_each_linear(ranks, data, tmp_path):
    column = entry({"weight": "S(0)"}, {"input": ("R", "R")}, {"output": ("S(-1)", "S(-1)")})
    row = entry({"weight": "S(1)"}, {"input": ("S(-1)", "S(-1)")}, {"output": (P, "R")})
    paths = attentions(data)
    for path in paths:
        del data["param_plan"][path], data["boundary_classes"][path]
        for name in "qkvo":
            data["param_plan"][f"{path}.{name}_proj"] = row if name == "o" else column
            data["boundary_classes"][f"{path}.{name}_proj"] = "Linear"
    assert "_norm.weight differs" in ranks(2).run(refused, emitted(data, tmp_path))[0]

    heads = entry(ins={"hidden_states": ("S(2)", "S(2)")}, outs={"output": ("S(2)", "S(2)")})
    data["param_plan"] |= {f"{path}.{name}_norm": heads for path in paths for name in "qk"}
    ranks(2).run(compare, emitted(data, tmp_path))


def test_keys_that_only_describe_are_kept_and_those_that_change_the_model_are_refused(data, tmp_path, capsys):
    data |= {"covered": {"axes": []}, "entrypoints": {"parallelize": "run"}, "external_state_classes": ["Block"]}
    data |= {"frozen_sharded_params": ["lm_head.weight"], "not_covered": ["pp"], "outputs": {"init": {"lines": 1}}}
    data |= {"module_overrides": [], "remote_siblings": [], "skipped_overrides": []}
    data["param_plan"]["lm_head"]["region_dispatch"] = False
    assert json.loads((emitted(data, tmp_path) / "plan.json").read_text())["not_covered"] == ["pp"]
    assert main(["check", str(tmp_path / "plan.json")]) == 0
    (tmp_path / "plan.json").write_text(json.dumps(data | {"module_overrides": [{"fqn": "lm_head"}]}))
    assert main(["emit", str(tmp_path / "plan.json")]) == 1
    assert "$.module_overrides" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["emit", "check", "explain", "trace", "verify"])
@pytest.mark.parametrize("place", ["path", "class", "key", "model"])
def test_a_name_does_not_steer_the_terminal(data, tmp_path, capsys, command, place):
    name = "a\x1b[2J\x9b\r\n::error::b"
    data["param_plan"][name if place == "path" else "other"] = {"params": {name: {"tp": "P(sum)"}}}
    data["boundary_classes"]["lm_head"] = name if place == "class" else "Linear"
    data["source"] |= {"model_type": name, "architecture": name} if place == "model" else {}
    (tmp_path / "plan.json").write_text(json.dumps(data | ({name: 1} if place == "key" else {})))
    assert main([command, str(tmp_path / "plan.json")])
    said = "".join(capsys.readouterr())
    assert said and not set(said) & set("\x1b\x9b\r") and "\n::" not in said
