import warnings

import pytest
import torch
from compiled import assert_compiles, language_step
from equality import installed, perturbed, tiny, tokens
from plain_models import Gpt

import codegen
from codegen.harness.ranks import LocalRanks


def _language_model(name, folder, options, checkpointing=False, **how):
    warnings.simplefilter("ignore")
    model = tiny(name, vocab_size=257)
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a line, which no graph can hold
    parallel = installed(model, folder, **options)
    if checkpointing:
        parallel.gradient_checkpointing_enable({"use_reentrant": False})
        for module in parallel.modules():
            module.training = not isinstance(module, torch.nn.Dropout) and not hasattr(module, "attn_dropout")
    assert_compiles(parallel, model, language_step, **how)


@pytest.mark.parametrize(
    ("size", "name", "options", "how"),
    [
        (2, "qwen3", {}, {}),
        pytest.param(3, "olmo2", {}, {}, marks=pytest.mark.slow),
        pytest.param(3, "llama", {"sequence_parallel": True}, {"lengths": (7, 11)}, marks=pytest.mark.slow),
        pytest.param(2, "gpt2", {"sequence_parallel": True}, {"checkpointing": True}, marks=pytest.mark.slow),
        pytest.param(2, "gemma2", {"loss_parallel": True}, {}, marks=pytest.mark.slow),
    ],
)
def test_a_full_graph_equals_one_process(size, name, options, how, ranks, tmp_path):
    ranks(size).run(_language_model, name, tmp_path / "generated", options, **how)


@pytest.mark.slow
def test_the_default_backend_equals_one_process(tmp_path):
    with LocalRanks(2, timeout=900) as pool:  # it builds C++
        pool.run(_language_model, "qwen3", tmp_path / "generated", {}, backend="inductor")


def _unused_result(folder):
    torch.manual_seed(0)
    parallel = installed(perturbed(Gpt()), folder)
    torch.compiler.reset()

    def discard(ids):
        parallel(ids)
        return ids + 1

    logs = []
    for run in (discard, torch.compile(discard, fullgraph=True, backend="aot_eager")):
        with torch.no_grad(), codegen.record(parallel) as log:
            run(tokens(2, 7))
        logs.append([(op.boundary, op.name, op.bytes) for op in log if op.kind == "comm"])
    assert logs[0] and logs[1] == logs[0]


def test_no_collective_is_dropped_or_reordered(ranks, tmp_path):
    ranks(2).run(_unused_result, tmp_path / "generated")
