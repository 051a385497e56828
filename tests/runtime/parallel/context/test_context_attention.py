"""The three exchanges against attention written out in one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from context_parallel import mesh_of
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.harness.comparison import relative_error
from codegen.plan.placement import Zigzag, length
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.install.mesh import open_axis
from codegen.runtime.parallel.context import exchange, tiles
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.tokens import _split_with, zigzag

LENGTH = 17


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 400), st.integers(2, 9))
def test_the_sizes_of_the_shards_tell_the_length(extent, ranks):
    split = zigzag(extent, ranks)
    assert _split_with(split.sizes) == split
    held = sorted(at for own in split.spans for span in own for at in range(*span))
    assert held == sorted([*range(extent)] * (ranks if split.has_copies else 1))
    assert split.has_copies or min(split.sizes) >= 2


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_balanced(ranks):
    shards = Zigzag(1).spans(8191, ranks)
    work = [sum(at + 1 for span in own for at in range(*span)) for own in shards]
    assert max(work) / min(work) < 1.003
    assert max(map(length, shards)) - min(map(length, shards)) <= 1


def written_out(query, key, value, terms):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * terms.scale
    if terms.softcap:
        scores = terms.softcap * (scores / terms.softcap).tanh()
    if terms.mask is not None:
        scores = scores.where(terms.mask, -torch.inf) if terms.mask.dtype == torch.bool else scores + terms.mask
    if terms.causal:
        scores = scores.where(torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -torch.inf)
    if terms.sinks is not None:
        scores = torch.cat([scores, terms.sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    return (torch._safe_softmax(scores, 3)[..., : key.shape[2]] @ value).transpose(1, 2)


def all_terms(heads):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    real = (torch.arange(LENGTH) >= torch.tensor([[0], [9]]))[:, None, None]
    window = ((distance >= 0) & (distance < 4) & real).expand(2, 1, -1, -1)
    return {
        "causal": Terms(0.4, causal=True),
        "bidirectional, padded": Terms(0.4, mask=real),
        "causal, padded": Terms(0.4, causal=True, mask=real),
        "window, rows without keys": Terms(0.4, mask=window),
        "finite mask": Terms(0.4, mask=torch.where(window, 0, torch.finfo(torch.float32).min)),
        "soft cap": Terms(2.0, causal=True, softcap=3.0),
        "sinks": Terms(0.4, mask=window, sinks=torch.randn(heads, requires_grad=True)),
        "fixed bias": Terms(0.4, causal=True, mask=torch.randn(1, heads, 1, LENGTH)),
        "learned bias": Terms(0.4, causal=True, mask=torch.randn(1, heads, LENGTH, LENGTH, requires_grad=True)),
    }


def cp_collectives():
    return Collectives(open_axis(mesh_of(("cp", dist.get_world_size())), "cp", None), "test", torch.nn.Module())


def compare_exchanges():
    torch.manual_seed(0)
    cp = cp_collectives()
    split, routes = zigzag(LENGTH, cp.size), (exchange.all_gather, exchange.ulysses, exchange.ring)
    tile, tiles._TILE = tiles._TILE, 3
    try:
        for heads, groups, width in ((6, 2, 8), (2, 1, 5)):
            for (name, terms), route in itertools.product(all_terms(heads).items(), routes):
                shapes = (heads, LENGTH, 8), (groups, LENGTH, 8), (groups, LENGTH, width)
                full = [torch.randn(2, *shape, requires_grad=True) for shape in shapes]
                leaves = full + [each for each in (terms.mask, terms.sinks) if each is not None and each.requires_grad]
                want = written_out(*full, terms)
                got = route(*(split.along(2).shard(each, cp.rank) for each in full), terms, split, cp)
                case, grad_output = f"{route.__name__}, {name}, {heads} heads", torch.randn_like(want)
                assert relative_error(got, split.along(1).shard(want, cp.rank)) < 1e-5, case
                own = torch.autograd.grad(
                    got, leaves, split.along(1).shard(grad_output, cp.rank), materialize_grads=True
                )
                for share, wanted in zip(own, torch.autograd.grad(want, leaves, grad_output), strict=True):
                    assert relative_error(cp.all_reduce(share), wanted) < 1e-4, case
    finally:
        tiles._TILE = tile


@pytest.mark.parametrize("size", [2, 3])
def test_every_exchange_equals_attention_written_out(ranks, size):
    ranks(size).run(compare_exchanges)


def half_precision_errors():
    torch.manual_seed(0)
    cp = cp_collectives()
    split, terms = zigzag(300, cp.size), Terms(0.4, causal=True)
    full = [torch.randn(1, 2, 300, 8).bfloat16() for _ in range(3)]
    want = split.along(1).shard(written_out(*(each.float() for each in full), terms), cp.rank).bfloat16()
    got = exchange.ring(*(split.along(2).shard(each, cp.rank) for each in full), terms, split, cp)
    return got.dtype, (got != want).float().mean().item()


def test_partial_results_are_rounded_once(ranks):
    for dtype, differing in ranks(3).run(half_precision_errors):
        assert dtype == torch.bfloat16 and differing < 0.005


def test_backward_drops_what_forward_dropped():
    def attend(*tensors):
        torch.manual_seed(0)
        return exchange.alone(*tensors, Terms(0.4, causal=True, dropout=0.5))

    tensors = [torch.randn(1, heads, 5, 3, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert not torch.allclose(attend(*tensors), written_out(*tensors, Terms(0.4, causal=True)))
    assert torch.autograd.gradcheck(attend, tensors)
