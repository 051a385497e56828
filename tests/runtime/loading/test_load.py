"""from_pretrained against that of transformers."""

import contextlib
import copy
import io
import json
import logging
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from checkpoints import (
    assert_bit_equal,
    check_loaded,
    check_round_trip,
    check_saved,
    load,
    publish,
    stored,
)
from equality import (
    CONFIGS,
    assert_same_outputs,
    assert_same_step,
    installed,
    on_first_rank,
    perturbed,
    tiny,
    tokens,
    tp_mesh,
)
from safetensors.torch import save_file

import codegen
from codegen.plan.errors import CodegenError
from codegen.runtime.checkpoint import deferred, files
from codegen.runtime.loading.pretrained import reload
from codegen.runtime.sharding import boxes

KINDS = {"llama": {"tie_word_embeddings": True}, "phi3": {}, "gpt2": {}, "mixtral": {}, "bert": {}, "param2moe": {}}


def _in_small_blocks(name, folder):
    with mock.patch.object(boxes, "BLOCK_BYTES", 3000):
        check_round_trip(name, folder, KINDS[name])


@pytest.mark.parametrize("name", KINDS)
def test_a_round_trip_on_uneven_shards_equals_plain_transformers(name, ranks, tmp_path):
    ranks(3).run(_in_small_blocks, name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.iterdir()))
def test_a_round_trip_of_each_architecture(name, ranks, tmp_path):
    # Without its kernels, a scan over chunks of the usual size takes minutes.
    chunked = "mamba_chunk_size" in (CONFIGS / name / "config.json").read_text()
    ranks(2).run(check_round_trip, name, tmp_path, {"mamba_chunk_size": 8} if chunked else {})


def _from_the_hub(name, cls, folder):
    cls = getattr(transformers, cls)
    plain = cls.from_pretrained(name)
    on_first_rank(lambda: codegen.emit(codegen.freeze(plain, tp=2), folder / "generated"))
    parallel = codegen.from_pretrained(name, folder / "generated", tp_mesh())
    assert_bit_equal(codegen.full_state_dict(parallel), plain.state_dict())
    check_saved(folder, plain, parallel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_a_round_trip_from_the_hub(name, cls, ranks, tmp_path):
    ranks(2).run(_from_the_hub, name, cls, tmp_path)


def _trains(folder):
    model = tiny("qwen3", num_key_value_heads=1)
    model.generation_config.update(do_sample=True, top_k=7)
    publish(model, folder)
    with torch.inference_mode():
        parallel = load(folder)
    assert not parallel.training and parallel.generation_config.top_k == 7
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)


def test_a_loaded_model_has_every_gradient_and_its_generation_config(ranks, tmp_path):
    ranks(2).run(_trains, tmp_path)


def _resized(folder):
    publish(tiny("llama", vocab_size=257), folder)
    parallel = load(folder)
    for options in ({}, {"new_num_tokens": 257}):
        assert parallel.resize_token_embeddings(**options) is parallel.get_input_embeddings()
    for options in ({"new_num_tokens": 258}, {"new_num_tokens": 129}, {"pad_to_multiple_of": 8}):
        with pytest.raises(codegen.InstallError, match="vocabulary of 257"):
            parallel.resize_token_embeddings(**options)
    assert parallel.config.vocab_size == parallel(tokens(2, 5)).logits.shape[-1] == 257


def test_resizing_the_vocabulary_changes_nothing_or_is_refused(ranks, tmp_path):
    ranks(2).run(_resized, tmp_path)


def _reads_its_own(folder):
    publish(tiny("mixtral"), folder)
    read, plain_read = [], files._File.read

    def counted(self, name, form, box, out):
        read.append(out.numel() * (form.dim() > 1))
        plain_read(self, name, form, box, out)

    transformers.logging.enable_progress_bar()
    with mock.patch.object(files._File, "read", counted), contextlib.redirect_stderr(io.StringIO()) as shown:
        parallel = load(folder)
    transformers.logging.disable_progress_bar()
    assert sum(read) == sum(p.numel() for p in parallel.parameters() if p.dim() > 1)
    return "100%" in shown.getvalue()


def test_each_rank_reads_only_its_slices_and_one_shows_progress(ranks, tmp_path):
    assert ranks(2).run(_reads_its_own, tmp_path) == [True, False]


def _dtypes(folder):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=99, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=4)
    model = perturbed(transformers.T5ForConditionalGeneration(config)).bfloat16()
    publish(model, folder)
    found = []
    for dtype in ("auto", torch.float32, "float16"):
        plain, parallel = check_loaded(folder, type(model), dtype=dtype)
        found.append({parameter.dtype for parameter in parallel.parameters()})
    check_saved(folder, plain, parallel)
    return found


def test_dtypes_and_modules_kept_in_fp32(ranks, tmp_path):
    assert ranks(2).run(_dtypes, tmp_path)[0] == [{torch.bfloat16}, {torch.float32}, {torch.float16, torch.float32}]


def _new_head(folder):
    base = tiny("llama", pad_token_id=0).model
    publish(base, folder, planned=transformers.LlamaForSequenceClassification(base.config))
    torch.manual_seed(0)
    plain = transformers.LlamaForSequenceClassification.from_pretrained(folder / "plain")
    first_stream = torch.get_rng_state()
    own_stream = torch.manual_seed(dist.get_rank()).get_state()
    with mock.patch.object(logging.getLogger("codegen"), "warning") as warning:
        parallel = load(folder)
    assert "score.weight" in str(warning.call_args_list)
    assert torch.equal(torch.get_rng_state(), own_stream if dist.get_rank() else first_stream)
    assert_bit_equal(codegen.full_state_dict(parallel), plain.state_dict())


def test_a_new_head_on_a_base_checkpoint_is_that_of_the_first_rank(ranks, tmp_path):
    ranks(2).run(_new_head, tmp_path)


def _both_ends_of_a_tie(folder):
    model = tiny("llama", tie_word_embeddings=True)
    publish(model, folder)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    dist.barrier()
    on_first_rank(lambda: save_file(state, folder / "plain" / "model.safetensors"))
    _, parallel = check_loaded(folder, type(model))
    assert parallel.lm_head.weight is parallel.model.embed_tokens.weight


def test_a_tie_whose_ends_are_both_stored(ranks, tmp_path):
    ranks(2).run(_both_ends_of_a_tie, tmp_path)


def _bad_inputs(folder):
    publish(tiny("llama"), folder)
    file = folder / "plain" / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in stored(folder / "plain").items()}
    with pytest.raises(CodegenError, match="leave out device_map"):
        load(folder, device_map="auto")
    with pytest.raises(CodegenError, match=r"on rank 1: .*absent"):
        load(folder / "absent" if dist.get_rank() else folder)
    for lost in ("model.layers.1.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"):
        on_first_rank(lambda lost=lost: save_file({k: v for k, v in state.items() if k != lost}, file))
        with pytest.raises(CodegenError, match=f"lacks {lost}"):
            load(folder)
    on_first_rank(lambda: file.write_bytes(file.read_bytes()[:-100]))
    with pytest.raises(CodegenError, match=r"cannot read .*model\.safetensors"):
        load(folder)


def test_bad_inputs_fail_on_every_rank(ranks, tmp_path):
    ranks(2).run(_bad_inputs, tmp_path)


def _edited_plan(folder):
    model = tiny("phi3")
    publish(model, folder)

    def edit():
        text = (folder / "generated" / "plan.json").read_text()
        plan = json.loads(text)
        del plan["source"]["derived"]
        (folder / "right.json").write_text(json.dumps(plan))
        # Gate and up rows are no longer paired, which only their values show.
        (folder / "wrong.json").write_text(text.replace("SS(0,2)", "SS(0,4)"))
        for name in ("right", "wrong"):
            codegen.emit(folder / f"{name}.json", folder / name)

    on_first_rank(edit)
    parallel = codegen.from_pretrained(folder / "plain", folder / "right", tp_mesh())
    assert_same_outputs(*(side(tokens(2, 5), use_cache=False) for side in (parallel, model)))
    with pytest.raises(CodegenError, match="in a dry run"):
        codegen.from_pretrained(folder / "plain", folder / "wrong", tp_mesh())


def test_an_edited_plan_has_a_dry_run(ranks, tmp_path):
    ranks(2).run(_edited_plan, tmp_path)


def _in_place(folder):
    model = tiny("mixtral")
    publish(model, folder)
    parallel = installed(perturbed(tiny("mixtral")), folder / "generated")
    before = list(map(id, parallel.parameters()))
    reload(parallel, folder / "plain")
    assert list(map(id, parallel.parameters())) == before
    assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())


def test_weights_load_into_an_installed_model(ranks, tmp_path):
    ranks(2).run(_in_place, tmp_path)


def _mixed_dtypes(folder):
    model = tiny("llama", num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        kept = torch.float32 if "norm" in name or "down_proj" in name else torch.float16 if "q_proj" in name else None
        parameter.data = parameter.data.to(kept or torch.bfloat16)
    on_first_rank(lambda: codegen.emit(codegen.freeze(tiny("llama", num_hidden_layers=1), tp=3), folder / "generated"))
    parallel = copy.deepcopy(model)
    codegen.install(parallel, folder / "generated", tp_mesh())
    codegen.save_pretrained(parallel, folder / "saved")
    reload(perturbed(parallel), folder / "saved")
    assert_bit_equal(codegen.full_state_dict(parallel), model.state_dict())


def test_each_tensor_comes_back_in_its_own_dtype(ranks, tmp_path):
    ranks(3).run(_mixed_dtypes, tmp_path)


MODELING = """
import transformers

class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **kwargs):
        output = super().forward(input_ids=input_ids, **kwargs)
        output.logits = output.logits / 4
        return output
"""


def _own_code(folder):
    model = tiny("llama", num_hidden_layers=1)
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_cooled.LlamaForCausalLM"}

    def write():
        model.save_pretrained(folder / "plain")
        (folder / "plain" / "modeling_cooled.py").write_text(MODELING)
        own = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain", trust_remote_code=True)
        codegen.emit(codegen.freeze(own, tp=2), folder / "generated")

    with mock.patch.object(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder / "modules")):
        on_first_rank(write)
        with pytest.raises(codegen.CheckpointError, match="pass trust_remote_code=True"):
            load(folder)
        parallel = load(folder, trust_remote_code=True)
    assert_same_outputs(parallel(tokens(2, 5)).logits, model(tokens(2, 5)).logits / 4)


def test_a_checkpoints_own_class_loads_even_under_a_built_in_name(ranks, tmp_path):
    ranks(2).run(_own_code, tmp_path)


CONVERSIONS = [
    lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=-2),
    lambda a, b: torch.stack([a, b], dim=-1).permute(2, 0, 1)[1, -3:].unsqueeze(1),
    lambda a, b: a.transpose(0, -1).contiguous().chunk(3)[2].squeeze(1),
    lambda a, b: torch.cat([a, b], 1).split([2, 1, 9], 1)[1].squeeze(1),
    lambda a, b: a.reshape(2, 2, 6).transpose(0, 1).reshape(4, 6)[:, ::2] + b[:, 3:],
    lambda a, b: a.bfloat16().float(),
]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_any_part_of_a_deferred_conversion_is_that_part_of_its_result(convert, tmp_path):
    torch.manual_seed(0)
    tensors, choose = {"a": torch.randn(4, 6), "b": torch.randn(4, 6)}, random.Random(0)
    save_file(tensors, tmp_path / "a.safetensors")
    want, got = convert(**tensors), convert(**files.stored_tensors(str(tmp_path / "a.safetensors")))
    assert isinstance(got, deferred.Deferred)
    for _ in range(20):
        box = tuple(range(*sorted(choose.sample(range(extent + 1), 2))) for extent in want.shape)
        assert torch.equal(deferred.fetched(got, box), boxes.view(want, box))
