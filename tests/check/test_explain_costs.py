"""The memory by part that `explain` shows, and its traffic under sequence and expert parallelism."""

import attrs
import pytest
from equality import tiny
from plans import MLP, edited, entry, frozen
from rich.console import Console

import codegen
from codegen.check.explain import build_report, print_report, render_page
from codegen.check.layouts.job import Job, Sharding
from codegen.check.layouts.steps import trace_step
from codegen.check.layouts.subject import Subject
from codegen.harness.models import Built
from codegen.plan import load
from codegen.plan.files import layout_digest
from codegen.plan.records import Estimated, Memory


def test_without_an_estimate_the_parts_that_need_a_batch_are_unknown():
    report = build_report(load(frozen()))
    weights = report.parameter_bytes_per_rank
    assert list(report.memory.values()) == [weights, weights, 2 * weights, None, None, None, None]


def test_an_estimate_is_shown_as_text_until_the_plan_changes(capsys):
    estimated = Estimated("<b>[red] job", Memory(1, 2, 3, 4096, 5, 0, 6), layout_digest(load(frozen())))
    report = build_report(plan := attrs.evolve(load(frozen()), estimated=estimated))
    print_report(report, Console(width=200))
    out, page = capsys.readouterr().out, render_page(plan, report, "")
    assert report.memory == attrs.asdict(estimated.memory)
    assert "<b>[red] job" in out
    assert "&lt;b&gt;[red] job" in page
    assert "4.0 KiB" in page
    other = build_report(attrs.evolve(load(edited(frozen(), {"parallel_dims/tp_size": 4})), estimated=estimated))
    assert other.memory["activations"] is None
    assert "has changed" in other.memory_method


def test_a_layer_gathers_tokens_as_wide_as_its_blocks_sum():
    data = edited(frozen(), {"param_plan/model.layers.3": entry("S(1)>S(1)", "S(1)>R")})
    layer = next(each for each in build_report(load(data)).boundaries if each.modules == ["model.layers.3"])
    assert layer.bytes_per_token == 64 * 4 // 2


@pytest.mark.parametrize(
    ("kind", "slots", "sent"),
    [
        # Of 4 experts on 2 ranks, 2 picks miss the other rank once in 6 times.
        ("routed_experts", 2, round((5 / 6 * (2 * 256 + 16) + 256) / 2)),
        ("listed_experts", 2, (2 * 256 + 8 + 2 * 256) // 2),
        ("routed_experts", None, None),
    ],
)
def test_the_exchange_of_experts_by_hand(kind, slots, sent):
    target = {"_target_": kind, "experts": 4, "rows": "x", "index": "i", "weights": "w"}
    changes = {"mesh_dim_names": ["ep", "tp"], "parallel_dims/ep_size": 2}
    data = frozen() | {"injections": [{"match": MLP, "local_compute_fn": target}]}
    data["param_plan"][MLP] = entry()
    data = edited(data, changes | {"source/config": {"num_experts_per_tok": slots, "hidden_size": 64}})
    (group,) = (each for each in build_report(load(data)).boundaries if each.injected)
    assert group.bytes_per_token == (sent and 4 * sent)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [Sharding(2, sequence_parallel=True), Sharding(4, 1, 4, True)], ids=str)
def test_the_traffic_is_that_of_a_traced_forward(sharding):
    model = tiny("mixtral", num_hidden_layers=2, num_local_experts=8).to("meta")
    subject = Subject(Built(model), codegen.freeze)
    step = trace_step(subject, Job(sharding.tp, False, 1, 4096, "float32"), "cpu", sharding, "none", 1)
    ring = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
    traced = sum(
        times * call.bytes * (ring[call.collective] * (1 - 1 / call.ranks) if call.collective in ring else 1)
        for each in step.prompt
        for call, times in each.calls.items()
    )
    report = build_report(subject.plan(sharding))
    head = next(each for each in report.boundaries if each.modules == ["lm_head"])  # which a prompt runs on one token
    assert report.bytes_per_token - head.bytes_per_token == pytest.approx(traced / 4096, rel=0.02)
