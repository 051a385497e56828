"""`codegen.pipeline` against one step of one process on the whole batch."""

import os

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_gradients, full_gradients, perturbed, tiny, tokens
from pipeline_models import WIDTH, Normalised, Tangled
from pipelines import AWKWARD, SCHEDULES, assert_same_scheduled_step, labelled, staged, warnings_logged
from torch.nn import functional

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


def per_token(model, input_ids, labels):
    return functional.cross_entropy(model(input_ids).transpose(1, 2), labels, reduction="none")


def masked_mean(model, input_ids, labels):
    return per_token(model, input_ids, labels).sum() / (labels >= 0).sum()


def two_terms(model, input_ids, labels):
    logits, weights = model(input_ids), torch.linspace(0.5, 2, 251)
    chosen = functional.cross_entropy(logits[labels >= 0], labels[labels >= 0], weights, label_smoothing=0.1)
    return (chosen + 0.3 * logits.logsumexp(-1).square().mean()) / 4


def normalised_outside(model, input_ids, labels):
    return (per_token(model, input_ids, labels) * (input_ids / input_ids.sum())).sum()


def contrastive(model, input_ids, labels):
    rows = model(input_ids).mean(1)
    return functional.cross_entropy(rows @ rows.T / 50, torch.arange(len(rows)))


def across_rows(model, input_ids, labels):
    return model(input_ids).softmax(0).square().mean()


def not_linear(model, input_ids, labels):
    return model(input_ids, labels)["loss"].sqrt()


def reads_values(model, input_ids, labels):
    loss = model(input_ids, labels)["loss"]
    return loss / loss.item()


def _losses(folder):
    torch.manual_seed(0)
    model = perturbed(Tangled())
    parallel, batch = staged(model, folder / "own", example_inputs=tokens(2, 5), splits=["blocks.2"]), labelled(6, 7)
    own = lambda model, **batch: model(**batch)["loss"]  # noqa: E731
    for schedule in ("1f1b", "zero_bubble"):
        assert_same_scheduled_step(codegen.pipeline(parallel, 6, schedule), parallel, model, batch, own)
    for loss in (masked_mean, two_terms):
        assert_same_scheduled_step(codegen.pipeline(parallel, 6, loss=loss), parallel, model, batch, loss)
    for loss in (normalised_outside, contrastive, across_rows, not_linear, reads_values):
        reason = "reads values" if loss is reads_values else "rows of the batch"
        assert_same_scheduled_step(codegen.pipeline(parallel, 3, loss=loss), parallel, model, batch, loss, reason)

    model, x = perturbed(Normalised()).train(), torch.randn(8, WIDTH)
    parallel, loss = staged(model, folder / "norm", example_inputs=x), lambda model, x: model(x).exp().mean()
    assert_same_scheduled_step(
        codegen.pipeline(parallel, 2, loss=loss), parallel, model, {"x": x}, loss, "changes the state"
    )
    torch.testing.assert_close(codegen.full_state_dict(parallel), model.state_dict())


def test_a_loss_is_split_only_where_that_is_exact(ranks, tmp_path):
    ranks(2).run(_losses, tmp_path)


def _router_loss(folder):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    parallel, batch = staged(model, folder), labelled(6, 7)
    assert_same_scheduled_step(codegen.pipeline(parallel, 2), parallel, model, batch, unsplit_because="approximate")

    def of_each_half(model, input_ids, labels):
        halves = sum(model(half).aux_loss for half in input_ids.chunk(2)) / 2
        return model(input_ids, labels=labels, output_router_logits=False).loss + 0.5 * halves

    assert_same_scheduled_step(codegen.pipeline(parallel, 2, approximate=True), parallel, model, batch, of_each_half)


def test_a_router_loss_is_exact_unless_asked_otherwise(ranks, tmp_path):
    ranks(2).run(_router_loss, tmp_path)


def _dropout(folder):
    model = tiny("opt", dropout=0.3).train()
    parallel, batch, losses, gradients = staged(model, folder), labelled(6, 7), [], []
    step = codegen.pipeline(parallel, 3)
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
