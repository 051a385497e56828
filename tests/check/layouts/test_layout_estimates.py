import attrs
import pytest
import torch
from layouts import DEPTH, WEIGHTS, WIDTH, blocks, estimator, subject
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode

import codegen
from benchmarks.layouts_cases import gated_blocks
from codegen.check.layouts.job import Layout, Sharding
from codegen.check.layouts.machine import published
from codegen.check.layouts.steps import trace_step
from codegen.check.layouts.subject import Subject
from codegen.harness.models import Built

WHOLE = Layout(Sharding(), micro_batch=4)


def test_a_shallow_copy_gives_the_peak_and_the_flops_of_the_real_model():
    assert len(subject().shallow) == 3 < DEPTH
    model, inputs, tracker = blocks()[0], torch.ones(4, 512, WIDTH), MemTracker()
    tracker.track_external(model)
    with tracker:
        model(inputs).square().mean().backward()
    real = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    job = estimator(1, optimizer="sgd")
    assert job.estimate(WHOLE).memory.total == pytest.approx(real, rel=0.05)

    with FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    step = trace_step(subject(), job.job, "cuda", Sharding(), "none", 4)
    passes = [each for _, at in step.order for each in (step.segments[at].forward, step.segments[at].backward)]
    assert sum(op.flops * times for each in passes for op, times in each.operators.items()) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("job", "layout", "weights", "optimizer"),
    [
        ({}, {"dp": 2}, 4, 8),
        ({}, {"dp": 2, "fsdp": True}, 2, 4),
        ({}, {"sharding": Sharding(tp=2)}, 2, 4),
        ({}, {"pp": 2, "stages": 2, "schedule": "gpipe"}, 2, 4),
        ({"dtype": "bfloat16"}, {"dp": 2}, 2, 4),
        ({"dtype": "bfloat16", "master_weights": True, "optimizer": "adamw-8bit"}, {"dp": 2}, 4, 2),
    ],
    ids=str,
)
def test_the_bytes_of_each_weight(job, layout, weights, optimizer):
    memory = estimator(**job).estimate(attrs.evolve(WHOLE, **layout)).memory
    assert (memory.weights, memory.optimizer) == (weights * WEIGHTS, optimizer * WEIGHTS)


def test_lora_trains_only_its_adapters_over_quantized_weights():
    adapters, memory = DEPTH * 2 * 5 * WIDTH * 4, estimator(1, lora=4, bits=8).estimate(WHOLE).memory
    assert memory.optimizer == 8 * adapters
    assert memory.weights == WEIGHTS + 4 * WEIGHTS // 128 + 4 * adapters


def test_checkpointing_trades_time_for_memory():
    job = estimator(1)
    plain, saving = (job.estimate(attrs.evolve(WHOLE, checkpointing=kind)) for kind in ("none", "full"))
    assert saving.memory.total < plain.memory.total
    assert saving.seconds["compute"] > plain.seconds["compute"]


@pytest.mark.slow
def test_a_cpu_rank_keeps_its_buffers_for_logits_through_the_update():
    with torch.device("meta"):
        model, example = gated_blocks()
    job, sharding = estimator(tokens=128).job, Sharding(tp=2)
    for device, kept in (("cpu", 4 * 128 * 4500 * 4), ("cuda", 0)):
        head = trace_step(
            Subject(Built(model, example_inputs=example), codegen.freeze), job, device, sharding, "none", 4
        )
        assert head.segments[-1].forward.recycled == head.segments[-1].backward.recycled == kept


def test_an_axis_between_hosts_is_slower():
    layout = attrs.evolve(WHOLE, sharding=Sharding(tp=2))
    near, far = (estimator(machine=published("h100", {"ranks_per_host": n})).estimate(layout) for n in (2, 1))
    assert far.seconds["tp"] > 2 * near.seconds["tp"] > 0
    assert far.seconds["compute"] == near.seconds["compute"]
