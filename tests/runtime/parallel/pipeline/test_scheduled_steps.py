"""`codegen.pipeline` against one step of one process on the whole batch."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_gradients, full_gradients, tiny
from pipelines import AWKWARD, SCHEDULES, assert_same_scheduled_step, labelled, staged, warnings_logged

import codegen
from codegen.harness.ranks import environment


def _schedules(folder, stages):
    model = tiny("llama", **AWKWARD).train()
    parallel = staged(model, folder, stages=stages)
    for schedule in SCHEDULES:
        step = codegen.pipeline(parallel, microbatches=4, schedule=schedule)
        assert_same_scheduled_step(step, parallel, model, labelled(8, 7, padded=True))
        assert_same_scheduled_step(step, parallel, model, labelled(7, 5), keep_gradients=True)  # it does not divide
    with codegen.record(parallel) as log:
        step(**labelled(7, 5))
    assert sum(op.name == "send" and op.boundary.startswith("stage") for op in log) == 4 * (stages - 1)
    assert_same_scheduled_step(step, parallel, model, labelled(3, 6))
    parallel.gradient_checkpointing_enable({"use_reentrant": stages == 4})
    assert_same_scheduled_step(step, parallel, model, labelled(8, 9))


@pytest.mark.parametrize("stages", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_each_schedule_equals_one_step(ranks, tmp_path, stages):
    ranks(2).run(_schedules, tmp_path, stages)


def _dropout(folder):
    model = tiny("opt", dropout=0.0).train()
    parallel, batch, losses, gradients = staged(model, folder), labelled(6, 7), [], []
    step = codegen.pipeline(parallel, 3)
    step(**batch)
    for layer in parallel.model.decoder.layers:
        layer.dropout = 0.3
    for seed, checkpointed in ((1, False), (None, False), (1, True)):
        seed and torch.manual_seed(seed)
        checkpointed and parallel.gradient_checkpointing_enable()
        parallel.zero_grad()
        with warnings_logged() as said:
            losses.append(float(step(**batch)))
        gradients.append({name: each for name, each in full_gradients(parallel).items() if each is not None})
        assert not said, said
    assert losses[0] == losses[2] != losses[1]
    torch.testing.assert_close(gradients[0], gradients[2])
    return losses, float(torch.rand(()))


def test_dropout_is_new_in_each_step_and_the_same_when_recomputed(ranks, tmp_path):
    first, second = ranks(2).run(_dropout, tmp_path)
    assert first == second


def _first_step(folder):
    parallel, kept = staged(tiny("llama"), folder), []

    def loss(model, input_ids, **_):
        doubled = model(input_ids, use_cache=False).logits * 2
        earlier, capped = weakref.ref(doubled), doubled.tanh()
        del doubled
        kept.append(earlier() is not None and earlier().value is not None)
        return capped.mean()

    codegen.pipeline(parallel, 2, loss=loss)(**labelled(4, 5))
    assert kept
    assert not any(kept)


def test_planning_keeps_no_result_that_the_loss_has_let_go(ranks, tmp_path):
    ranks(2).run(_first_step, tmp_path)


def _errors(folder, **layout):
    model = tiny("llama", **AWKWARD)
    parallel, batch = staged(model, folder, **layout), labelled(6, 7)
    step = codegen.pipeline(parallel, 3)
    assert_same_scheduled_step(step, parallel, model, batch)
    for name in batch:
        bad = batch | {name: batch[name].clone()}
        bad[name][3, 2] = 999
        with pytest.raises((IndexError, codegen.RankFailed), match=r"out of (range|bounds)"):
            step(**bad)
        assert_same_scheduled_step(step, parallel, model, batch)

    def fail(gradient):
        if dist.get_rank() == dist.get_world_size() - 1:
            raise ValueError("in backward")

    handle = parallel.model.norm.weight.register_hook(fail)
    with pytest.raises((ValueError, codegen.RankFailed), match="in backward"):
        step(**batch)
    handle.remove()
    assert_same_scheduled_step(step, parallel, model, batch)
    assert_same_gradients(parallel, model)

    with pytest.raises(codegen.RanksDiffer, match="input_ids"):
        step(**batch | {"input_ids": batch["input_ids"] // (dist.get_rank() + 1)})
    with pytest.raises(codegen.InstallError, match="has no loss"):
        step(input_ids=batch["input_ids"])
    for arguments, text in (((model,), "plan with stages"), ((parallel, 0), "above 0"), ((parallel, 2, "1f1"), "1f1b")):
        with pytest.raises(codegen.InstallError, match=text):
            codegen.pipeline(*arguments)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_error_on_one_stage_ends_the_step_on_all(ranks, tmp_path, tp):
    ranks(2 * tp).run(_errors, tmp_path, tp=tp)


def _dies(folder, is_scheduled):
    parallel, batch = staged(tiny("llama"), folder), labelled(6, 7)
    step = codegen.pipeline(parallel, 3) if is_scheduled else parallel
    step(**batch)
    if dist.get_rank() == 1:
        parallel.model.norm.forward = lambda _: os._exit(0)
    with pytest.raises(codegen.TransportError):
        step(**batch)
    (folder / "raised").touch()
    os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize("is_scheduled", [True, False])
def test_a_dead_stage_is_an_error(tmp_path, is_scheduled):
    context = torch.multiprocessing.get_context("spawn")
    processes = [context.Process(target=_join_and_die, args=(rank, tmp_path, is_scheduled)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert (tmp_path / "generated" / "raised").exists()


def _join_and_die(rank, folder, is_scheduled):
    os.environ.update(environment(2))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    _dies(folder / "generated", is_scheduled)
