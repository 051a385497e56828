"""Debug mode names the first difference, on every rank."""

import hand_written_models as toys
import pytest
import torch
import torch.distributed as dist
from hand_written import assert_same_step, emitted, entry, floats, installed, mesh_of, plan, seeded
from hand_written_models import block, stack

from codegen.plan.errors import RanksDiffer


def differing(folder, fault):
    full, odd = seeded(toys.Stack), dist.get_rank() == 1
    model, _ = installed(full, folder, debug=True)
    x = floats(2, 7, 5)
    assert_same_step(model, full, x)
    with pytest.raises(RanksDiffer) as raised:
        match fault:
            case "content":
                model(x=x + odd)
            case "mode":
                model.train(odd)(x)
            case "boundary":
                model.second(x) if odd else model.first(x)
            case "shape":
                model.first(x[odd:])
            case "backward":
                output = model(x)
                output.sum().backward() if odd else model(x)
    return str(raised.value)


@pytest.mark.parametrize(
    ("fault", "first", "second"),
    [
        ("content", "has input x = torch.float32[2, 7, 5] with content", "has input x"),
        ("mode", "training=False", "training=True"),
        ("boundary", "issues reduce_scatter of torch.float32[2, 7, 5] at first", "at second"),
        ("shape", "[2, 7, 5] at first", "[1, 7, 5] at first"),
        ("backward", "starts a forward", "issues all_reduce"),
    ],
)
def test_the_first_difference_is_named(ranks, tmp_path, fault, first, second):
    (message,) = set(ranks(2).run(differing, emitted(plan(stack()), tmp_path), fault))
    of_first, of_second = message.split(", but rank 1 ")
    assert first in of_first and second in of_second


def one_of_four(folder):
    model, _ = installed(seeded(toys.Block), folder, mesh_of(cp=2, tp=2), debug=True)
    with pytest.raises(RanksDiffer) as raised:
        model(floats(2, 5) + (dist.get_rank() == 3))
    return str(raised.value)


def test_ranks_on_other_lines_of_the_mesh_hear_of_it(ranks, tmp_path):
    (message,) = set(ranks(4).run(one_of_four, emitted(plan({"": ("Block", block())}, cp=2, tp=2), tmp_path)))
    assert message.startswith("on axis cp, rank 0 has input 0")


def given_shards(folder):
    full, x = seeded(toys.Scale), floats(7, 5)
    model, _ = installed(full, folder, debug=True)
    torch.testing.assert_close(model(x.chunk(2)[dist.get_rank()]), full(x))


def test_inputs_that_the_plan_shards_may_differ(ranks, tmp_path):
    root = entry(ins={"x": ("S(0)", "R")}, outs={"output": ("R", "R")})
    ranks(2).run(given_shards, emitted(plan({"": ("Scale", root)}), tmp_path))
