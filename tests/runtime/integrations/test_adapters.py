import copy
import functools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from across_ranks import assert_equal_on_ranks
from checkpoints import load, publish
from equality import (
    assert_same_gradients,
    assert_same_outputs,
    assert_same_step,
    emit_on_first_rank,
    installed,
    on_first_rank,
    tiny,
    tokens,
    tp_mesh,
)
from expert_parallel import mesh_of as any_mesh
from training_jobs import backward, mesh_of, pair

import codegen


def with_lora(model, **options):
    import peft

    warnings.simplefilter("ignore")
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=3, **options))


def train(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for length in (7, 8):
        optimizer.zero_grad()
        model(input_ids=tokens(2, length), labels=tokens(2, length)).loss.backward()
        optimizer.step()
    return model(input_ids=tokens(2, 5)).logits


def _trains_like_one_process(name, folder, lora, peft_first=False, **options):
    import peft

    model = tiny(name, vocab_size=257)
    original, parallel = copy.deepcopy(model), installed(model, folder / "generated", **options)
    torch.manual_seed(0)
    model = with_lora(model, **lora)
    if peft_first:
        parallel = copy.deepcopy(model)
        codegen.install(parallel, folder / "generated", tp_mesh())
    else:
        torch.manual_seed(dist.get_rank())
        parallel = with_lora(parallel, **lora)
    before = copy.deepcopy(model.state_dict())
    want = train(model.eval())
    assert_same_outputs(train(parallel.eval()), want)
    state = codegen.full_state_dict(parallel)
    for key, parameter in model.named_parameters():
        change = (parameter - before[key]).abs().max()
        assert change > 0 or "lora_" not in key, key
        assert (state[key] - parameter).abs().max() <= 5e-3 * change + 1e-6 * parameter.requires_grad, key

    parallel.save_pretrained(folder / "adapter")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(original), folder / "adapter")
    assert_same_outputs(loaded(input_ids=tokens(2, 5)).logits, want)
    served = peft.PeftModel.from_pretrained(installed(original, folder / "generated", **options), folder / "adapter")
    assert_same_outputs(served(input_ids=tokens(2, 5)).logits, want)
    merged, wanted = served.merge_and_unload(), model.merge_and_unload()
    assert_same_outputs(merged(input_ids=tokens(2, 5)).logits, wanted(input_ids=tokens(2, 5)).logits)


ENDS = {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}
CASES = [
    (3, "qwen3", {}, {}),
    (2, "gpt2", {}, {"sequence_parallel": True}),
    (2, "bert", {"target_modules": ["query", "value", "dense"]}, {}),
    (3, "llama", ENDS, {}),
    (2, "phi3", {"modules_to_save": ["lm_head"]}, {"peft_first": True}),
    (2, "opt", {"bias": "all"}, {"peft_first": True, "sequence_parallel": True}),
]


@pytest.mark.parametrize(("size", "name", "lora", "options"), CASES)
def test_lora_trains_saves_loads_and_merges_like_one_process(size, name, lora, options, ranks, tmp_path):
    ranks(size).run(_trains_like_one_process, name, tmp_path, lora, **options)


def _dropout_and_refusals(folder):
    import peft

    base = installed(tiny("llama"), folder)
    parallel = with_lora(copy.deepcopy(base), lora_dropout=0.5)
    torch.manual_seed(dist.get_rank())
    first, second = (parallel(input_ids=tokens(2, 7)).logits for _ in range(2))
    assert_equal_on_ranks(first)
    assert not torch.allclose(first, second)
    for options, cause in (
        ({"use_dora": True}, "needs its full weight"),
        ({"init_lora_weights": "pissa"}, "needs its full weight"),
        ({"lora_bias": True}, "lora_bias"),
    ):
        with pytest.raises(codegen.InstallError, match=cause):
            with_lora(copy.deepcopy(base), **options)
    with pytest.raises(codegen.InstallError, match="needs full adapters"):
        parallel.add_weighted_adapter(["default", "default"], [1.0, 1.0], "both")
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(codegen.InstallError, match="takes LoRA"):
        codegen.install(peft.get_peft_model(tiny("llama"), prefix), folder, tp_mesh())
    for other in (prefix, peft.IA3Config()):
        with pytest.raises(codegen.InstallError, match="takes LoRA"):
            peft.get_peft_model(base, other)


def test_dropout_agrees_and_other_adapters_are_refused(ranks, tmp_path):
    ranks(3).run(_dropout_and_refusals, tmp_path / "generated")


def _loaded_by_transformers(folder):
    publish(tiny("llama", vocab_size=257), folder)

    def plain():
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")

    def write():
        trained = with_lora(plain(), modules_to_save=["lm_head"])
        train(trained)
        trained.save_pretrained(folder / "adapter")

    on_first_rank(write)
    parallel, model = load(folder), plain()
    for side in (parallel, model):
        side.load_adapter(str(folder / "adapter"), is_trainable=True)
    backward(parallel, model)
    assert_same_outputs(parallel(tokens(2, 5)).logits, model(tokens(2, 5)).logits)
    assert_same_gradients(parallel, model)
    with pytest.raises(codegen.CodegenError, match="load its base model"):
        codegen.from_pretrained(folder / "adapter", folder / "generated", tp_mesh())


def test_transformers_load_adapter_shards_what_it_reads(ranks, tmp_path):
    ranks(2).run(_loaded_by_transformers, tmp_path)


def _factors_wrapped_alone(folder):
    from torch.distributed.fsdp import fully_shard

    sides = []
    for side in pair(folder):
        torch.manual_seed(0)
        sides.append(with_lora(side))
    factors = [module for name, module in sides[0].named_modules() if name.endswith(("_A.default", "_B.default"))]
    for module in (*factors, sides[0]):
        fully_shard(module, mesh=mesh_of(2)["dp"])
    backward(*sides)
    assert_same_gradients(*sides)


def test_factors_that_fsdp_wraps_by_themselves_keep_their_sums(ranks, tmp_path):
    ranks(2).run(_factors_wrapped_alone, tmp_path)


def test_a_peft_model_freezes_as_its_base_model():
    assert codegen.freeze(with_lora(tiny("llama")), tp=2) == codegen.freeze(tiny("llama"), tp=2)


def _on_experts(folder, name, axes, layout, peft_first):
    import peft

    model = tiny(name, num_hidden_layers=1)
    emit_on_first_rank(model, folder / "generated", **layout)
    original, parallel, mesh = copy.deepcopy(model), copy.deepcopy(model), any_mesh(**axes)
    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if name == "gpt_oss" else {}
    torch.manual_seed(0)
    model = with_lora(model, **targets)
    if peft_first:
        codegen.install(parallel := copy.deepcopy(model), folder / "generated", mesh)
    else:
        codegen.install(parallel, folder / "generated", mesh)
        torch.manual_seed(0)
        parallel = with_lora(parallel, **targets)
    assert parallel.get_nb_trainable_parameters() == model.get_nb_trainable_parameters()
    assert any(
        "experts" in key and p.shape != model.get_parameter(key).shape
        for key, p in parallel.named_parameters()
        if p.requires_grad
    )
    for length in (1, 9):  # with one token, some rank's experts are idle
        assert_same_step(parallel, model, input_ids=tokens(1, length), use_cache=False)
    want = train(model)
    assert_same_outputs(train(parallel), want)
    with parallel.disable_adapter():
        assert_same_outputs(parallel(tokens(2, 5)).logits, original(tokens(2, 5)).logits)
    parallel.save_pretrained(folder / "adapter")
    assert_same_outputs(peft.PeftModel.from_pretrained(original, folder / "adapter")(tokens(2, 5)).logits, want)
    assert_same_outputs(parallel.merge_and_unload(safe_merge=peft_first)(tokens(2, 5)).logits, want)


@pytest.mark.parametrize(
    ("name", "axes", "layout", "peft_first"),
    [
        ("qwen3_moe", {"tp": 2}, {"tp": 2}, False),
        ("gpt_oss", {"tp": 2}, {"tp": 2, "sequence_parallel": True}, True),
        ("qwen3_moe", {"ep": 3}, {"ep": 3}, True),
        ("mixtral", {"dp": 2, "cp": 2}, {"cp": 2, "ep": 2}, False),
        ("gpt_oss", {"dp": 2, "tp": 2}, {"tp": 2, "ep": 4}, False),
    ],
)
def test_lora_on_stacked_experts(ranks, tmp_path, name, axes, layout, peft_first):
    ranks(math.prod(axes.values())).run(_on_experts, tmp_path, name, axes, layout, peft_first)


@pytest.mark.parametrize("peft_first", [False, True])
@pytest.mark.parametrize("tied", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}], ids=str)
def test_adapters_on_tied_weights_stay_tied(ranks, tmp_path, tied, peft_first):
    ranks(2).run(_tied, tmp_path, tied, peft_first)


def _tied(folder, tied, peft_first):
    model = tiny("llama", num_hidden_layers=1, vocab_size=251, tie_word_embeddings=True)
    parallel = installed(model, folder)
    torch.manual_seed(0)
    model = with_lora(model, **{"target_modules": ["o_proj"], "ensure_weight_tying": True, **tied})
    if peft_first:
        parallel = tiny("llama", num_hidden_layers=1, vocab_size=251, tie_word_embeddings=True)
    torch.manual_seed(0)
    parallel = with_lora(parallel, **{"target_modules": ["o_proj"], "ensure_weight_tying": True, **tied})
    if peft_first:
        codegen.install(parallel, folder, tp_mesh())
    assert_same_outputs(train(parallel), train(model))


def _everyday_calls(folder):
    import peft

    model = tiny("llama", num_hidden_layers=1, attention_bias=True)
    results = []
    for side in (installed(model, folder), model):
        torch.manual_seed(0)
        side, seen = with_lora(peft.prepare_model_for_kbit_training(side)), []
        side.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, use_rslora=True))
        state = copy.deepcopy(peft.get_peft_model_state_dict(side))
        side.add_weighted_adapter(["default", "other"], [0.3, 2.0], "both", "cat")
        side.eval()
        seen.append(side(tokens(3, 5), adapter_names=["other", "__base__", "both"]).logits)
        train(side)
        peft.set_peft_model_state_dict(side, state)
        for change in (side.merge_adapter, side.unmerge_adapter, functools.partial(side.set_adapter, "other")):
            change()
            seen.append(side(tokens(2, 5)).logits)
        side.delete_adapter("both")
        seen.append(side.generate(input_ids=tokens(1, 3), max_new_tokens=2, do_sample=False))
        assert side.get_model_status().available_adapters == ["default", "other"]
        results.append([*seen, side.unload()(tokens(2, 5)).logits])
    assert_same_outputs(*results)


def test_everyday_calls(ranks, tmp_path):
    ranks(2).run(_everyday_calls, tmp_path)


def _tokens_and_hot_swap(folder, tied):
    from peft.utils.hotswap import hotswap_adapter

    def model():
        return tiny("llama", num_hidden_layers=1, vocab_size=251, tie_word_embeddings=tied)

    torch.manual_seed(1)
    other = with_lora(model(), target_modules=["q_proj", "o_proj"])
    on_first_rank(lambda: other.save_pretrained(folder / "other", save_embedding_layers=False))
    results = []
    for build in (lambda: installed(model(), folder / "generated"), model):
        sides = build(), build()
        torch.manual_seed(0)
        with_tokens = with_lora(
            sides[0], target_modules=["v_proj"], trainable_token_indices=tokens(2, 7).unique().tolist()
        )
        swapped = with_lora(sides[1], target_modules=["q_proj", "o_proj"])
        hotswap_adapter(swapped, str(folder / "other"), "default", torch_device="cpu")
        results.append([train(with_tokens), train(swapped), with_tokens.merge_and_unload()(tokens(2, 7)).logits])
    assert_same_outputs(*results)


@pytest.mark.parametrize("tied", [False, True])
def test_trainable_tokens_and_a_hot_swap(ranks, tmp_path, tied):
    ranks(2).run(_tokens_and_hot_swap, tmp_path, tied)
