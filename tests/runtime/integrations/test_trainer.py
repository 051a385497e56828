"""The plain transformers.Trainer on an installed model, against the same Trainer in one process."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from training_jobs import assert_same_weights, awkward, fully_sharded, launched, mesh_of, pair

import codegen
from codegen.runtime.sharding import mesh_group

STEPS = 6
LOGGED = ("loss", "grad_norm", "learning_rate", "num_input_tokens_seen", "eval_loss", "eval_mean", "total_flos")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def examples(count):
    """With unequal numbers of labels, so that a mean of means would differ."""
    rows = torch.randint(2, 250, (count, 9), generator=torch.Generator().manual_seed(count))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(9) < at % 6, -100)} for at, row in enumerate(rows)
    ]


def metrics(prediction):
    assert prediction.predictions.shape == (12, 9, 251)
    return {"mean": float(abs(prediction.predictions * prediction.label_ids[..., None]).mean())}


def build(model, output, replicas=1, kind=None, data_collator=None, **changes):
    import transformers

    settings = {
        "per_device_train_batch_size": 4 // replicas,
        "per_device_eval_batch_size": 4 // replicas,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": 2e-3,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "include_num_input_tokens_seen": "all",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": [],
        "use_cpu": True,
    }
    trainer = (kind or transformers.Trainer)(
        model=model,
        args=transformers.TrainingArguments(str(output), **settings | changes),
        train_dataset=examples(32),
        eval_dataset=examples(12),
        compute_metrics=metrics,
        data_collator=data_collator,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer):
    return {f"{key} at {log['step']}": log[key] for log in trainer.state.log_history for key in LOGGED if key in log}


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def alone(folder):
    trainer = build(awkward(), folder / "alone")
    trainer.train()
    return history(trainer)


def train(folder, name, want, resume=None, fsdp=False, torchrun=True, **options):
    mesh = mesh_of(2)
    parallel, _ = pair(folder, mesh=mesh["tp"] if name == "slice" else mesh, **options)
    if fsdp:
        fully_sharded(parallel, mesh["dp"])
    with launched() if torchrun else mock.patch.dict(os.environ):
        trainer = build(parallel, folder / name, mesh["dp"].size())
        trainer.evaluate()
        trainer.train(resume and str(folder / resume / "checkpoint-3"))
        assert history(trainer) == pytest.approx(want, rel=2e-4)
        assert trainer.is_world_process_zero() == (dist.get_rank() == 0)
        trainer.save_model()
    assert_same_weights(parallel, load(folder / "alone" / f"checkpoint-{STEPS}"), 2e-4)
    assert_same_weights(parallel, load(folder / name), 0)
    assert json.loads((folder / name / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())["global_step"]
    return codegen.full_state_dict(parallel)


def test_trains_checkpoints_and_resumes_like_one_process(ranks, folder, alone):
    straight = ranks(2).run(train, folder, "tp", alone)
    resumed = ranks(2).run(train, folder, "resumed", alone, resume="tp")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    trainer = build(awkward(), folder / "back")
    trainer.train(str(folder / "tp" / "checkpoint-3"))
    assert history(trainer) == pytest.approx(alone, rel=2e-4)


def test_a_job_that_accelerate_overlooks_with_sharded_logits(ranks, folder, alone):
    ranks(2).run(train, folder, "overlooked", alone, torchrun=False, sequence_parallel=True, loss_parallel=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("ddp", {}), ("slice", {"torchrun": False, "resume": "alone"}), ("fsdp", {"fsdp": True, "resume": "alone"})],
)
def test_dp2_tp2(ranks, folder, alone, name, options):
    ranks(4).run(train, folder, name, alone, **options)


def random_states(folder):
    parallel, _ = pair(folder)
    with launched():
        trainer = build(parallel, folder / "random")
        if dist.get_rank() == 0:
            with mock.patch.object(mesh_group, "PATIENCE_SECONDS", 0.05), pytest.raises(codegen.CheckpointError):
                trainer.save_model()
        dist.barrier()
        for name in ("alone", "random"):
            file = folder / name / "checkpoint-3" / "rng_state.pth"
            trainer._save_rng_state(str(file.parent)) if name == "random" else None
            dist.barrier()
            torch.manual_seed(100 + dist.get_rank())
            trainer._load_rng_state(str(file.parent))
            assert torch.equal(torch.get_rng_state(), torch.load(file, weights_only=False)["cpu"])


def test_random_states_move_between_job_sizes_and_one_rank_cannot_save(ranks, folder, alone):
    ranks(2).run(random_states, folder)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples(64))


def with_dropout(folder):
    runs = []
    for name, resume in (("dropout", None), ("dropout-resumed", str(folder / "dropout" / "checkpoint-3"))):
        parallel, _ = pair(folder, changes={"attention_dropout": 0.2})
        parallel.gradient_checkpointing_enable()
        with launched():
            trainer = build(parallel, folder / name, bf16=True, eval_strategy="no")
            trainer.train_dataset = Stream()
            trainer.train(resume)
        runs.append(codegen.full_state_dict(parallel))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.slow
def test_resumes_exactly_with_dropout_bf16_recomputation_and_a_stream(ranks, folder):
    ranks(2).run(with_dropout, folder)


def noisy_collator(rows):
    from transformers import default_data_collator

    batch = default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"].masked_fill(torch.rand(len(rows), 9) < 0.3, 1)}


def run_customised(model, output):
    import transformers

    class Mine(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "step"}
    workers = {"dataloader_num_workers": 1, "data_collator": noisy_collator}
    trainer = build(model, output, kind=Mine, label_smoothing_factor=0.1, save_total_limit=1, **best, **workers)
    trainer.compute_metrics = lambda _: {"step": -trainer.state.global_step}
    trainer.train()
    assert isinstance(trainer, Mine)
    return history(trainer)


def customised(folder):
    parallel, _ = pair(folder, loss_parallel=True)
    with launched():
        got = run_customised(parallel, folder / "customised")
    assert_same_weights(parallel, load(folder / "customised" / "checkpoint-3"), 0)
    return got


@pytest.mark.slow
def test_a_subclass_with_its_own_loss_random_workers_and_the_best_model(ranks, folder):
    want = run_customised(awkward(), folder / "customised-alone")
    assert ranks(2).run(customised, folder) == [pytest.approx(want, rel=2e-4)] * 2


def run_lora(model, output, resume=None):
    import peft

    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer = build(model, output, dist.get_world_size() // 2 if dist.is_initialized() else 1)
    trainer.train(resume and str(resume / "checkpoint-3"))
    return history(trainer)


def lora(folder):
    with launched():
        first = run_lora(pair(folder)[0], folder / "lora")
        return first, run_lora(pair(folder)[0], folder / "lora-resumed", folder / "lora")


@pytest.mark.slow
def test_lora(ranks, folder):
    want = pytest.approx(run_lora(awkward(), folder / "lora-alone"), rel=2e-4)
    assert ranks(4).run(lora, folder) == [(want, want)] * 4
    assert run_lora(awkward(), folder / "lora-back", folder / "lora") == want


def mistakes(folder):
    parallel, _ = pair(folder)
    with launched():
        with pytest.raises(ValueError, match="cannot use auto_find_batch_size"):
            build(parallel, folder / "refused", auto_find_batch_size=True)
        trainer = build(parallel, folder / "refused")
        trainer.train_dataset = examples(32 + dist.get_rank())
        with pytest.raises(RuntimeError, match="axis tp were given different batches"):
            trainer.train()


def test_mistakes_fail_on_every_rank(ranks, folder):
    ranks(2).run(mistakes, folder)
