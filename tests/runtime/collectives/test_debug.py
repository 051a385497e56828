"""Debug mode names the first difference, on every rank."""

import hand_written_models as toys
import pytest
import torch
import torch.distributed as dist
from hand_written import assert_same_step, emitted, entry, floats, installed, mesh_of, plan, seeded
from hand_written_models import block, stack

from codegen.plan.errors import RanksDiffer


def differing(folder):
    full, x = seeded(toys.Stack), floats(2, 7, 5)
    model, _ = installed(full, folder, debug=True)
    shortened = model.register_forward_pre_hook(lambda _, args: args[0][dist.get_rank() :])
    with shortened, pytest.raises(RanksDiffer) as raised:
        model(x)
    assert_same_step(model, full, x)
    return str(raised.value)


def test_the_first_collective_that_differs_is_named(ranks, tmp_path):
    (message,) = set(ranks(2).run(differing, emitted(plan(stack()), tmp_path)))
    of_first, of_second = message.split(", but rank 1 ")
    assert "issues reduce_scatter of torch.float32[2, 7, 5] at first" in of_first and "[1, 7, 5] at first" in of_second


def one_of_four(folder):
    model, _ = installed(seeded(toys.Block), folder, mesh_of(cp=2, tp=2), debug=True)
    with pytest.raises(RanksDiffer) as raised:
        model(floats(2, 5) + (dist.get_rank() == 3))
    return str(raised.value)


def test_ranks_on_other_lines_of_the_mesh_hear_of_it(ranks, tmp_path):
    (message,) = set(ranks(4).run(one_of_four, emitted(plan({"": ("Block", block())}, cp=2, tp=2), tmp_path)))
    assert "different values of input 0" in message


def given_shards(folder):
    full, x = seeded(toys.Scale), floats(7, 5)
    model, _ = installed(full, folder, debug=True)
    torch.testing.assert_close(model(x.chunk(2)[dist.get_rank()]), full(x))


def test_inputs_that_the_plan_shards_may_differ(ranks, tmp_path):
    root = entry(ins={"x": ("S(0)", "R")}, outs={"output": ("R", "R")})
    ranks(2).run(given_shards, emitted(plan({"": ("Scale", root)}), tmp_path))
