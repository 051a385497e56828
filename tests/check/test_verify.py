import copy
import functools
import json

import pytest
import torch
from folders import CONFIGS
from torch import nn

import codegen
from codegen.check.verify import verify
from codegen.check.verify.shrink import Scaled, shrink
from codegen.check.verify.subject import weightless
from codegen.cli import main
from codegen.plan import files
from codegen.plan.errors import PlanError


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.gain = nn.Parameter(torch.ones(1))
        nn.init.zeros_(self.down.bias)

    def forward(self, x):
        return self.down(self.up(x).tanh() * self.gain)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return x


def stack():
    return Stack(), torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


def on_tp(**placements):
    return {name.replace("__", "."): {"tp": placement} for name, placement in placements.items()}


def stack_plan(injection=None, **changes):
    """A right plan, but for `changes` to the middle block."""
    entry = {
        "params": on_tp(up__weight="S(0)", up__bias="S(0)", down__weight="S(1)"),
        "in_src": on_tp(x="R"),
        "in_dst": on_tp(x="R"),
        "out_src": on_tp(output="P(sum)"),
        "out_dst": on_tp(output="R"),
        "deferred_bias_params": ["down.bias"],
    }
    wrapper = {"match": "blocks.1", "inner_wrapper": {"_target_": f"{__name__}.{injection}"}, "inner_target": "up"}
    return {
        "mesh_dim_names": ["tp"],
        "parallel_dims": {"tp_size": 2},
        "param_plan": {"blocks.*": entry, "blocks.1": entry | changes},
        "boundary_classes": {"blocks.*": "Block"},
        "injections": [wrapper] if injection else [],
        "source": {"factory": f"{__name__}:stack"},
    }


def halve_input_gradient(module, forward, x):
    return forward(x / 2 + x.detach() / 2)


def halve_weight_gradient(module, forward, x):
    return nn.functional.linear(x, module.weight / 2 + module.weight.detach() / 2, module.bias)


def drop_bias_gradient_on_one_rank(module, forward, x):
    return nn.functional.linear(x, module.weight, module.bias.detach() if torch.distributed.get_rank() else module.bias)


def round_coarsely_in_float32(module, forward, x):
    return forward(x) + 0.1 * (x.dtype == torch.float32)


def crash_on_one_rank(module, forward, x):
    return forward(x[..., torch.distributed.get_rank() :])


@functools.cache
def _frozen(name, tp, changes):
    import transformers

    settings = json.loads((CONFIGS / name / "config.json").read_text()) | json.loads(changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    return json.loads(files.dumps(codegen.freeze(model, tp=tp)))


def frozen(name, tp=2, **changes):
    return copy.deepcopy(_frozen(name, tp, json.dumps(changes)))


def llama_70b():
    """Its placements name no widths, so a small model's plan is the big one's too."""
    plan = frozen("llama")
    widths = {"hidden_size": 8192, "intermediate_size": 28672, "head_dim": 128, "vocab_size": 128256}
    counts = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    source = {"config": plan["source"]["config"] | widths | counts, "classes": plan["source"]["classes"]}
    return plan | {"source": source, "dataflow": []}


def shrunk(plan):
    plan, built = weightless(files.load(plan), None)
    return shrink(Scaled(plan, built.model))


def places(report):
    return [(mismatch.stage, mismatch.boundary) for mismatch in report.mismatches]


def test_a_right_plan_passes_with_every_gradient_compared(ranks):
    report = verify(stack_plan(), pool=ranks(2))
    assert report.ok, report
    assert [(stage.stage, stage.tensors) for stage in report.compared] == [("forward", 1), ("backward", 18)]


@pytest.mark.parametrize(
    "changes",
    [
        {"params": on_tp(up__weight="S(0)", up__bias="S(0)", down__weight="SS(1,2)")},
        {"out_dst": on_tp(output="P(sum)"), "deferred_bias_params": [], "split_bias_params": ["down.bias"]},
        {"out_src": on_tp(output="R"), "deferred_bias_params": []},
        {"deferred_bias_params": []},
    ],
    ids=["wrong placement", "sum left partial", "missing reduction", "zero bias not deferred"],
)
def test_a_wrong_output_names_its_boundary(ranks, changes):
    assert places(verify(stack_plan(**changes), pool=ranks(2))) == [("forward", "blocks.1")]


@pytest.mark.parametrize(
    ("injection", "cause"),
    [
        ("halve_input_gradient", "for its input 'x' differs (relative error 0.5)"),
        ("halve_weight_gradient", "blocks.1.up.weight differs (relative error 0.5)"),
        ("drop_bias_gradient_on_one_rank", "blocks.1.up.bias is missing on rank 1"),
    ],
)
def test_a_wrong_gradient_names_its_boundary(ranks, injection, cause):
    report = verify(stack_plan(injection), pool=ranks(2))
    assert places(report) == [("backward", "blocks.1")]
    assert cause in report.mismatches[0].cause


def test_the_gradient_of_an_input_is_compared(ranks):
    rule = {"match": "first", "inner_wrapper": {"_target_": f"{__name__}.halve_input_gradient"}}
    plan = stack_plan() | {"injections": [rule]}
    plan["param_plan"]["first"], plan["boundary_classes"]["first"] = {"is_boundary": True}, "Linear"
    assert [mismatch.tensors for mismatch in verify(plan, pool=ranks(2)).mismatches] == [("input 0",)]


def test_a_missing_gradient_sum_is_found(ranks):
    # With its two halves as the boundaries, nothing sums the gradient of the gain between them.
    def half(params, enters, leaves, **more):
        sides = {"in_src": on_tp(input=enters), "in_dst": on_tp(input=enters), "out_src": on_tp(output=leaves[0])}
        return {"params": params, **sides, "out_dst": on_tp(output=leaves[1]), **more}

    plan = stack_plan()
    plan["param_plan"] = {
        "blocks.1.up": half(on_tp(weight="S(0)", bias="S(0)"), "R", ("S(-1)", "S(-1)")),
        "blocks.1.down": half(on_tp(weight="S(1)"), "S(-1)", ("P(sum)", "R"), deferred_bias_params=["bias"]),
    }
    plan["boundary_classes"] = dict.fromkeys(plan["param_plan"], "Linear")
    report = verify(plan, pool=ranks(2))
    assert places(report) == [("backward", "blocks.1")]
    assert report.mismatches[0].tensors == ("blocks.1.gain",)


def test_a_difference_that_more_digits_remove_is_no_alarm(ranks):
    report = verify(stack_plan("round_coarsely_in_float32"), pool=ranks(2))
    assert report.ok and "float64" in report.notes[0]


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_frozen_plans_pass_and_decode(ranks, name):
    report = verify(frozen(name), pool=ranks(2))
    assert report.ok and not report.shrunk and not report.notes, report
    assert [stage.stage for stage in report.compared] == ["forward", "backward", "decode"]


def test_a_sharded_sequence_and_sharded_logits_pass(ranks):
    report = verify(codegen.freeze(CONFIGS / "llama", tp=2, sequence_parallel=True, loss_parallel=True), pool=ranks(2))
    assert report.ok and report.compared[0].tensors == 2, report  # the loss and the logits


def test_a_70b_plan_is_verified_through_a_small_model(ranks):
    report = verify(llama_70b(), pool=ranks(2))
    assert report.ok and report.parameters < 4e6, report
    assert report.shrunk == (
        "num_hidden_layers 80 -> 1 (kept layer 0)",
        "vocab_size 128256 -> 256",
        "intermediate_size 28672 -> 64",
        "hidden_size 8192 -> 1024",
        "head_dim 128 -> 16",
    )


def test_a_fault_in_one_layer_of_a_big_plan_survives_shrinking(ranks):
    plan = llama_70b()
    entry = plan["param_plan"]["model.layers.57.mlp"] = copy.deepcopy(plan["param_plan"]["model.layers.*.mlp"])
    entry["params"]["up_proj.weight"] = {"tp": "C(0,14336:28672|0:14336)"}
    report = verify(plan, pool=ranks(2))
    assert places(report) == [("forward", "model.layers.57.mlp")]
    assert "kept layers 0, 57" in report.shrunk[0]


def test_uneven_fused_ranges_and_widths_are_carried_over():
    small = shrunk(frozen("gpt2", 3, n_embd=256, n_head=4, n_inner=1000))
    attention, mlp = (small.plan.param_plan[f"transformer.h.0.{name}"] for name in ("attn", "mlp.c_fc"))
    fused = small.plan.param_plan["transformer.h.0.attn.c_attn"].params["bias"]["tp"]
    assert str(fused) == "C(0,0:32+64:96+128:160|32:48+96:112+160:176|48:64+112:128+176:192)"
    assert attention.tp_local_attrs == {"split_size": (32, 16, 16)}
    assert mlp.tp_local_attrs == {"nf": (22, 21, 21)}


def test_every_kind_of_layer_stays():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    small = shrunk(frozen("gemma2", num_hidden_layers=4, layer_types=kinds))
    assert small.layers == {"model.layers": [0, 3]}
    assert small.model.config.layer_types == ["sliding_attention", "full_attention"]


def test_a_width_that_cannot_be_carried_over_stays_at_full_size():
    plan = llama_70b()
    plan["param_plan"]["model.layers.*.mlp"]["params"]["up_proj.weight"] = {"tp": "C(0,0:1001|1001:28672)"}
    small = shrunk(plan)
    assert small.model.config.intermediate_size == 28672
    assert small.notes[0].startswith("intermediate_size stayed at full size")


def test_a_model_that_cannot_shrink_is_refused():
    with pytest.raises(PlanError, match=r"no config to shrink.*--full-size"):
        verify(stack_plan(), memory_gib=1e-9)


def test_another_model_is_bad_usage(tmp_path, capsys):
    (tmp_path / "plan.json").write_text(json.dumps(frozen("gpt2")))
    assert main(["verify", str(tmp_path / "plan.json"), "--model", str(CONFIGS / "llama")]) == 2
    assert "not the one that the plan is for" in capsys.readouterr().err


def test_the_command_names_the_boundary_where_a_rank_crashed(tmp_path, capsys):
    (tmp_path / "plan.json").write_text(json.dumps(stack_plan("crash_on_one_rank")))
    assert main(["verify", str(tmp_path / "plan.json"), "--json"]) == 1
    (mismatch,) = json.loads(capsys.readouterr().out)["mismatches"]
    assert mismatch["boundary"] == "blocks.1" and mismatch["cause"].startswith("rank 1 crashed: RuntimeError")
