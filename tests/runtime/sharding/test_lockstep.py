"""Ranks that are out of step find out, and an exception on one rank ends the call on all."""

import contextlib
import copy
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from across_ranks import assert_equal_on_ranks
from equality import assert_same_step, emit_on_first_rank, installed, tiny, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from training_jobs import loss_of, pair

import codegen
from codegen.runtime.sharding import lockstep


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def impatient():
    return mock.patch.multiple(lockstep, _STUCK_SECONDS=1.0, PATIENCE_SECONDS=2.0)


def _differences(folder):
    parallel, model = pair(folder)
    twin, ids, odd = copy.deepcopy(parallel), tokens(2, 7), dist.get_rank()
    embedded = torch.ones(2, 7, 64)
    embedded[1, 3, 5] += 0.1 * odd
    for call, message in (
        (lambda: parallel(ids.roll(odd, 1)), "different values of input 0"),
        (lambda: parallel(inputs_embeds=embedded), "different values of inputs_embeds"),
        (lambda: parallel(ids[:, odd:]), "different shapes or options"),
        (lambda: parallel(ids, use_cache=bool(odd)), "use_cache = "),
        (lambda: (twin if odd else parallel)(ids), "a copy of model"),
        (lambda: (parallel.model if odd else parallel)(ids), "at model"),
        (lambda: torch.set_grad_enabled(bool(odd))(lambda: parallel(ids))(), "gradients off"),
        (lambda: parallel.generate(ids, max_new_tokens=2 + odd), "different shapes or options"),
        (lambda: parallel.generate(ids, max_new_tokens=4, logits_processor=[lambda _, s: s.roll(odd, 1)]), "tokens"),
    ):
        with pytest.raises(codegen.RanksDiffer, match=message):
            call()
        torch.set_grad_enabled(True)
    parallel(inputs_embeds=torch.ones(2, 7, 64) + 1e-7 * odd)  # rounding is no difference
    assert_same_step(parallel, model, input_ids=ids, use_cache=False)


def test_different_inputs_calls_and_models_are_refused_and_the_next_call_works(ranks, folder):
    ranks(2).run(_differences, folder)


@contextlib.contextmanager
def failing(module, after=0, backward=False):
    """On the last rank. The hook is on all ranks, as a script's would be."""
    calls = iter(range(after, -1, -1))

    def fail(*_):
        if is_last() and not next(calls, 1):
            raise torch.OutOfMemoryError("simulated")

    def on_gradient(_, args, result):
        result.register_hook(fail)

    kind, text = (torch.OutOfMemoryError, "simulated") if is_last() else (codegen.RankFailed, "OutOfMemoryError: simul")
    with module.register_forward_hook(on_gradient if backward else fail), pytest.raises(kind, match=text):
        yield


def _failures(folder, name, layout, shared_memory):
    model, ids = tiny(name), tokens(2, 12)
    emit_on_first_rank(model, folder, **layout)
    parallel = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", tuple(layout.values()), mesh_dim_names=tuple(layout))
    codegen.install(parallel, folder, mesh, shared_memory=shared_memory)
    early, late = parallel.model.rotary_emb, parallel.model.norm
    with failing(early):
        parallel(ids)
    with failing(parallel):  # after the last collective
        parallel(ids)
    with failing(late, backward=True):
        loss_of(parallel, ids).backward()
    with failing(early, after=2):
        parallel.generate(ids[:1], min_new_tokens=5, max_new_tokens=5)
    assert_same_step(parallel, model, input_ids=ids, use_cache=False)


@pytest.mark.parametrize(
    ("size", "name", "layout", "shared_memory"),
    [(3, "llama", {"tp": 3}, False), (2, "mixtral", {"ep": 2}, True), (4, "llama", {"cp": 2, "tp": 2}, True)],
)
def test_an_exception_on_one_rank_ends_the_call_on_all(ranks, tmp_path, size, name, layout, shared_memory):
    ranks(size).run(_failures, tmp_path / "generated", name, layout, shared_memory)


def _other_path(folder):
    parallel, model = pair(folder)
    hidden = parallel.model(tokens(2, 7), output_hidden_states=True).hidden_states
    with pytest.raises(codegen.RankFailed, match="took another path"):
        (hidden[2] if is_last() else hidden[1]).sum().backward()
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)


def test_a_rank_that_ends_its_backward_pass_early_is_noticed(ranks, folder):
    ranks(2).run(_other_path, folder)


def _alone(folder):
    parallel, model = pair(folder)
    weight, ids = parallel.lm_head.weight, tokens(2, 7)
    with impatient():
        for call, message in (
            (lambda: parallel(ids), "waits for it in torch.distributed.barrier"),
            (weight.norm, "whole"),
        ):
            if dist.get_rank() == 0:
                with pytest.raises(codegen.RanksDiffer, match=message):
                    call()
            dist.barrier()
        if dist.get_rank() == 0:  # the others go on to their next call, and wait there
            with pytest.raises(codegen.RanksDiffer, match=r"lm_head.weight.*codegen.whole.*codegen.local"):
                weight[5]
        assert_same_step(parallel, model, input_ids=ids, use_cache=False)
        time.sleep(2.5 * is_last())  # a slow rank is no error
        assert_same_step(parallel, model, input_ids=ids, use_cache=False)


def test_a_call_on_one_rank_raises_there_and_a_slow_rank_is_waited_for(ranks, folder):
    ranks(2).run(_alone, folder)


def _threads_and_forks(folder):
    parallel, model = pair(folder)
    ids, gate = tokens(2, 7), threading.Barrier(2)

    def answer(_):
        gate.wait()
        return [parallel(ids).logits for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        for answers in pool.map(answer, range(2)):
            torch.testing.assert_close(answers, [model(ids).logits] * 3, rtol=1e-3, atol=1e-4)
    if not (child := os.fork()):
        try:
            parallel(ids)
        except codegen.CodegenError as error:
            os._exit(7 if "forked" in str(error) else 1)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_same_step(parallel, model, input_ids=ids, use_cache=False)


def test_threads_take_turns_and_a_fork_is_refused(ranks, folder):
    ranks(2).run(_threads_and_forks, folder)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.own = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)), random.Random(0)

    def forward(self, x):
        x = x + torch.rand(5) + random.random() + numpy.random.rand() + self.own.random()
        return x + self.mlp(x)


def _random_in_eval(folder):
    torch.manual_seed(0)
    model, x = Noisy().eval(), torch.ones(2, 3, 5)
    parallel = installed(model, folder, example_inputs=x)
    results = []
    for side, seed in ((model, 0), (parallel, dist.get_rank())):
        for seeding in (torch.manual_seed, random.seed, numpy.random.seed, side.own.seed):
            seeding(seed)
        with torch.no_grad():
            results.append(side(x))
    torch.testing.assert_close(*results)
    assert_equal_on_ranks(torch.rand(3))


def test_every_generator_is_shared_in_eval_mode_too(ranks, tmp_path):
    ranks(2).run(_random_in_eval, tmp_path / "generated")
