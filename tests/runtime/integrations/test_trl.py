"""TRL's trainers with their default losses, against the same trainer in one process."""

import json

import pytest
import torch
import torch.distributed as dist
from equality import share, tiny
from training_jobs import launched, mesh_of

import codegen

pytestmark = pytest.mark.slow
LOGGED = ("loss", "grad_norm", "reward", "kl", "num_tokens", "rewards/margins")


def text(row, stride):
    return "".join(f" w{2 + (37 * row + stride * at) % 250}" for at in range(3 + row % 4))


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, 256))]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", padding_side="left")


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def train(kind, model, folder, replicas=1, **changes):
    import trl
    from datasets import Dataset

    row = {
        "SFT": lambda at: {"text": text(at, 53)},
        "DPO": lambda at: {"prompt": text(at, 53), "chosen": text(at, 7), "rejected": text(at + 1, 91)},
        "GRPO": lambda at: {"prompt": text(at, 53)},
    }[kind]
    settings = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-5, "use_cpu": True}
    settings |= {"per_device_train_batch_size": 4 // replicas, "bf16": False, "disable_tqdm": True, "report_to": []}
    if kind == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    # The ranks share what TRL precomputes through the dataset's folder.
    rows = folder.with_suffix(".jsonl")
    if not dist.is_initialized() or not dist.get_rank():
        rows.write_text("\n".join(json.dumps(row(at)) for at in range(24)))
    if dist.is_initialized():
        dist.barrier()
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | changes),
        train_dataset=Dataset.from_json(str(rows), cache_dir=str(folder)),
        processing_class=tokenizer(),
        **({"reward_funcs": reward} if kind == "GRPO" else {}),
    )
    trainer.train()
    logs = trainer.state.log_history
    return trainer, {f"{key} at {log['step']}": log[key] for log in logs for key in LOGGED if key in log}


def _parallel(kind, folder, changes, want):
    model = codegen.from_pretrained(folder / "model", mesh=mesh_of(2))
    with launched():
        trainer, got = train(kind, model, folder / "parallel", dist.get_world_size() // 2, **changes)
    if kind != "SFT" and not changes.get("precompute_ref_log_probs"):
        assert share(trainer.ref_model, tiny("llama")) < 0.6
    if want:
        assert got == pytest.approx(want, rel=2e-3, abs=1e-5)
    return got, codegen.full_state_dict(model)


@pytest.mark.parametrize(
    ("kind", "size", "changes"),
    [
        ("SFT", 4, {"gradient_accumulation_steps": 2}),
        ("DPO", 2, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("DPO", 2, {"precompute_ref_log_probs": True}),
        ("DPO", 4, {}),
        ("GRPO", 2, {"gradient_accumulation_steps": 2}),
        ("GRPO", 2, {"generation_batch_size": 16}),
    ],
)
def test_the_logs_are_those_of_one_process(ranks, tmp_path, kind, size, changes):
    from transformers import AutoModelForCausalLM

    tiny("llama").save_pretrained(tmp_path / "model")
    _, want = train(kind, AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "alone", **changes)
    assert want["grad_norm at 3"] > 0
    ranks(size).run(_parallel, kind, tmp_path, changes, want)


def _grpo_on_plain_replicas(folder):
    from transformers import AutoModelForCausalLM

    with launched():
        return train("GRPO", AutoModelForCausalLM.from_pretrained(folder / "model"), folder / "plain", 2)[1]


def test_grpo_with_two_replicas_equals_two_plain_processes(ranks, tmp_path):
    """Each replica samples from a seed of its own, so one process would draw other completions."""
    tiny("llama").save_pretrained(tmp_path / "model")
    want = ranks(2).run(_grpo_on_plain_replicas, tmp_path)[0]
    weights = [state for _, state in ranks(4).run(_parallel, "GRPO", tmp_path, {}, want)]
    torch.testing.assert_close(weights[0], weights[3])
