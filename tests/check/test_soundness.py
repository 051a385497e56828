import subprocess
import sys
import time

import pytest
from folders import ROOT
from plans import ATTN, COLUMN, FUNCTION, HYPERPARALLEL, MLP, ROW, P, edited, entry, frozen, hyperparallel, toy

from codegen.check.soundness import find_unsound
from codegen.plan import load
from codegen.plan.contracts import Inventory


def findings(data, *args):
    return find_unsound(load(data), *args)


def assert_found(data, expected, *args):
    found = "\n".join(map(str, findings(data, *args)))
    assert expected in found if expected else not found, found or "nothing was found"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({MLP: None}, None),
        ({"lm_head": None, "model.embed_tokens": None}, None),
        ({f"{MLP}/out_dst/output/cp": "S(1)", f"{MLP}/params/up_proj.weight/ep": P}, None),
        ({"lm_head/params/weight/tp": "S(-2)"}, None),
        ({f"{ATTN}/deferred_bias_params": [], f"{ATTN}/split_bias_params": ["o_proj.bias"]}, None),
        ({f"{ATTN}/params/q_proj.bias/tp": "C(0,0:32|32:64)"}, None),
        ({f"{ATTN}/tp_local_attrs": {"conv.groups": [2, 1], "sizes": [[1, 2], [3, 4]]}}, None),
        ({"boundary_classes/lm_head": "torch.nn.Linear"}, None),
        ({"parallel_dims/ep_size": 2}, None),
        ({f"{MLP}/out_dst/output/tp": "S(1)"}, "is S(1) on tp, but the code after it needs R [mismatch]"),
        ({f"{MLP}/in_src/x/tp": "S(1)"}, "the code before it gives R"),
        ({f"{MLP}/out_dst/output/tp": P}, "[unreduced-partial]"),
        ({f"{MLP}/out_src/output/tp": "R"}, "'down_proj.weight' is S(1), which leaves a partial sum"),
        ({f"{MLP}/out_src/output/tp": "S(-1)"}, "leaves a partial sum"),
        ({f"{MLP}/in_dst/x/tp": P}, "a partial input meets a shard"),
        ({f"{MLP}/in_dst/x/tp": "S(1)"}, "get only a part of their input"),
        ({f"{MLP}/params": {}}, "its inputs and parameters are all replicated"),
        ({f"{MLP}/params/down_proj.weight/tp": "S(0)"}, "no weight in it is row-parallel"),
        ({f"{MLP}/params": {"down_proj.weight": {"tp": "S(1)"}}}, "nothing shards that layer's input"),
        ({"lm_head/out_src/output/tp": P}, "cannot turn R into P(sum)"),
        ({"lm_head/out_src/output/tp": "S(1)"}, "cannot turn R into S(1)"),
        ({"lm_head/out_src/output/tp": "SS(-1,3)"}, "cannot turn R into SS(-1,3)"),
        ({"model.embed_tokens/out_src/output/tp": "R"}, "[impossible-output]"),
        ({"lm_head": None}, "is tied to 'lm_head.weight', which is R"),
        ({f"{ATTN}/deferred_bias_params": []}, "o_proj.bias: it is added on every rank of tp before the reduction"),
        ({f"{ATTN}/params/k_proj.bias": None}, "[column-bias]"),
        ({f"{ATTN}/params/k_proj.bias/tp": "SS(0,2)"}, "[column-bias]"),
        ({f"{ATTN}/params/o_proj.bias/tp": "S(0)"}, "it is sharded, but is added to a reduced sum"),
        ({f"{ATTN}/split_bias_params": ["o_proj.bias"]}, "deferred or split twice"),
        ({f"{ATTN}/out_src/output/tp": "R"}, "first output is not P(sum)"),
        ({f"{ATTN}/out_dst/output/tp": P}, "does not reduce its first output"),
        ({f"{ATTN}/out_dst/output/tp": "S(-1)"}, "the exit shards the last dimension"),
        ({"parallel_dims/tp_size": 4}, "k_proj.weight: S(0) over 4 ranks of tp splits a head"),
        ({f"{ATTN}/params/k_proj.weight/tp": "SS(0,2)"}, "[cut-head]"),
        ({f"{MLP}/params/up_proj.weight/tp": "S(2)"}, "[dim-out-of-range]"),
        ({f"{MLP}/in_dst/x/tp": "S(-9)"}, "[dim-out-of-range]"),
        ({f"{MLP}/params/up_proj.weight/tp": "C(0,0:32|32:64|64:96)"}, "lists 3 ranks"),
        ({f"{MLP}/params/up_proj.weight/tp": "C(0,0:3|3:7)"}, "does not fit 96"),
        ({f"{MLP}/params/up_proj.weight/tp": "SS(0,5)"}, "cannot split 96 into 5"),
        ({f"{MLP}/params/up_proj.weight/tp": "SS(0,96)"}, "[empty-shard]"),
        ({f"{MLP}/params/up_proj.weight/tp": P}, "a parameter cannot be partial"),
        ({f"{MLP}/params/up_prj.weight/tp": "S(0)"}, "did you mean 'model.layers.*.mlp.up_proj.weight'"),
        ({"param_plan/model.layers.*.mpl": {}}, "did you mean 'model.layers.*.mlp'"),
        ({"param_plan/model.layers.{2-5}.norm": {}}, "model.layers.{4-5}.norm: this key of param_plan matches no"),
        ({"param_plan/model.layers.1": {"params": {"mlp.up_proj.weight": {}}}}, "two entries give this parameter"),
        ({"boundary_classes/lm_head": "Conv1D"}, "[wrong-class]"),
        ({"tied_pairs": [["a.weight", "b.weight"]]}, "no such parameter"),
        ({f"{MLP}/in_src/maks": {}}, "no argument 'maks'; did you mean 'mask'"),
        ({f"{MLP}/out_dst/outptu/tp": "S(1)"}, "did you mean 'output'"),
        ({f"{MLP}/out_on_request": {"output": "want"}}, "no argument 'want'"),
        ({f"{MLP}/is_boundary": False}, "[not-a-boundary]"),
        ({f"{MLP}/out_src/output/tp": "P(max)"}, "P(max)"),
        ({f"{ATTN}/tp_divide_attrs": ["odd"]}, "2 ranks do not divide 3"),
        ({f"{ATTN}/tp_local_attrs": {"heads": [2, 2]}}, "changed twice"),
        ({f"{ATTN}/tp_local_attrs": {"width": [2]}}, "on each of 2 ranks"),
        ({f"{ATTN}/tp_local_attrs": {"width": [2, "2"]}}, "on each of 2 ranks"),
        ({"parallel_dims/pp_size": 2}, "pp_size"),
        ({"parallel_dims/loss_parallel": True}, "loss_parallel"),
        ({"parallel_dims/cp_size": 2}, "'cp' is not in mesh_dim_names"),
        ({"special_handlers": {"a.weight": "fused"}}, "special_handlers"),
        ({"injections": [{"match": ATTN, "inner_wrapper": "sdpa"}]}, "no built-in injection 'sdpa'"),
        ({"injections": [{"match": ATTN}]}, "names no function"),
        ({"injections": [{"inner_wrapper": FUNCTION}]}, "has no match"),
        ({"injections": [{"match": "model", "inner_wrapper": FUNCTION}]}, "matches no module that has an entry"),
        ({"injections": [{"match": m, "inner_wrapper": FUNCTION} for m in (MLP, "model.layers.1.mlp")]}, "both match"),
        ({"dataflow": [{"producer": "model.layers.{0-1}", "consumer": "model.layers.{0-2}"}]}, "of one length"),
        ({"dataflow": [{"producer": "gone", "consumer": "lm_head"}]}, "no module 'gone'"),
    ],
    ids=str,
)
def test_edits_of_a_frozen_plan(changes, expected):
    assert_found(edited(frozen(), changes), expected)


CP = {"mesh_dim_names": ["cp"], "parallel_dims": {"cp_size": 2}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"model.layers.0.mlp": None}, None),
        ({"model.layers.0.self_attn.q_norm/params/weight/tp": "R", "model.layers.1.self_attn.k_norm": None}, None),
        (CP | {"injections": [{"match": ATTN, "inner_wrapper": FUNCTION}]}, None),
        (CP, "model.layers.{0-3}.self_attn: attention gets only this rank's part of the sequence"),
        (CP | {"param_plan": {}}, "no attention has a wrapper"),
        ({"model.layers.0.mlp/out_dst/output/tp": P}, "no boundary reduces it"),
        ({"model.layers.0.mlp/out_dst/output/tp": "S(1)"}, "no other boundary takes a shard"),
        ({"model.layers.0.mlp/in_src/hidden_states/tp": "S(1)"}, "no other boundary produces"),
        ({"model.layers.0.mlp/params/down_proj.weight/tp": "R"}, "no weight in it is row-parallel"),
        ({"model.layers.0.mlp/params/down_proj.weight/tp": "S(2)"}, "[dim-out-of-range]"),
        ({"model.layers.0.mlp/params/down_proj.bias/tp": "R"}, "[row-bias]"),
        ({"model.norm/params/weight/tp": "S(0)"}, "nothing gathers its work"),
        ({"model.norm/in_dst/hidden_states/tp": "S(1)"}, "its input gives it only this rank's part"),
        ({"model.norm/out_src/output/tp": P}, "all replicated"),
        ({"parallel_dims/tp_size": 4}, "num_key_value_heads is 2"),
        ({"source/structure/num_attention_heads": 3}, "num_attention_heads is 3"),
        ({"model.layers.0.self_attn/tp_divide_attrs": ["depth"], "source/structure/depth": 3}, "do not divide 3"),
        ({"boundary_classes/lm_head": None}, "[no-class]"),
    ],
    ids=str,
)
def test_edits_of_a_hyperparallel_plan(changes, expected):
    assert_found(edited(hyperparallel(), changes), expected)


LINEARS = {"m.up": "Linear", "m.down": "Linear"}
UNEVEN = "C(-1,0:4|4:6)"


@pytest.mark.parametrize(
    "data",
    [
        toy({"": entry("S(0)>R", "R>S(1)")}),
        toy({"": entry("S(0)>S(1)", "S(1)>S(1)", axis="cp")}, axis="cp"),
        toy({"": entry(f"{P}>R", "R>R")}),
        toy({"": entry("R>S(1)", f"{P}>R")}),
        toy({"attn": entry("S(0)>S(0)", "S(0)>S(0)", axis="cp")}, axis="cp"),
        toy({"attn": entry("S(1)>R", "R>S(1)", axis="cp")}, axis="cp"),
        toy({"": entry("R>R", f"{P}>R")}, injections=[{"match": "", "local_compute_fn": FUNCTION}]),
        toy({"a": entry("R>R", f"{P}>{P}", {"w": "S(1)"}), "b": entry(f"{P}>R", "R>R")}),
        toy({"m.up": COLUMN}, LINEARS),
        toy({"m.up": COLUMN, "m.act": {"params": {"alpha": {"tp": "S(0)"}}}, "m.down": ROW}, LINEARS),
        toy({"m": entry(params={"scale": "S(0)"}), "m.up": COLUMN, "m.down": ROW}, LINEARS),
        toy({"m.*": entry(params={"scale": "S(0)"}), "m.0.down": ROW}),
        toy(
            {"m": entry("R>R", f"{P}>R", {"w": "S(1)"}), "m.down": ROW, "m.norm": entry(f"{UNEVEN}>R", f"R>{UNEVEN}")},
            LINEARS,
        ),
        toy({"m.down": entry("R>S(-1)", f"{P}>S(1)", {"weight": "S(1)"})}, LINEARS),
        toy({"m.up": entry("R>R", "S(1)>R", {"weight": "S(0)", "bias": "S(0)"})}, LINEARS),
        toy({"c": entry("R>R", "SS(-1,3)>R", {"weight": "SS(1,3)", "bias": "SS(0,3)"})}, {"c": "Conv1D"}),
        toy(
            {
                "m": {"params": {"bias": {"tp": "S(0)"}}},
                "m.up": entry("R>R", "S(-1)>R", {"weight": "S(0)", "bias": "S(0)"}),
            },
            LINEARS,
            tied_pairs=[["m.bias", "m.up.bias"]],
        ),
        toy({"e": entry("R>R", "S(-1)>R", {"weight": "S(1)"})}, {"e": "Embedding"}),
        toy({"e": entry("S(1)>S(1)", "S(1)>R")}, {"e": "Embedding"}),
        toy({"": entry("R>R", f"{P}>R", {"w": "S(2)", "w_bias": "R"}, split_bias_params=["w_bias"])}),
        toy({"": entry("S(0)>R", "R>R", axis="ep")}, axis="ep", mesh_dim_names=[]),
    ],
)
def test_valid_hand_written_plans_pass(data):
    assert_found(data, None)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (toy({"m": entry(params={"up.weight": "S(0)"}), "m.down": ROW}, LINEARS), "[unsummed-gradient]"),
        (toy({"m": entry(), "m.up": COLUMN}, LINEARS), "a boundary inside it gives it only this rank's part"),
        (toy({"m": {"params": {"w": {"tp": "S(0)"}}}}), "no boundary gathers or reduces its work"),
        (toy({"m.down": entry("R>R", f"{P}>R", {"weight": "S(1)"})}, LINEARS), "cannot turn R into P(sum)"),
        (toy({"m.down": entry("S(-1)>S(-1)", "S(-1)>R")}, LINEARS), "cannot turn S(-1) into S(-1)"),
        (toy({"m.down": entry(f"{P}>{P}", f"{P}>R", {"bias": "R"})}, LINEARS), "not linear in its input"),
        (toy({"": entry("R>R", f"{P}>R", {"w": "S(2)", "w_bias": "R"})}), "neither deferred nor split"),
        (toy({"": entry(split_bias_params=["bias"])}), "no output around it is P(sum)"),
    ],
)
def test_invalid_hand_written_plans_are_refused(data, expected):
    assert_found(data, expected)


def test_a_live_inventory_shows_what_the_plan_does_not():
    data = toy({"m.down": ROW}, {"m.down": "Linear"})
    classes, weight = {"": "Net", "m": "Block", "m.down": "Linear"}, {"m.down.weight": (4, 6)}
    assert_found(data, None, Inventory(classes, weight))
    assert_found(data, "[row-bias]", Inventory(classes, weight | {"m.down.bias": (4,)}))
    assert_found(data, "[empty-shard]", Inventory(classes, {"m.down.weight": (4, 1)}))
    assert_found(data, "matches no module", Inventory({"": "Net"}, {}))


@pytest.mark.parametrize(
    ("names", "signature", "expected"),
    [
        (["hidden_states"], "x", None),
        (["x", "scale"], "x, mask=None, *, scale=...", None),
        (["x", "extra"], "x, **kwargs", None),
        (["0", "1"], "*args", None),
        (["0", "1"], "x, **kwargs", "no argument '0'"),
        (["x", "extra"], "x, *args", "no argument 'extra'"),
        (["x"], "", "no argument 'x'"),
        (["x"], "x y", "is no signature"),
    ],
)
def test_inputs_are_matched_with_the_signature(names, signature, expected):
    assert_found(toy({"m": {"in_src": {name: {} for name in names}}}), expected, None, {"Block": signature})


def test_an_unchanged_tensor_only_needs_both_ends_to_agree():
    edge = {"producer": "a", "consumer": "b", "output": "output", "input": "x"}
    data = toy({"a": entry("R>R", "R>S(1)"), "b": entry("S(1)>R", "R>R")}, dataflow=[edge])
    assert_found(data, None)
    assert_found(edited(data, {"b/in_src/x/tp": "S(0)"}), "is S(1) on tp, but in_src of b is S(0)")
    assert_found(edited(data, {"b": None}), "in_src of b is R")


def test_dropping_both_ends_of_an_inner_edge_is_sound_but_not_one():
    shard = {"tp": "S(-1)"}
    edge = {
        "producer": "m.up",
        "consumer": "m.down",
        "output": "output",
        "input": "x",
        "sent": shard,
        "received": shard,
    }
    data = toy({"m.up": COLUMN, "m.down": ROW}, LINEARS, dataflow=[edge])
    assert_found(edited(data, {"m.up": None, "m.down": None}), None)
    assert_found(edited(data, {"m.up": None}), "the code after it needs S(-1)")
    assert_found(edited(data, {"m.down": None}), "the code before it gives S(-1)")


def test_an_edge_pairs_its_patterns_in_order():
    pairs = [pair for edge in load(frozen(3)).dataflow for pair in edge.pairs()]
    assert [to for start, to in pairs if start == "model.layers.1.mlp"] == ["model.layers.2.self_attn"]
    assert len(pairs) == 9


def test_equal_findings_merge_and_time_is_linear_in_layers():
    def seconds(layers):
        plan = load(edited(frozen(layers), {f"{MLP}/in_src/x/tp": "S(1)"}))
        start = time.process_time()
        assert [finding.where for finding in find_unsound(plan)] == [f"model.layers.{{0-{layers - 1}}}.mlp"]
        return time.process_time() - start

    assert seconds(630) < 25 * min(seconds(63) for _ in range(2))


def test_check_and_explain_import_no_model_library():
    script = (
        "import sys; from codegen.check.explain import build_report; from codegen.plan import load;"
        "build_report(load(sys.argv[1])); assert not {'torch', 'transformers', 'networkx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, HYPERPARALLEL], check=True, cwd=ROOT)
