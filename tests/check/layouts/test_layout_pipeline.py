import numpy as np
import pytest

from codegen.check.layouts.job import Layout, Sharding
from codegen.check.layouts.pipeline import can_run, idle_seconds, in_flight


def layout(schedule, stages, micro_batches=8):
    return Layout(Sharding(), pp=4, stages=stages, schedule=schedule, micro_batches=micro_batches)


def test_the_micro_batches_that_each_rank_holds():
    assert in_flight(layout("1f1b", 4)).tolist() == [4, 3, 2, 1]
    assert in_flight(layout("gpipe", 4)).tolist() == [8] * 4
    assert in_flight(layout("interleaved", 8)).reshape(2, 4).sum(0).tolist() == [11, 9, 7, 5]


@pytest.mark.parametrize(("schedule", "stages", "idle"), [("1f1b", 4, 3), ("gpipe", 4, 3), ("interleaved", 8, 1.5)])
def test_the_bubble_of_equal_stages(schedule, stages, idle):
    assert idle_seconds(layout(schedule, stages), np.ones(4)) == idle


def test_one_micro_batch_gains_nothing_from_interleaving():
    assert idle_seconds(layout("interleaved", 8, 1), np.ones(4)) == 3


def test_schedules_that_torch_refuses():
    assert can_run("1f1b", 4, 4, 4)
    assert not can_run("1f1b", 4, 4, 3)
    assert not can_run("interleaved", 4, 8, 9)
