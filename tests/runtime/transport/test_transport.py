"""Every transport gives the values that one process computes, bit for bit."""

import functools
import itertools
import warnings
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from codegen.runtime.transport import open_transport
from codegen.runtime.transport.base import dtype_name
from codegen.runtime.transport.process_group import process_group_transport
from codegen.runtime.transport.profile.decisions import BySize, Decisions, Overlap
from codegen.runtime.transport.selection import connect_transport

NARROW = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128, torch.bool, torch.uint8, torch.int8]
DTYPES += [torch.int16, torch.int32, torch.int64, *NARROW, *UNSIGNED]

both_transports = pytest.mark.parametrize("shared_memory", [True, False], ids=["shared_memory", "gloo"])


def opened(shared_memory, group=None):
    transport = open_transport(group or dist.group.WORLD, "cpu", shared_memory=shared_memory)
    assert transport.all_reduce.transport == ("shared_memory" if shared_memory else "gloo"), transport.note
    return transport


def sample(rank, shape, dtype):
    generator = torch.Generator().manual_seed(rank)
    if dtype.is_floating_point or dtype.is_complex:
        upcast = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=upcast, generator=generator, device="cpu").to(dtype)
    return torch.randint(2 if dtype == torch.bool else 120, shape, generator=generator, device="cpu").to(dtype)


def expected_sum(parts):
    dtype = parts[0].dtype
    upcast = torch.float32 if dtype in NARROW else torch.int64 if dtype in UNSIGNED else dtype
    return functools.reduce(torch.add, [part.to(upcast) for part in parts]).to(dtype)


def assert_same(result, expected):
    assert (result.shape, result.dtype, result.device) == (expected.shape, expected.dtype, expected.device)
    assert result.is_contiguous() and not result.requires_grad
    as_bytes = [x.new_empty(x.numel()).copy_(x.reshape(-1)).view(torch.uint8) for x in (result, expected)]
    assert torch.equal(*as_bytes)


def check_collectives(transport, shape, dtype, dim=None, sizes=None, disguise=lambda tensor: tensor):
    rank = transport.rank
    parts = [sample(peer, shape, dtype) for peer in range(transport.all_reduce.group_size)]
    own, total = disguise(parts[rank].clone()), expected_sum(parts)
    results = [(transport.all_reduce.run(own), total)]
    if dim is not None:
        results.append((transport.reduce_scatter.run(own, dim, sizes), total.split(sizes, dim)[rank]))
        shard = disguise(total.split(sizes, dim)[rank].clone())
        results.append((transport.all_gather.run(shard, dim, sizes), total))
    for result, expected in results:  # only now, so that a result which aliases a slot has been overwritten
        assert_same(result, expected)
    assert_same(own.detach().contiguous(), parts[rank])


def transposed(tensor):
    return tensor.mT.contiguous().mT


def check_dtypes_and_shapes(shared_memory):
    transport, size = opened(shared_memory), dist.get_world_size()
    uneven, with_empty = [3, 1, 4, 2][:size], [0, 5, 0, 1][:size]
    with warnings.catch_warnings(action="error"):
        for dtype in DTYPES:
            check_collectives(transport, (3, sum(uneven), 5), dtype, 1, uneven)
            check_collectives(transport, (), dtype)
        check_collectives(transport, (sum(with_empty),), torch.float32, 0, with_empty)
        check_collectives(transport, (7, sum(with_empty)), torch.bfloat16, 1, with_empty, transposed)
        check_collectives(transport, (2 * size, 3), torch.float32, 0, [2] * size, transposed)
        check_collectives(transport, (0, size), torch.float32, 1, [1] * size)
        check_collectives(transport, (2, 0), torch.int64, 1, [0] * size)
        check_collectives(transport, (size,), torch.complex64, 0, [1] * size, lambda x: x.conj().resolve_conj().conj())
        check_collectives(transport, (size,), torch.float32, 0, [1] * size, lambda x: x.repeat_interleave(3)[::3])


def check_large_messages(shared_memory):
    transport, size = opened(shared_memory), dist.get_world_size()
    many_rows, long_rows = [1001, 0, 703, 5][:size], [300_001, 17, 0, 270_000][:size]
    check_collectives(transport, (601, sum(many_rows)), torch.float32, 1, many_rows, transposed)
    check_collectives(transport, (2, sum(long_rows), 2), torch.bfloat16, 1, long_rows)


def check_all_to_all(shared_memory):
    transport, size = opened(shared_memory), dist.get_world_size()

    def check(rows, tail, dtype, disguise=lambda tensor: tensor):
        counts = [[rows(sender, receiver) for receiver in range(size)] for sender in range(size)]
        sent = [sample(peer, (sum(row), *tail), dtype) for peer, row in enumerate(counts)]
        expected = torch.cat([tensor.split(row)[transport.rank] for tensor, row in zip(sent, counts, strict=True)])
        assert_same(transport.all_to_all.run(disguise(sent[transport.rank]), counts), expected)

    for dtype in DTYPES:
        check(lambda s, r: (2 * s + r + 1) % 4, (3,), dtype)
    check(lambda s, r: 0, (3,), torch.float32)
    check(lambda s, r: 2, (0,), torch.float32)
    check(lambda s, r: 5 * (s == 1), (), torch.int64)  # the others send nothing
    check(lambda s, r: 3 * (s == r), (2,), torch.float32, torch.Tensor.requires_grad_)
    check(lambda s, r: 3001 if (s, r) == (1, 0) else s, (101,), torch.float32, transposed)  # several slots


def check_broadcast(shared_memory):
    transport, size = opened(shared_memory), dist.get_world_size()
    cases = [((3, 5), dtype) for dtype in DTYPES] + [((0, 2), torch.float32), ((601, 1001), torch.float32)]
    for turn, (shape, dtype) in enumerate(cases):
        own = transposed(sample(transport.rank, shape, dtype))
        assert_same(transport.broadcast.run(own, turn % size), sample(turn % size, shape, dtype))
        assert_same(own.contiguous(), sample(transport.rank, shape, dtype))


def check_send_receive(shared_memory):
    transport, size = opened(shared_memory), dist.get_world_size()
    rank, run = transport.rank, transport.send_receive.run
    peers = [peer for peer in range(size) if peer != rank]
    for shape, dtype in [*(((3, 5), dtype) for dtype in DTYPES), ((0, 2), torch.int8), ((401, 301), torch.float32)]:
        received = {peer: torch.empty(shape, dtype=dtype) for peer in peers}
        run({peer: transposed(sample(rank * size + peer, shape, dtype)) for peer in peers}, received)
        for peer in peers:
            assert_same(received[peer], sample(peer * size + rank, shape, dtype))
    for step in range(200):  # in order, and without the other ranks
        if rank == 1:
            run({0: torch.tensor(step)}, {})
        elif rank == 0:
            run({}, {1: (arrived := torch.tensor(-1))})
            assert arrived == step
    if size > 2:  # rank 0's receive ends only after its long send, which rank 1 passes on
        long, arrived = sample(0, (200_000,), torch.float32), torch.empty(200_000)
        if rank == 0:
            run({1: long}, {2: arrived})
            assert_same(arrived, long)
        elif rank < 3:
            run({}, {rank - 1: arrived})
            run({(rank + 1) % 3: arrived}, {})


@both_transports
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    "check", [check_dtypes_and_shapes, check_large_messages, check_all_to_all, check_broadcast, check_send_receive]
)
def test_values(ranks, check, size, shared_memory):
    ranks(size).run(check, shared_memory)


def with_each_algorithm(build, dtypes):
    """Transports among which every algorithm runs, and the algorithm of each collective in them."""
    offers = build({}).offers
    for turn in range(max(len(offer.algorithms) for offer in offers.values())):
        chosen = {name: offer.algorithms[turn % len(offer.algorithms)] for name, offer in offers.items()}
        decided = Decisions({name: BySize((algorithm,)) for name, algorithm in chosen.items()}, BySize((Overlap(),)))
        yield build({dtype_name(dtype): decided for dtype in dtypes}), chosen


def check_algorithms(shared_memory):
    build, _ = connect_transport(dist.group.WORLD, "cpu", shared_memory)
    size, floats = dist.get_world_size(), [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    dtypes = DTYPES if size > 2 else floats  # larger groups choose by size even without a profile
    for transport, _ in with_each_algorithm(build, dtypes):
        for dtype, sizes in zip(dtypes, itertools.cycle([[3, 1, 4][:size], [0, 5, 0][:size]])):
            check_collectives(transport, (3, sum(sizes)), dtype, 1, sizes, transposed)
        for shape in ((), (0,), (1 << 18,), (300_001,)):
            with torch.inference_mode(), torch.autocast("cpu"):
                check_collectives(transport, shape, torch.float32)
        check_collectives(transport, (), torch.float32, disguise=torch.Tensor.requires_grad_)

    # The limit lies between the shards' sizes, and ranks that chose by their own would run different algorithms.
    offer, sizes = build({}).offers["all_gather"], [1, 40, 2][:size]
    for order in itertools.permutations(offer.algorithms, 2):
        transport = build({"float32": Decisions({"all_gather": BySize(order, (64,))}, BySize((Overlap(),)))})
        check_collectives(transport, (sum(sizes),), torch.float32, 0, sizes)


@both_transports
@pytest.mark.parametrize("size", [2, 3])
def test_every_algorithm_gives_the_same_bits(ranks, size, shared_memory):
    ranks(size).run(check_algorithms, shared_memory)


def check_modes(shared_memory):
    with torch.inference_mode(), torch.device("meta"):
        transport = opened(shared_memory, dist.new_group())
    for mode in (torch.inference_mode, nullcontext, torch.no_grad, lambda: torch.autocast("cpu"), torch.inference_mode):
        for rows in (2, 150_000):
            with mode(), torch.device("meta"):
                check_collectives(transport, (rows, 5), torch.float16, 1, [4, 1], torch.Tensor.requires_grad_)


@both_transports
def test_modes_in_any_order(ranks, shared_memory):
    ranks(2).run(check_modes, shared_memory)


def check_subgroups(shared_memory):
    for members in ([1, 3], [0, 2, 3], [2]):
        group = dist.new_group(members)
        if dist.get_rank() in members:
            transport, sizes = opened(shared_memory, group), [2, 1, 3][: len(members)]
            assert transport.rank == members.index(dist.get_rank())
            check_collectives(transport, (2, sum(sizes)), torch.bfloat16, 1, sizes)


@both_transports
def test_subgroups_use_their_own_rank_order(ranks, shared_memory):
    ranks(4).run(check_subgroups, shared_memory)


def check_back_to_back():
    transport, size = opened(True), dist.get_world_size()
    for step in range(2000):
        total = transport.all_reduce.run(torch.full((1 + step % 300,), step + transport.rank))
        assert total.unique().tolist() == [size * step + sum(range(size))]


@pytest.mark.parametrize("size", [2, 3])
def test_a_fast_rank_never_overwrites_what_a_slow_one_reads(ranks, size):
    ranks(size).run(check_back_to_back)


def check_bad_arguments(shared_memory):
    transport = opened(shared_memory)
    with pytest.raises(ValueError, match="CPU tensors, but got one on meta"):
        transport.all_reduce.run(torch.ones(2, device="meta"))
    for route in (transport.all_gather, transport.reduce_scatter):
        for dim, sizes in ((0, [2, 2]), (0, [1]), (1, [1, 1])):
            with pytest.raises(ValueError, match="does not fit"):
                route.run(torch.ones(1), dim, sizes)
    for counts in ([[1, 1], [1, 1]], [[1, 0]], [[2, -1], [2, -1]]):
        with pytest.raises(ValueError, match="does not fit"):
            transport.all_to_all.run(torch.ones(1), counts)
    with pytest.raises(ValueError, match="has no rank 2"):
        transport.broadcast.run(torch.ones(1), 2)
    for peer in (transport.rank, -1, 2):
        with pytest.raises(ValueError, match="has no peer"):
            transport.send_receive.run({peer: torch.ones(1)}, {})
    with pytest.raises(ValueError, match="must be contiguous"):
        transport.send_receive.run({}, {1 - transport.rank: torch.ones(2, 2).T})
    with pytest.raises(ValueError, match="CPU tensors, but got one on meta"):
        transport.send_receive.run({1 - transport.rank: torch.ones(2, device="meta")}, {})
    with pytest.raises(ValueError, match="no backend for meta"):
        open_transport(dist.group.WORLD, "meta")
    check_collectives(transport, (3,), torch.float32)


@both_transports
def test_bad_arguments_are_refused_and_do_no_harm(ranks, shared_memory):
    ranks(2).run(check_bad_arguments, shared_memory)


def check_routes(device_type, backend):
    """The device routes run here on CPU tensors over gloo, which tests their padding and slicing."""
    build = functools.partial(process_group_transport, dist.group.WORLD, device_type, backend)
    for transport, chosen in with_each_algorithm(build, [torch.int64, torch.float32]):
        check_named_calls(transport, chosen)


def check_named_calls(transport, chosen):
    size = dist.get_world_size()
    names = ["all_reduce", "all_to_all_single", "all_gather", "all_gather_single", "all_gather_into_tensor"]
    names += ["reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"]
    for sizes in ([2] * size, [3, 0, 1][:size]):
        with warnings.catch_warnings(action="error"):
            check_collectives(transport, (2, sum(sizes), 3), torch.int64, 1, sizes, transposed)
        full, shard = torch.ones(sum(sizes)), torch.ones(sizes[transport.rank])
        for route, args in (
            (transport.all_reduce, [full]),
            (transport.all_gather, [shard, 0, sizes]),
            (transport.reduce_scatter, [full, 0, sizes]),
        ):
            with ExitStack() as patches:
                spies = {
                    name: patches.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
                    for name in names
                    if hasattr(dist, name)
                }
                route.run(*args)
            named = set(chosen[route.collective].replace("padded_", "").split("+")) - {"local_sum", "slice"}
            assert {name for name, spy in spies.items() if spy.called} == named


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("device_type", "backend"), [("cpu", "gloo"), ("cuda", "gloo"), ("cuda", "nccl")])
def test_a_route_runs_the_algorithm_it_names(ranks, size, device_type, backend):
    ranks(size).run(check_routes, device_type, backend)
