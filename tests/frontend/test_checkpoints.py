"""Real checkpoints, which are downloaded."""

import pytest
import torch
from equality import assert_same_outputs, assert_same_step, installed, share

from codegen.harness import examples

CHECKPOINTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}


def _check(name, folder):
    import transformers

    model = getattr(transformers, CHECKPOINTS[name]).from_pretrained(name, dtype=torch.float32)
    parallel = installed(model, folder)
    inputs = examples.make(examples.guess(model))
    assert_same_step(parallel, model, **inputs)
    if model.can_generate():
        prompt = {model.main_input_name: inputs[model.main_input_name]}
        assert_same_outputs(*(side.generate(**prompt, max_new_tokens=8, do_sample=False) for side in (parallel, model)))
    return share(parallel, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_equals_one_process(name, ranks, tmp_path):
    assert max(ranks(2).run(_check, name, tmp_path / "generated")) < 0.6
