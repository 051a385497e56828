"""Which models the server batches."""

from unittest import mock

import pytest
import torch
from equality import tiny

import codegen
from codegen.runtime.serving.server.batched import BatchedEngine
from codegen.runtime.serving.server.settings import Limits


def engine(model, context=64, **limits):
    with torch.no_grad(), mock.patch("gc.collect"):  # which transformers runs at each stop
        return BatchedEngine(model, Limits(**limits), context)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_ignores_the_positions_of_a_batch_fails_the_trial(dtype):
    assert engine(tiny("llama").to(dtype)).context == 64
    model = tiny("gpt2").to(dtype)
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.raises(codegen.InstallError, match="logits differ"):
        engine(model)


def test_long_rope_is_batched_only_within_its_original_context():
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 32}
    model = tiny("llama", rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors})
    with pytest.raises(codegen.InstallError, match="--max-context 32"):
        engine(model)
    assert engine(model, 32).context == 32


def test_the_context_is_what_the_cache_holds():
    assert engine(tiny("llama"), 128, cache_tokens=96).context == 96
