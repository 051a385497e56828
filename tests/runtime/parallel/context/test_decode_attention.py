"""The sharded cache and its attention on real ranks, beside transformers' cache and plain attention."""

import copy
import functools
import os
import pickle
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

import codegen
from codegen.plan import Plan
from codegen.plan.convert import unstructure
from codegen.plan.errors import ReplayError, ShardedCacheError
from codegen.plan.records import ParallelDims
from codegen.plan.schedules import KINDS, schedule_of
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.install.mesh import open_axis
from codegen.runtime.parallel.context.decode import tiles, view
from codegen.runtime.parallel.context.decode.executor import workspace_of
from codegen.runtime.parallel.context.decode.replay import replay
from codegen.runtime.parallel.context.decode.view import CacheView
from codegen.runtime.parallel.context.tiles import Terms
from codegen.runtime.sharding.installation import Installation


@functools.cache
def mesh(backwards):
    members = list(range(dist.get_world_size()))
    return DeviceMesh("cpu", members[::-1] if backwards else members, mesh_dim_names=("cp",))


def opened(shared_memory=True, backwards=False):
    """A module that can be recorded, and its collectives."""
    torch.manual_seed(0)
    module = nn.Module()
    cp = Collectives(open_axis(mesh(backwards), "cp", shared_memory), "attention", module)
    Installation(Plan((), ParallelDims(), {}), {}, {"cp": cp.axis}).add_model(module)
    return module, cp


def plain_attention(query, key, value, visible=None, softcap=None, sinks=None, bias=None):
    key, value = (each.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.double() @ key.mT / query.shape[3] ** 0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if bias is None else scores + bias
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    return (scores.softmax(3).nan_to_num()[..., : key.shape[2]] @ value).transpose(1, 2)


def states(batch, count, dtype=torch.float32, heads=6, groups=2, width=3):
    return [torch.randn(batch, n, count, last).to(dtype) for n, last in ((heads, 5), (groups, 5), (groups, width))]


def prefill(cache, cp, key, value):
    """Each rank holds an early and a late run of the tokens."""
    edges = [key.shape[2] * part // (2 * cp.size) for part in range(2 * cp.size + 1)]
    held = [[range(*edges[at : at + 2]) for at in (rank, 2 * cp.size - 1 - rank)] for rank in range(cp.size)]
    own = [position for span in held[cp.rank] for position in span]
    CacheView(cache, cp, held).update(key[:, :, own], value[:, :, own], 0)


def step(cache, cp, kind, query, key, value, mask=None, **options):
    seen = CacheView(cache, cp)
    return seen.attend(query, *seen.update(key, value, 0), Terms(query.shape[3] ** -0.5, True, mask, **options), kind)


def check_random_histories(shared_memory, backwards):
    (_, cp), choose = opened(shared_memory, backwards), random.Random(0)
    for trial in range(32):
        window, dtype = choose.choice([None, None, 2, 7]), choose.choice([torch.float32, torch.bfloat16, torch.float64])
        full = Cache(layers=[DynamicSlidingWindowLayer(window) if window else DynamicLayer()])
        if records := trial % 3 == 0:
            full.activate_past_recording()
        ours, batch, width = copy.deepcopy(full), 2, choose.choice([3, 5, 5])
        if count := choose.choice([0, 1, 5, 150]):
            _, key, value = states(batch, count, dtype, width=width)
            full.update(key, value, 0)
            choose.choice([lambda *new: prefill(ours, cp, *new), lambda *new: ours.update(*new, 0)])(key, value)  # noqa: B023
        options = {"softcap": choose.choice([None, 1.5]), "sinks": choose.choice([None, torch.randn(6)])}
        for _ in range(6):
            count, past = choose.choice([1, 1, 1, 4]), full.get_seq_length()
            assert (ours.get_seq_length(), ours.get_mask_sizes(count, 0)) == (past, full.get_mask_sizes(count, 0))
            query, *new = states(batch, count, dtype, width=width)
            key, value = full.update(*new, 0)
            distance = torch.arange(count)[:, None] - torch.arange(count - key.shape[2], count)
            padding = torch.rand(batch, past + count) < 0.7
            implied = (distance >= 0) & (distance < (window or 999))
            visible = implied & padding[:, None, None, -key.shape[2] :]
            additive = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, -torch.inf)
            learned = torch.randn(1, 6, *distance.shape)
            masks = [(implied[None, None] if window else None, None), (visible, None), (additive + learned, learned)]
            mask, bias = masks[at := choose.choice([0, 0, 1, 2])]
            with choose.choice([torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])():
                got = step(ours, cp, KINDS[trial % 4], query, *new, mask, **options)
            want = plain_attention(query, key, value, visible if at else implied, bias=bias, **options)
            tolerance = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float64: 1e-12}[dtype]  # one rounding
            assert got.dtype == dtype and got.is_contiguous()
            torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=min(tolerance, 1e-5))
            assert all(torch.equal(got, theirs) for theirs in cp.all_gather(got[None], 0))

            action = choose.choice(["none", "none", "beams", "repeat", "crop", "pickle", "reset"])
            order, cropped = torch.randint(batch, (batch,)), choose.randint(0, count)
            for cache in (full, ours):
                if action == "beams":
                    cache.reorder_cache(order)
                elif action == "repeat":
                    cache.batch_repeat_interleave(2)
                    cache.batch_select_indices(torch.tensor([0, 1, 3]))
                elif action == "crop" and (records or not window):
                    cache.crop(-cropped)
            batch = len(full.layers[0].keys)
            kept, end = full.layers[0].keys, full.get_seq_length()
            own = [at for at, p in enumerate(range(end - kept.shape[2], end)) if p % cp.size == cp.rank]
            assert torch.equal(ours.layers[0].keys, kept[:, :, own])
            if action == "pickle":
                ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
            elif action == "reset":
                full.reset(), ours.reset()


def with_small_tiles(check, *args):
    with mock.patch.multiple(tiles, _SCORES=1, _SHORTEST=16), mock.patch.object(view, "_ROWS", 40):
        check(*args)


@pytest.mark.parametrize(
    ("size", "shared_memory", "backwards"), [(1, True, False), (2, False, False), (3, True, True), (4, True, False)]
)
def test_any_history_equals_one_process(ranks, size, shared_memory, backwards):
    ranks(size).run(with_small_tiles, check_random_histories, shared_memory, backwards)


def logged_step(kind, count, heads=8):
    module, cp = opened()
    cache = Cache(layer_class_to_replicate=DynamicLayer)
    _, key, value = states(1, count, heads=heads, groups=1)
    prefill(cache, cp, key, value)
    query, *new = states(1, 1, heads=heads, groups=1)
    with codegen.record(module) as log, mock.patch.multiple(tiles, _SCORES=1, _SHORTEST=4):
        got = step(cache, cp, kind, query, *new)
    want = plain_attention(query, torch.cat([key, new[0]], 2), torch.cat([value, new[1]], 2))
    torch.testing.assert_close(got, want.float())
    return log, got.view(heads, -1)


def named(results, name):
    return [op for log, _ in results for op in log if op.name == name]


def assert_replays(results):
    replayed = replay(op for log, _ in results for op in log)
    assert [op for op, _ in replayed] == named(results, "write")
    assert all(torch.equal(output, results[0][1]) and torch.equal(output, *op.values) for op, output in replayed)


@pytest.mark.parametrize("size", [1, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_the_log_shows_the_schedule_and_replays(ranks, size):
    depth = {1: 0, 3: 2, 8: 3}[size]
    for kind, rounds in {"chain": size - 1, "tree": depth, "two_level": depth, "all": min(size - 1, 1)}.items():
        for count in (1, 70):  # ranks without keys, and several tiles
            results, writers = ranks(size).run(logged_step, kind, count), size if kind == "all" else 1
            sends = named(results, "send")
            assert len(sends) == writers * (size - 1) and sum(op.payloads for op in sends) == 3 * len(sends)
            assert {op.round for op in sends} == set(range(rounds))
            assert [op.rank for op in named(results, "write")] == list(range(writers))
            assert [op.round for op in named(results, "broadcast")] == [rounds] * size * (writers < size)
            copies = {(op.kind, op.source[:8], op.destination, op.bytes) for op in named(results, "copy")}
            sizes = {"m": 8 * 4, "l": 8 * 4, "o": 8 * 3 * 4}
            assert copies == {("math", "scratch:", f"persistent:running.{x}", n) for x, n in sizes.items()}
            assert_replays(results)


def test_a_replay_follows_the_log(ranks):
    results = ranks(3).run(logged_step, "tree", 9)
    log = [op for own, _ in results for op in own]
    last_copy = max(at for at, op in enumerate(results[0][0]) if op.name == "copy")
    assert not torch.allclose(replay(log[:last_copy] + log[last_copy + 1 :])[0][1], results[0][1])
    with pytest.raises(ReplayError, match="rank 0 waits for a send that the log of rank 1 lacks"):
        replay(results[0][0])


def on_two_hosts():
    with mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank() % 2)):
        return logged_step("two_level", 9)


def test_two_level_finds_the_hosts(ranks):
    sends = named(ranks(4).run(on_two_hosts), "send")
    assert {(op.round, op.rank, op.peer) for op in sends} == {(0, 2, 0), (0, 3, 1), (1, 1, 0)}


def test_a_written_out_schedule_runs(ranks):
    buffers = unstructure(schedule_of("chain", 3))["buffers"]
    buffers["spare"] = buffers["merged.o"]
    steps = [{"op": "load", "dst": "running", "src": "cache"}]
    for sender in (0, 1):
        steps.append({"op": "send", "rank": sender, "peer": 2, "src": "running"})
        steps.append({"op": "receive", "rank": 2, "peer": sender, "dst": "inbox"})
        steps.append({"op": "merge", "rank": 2, "dst": "running", "src": ["inbox", "running"]})
    for dst, src in [
        ("spare", "running.o"),
        ("merged.o", "spare"),
        ("merged.m", "running.m"),
        ("merged.l", "running.l"),
    ]:
        steps.append({"op": "copy_to", "dst": dst, "src": src})
    steps += [
        {"op": "write", "rank": 2, "dst": "output", "src": "merged"},
        {"op": "broadcast", "dst": "output", "peer": 2},
    ]
    results = ranks(3).run(logged_step, {"buffers": buffers, "steps": steps}, 9)
    assert [op.rank for op in named(results, "write")] == [2]
    assert_replays(results)


def check_memory():
    _, cp = opened()
    cache = Cache(layer_class_to_replicate=DynamicLayer)
    prefill(cache, cp, *states(1, 200)[1:])
    layer, addresses = cache.layers[0], set()
    for length in range(201, 300):
        step(cache, cp, "tree", *states(1, 1))
        assert layer.keys.shape[2] == len(range(cp.rank, length, 2))
        assert layer.keys.untyped_storage().nbytes() <= 0.55 * length * 2 * 5 * 4
        addresses.add(layer.keys.data_ptr())
    arenas = workspace_of(cp.axis).arenas
    assert (set(arenas.memory), arenas.allocations) == ({"scratch", "persistent"}, 2)
    assert len(addresses) < 12

    twin, before = copy.copy(layer), layer.keys.clone()
    new = [states(1, 2)[1:] for _ in range(2)]
    layer.append(*new[0]), twin.append(*new[1])
    assert torch.equal(layer.keys, torch.cat([before, new[0][0][:, :, 1 - cp.rank, None]], 2))


def test_arenas_are_allocated_once_and_the_cache_grows_in_place(ranks):
    ranks(2).run(check_memory)


def check_borrowed_keys():
    _, cp = opened()
    cache, (query, key, value) = Cache(layers=[DynamicSlidingWindowLayer(2)]), states(1, 6)
    for at in range(6):  # some rank sees no key at every step
        own = CacheView(cache, cp).update(key[:, :, at, None], value[:, :, at, None], 0)
        got = CacheView(cache, cp).attend(query[:, :, at, None], *own, Terms(query.shape[3] ** -0.5, True))
        seen = slice(max(at - 1, 0), at + 1)
        torch.testing.assert_close(
            got, plain_attention(query[:, :, at, None], key[:, :, seen], value[:, :, seen]).float()
        )


def test_a_layer_may_borrow_the_keys_of_another(ranks):
    ranks(3).run(check_borrowed_keys)


def check_other_uses():
    _, cp = opened()
    static, (query, key, value) = Cache(layers=[StaticLayer(12)]), states(1, 8)
    with pytest.warns(UserWarning, match="a StaticLayer cannot be sharded"):
        prefill(static, cp, key[:, :, :7], value[:, :, :7])
        last = [each[:, :, 7:] for each in (query, key, value)]
        got = step(static, cp, "all", *last, torch.arange(12).view(1, 1, 1, 12) < 8)
    torch.testing.assert_close(got, plain_attention(last[0], key, value).float())

    cache = Cache(layers=[DynamicSlidingWindowLayer(4)])
    output = step(cache, cp, "all", query, key.requires_grad_(), value)
    with pytest.raises(ShardedCacheError, match="no gradient flows through a sharded cache"):
        output.sum().backward()
    with pytest.raises(ShardedCacheError, match="holds 1/2 of the tokens"):
        cache.update(key, value, 0)
    with pytest.raises(ShardedCacheError, match="already holds 8 tokens"):
        prefill(cache, cp, key, value)
    with pytest.raises(RuntimeError, match="does not track past states"):
        cache.crop(-1)
    assert cache.get_seq_length() == 8 and cache.layers[0].keys.shape[2] == 1 + cp.rank


def test_other_uses_are_right_or_refused(ranks):
    ranks(2).run(check_other_uses)
