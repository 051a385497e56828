"""The built-in schedules, and every reason for which a written-out one is rejected."""

import copy
import math
import random
import re

import pytest

from codegen.plan.convert import unstructure
from codegen.plan.schedules import KINDS, ScheduleError, check, schedule_of


def checked(value, size, hosts=None):
    return check(schedule_of(value, size, hosts), size)


def steps_of(program, op):
    return [step for step in program.schedule.steps if step.op == op]


@pytest.mark.parametrize("kind", KINDS)
def test_rounds_sends_and_writes(kind):
    for size in [*range(1, 18), 33]:
        program, depth = checked(kind, size), math.ceil(math.log2(size))
        assert program.rounds == {"chain": size - 1, "tree": depth, "two_level": depth, "all": min(size - 1, 1)}[kind]
        sends, rooted = steps_of(program, "send"), kind != "all" or size == 1
        assert len(sends) == (size - 1) * (1 if rooted else size)
        assert [step.rank for step in steps_of(program, "write")] == [0 if rooted else None]
        assert len(steps_of(program, "broadcast")) == (rooted and size > 1)
        assert kind != "chain" or all(step.peer == step.rank - 1 for step in sends)


def test_two_level_sends_one_message_from_each_other_host():
    choose = random.Random(0)
    for _ in range(50):
        hosts = [choose.randrange(4) for _ in range(choose.randint(1, 13))]
        program = checked("two_level", len(hosts), hosts)
        assert sum(hosts[step.rank] != hosts[step.peer] for step in steps_of(program, "send")) == len(set(hosts)) - 1
        levels = max(map(hosts.count, hosts)), len(set(hosts))
        assert program.rounds <= sum(math.ceil(math.log2(count)) for count in levels)


def written(kind="chain", size=2):
    return unstructure(schedule_of(kind, size))


@pytest.mark.parametrize("kind", KINDS)
def test_a_built_in_schedule_can_be_written_out(kind):
    assert schedule_of(written(kind, 5), 5) == schedule_of(kind, 5)


# chain at cp=2: 0 load, 1 send, 2 receive, 3 merge, 4 copy_to, 5 write, 6 broadcast
def edited(steps, **spare):
    schedule = written()
    schedule["buffers"]["spare"] = {"shape": ["rows", 1], "dtype": "float32", "space": "persistent"} | spare
    schedule["steps"] = [schedule["steps"][step] if isinstance(step, int) else step for step in steps]
    return schedule


def copying(dst, src, **spare):
    return edited([0, 1, 2, 3, {"op": "copy_to", "dst": dst, "src": src, "rank": 0}, 4, 5, 6], **spare)


def message(op, rank, buffer):
    return {"op": op, "rank": rank, "peer": 1 - rank, "src" if op == "send" else "dst": buffer}


SWAP = [message("send", 0, "running"), 1, 2, message("receive", 1, "inbox")]
REJECTED = {
    "steps[4], copy_to(spare, merged.o) on rank 0: the shapes differ": copying("spare", "merged.o"),
    "steps[4], copy_to(spare, merged) on rank 0: the shapes differ": copying("spare", "merged"),
    "the dtypes differ: spare is bfloat16[rows, 1], and merged.m is": copying("spare", "merged.m", dtype="bfloat16"),
    "steps[4], copy_to(output, merged.o) on rank 0: its destination output is not local": copying("output", "merged.o"),
    "steps[4], copy_to(spare, cache) on rank 0: its source cache is not local": copying("spare", "cache"),
    "steps[1], send(running, to 0) on rank 1: the send is unmatched": edited([0, 1, 5, 6]),
    "steps[1], receive(inbox, from 1) on rank 0: the receive is unmatched": edited([0, 2, 3, 4, 5, 6]),
    "a cycle of waits: steps[1], receive(inbox, from 1) on rank 0; steps[2], receive(inbox, from 0) on rank 1": edited(
        [0, 2, SWAP[3], SWAP[0], 1, 3, 4, 5, 6]
    ),
    "a cycle of waits: steps[1], send": edited([0, SWAP[0], 1, 0, *SWAP[2:], 3, 4, 5, 6]),
    "steps[5], merge(merged, running, inbox) on rank 0: the part of rank 1 is merged twice": edited(
        [0, 1, 2, 3, 4, 3, 4, 5, 6]
    ),
    "steps[4], write(output, running) on rank 0: the part of rank 1 is never merged": edited([0, 1, 2, 3, 5, 6]),
    "running.m holds nothing yet on rank 1": edited([1, 2, 3, 4, 5, 6]),
    "are not those of one result": edited(
        [0, 1, 2, 3, {"op": "copy_to", "dst": "running.m", "src": "merged.m", "rank": 0}, 5, 6]
    ),
    "rank 1 ends without the output": edited([0, 1, 2, 3, 4, 5]),
    "rank 0 ends without the output": edited([]),
    "rank 0 writes the output twice": edited([0, 1, 2, 3, 4, 5, 5, 6]),
    "its root, and no other rank, must write": edited([0, 1, 2, 3, 4, 6]),
    "a broadcast is the last step": edited([0, 1, 2, 3, 4, 6, 5]),
    "ranks 0 and 1 merge in different orders": edited(
        [
            0,
            *SWAP,
            {"op": "merge", "dst": "merged", "src": ["running", "inbox"]},
            {"op": "write", "dst": "output", "src": "merged"},
        ]
    ),
    "the buffer 'runing' is not declared; did you mean 'running'?": copying("runing", "merged"),
    "there is no rank 2 at cp=2": written("chain", 3),
    "a send takes src and peer": edited([{"op": "send", "src": "running", "rank": 1}]),
    "spare is a single buffer": edited([message("send", 0, "spare")]),
    "must be persistent": edited([{"op": "load", "dst": "inbox", "src": "cache"}]),
    "the shape of spare needs two extents": edited([], shape=["rows", []]),
    "$.steps[0].op: expected one of": edited([{"op": "copy"}]),
    "did you mean 'tree'?": "tre",
    "3 is none of": 3,
}


@pytest.mark.parametrize("cause", REJECTED)
def test_rejections_name_the_step_and_the_cause(cause):
    with pytest.raises(ScheduleError, match=re.escape(cause)):
        checked(REJECTED[cause], 2)


def test_a_sound_copy_is_accepted():
    assert checked(copying("spare", "merged.m"), 2).rounds == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_can_be_left_out(kind):
    schedule = written(kind, 5)
    for index in range(len(schedule["steps"])):
        broken = copy.deepcopy(schedule)
        del broken["steps"][index]
        with pytest.raises(ScheduleError):
            checked(broken, 5)
