import numpy as np
import pytest

from codegen.check.layouts.job import Layout, Sharding
from codegen.check.layouts.pipeline import can_run, fullest_passes, idle_seconds


def layout(schedule, stages, micro_batches=8):
    return Layout(Sharding(), pp=4, stages=stages, schedule=schedule, micro_batches=micro_batches)


@pytest.mark.parametrize(
    ("schedule", "stages", "micro_batches", "most"),
    [
        ("1f1b", 4, 8, [4, 3, 2, 1]),
        ("gpipe", 4, 40, [40] * 4),
        ("interleaved", 8, 8, [11, 9, 7, 5]),
        ("interleaved", 8, 4096, [11, 9, 7, 5]),
    ],
)
def test_the_micro_batches_that_each_rank_holds(schedule, stages, micro_batches, most):
    passes = fullest_passes(layout(schedule, stages, micro_batches))
    assert [1 + passes.in_flight[passes.stage % 4 == rank].sum(1).max() for rank in range(4)] == most


@pytest.mark.parametrize(("micro_batches", "has_gradients"), [(4, False), (8, True)])
def test_in_one_round_the_last_stage_ends_before_its_ranks_first_has_gradients(micro_batches, has_gradients):
    passes = fullest_passes(layout("interleaved", 8, micro_batches))
    assert passes.has_gradients[passes.stage == 7, 0].any() == has_gradients


@pytest.mark.parametrize(("schedule", "stages", "idle"), [("1f1b", 4, 3), ("gpipe", 4, 3), ("interleaved", 8, 1.5)])
def test_the_bubble_of_equal_stages(schedule, stages, idle):
    assert idle_seconds(layout(schedule, stages), np.ones(4)) == idle


def test_one_micro_batch_gains_nothing_from_interleaving():
    assert idle_seconds(layout("interleaved", 8, 1), np.ones(4)) == 3


def test_one_micro_batch_under_zero_bubble_waits_for_all_but_the_weights_gradients():
    assert idle_seconds(layout("zero_bubble", 4, 1), np.ones(4)) == 2


def test_schedules_that_torch_refuses():
    assert can_run("1f1b", 4, 4, 4)
    assert not can_run("1f1b", 4, 4, 3)
    assert not can_run("interleaved", 4, 8, 9)
