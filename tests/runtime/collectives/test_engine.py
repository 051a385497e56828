"""Every transition, through generated code, against shards that are made here without the runtime's help."""

import itertools
import random

import hand_written_models as toys
import pytest
import torch
import torch.distributed as dist
from hand_written import P, emitted, entry, floats, installed, mesh_of, plan
from torch import nn

INTERLEAVED = {2: "C(1,1:2|0:1)", 3: "C(1,0:1+4:5|3:4|1:3)"}
HELD = {2: [[1], [0]], 3: [[0, 4], [3], [1, 2]]}


def shard(full, layout, mesh, partial):
    """With `partial` off, P(sum) gives the full tensor, which is where its gradient lies."""
    for axis, placement in layout.items():
        size, rank = mesh[axis].size(), mesh[axis].mesh.tolist().index(dist.get_rank())

        def chunk(tensor, dim, size=size, rank=rank):
            return [*tensor.chunk(size, dim), *[tensor.narrow(dim, 0, 0)] * size][rank]

        if placement == P and partial:
            full = full * (rank + 1) / sum(range(size + 1))
        elif placement.startswith("SS"):
            full = torch.cat([chunk(half, 1) for half in full.chunk(2, 1)], 1)
        elif placement.startswith("S"):
            full = chunk(full, int(placement[2:-1]))
        elif placement.startswith("C"):
            period = sum(map(len, HELD[size]))
            full = full[:, [at for at in range(full.shape[1]) if at % period in HELD[size][rank]]]
    return full


def total(local, layout, mesh):
    local = local.detach().clone()
    for axis in (axis for axis, placement in layout.items() if placement == P):
        dist.all_reduce(local, group=mesh.get_group(axis))
    return local


def move_all(folder, pairs, shape, order, sizes):
    mesh = mesh_of(order, **sizes)
    model, _ = installed(nn.ModuleList(toys.Pass() for _ in pairs), folder, mesh)
    full, weight = floats(*shape).detach(), floats(*shape, seed=2).detach()
    for module, (src, dst) in zip(model, pairs, strict=True):
        x = shard(full, src, mesh, True).clone().requires_grad_()
        before, output = x.detach().clone(), module(x)
        (output * shard(weight, dst, mesh, False)).sum().backward()
        got = total(output, dst, mesh), x.grad, x.detach()
        wanted = shard(full, dst, mesh, False), shard(weight, src, mesh, False), before
        torch.testing.assert_close(got, wanted, msg=lambda text, pair=(src, dst): f"{pair}: {text}")


def run(ranks, folder, pairs, shape, orders, **sizes):
    entries = {
        str(at): ("Pass", entry(ins={"x": pair}, outs={"output": [pair[1]] * 2})) for at, pair in enumerate(pairs)
    }
    generated = emitted(plan(entries, **sizes), folder)
    for order in orders:
        ranks(len(order)).run(move_all, generated, pairs, shape, order, sizes)


@pytest.mark.parametrize(("axis", "orders"), [("tp", [(0, 1)]), ("cp", [(0, 1)]), ("tp", [(0, 1, 2), (1, 2, 0)])])
def test_every_transition_on_one_axis(ranks, tmp_path, axis, orders):
    size = len(orders[0])
    layouts = [{axis: p} for p in ("R", P, "S(0)", "S(1)", "S(-1)", "SS(1,2)", INTERLEAVED[size])]
    run(ranks, tmp_path, list(itertools.permutations(layouts, 2)), (size - 1, 10), orders, **{axis: size})


def test_transitions_on_two_axes(ranks, tmp_path):
    placements = ("R", P, "S(0)", "S(1)", "S(-2)", "SS(1,2)", INTERLEAVED[2])
    layouts = [{"cp": cp, "tp": tp} for cp, tp in itertools.product(placements, repeat=2)]
    pairs = random.Random(0).sample(list(itertools.permutations(layouts, 2)), 60)
    for src, dst in itertools.permutations(("R", P, "S(0)"), 2):
        pairs += [({"cp": "S(0)", "tp": src}, {"cp": "S(0)", "tp": dst})]
        pairs += [({"cp": src, "tp": "S(0)"}, {"cp": dst, "tp": "S(0)"})]
    run(ranks, tmp_path, pairs, (3, 12), [(0, 1, 2, 3), (3, 1, 0, 2)], cp=2, tp=2)


def second_order(folder):
    full = toys.Scale()
    full.weight.data = floats(5).detach()
    results = []
    for model in (installed(full, folder, mesh_of(cp=2))[0], full):
        x = floats(3, 5)
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), [x, model.weight]))
    torch.testing.assert_close(*results)


def test_gradients_of_gradients(ranks, tmp_path):
    island = entry(ins={"x": ({}, {"cp": "S(0)"})}, outs={"output": ({"cp": "S(0)"}, {})})
    ranks(2).run(second_order, emitted(plan({"": ("Scale", island)}, cp=2), tmp_path))
