"""One architecture for each kind of structure. `tests/sweep.py` runs them all."""

import pytest
from equality import check_architecture

KINDS = {
    "mistral": "grouped queries, a sliding window",
    "gemma2": "a scaled embedding, soft-capping",
    "phi3": "concatenated matrices of unequal parts",
    "bloom": "an interleaved matrix, ALiBi made outside",
    "falcon": "multi-query attention, parallel blocks",
    "gpt2": "Conv1D",
    "minicpm3": "latent attention",
    "mbart": "cross-attention, an MLP inside the layer",
    "gpt_oss": "sinks, stacked experts with biases",
    "qwen2_moe": "shared experts",
    "jetmoe": "a router whose logits a hook takes",
    "olmo2": "a norm across heads",
    "apertus": "an activation with parameters",
    "bert": "halves in different modules, a head with a bias",
    "llama4_text": "rotation by complex numbers",
    "gemma3n_text": "keys and values shared between layers",
    "mamba": "a state-space mixer",
    "qwen3_next": "linear attention, a grouped matrix",
}
ODD_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72, "head_dim": 8}
CASES = {
    "per_head_norm": (2, "qwen3", {}),
    "row_bias": (2, "llama", {"attention_bias": True, "mlp_bias": True}),
    "odd_tied_vocabulary": (2, "llama", {"vocab_size": 257, "tie_word_embeddings": True}),
    "odd_heads": (2, "llama", ODD_HEADS),
    "fewer_kv_heads_than_ranks": (4, "qwen2", {}),
    "uneven_copies": (3, "qwen2", {"intermediate_size": 97}),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_of_structure_is_sharded_and_right(name, ranks, tmp_path):
    results = ranks(2).run(check_architecture, name, tmp_path / "generated")
    assert max(result["share"] for result in results) < 0.6


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_case_that_breaks_other_tools(case, shared_memory, ranks, tmp_path):
    size, name, changes = CASES[case]
    results = ranks(size).run(check_architecture, name, tmp_path / "generated", changes, shared_memory=shared_memory)
    assert all(result["generates"] and result["share"] < 1 / size + 0.1 for result in results)


@pytest.mark.parametrize(("size", "name"), [(2, "qwen3"), (3, "llama"), (2, "gpt2"), (2, "bert"), (2, "mixtral")])
def test_sequence_parallelism_takes_any_length(size, name, ranks, tmp_path):
    changes = {"attention_bias": True, "mlp_bias": True} if name == "llama" else {}
    options = {"sequence_parallel": True, "lengths": (1, 2, 7)}
    plan = ranks(size).run(check_architecture, name, tmp_path / "generated", changes, **options)[0]["plan"]
    layers = [entry for path, entry in plan.param_plan.items() if path.rpartition(".")[2] in ("0", "{1-2}", "3")]
    flow = sorted((str(e.in_src["hidden_states"]["tp"]), str(e.out_dst["output"]["tp"])) for e in layers)
    assert flow == [("R", "S(1)"), ("S(1)", "R"), ("S(1)", "S(1)")]
