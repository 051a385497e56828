"""`Split` and `ShardSpec` on random ranges, which may overlap or be empty."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from codegen.plan.placement import merged
from codegen.runtime.sharding import boxes
from codegen.runtime.sharding.spec import ShardSpec
from codegen.runtime.sharding.split import Split


def random_split(choose, dim, extent):
    holders = [choose.choice([(0,), (1,), (0, 1)]) for _ in range(extent)]
    spans = [[(at, at + 1) for at in range(extent) if rank in holders[at]] for rank in range(2)]
    return Split(dim, extent, tuple(map(merged, spans)))


def test_assembling_the_shards_gives_the_full_tensor_and_one_copy_its_gradient():
    choose, full = random.Random(0), torch.arange(63.0).view(7, 9).requires_grad_()
    for _ in range(50):
        split = random_split(choose, 1, 9)
        assembled = split.assemble(torch.cat([split.shard(full, rank) for rank in range(2)], 1))
        assert torch.equal(assembled, full)
        assert torch.equal(torch.autograd.grad(assembled, full, full.detach())[0], full)


@pytest.mark.parametrize("inner_dim", [0, 1])
def test_the_copies_that_count_tile_the_full_tensor(inner_dim):
    choose, full = random.Random(0), torch.arange(63).view(9, 7)
    for _ in range(30):
        outer, written, counted = random_split(choose, 0, 9), torch.zeros_like(full), []
        inners = [random_split(choose, inner_dim, 7 if inner_dim else size) for size in outer.sizes]
        for first, second in itertools.product(range(2), repeat=2):
            local = inners[first].shard(outer.shard(full, first), second)
            splits = (SimpleNamespace(rank=first), outer), (SimpleNamespace(rank=second), inners[first])
            spec = ShardSpec.of(local, splits)
            assert spec.shape == (9, 7) and torch.equal(spec.shard(full), local)
            for box, in_local in spec.parts(without_copies=True):
                boxes.view(written, box).add_(boxes.view(local, in_local))
            counted += spec.without_copies(local).flatten().tolist()
        assert torch.equal(written, full)
        assert sorted(counted) == list(range(63))
