import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_gradients, assert_same_step, installed, tiny, tokens, tp_mesh
from symmetric_memory_on_cpu import one_shot, with_peers

import codegen
from codegen.runtime.install import mesh
from codegen.runtime.parallel.sequence import fused
from codegen.runtime.transport import symmetric_memory

FUSED = ("fused_all_gather_matmul", "fused_matmul_reduce_scatter")


def overlaps(folder):
    model = tiny("llama", num_hidden_layers=2, attention_bias=True, mlp_bias=True, intermediate_size=37)
    with with_peers() as calls, mock.patch.object(fused, "_FEWEST_ROWS", 4):
        parallel = installed(model, folder, sequence_parallel=True)
        for length, count in ((6, 2 * 2 * 2), (7, 0), (2, 0)):
            calls.clear()
            assert_same_step(copy.deepcopy(parallel), model, input_ids=tokens(2, length), use_cache=False)
            assert [calls[name] for name in FUSED] == [count] * 2, "each block's two, forward and backward"

        for side in (model, parallel):
            side.zero_grad()
            side.set_attn_implementation("eager")
            loss = side(tokens(2, 6), labels=tokens(2, 6)).loss
            torch.autograd.grad(loss, side.model.layers[0].input_layernorm.weight, create_graph=True)[
                0
            ].square().sum().backward()
        assert_same_gradients(parallel, model)
        with torch.autocast("cpu", torch.bfloat16):
            losses = [side(tokens(2, 6), labels=tokens(2, 6)).loss for side in (model, parallel)]
        losses[1].backward()
        torch.testing.assert_close(*losses, rtol=0.02, atol=0)
        for side in (model, parallel):
            side.train().gradient_checkpointing_enable()
        assert_same_step(parallel, model, input_ids=tokens(2, 6), use_cache=False)

        def fail(*_):
            raise MemoryError

        silu, error = (fail, MemoryError) if dist.get_rank() else (torch.nn.functional.silu, codegen.RankFailed)
        with mock.patch.object(torch.nn.functional, "silu", silu), pytest.raises(error):
            parallel(tokens(2, 6))
        assert_same_step(parallel, model, input_ids=tokens(2, 6), use_cache=False)


def test_collectives_fused_with_matmuls_equal_one_process(ranks, tmp_path):
    ranks(2).run(overlaps, tmp_path)


def small_sums():
    def opened(**options):
        return mesh.open_axis(tp_mesh(), "tp", options.get("shared_memory")).transport

    with with_peers() as calls:
        run = opened().all_reduce.run
        for values, is_small in (
            (torch.ones(9)[1:], 1),
            (torch.ones(7), 0),
            (torch.ones(1 << 16), 0),
            (torch.ones(8).half(), 0),
        ):
            calls.clear()
            assert torch.equal(run(values), 2 * values) and calls["one_shot_all_reduce_copy"] == is_small
        assert "turned off" in opened(shared_memory=not dist.get_rank()).note
        with mock.patch.object(symmetric_memory, "_uuid", lambda _: "one card"):
            assert "not on different GPUs" in opened().note
    with with_peers(lambda *given: one_shot(*given) + 1e-6 * dist.get_rank()):
        transport = opened()
    assert "results differ" in transport.note and not transport.fused


def test_symmetric_memory_is_used_only_where_it_is_there_and_right(ranks):
    ranks(2).run(small_sums)
