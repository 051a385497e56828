import pytest
from plans import COLUMN, FUNCTION, ROW, P, entry, frozen, hyperparallel, toy

from codegen.plan import classify_boundary_form, load
from codegen.plan.contracts import group_sites, resolve


def ops(side):
    return {name: (op.kind, op.tensor_dim) for name, op in side.items()}


@pytest.mark.parametrize(
    ("transition", "form", "op"),
    [
        ("R>R", "identity", None),
        ("S(1)>S(1)", "identity", None),
        (f"{P}>{P}", "identity", None),
        ("S(1)>R", "tp_collective", ("all_gather", 1)),
        ("S(-1)>R", "tp_collective", ("all_gather", -1)),
        (f"{P}>R", "tp_collective", ("all_reduce", None)),
        (f"{P}>S(0)", "tp_collective", ("reduce_scatter", 0)),
        *((other, "generic", None) for other in ("R>S(1)", "S(0)>S(1)", f"R>{P}", f"S(0)>{P}", "P(max)>R")),
        *((other, "generic", None) for other in ("SS(0,2)>R", f"{P}>SS(0,2)", "C(0,0:1|1:3)>R")),
    ],
)
def test_the_transition_table(transition, form, op):
    entering = classify_boundary_form(entry(inputs=transition), ["tp"])
    leaving = classify_boundary_form(entry(outputs=transition), ["tp"])
    assert (entering.form, ops(entering.in_ops), entering.out_ops) == (form, {"x": op} if op else {}, {})
    assert (leaving.form, ops(leaving.out_ops), leaving.in_ops) == (form, {"output": op} if op else {}, {})


BOTH = {"out_src": {"y": {"tp": P, "cp": "S(1)"}}, "out_dst": {"y": {}}}


@pytest.mark.parametrize(
    ("data", "axes", "injection", "form"),
    [
        (entry(), ["tp"], {"local_compute_fn": FUNCTION}, "region"),
        (entry("R>S(0)"), ["tp"], {"local_compute_fn": "builtin", "inner_wrapper": FUNCTION}, "region"),
        (entry(), ["tp"], {"match": "a", "inner_wrapper": FUNCTION, "local_compute_fn": None}, "generic"),
        (entry("S(1)>R"), ["tp"], {"inner_wrapper": FUNCTION}, "generic"),
        (entry("R>S(1)", f"{P}>R"), ["tp"], None, "generic"),
        (entry("S(1)>R", axis="cp"), ["cp", "tp"], None, "generic"),
        (entry("S(1)>R", axis="cp"), ["tp"], None, "identity"),
        (BOTH, ["cp", "tp"], None, "generic"),
        (BOTH, ["tp"], {}, "tp_collective"),
        (entry("S(1)>R", is_boundary=False), ["tp"], None, "identity"),
        (entry("S(1)>R", is_boundary=None), ["tp"], None, "tp_collective"),
        ({"in_src": {"x": {"tp": "S(1)"}}}, ["tp"], None, "tp_collective"),
        ({"params": {"weight": {"tp": "S(0)"}}}, ["tp"], None, "identity"),
        (entry(), [], {"local_compute_fn": FUNCTION}, "region"),
        (entry(), [], {"inner_wrapper": FUNCTION}, "generic"),
        (entry("R>S(0)", axis="ep"), [], None, "generic"),
        (entry(axis="ep"), [], None, "identity"),
        (entry("S(1)>R", f"{P}>R"), None, None, "identity"),
    ],
)
def test_the_first_matching_rule_decides(data, axes, injection, form):
    assert classify_boundary_form(data, axes, injection).form == form


def test_outputs_follow_out_names_and_else_out_src():
    data = {"out_src": {"b": {"tp": P}, "a": {"tp": "S(1)"}}}
    assert list(classify_boundary_form(data, ["tp"]).out_ops) == ["b", "a"]
    assert list(classify_boundary_form(data | {"out_names": ["a", "b"]}, ["tp"]).out_ops) == ["a", "b"]


def summed(site):
    return {item.name for item in (*site.contract.ports, *site.parameters) if item.summed}


def test_a_column_parallel_block_sums_its_inputs_and_the_norms_inside_it():
    sites = resolve(load(hyperparallel()))
    assert summed(sites["model.layers.0.self_attn"]) == {"hidden_states", "other arguments"}
    assert summed(sites["model.layers.0.self_attn.q_norm"]) == {"weight"}
    assert summed(sites["model.layers.0.input_layernorm"]) == set()


def test_undeclared_parameters_are_summed_but_not_a_deferred_bias():
    site = resolve(load(frozen()))["model.layers.0.self_attn"]
    assert summed(site) == {"x", "other arguments", "q_norm.weight"}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (COLUMN, {"x", "other arguments"}),
        (ROW, {"other arguments"}),
        (entry("S(1)>S(1)", "S(1)>S(1)", {"weight": "R"}), {"weight", "other arguments"}),
        (entry("S(1)>R", "R>S(1)", {"weight": "R"}), set()),
        (entry("R>R", f"{P}>S(1)", {"w": "S(1)"}, deferred_bias_params=["b"]), {"x", "other arguments", "b"}),
        (entry("R>R", f"{P}>R", {"kv": "C(0,0:4|0:4)", "q": "C(0,0:4|4:6)"}), {"x", "other arguments", "kv"}),
        (entry(params={"weight": "R"}, rank_local=True), {"x", "other arguments", "weight"}),
    ],
)
def test_gradient_sums(data, expected):
    assert summed(resolve(load(toy({"m": data})))["m"]) == expected


def test_inside_rank_local_work_an_island_sums_nothing_and_a_reduced_output_is_summed():
    island = entry("S(-1)>R", "R>S(-1)", {"weight": "R"})
    sites = resolve(load(toy({"m": entry("R>R", f"{P}>R"), "m.norm": island, "m.row": ROW})))
    assert sites["m.norm"].contract.rank_local == ()
    assert "weight" not in summed(sites["m.norm"])
    assert sites["m.norm"].contract.other_inputs.shared == ("tp",)
    assert summed(sites["m.row"]) == {"output"}


def test_equal_layers_form_one_group():
    plan = load(frozen(12))
    groups = [patterns for patterns, _ in group_sites(plan, resolve(plan))]
    assert groups == [["lm_head"], ["model.embed_tokens"], ["model.layers.*.mlp"], ["model.layers.*.self_attn"]]
