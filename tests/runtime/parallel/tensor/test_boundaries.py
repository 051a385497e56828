"""Hand-written plans on real ranks, against one process."""

import copy

import hand_written_models as toys
import pytest
import torch
from hand_written import P, assert_same_step, emitted, entry, floats, installed, mesh_of, plan, seeded
from hand_written_models import block, stack
from torch import nn

import codegen
from codegen.runtime.collectives.ports import Outputs


def compare(folder, build, *options, sizes=None):
    full = seeded(build, *options)
    model, report = installed(full, folder, mesh_of(**sizes or {}))
    for length in (7, 1):  # the second leaves ranks empty, and accumulates onto the first
        assert_same_step(model, full, floats(2, length, 5))
    return {path: boundary.form for boundary in report.boundaries for path in boundary.paths}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("between", "forms"),
    [
        ("R", ["tp_collective", "identity", "tp_collective"]),
        ("S(1)", ["tp_collective", "identity", "tp_collective"]),
        ("SS(0,2)", ["generic", "identity", "generic"]),
    ],
)
def test_two_contracts_of_one_class(ranks, tmp_path, size, between, forms):
    found = ranks(size).run(compare, emitted(plan(stack(between), tp=size), tmp_path), toys.Stack)
    assert [found[0][path] for path in ("first", "norm", "second")] == forms


def test_blocks_on_another_axis(ranks, tmp_path):
    folder = emitted(plan(stack(axis="ep"), ep=2), tmp_path)
    assert ranks(2).run(compare, folder, toys.Stack, sizes={"ep": 2})[0]["first"] == "generic"


def test_activations_that_ranks_hold_copies_of(ranks, tmp_path):
    copies = "C(0,0:1|0:2|1:2)"
    island = entry(ins={"x": ("R", copies)}, outs={"output": (copies, "R")})
    ranks(3).run(compare, emitted(plan({"norm": ("Scale", island)}, tp=3), tmp_path), toys.Stack)


def test_both_axes_shard_the_sequence(ranks, tmp_path):
    full, part, both = {}, {"cp": "S(1)"}, {"cp": "S(1)", "tp": "S(1)"}
    entries = stack()
    for path, x, output in (("first", (full, part), both), ("second", (both, part), full)):
        entries[path][1].update(entry(entries[path][1]["params"], {"x": x}, {"output": (part | {"tp": P}, output)}))
    entries["norm"] = "Scale", entry(ins={"x": (both, both)}, outs={"output": (both, both)})
    ranks(4).run(compare, emitted(plan(entries, cp=2, tp=2), tmp_path), toys.Stack, sizes={"cp": 2, "tp": 2})


def injected(folder, scaled_module):
    full = seeded(toys.Stack)
    model, report = installed(full, folder)
    full.get_submodule(scaled_module).register_forward_hook(lambda _, args, output: 3 * output)
    assert_same_step(model, full, floats(2, 7, 5))
    assert "forward" not in vars(model.first.up)
    return report.boundaries[0].form


@pytest.mark.parametrize(
    ("rule", "function", "target", "form"),
    [
        ("local_compute_fn", "compute", None, "region"),
        ("inner_wrapper", "scaled", None, "generic"),
        ("inner_wrapper", "scaled", "up", "generic"),
    ],
)
def test_injected_functions(ranks, tmp_path, rule, function, target, form):
    entries = stack() | {"first": ("Block", block(output=(P, "S(1)"), split_bias_params=["down.bias"]))}
    call = {"_target_": f"hand_written_models.{function}", "factor": 3}
    folder = emitted(plan(entries, [{"match": "first", rule: call, "inner_target": target}]), tmp_path)
    assert ranks(2).run(injected, folder, "first.up" if target else "first") == [form] * 2


@pytest.mark.parametrize("kind", ["tuple", "namedtuple", "dict", "defaultdict", "dataclass", "ModelOutput"])
def test_later_outputs_of_a_root_boundary(ranks, tmp_path, kind):
    root = block(outs={"output": (P, "R"), "hidden": ("S(-1)", "R")}, split_bias_params=["down.bias"])
    ranks(2).run(compare, emitted(plan({"": ("Packed", root)}), tmp_path), toys.Packed, kind)


@pytest.mark.parametrize(
    ("result", "names"),
    [(object(), ["output"]), ({"logits": 1, "x": 2}, ["output", "logits"]), ({"a": 1, "extra": 2}, ["a", "optional"])],
)
def test_outputs_that_cannot_be_told_apart_are_loud(result, names):
    with pytest.raises(TypeError):
        Outputs(result, *names)


def variadic(folder):
    full = seeded(toys.Variadic)
    model, _ = installed(full, folder)
    x, factor, shift, hidden = (floats(2, 7, 5, seed=seed) for seed in range(4))
    assert_same_step(model, full, x, factor, scale=0.5, shift=shift, record=toys.Record(torch.ones(1), hidden))


@pytest.mark.parametrize("declared", [["x"], ["x", "0", "shift"]])
def test_args_and_kwargs(ranks, tmp_path, declared):
    root = block() | {side: {name: {"tp": "R"} for name in declared} for side in ("in_src", "in_dst")}
    ranks(2).run(variadic, emitted(plan({"": ("Variadic", root)}), tmp_path))


def given_a_shard_in_args(folder):
    full = seeded(toys.Scale)
    model, _ = installed(full, folder)
    x, factor = floats(7, 5), floats(7, 5, seed=2)
    torch.testing.assert_close(model(x, factor.chunk(2)[model.tp.rank]), full(x, factor))


def test_digits_count_from_the_start_of_args(ranks, tmp_path):
    root = entry(ins={"x": ("R", "R"), "0": ("S(0)", "R")}, outs={"output": ("R", "R")})
    ranks(2).run(given_a_shard_in_args, emitted(plan({"": ("Scale", root)}), tmp_path))


def later_life(folder):
    full = seeded(toys.Stack).requires_grad_(False)
    model, _ = installed(full, folder, debug=True)
    x = floats(2, 7, 5)
    assert_same_step(model, full, x)
    assert_same_step(model.requires_grad_(), full.requires_grad_(), x)
    model, full = copy.deepcopy((model, full))
    assert_same_step(model, full, x)
    assert_same_step(model.double(), full.double(), x.detach().double())
    for each in (model, full):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    torch.testing.assert_close(codegen.full_state_dict(model), full.state_dict(), rtol=1e-5, atol=1e-5)


def test_unfreezing_copying_casting_and_training_after_install(ranks, tmp_path):
    ranks(2).run(later_life, emitted(plan(stack("SS(0,2)")), tmp_path))


def stored_bytes(folder):
    with torch.inference_mode():
        assert installed(seeded(toys.Stack), folder)[0](floats(2, 7, 5)).shape == (2, 7, 5)
    model = seeded(toys.Stack)
    # As after loading one mapped file.
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    model(floats(2, 7, 5)).sum().backward()
    codegen.install(model, folder, mesh_of())
    model(floats(2, 7, 5)).sum().backward()
    assert all(t.untyped_storage().nbytes() == t.nbytes for p in model.parameters() for t in (p, p.grad))
    return model.first.up.weight.nbytes, model.first.down.weight.nbytes


def test_memory_is_released(ranks, tmp_path):
    assert ranks(2).run(stored_bytes, emitted(plan(stack()), tmp_path)) == [(80, 80), (60, 60)]
