"""Estimates from a made-up profile, in which a call takes 10 µs and a microsecond for each 1,000 bytes."""

import json
import math
from collections import Counter

import attrs
import pytest
import torch
from folders import CONFIGS
from torch.nn import functional

import codegen
from codegen.check import trace as tracing
from codegen.check.estimate import call_seconds, closest_run, estimate
from codegen.check.workload import Call, Workload
from codegen.cli import main
from codegen.plan import save
from codegen.plan.errors import PlanError
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.records import FORMAT_VERSION, Compute, Profile, Run, Sample, Setup

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_receive")
LATENCY, RATE = 1e-5, 1e9


def made_up(ranks=2, transport="gloo", dtype="float32", device="cpu", compute=(1e10, 1e11, 1e-6)):
    sizes = (1, 1 << 40)
    samples = tuple(Sample(name, "one", n, n / (LATENCY + n / RATE)) for name in COLLECTIVES for n in sizes)
    setup = Setup(("made up",), 1, device, "gloo" if device == "cpu" else "nccl", ranks)
    return Run(setup, dtype, transport, Compute(*compute[:2], 1, 1, compute[2]), 1e-4, samples)


@pytest.mark.parametrize(
    ("call", "rounds", "measured_bytes"),
    [
        (Call("all_reduce", 2, 10**6, 1), 1, 10**6),
        (Call("all_gather", 8, 10**6, 7), 7, 1.75e6),  # 7/8 travels, where 1/2 did
        (Call("all_reduce", 8, 10**6, 7), 14, 3.5e6),  # a reduce_scatter and an all_gather
        (Call("all_reduce", 8, 100, 7), 7, 1400),  # all of it to everyone
        (Call("all_to_all", 8, 10**6, 1), 1, 2e6),  # a shift round a ring
        (Call("broadcast", 8, 10**6, 7), 3, 3e6),
        (Call("send_receive", 8, 10**6, 1), 1, 10**6),
    ],
)
def test_a_call_is_extrapolated_by_its_rounds_and_bytes(call, rounds, measured_bytes):
    assert call_seconds(made_up(), call) == pytest.approx(rounds * LATENCY + measured_bytes / RATE, rel=1e-3)


def test_an_operator_is_bound_by_its_flops_or_its_bytes():
    workload = Workload(Counter({(10**9, 10**6): 2, (10**6, 10**9): 1, (0, 10**8): 3, (0, 0): 994}))
    found = estimate(workload, made_up())
    assert (found.matmuls, found.other_operators, found.dispatch) == pytest.approx((0.12, 0.03, 0.001))
    assert found.total == pytest.approx(0.151)
    assert estimate(workload, made_up(device="cuda")).dispatch == 0
    assert estimate(workload, made_up(compute=(1e10, 1e11, None))).dispatch is None


def test_the_closest_run_is_used():
    runs = [made_up(2), made_up(8), made_up(2, "shared_memory"), made_up(4, dtype="bfloat16")]
    assert [closest_run(runs, "float32", ranks) for ranks in (2, 64)] == [runs[2], runs[1]]
    with pytest.raises(PlanError, match="bench-bw --dtype float16"):
        closest_run(runs, "float16", 2)
    with pytest.raises(PlanError, match="one rank"):
        call_seconds(made_up(1), Call("all_reduce", 2, 8, 1))


def test_among_equal_runs_this_machines_comes_first_and_then_the_last():
    old, own, new = (
        attrs.evolve(made_up(), setup=attrs.evolve(made_up().setup, hardware=(kind,)))
        for kind in ("old", hardware.processor(), "new")
    )
    assert (closest_run([old, own, new], "float32", 2), closest_run([old, new], "float32", 2)) == (own, new)


def test_a_larger_message_that_measured_faster_still_costs_its_latency():
    samples = tuple(Sample("all_gather", "one", n, n / seconds) for n, seconds in ((1024, 7e-3), (4096, 1e-3)))
    run = attrs.evolve(made_up(8), samples=samples)
    assert call_seconds(run, Call("all_gather", 2, 7168, 1)) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("operator", "shapes", "flops"),
    [
        (torch.mv, [(3, 5), (5,)], 2 * 15),
        (torch.addmm, [(7,), (3, 5), (5, 7)], 2 * 105),
        (torch.Tensor.addmm_, [(3, 7), (3, 5), (5, 7)], 2 * 105),
        (torch.Tensor.baddbmm_, [(2, 3, 7), (2, 3, 5), (2, 5, 7)], 2 * 210),
        (functional.conv_transpose1d, [(1, 4, 10), (4, 6, 3)], 2 * 10 * 72),
        (torch.add, [(3, 5), (3, 5)], 0),
    ],
)
def test_an_operators_flops(operator, shapes, flops):
    workload, operands = Workload(), [torch.empty(shape, device="meta") for shape in shapes]
    with workload.counted():
        operator(*operands)
    assert sum(count * times for (count, _), times in workload.operators.items()) == flops


def test_the_backward_of_a_grouped_convolution_is_twice_its_forward():
    workload, layer = Workload(), torch.nn.Conv1d(8, 8, 3, groups=8, device="meta")
    with workload.counted():
        layer(torch.empty(1, 8, 12, device="meta", requires_grad=True)).sum().backward()
    assert [flops for flops, _ in workload.operators if flops] == [2 * 80 * 3, 4 * 80 * 3]


def test_the_matmuls_of_a_llama_are_counted():
    config = json.loads((CONFIGS / "llama" / "config.json").read_text())
    hidden, layers, heads = (config[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    width = config.get("head_dim") or hidden // heads
    layer = 3 * config["intermediate_size"] + 2 * (heads + config["num_key_value_heads"]) * width
    weights = hidden * (layers * layer + config["vocab_size"]) // 2
    plan, runs = codegen.freeze(CONFIGS / "llama", tp=2), [made_up(compute=(math.ldexp(1, 99), 1.0, None))]
    token = tracing.trace(plan, decode=True, batch=1, tokens=15, runs=runs).estimate
    attention = layers * heads // 2 * width * 16
    assert token.matmuls == pytest.approx(2 * weights + 4 * attention, rel=1e-3)
    step = tracing.trace(plan, batch=1, tokens=16, runs=runs).estimate
    assert 6 * weights + 7 * attention <= step.matmuls / 16 <= 6.01 * weights + 14 * attention
    sums, logits = (LATENCY + 4 * 16 * n / RATE for n in (hidden, config["vocab_size"]))
    assert step.communication == pytest.approx((4 * layers + 2) * sums + logits, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"tp": 2}),
        pytest.param("llama", {"tp": 2, "cp": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3", {"tp": 4, "sequence_parallel": True, "loss_parallel": True}, marks=pytest.mark.slow),
        pytest.param("olmo2", {"tp": 2}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"ep": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_first_rank_alone_does_what_it_does_among_the_others(monkeypatch, name, options):
    plan = codegen.freeze(CONFIGS / name, **options)
    monkeypatch.setattr(tracing, "_LISTED_RANKS", 1)
    for decode in (False, True):
        alone = tracing.trace(plan, decode=decode, batch=1, tokens=16, runs=[made_up()])
        together = tracing.trace(plan, decode=decode, batch=1, tokens=16)
        assert alone.alone and alone.estimate.communication > 0
        assert alone.ops == [op for op in together.ops if op.rank == 0]


def test_the_command(tmp_path, capsys):
    plan, profile = str(tmp_path / "plan.json"), tmp_path / "profile.json"
    save(codegen.freeze(CONFIGS / "llama", tp=2), plan)
    command = ["trace", plan, "--decode", "--profile", str(profile)]
    assert main(command) == 2
    assert "does not exist" in capsys.readouterr().err
    files.update(profile, Profile(FORMAT_VERSION, (made_up(4), attrs.evolve(made_up(), transport="shared_memory"))))
    assert main([*command, "--transport", "nccl"]) == 2
    assert "only gloo, shared_memory" in capsys.readouterr().err
    assert main([*command, "--transport", "gloo"]) == 0
    text = capsys.readouterr().out
    assert "estimated time, not measured" in text and "extrapolated to groups of 2" in text
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    seconds = report["estimate"]["estimated_seconds"]
    assert seconds["total"] == seconds["communication"] + seconds["compute"] > seconds["compute"] > 0
    assert report["estimate"]["measured_on"]["transport"] == "shared_memory"
    assert {op["rank"] for op in report["ops"]} == {0, 1}
