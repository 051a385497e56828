import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from across_ranks import assert_equal_on_ranks
from checkpoints import load, publish
from equality import assert_same_gradients, assert_same_outputs, installed, on_first_rank, tiny, tokens, tp_mesh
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
