"""The three exchanges against attention written out in one process."""

import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from context_parallel import mesh_of
from cuda_attention_on_cpu import cuda_attention, cudnn_forward, scores_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend

from codegen.harness.comparison import relative_error
from codegen.plan.placement import Zigzag, length
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.install.mesh import open_axis
from codegen.runtime.kernels import attention, bands
from codegen.runtime.parallel.context import exchange, tiles
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.parallel.context.tokens import _split_with, zigzag
from codegen.runtime.transport import Transport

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
    documents = torch.tensor([0] * 6 + [1] + [2] * 10)
    documents = documents[:, None] == documents
    return {
        "causal": Terms(0.4, causal=True),
        "bidirectional, padded": Terms(0.4, mask=real),
        "causal, padded": Terms(0.4, causal=True, mask=real),
        "window, rows without keys": Terms(0.4, mask=window),
        "documents": Terms(0.4, mask=(documents & (distance >= 0))[None, None]),
        "documents, additive": Terms(0.4, mask=torch.where(documents, 0.0, -1e35)[None, None]),
        "window on both sides": Terms(0.4, mask=(distance.abs() < 5)[None, None]),
        "every other key": Terms(0.4, mask=(distance % 2 == 0)[None, None]),
        "finite mask": Terms(0.4, mask=torch.where(window, 0, torch.finfo(torch.float32).min)),
        "soft cap": Terms(2.0, causal=True, softcap=3.0),
        "sinks": Terms(0.4, mask=window, sinks=torch.randn(heads, requires_grad=True)),
        "fixed bias": Terms(0.4, causal=True, mask=torch.randn(1, heads, 1, LENGTH)),
        "learned bias": Terms(0.4, causal=True, mask=torch.randn(1, heads, LENGTH, LENGTH, requires_grad=True)),
    }


def cp_collectives():
    return Collectives(open_axis(mesh_of(("cp", dist.get_world_size())), "cp", None), "test", torch.nn.Module())


def compare_exchanges(dtype=torch.float32, tolerance=1e-5):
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
                got = route(*(split.along(2).shard(each.to(dtype), cp.rank) for each in full), terms, split, cp)
                case, grad_output = f"{route.__name__}, {name}, {heads} heads", torch.randn_like(want)
                assert relative_error(got.float(), split.along(1).shard(want, cp.rank)) < tolerance, case
                own = torch.autograd.grad(
                    got, leaves, split.along(1).shard(grad_output, cp.rank), materialize_grads=True
                )
                for share, wanted in zip(own, torch.autograd.grad(want, leaves, grad_output), strict=True):
                    assert relative_error(cp.all_reduce(share), wanted) < 10 * tolerance, case
    finally:
        tiles._TILE = tile


@pytest.mark.parametrize("size", [2, 3])
def test_every_exchange_equals_attention_written_out(ranks, size):
    ranks(size).run(compare_exchanges)


def on_cuda_kernels(backend, dtype, tolerance):
    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        cuda_attention(getattr(SDPBackend, backend)) as calls,
    ):
        with mock.patch.object(Transport, "overlap", lambda *_: SimpleNamespace(pays=True)):
            compare_exchanges(dtype, tolerance)
        cp, seen = cp_collectives(), {}
        split = zigzag(40, cp.size)
        window = torch.ones(1, 1, 40, 40, dtype=torch.bool).tril().triu(-30)
        for name, terms in {"causal": Terms(0.4, causal=True), "window": Terms(0.4, mask=window)}.items():
            own = [torch.randn(1, heads, split.sizes[cp.rank], 8, dtype=dtype) for heads in (4, 2, 2)]
            calls.clear()
            with mock.patch.object(tiles.Forward, "_plain", None):
                exchange.ring(*own, terms, split, cp)
            seen[name] = dict(calls)
    return seen


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance", "causal", "window"),
    [
        ("CUDNN_ATTENTION", torch.float16, 4e-3, "_scaled_dot_product_cudnn_attention", "_flash_attention_forward"),
        ("FLASH_ATTENTION", torch.float16, 4e-3, *["_flash_attention_forward"] * 2),
        ("EFFICIENT_ATTENTION", torch.float32, 1e-5, *["_scaled_dot_product_efficient_attention"] * 2),
    ],
)
def test_the_exchanges_on_cudas_kernels(ranks, backend, dtype, tolerance, causal, window):
    for seen in ranks(3).run(on_cuda_kernels, backend, dtype, tolerance):
        assert seen["causal"] == {causal: 3}, "one kernel for each rank's block"
        assert list(seen["window"]) == [window]


def test_a_kernel_that_fails_its_example_is_not_used():
    def in_base_two(*args, **kwargs):
        output, normaliser, *rest = cudnn_forward(*args, **kwargs)
        return output, normaliser * 1.4427, *rest

    tensor = torch.randn(1, 2, 9, 8).half()
    with (
        cuda_attention(SDPBackend.CUDNN_ATTENTION, _scaled_dot_product_cudnn_attention=in_base_two),
        pytest.warns(UserWarning, match="does without CudnnAttention.*its results differ"),
    ):
        assert isinstance(attention.kernel_for(tensor, tensor, tensor, False), attention.EfficientAttention)


@pytest.mark.parametrize("kind", [attention.FlashAttention, attention.CudnnAttention, attention.EfficientAttention])
def test_the_calls_fit_torchs_own_meta_kernels(kind):
    query, key = (torch.empty(2, *sizes, 64, dtype=torch.bfloat16, device="meta") for sizes in ((8, 45), (2, 77)))
    output, normaliser = kind().forward(query, key, key, attention.Options(0.1))
    assert (output.shape, normaliser.shape) == (query.shape, query.shape[:3])
    gradients = kind().backward([output, query, key, key, output], normaliser, attention.Options(0.1))
    assert [each.shape for each in gradients] == [query.shape, key.shape, key.shape]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(-1, 2)), min_size=1, max_size=12))
def test_bands_cover_just_the_ranges(moves):
    first, stop = (np.cumsum(moves, 0).T + np.array([[12], [14]])).clip(0, 30)
    covered = torch.zeros(len(moves), 30, dtype=torch.bool)
    for window, rows, columns in bands._bands(first, stop):
        query, key = (torch.ones(1, 1, end - start, 1) for start, end in (rows, columns))
        assert not covered[slice(*rows)].any()
        covered[slice(*rows), slice(*columns)] = scores_of(query, key, 1, None, *window)[0, 0].isfinite()
    assert np.array_equal(covered, (first[:, None] <= np.arange(30)) & (np.arange(30) < stop[:, None]))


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
