"""A quantized checkpoint on real ranks, beside one process with the floats that it stands for."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import quantized_checkpoints as quantized
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from checkpoints import assert_bit_equal, ties
from compiled import assert_compiles, assert_same_text, language_step
from data_parallel_steps import take_steps
from equality import (
    CONFIGS,
    assert_same_generation,
    assert_same_outputs,
    assert_same_step,
    on_first_rank,
    tiny,
    tokens,
    tp_mesh,
)
from expert_parallel import mesh_of
from pipelines import assert_same_scheduled_step, labelled
from safetensors.torch import load_file, save_file

import codegen
from codegen.plan.errors import CheckpointError, InstallError, ShardError
from codegen.runtime.kernels.quantized.tensor import Quantized
from codegen.runtime.loading.quantized_formats import StoredWeight

ODD = {"vocab_size": 257, "intermediate_size": 112, "attention_bias": True, "mlp_bias": True}
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name="llama", scheme="fp8", **changes):
        folder = tmp_path_factory.mktemp(name)
        quantized.write(tiny(name, **(ODD if name == "llama" else {}), **changes), folder, scheme)
        return folder

    return write


def pair(folder, mesh=None, **options):
    """The single-process model has the same parameters frozen."""
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    parallel = codegen.from_pretrained(folder / "quantized", mesh=mesh or tp_mesh(), **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "floats", dtype=parallel.dtype)
    for name, parameter in parallel.named_parameters():
        model.get_parameter(name).requires_grad_(not isinstance(parameter, Quantized))
    return parallel, model


def narrow(model):
    return [name for name, parameter in model.named_parameters() if isinstance(parameter, Quantized)]


def _equals_one_process(folder, sizes=None, **options):
    parallel, model = pair(folder, sizes and mesh_of(**sizes), **options)
    torch.testing.assert_close(state := codegen.full_state_dict(parallel), model.state_dict(), rtol=1e-6, atol=1e-8)
    assert not any(isinstance(tensor, Quantized) for tensor in state.values())
    assert ties(parallel) == ties(model)
    for length in (3, 20):  # few rows and many take different kernels
        if model(tokens(1, 2), use_cache=False).logits.requires_grad:  # some have no other parameters
            assert_same_step(parallel, model, input_ids=tokens(2, length), use_cache=False)
    with torch.inference_mode():
        assert_same_generation(parallel, model)
    return narrow(parallel), [name for name, p in model.named_parameters() if p.dim() > 1]


@pytest.mark.parametrize("scheme", ["fp8", *quantized.SCHEMES])
def test_each_format_on_shards_that_end_inside_blocks(ranks, written, scheme):
    for held, matrices in ranks(3).run(_equals_one_process, written(scheme=scheme)):
        assert held == matrices


@pytest.mark.parametrize(
    ("name", "scheme", "sizes"),
    [
        ("qwen3_moe", "fp8", {"tp": 3}),
        ("mixtral", "int4", {"ep": 3}),
        pytest.param("phi3", "int4-zeros", {"tp": 3}, marks=pytest.mark.slow),
        pytest.param("gpt2", "int8-packed", {"tp": 3}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", "fp8", {"tp": 3}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "fp8", {"ep": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("llama", "int8", {"cp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("llama", "int4", {"pp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "fp8", {"pp": 2}, marks=pytest.mark.slow),
    ],
)
def test_weights_that_are_stacked_joined_or_tied_stay_narrow(ranks, written, name, scheme, sizes):
    count = functools.reduce(int.__mul__, sizes.values())
    for held, matrices in ranks(count).run(_equals_one_process, written(name, scheme), sizes):
        assert {each for each in matrices if ("proj" in each or "c_" in each) and "bias" not in each} <= set(held)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.iterdir()))
def test_each_architecture(ranks, written, name):
    chunked = "mamba_chunk_size" in (CONFIGS / name / "config.json").read_text()
    folder = written(name, **({"mamba_chunk_size": 4} if chunked else {}))
    assert all(held for held, _ in ranks(2).run(_equals_one_process, folder))


@pytest.mark.slow
def test_with_sequence_and_loss_parallelism(ranks, written):
    ranks(2).run(_equals_one_process, written(), sequence_parallel=True, loss_parallel=True)


def test_columns_that_were_quantized_in_another_order(ranks, tmp_path):
    quantized.write(tiny("llama", **ODD), tmp_path, "int8", strategy="group", group_size=16)
    order, floats = torch.randperm(112), load_file(tmp_path / "floats" / "model.safetensors")
    shuffled = {key: tensor[:, order] if key == DOWN else tensor.clone() for key, tensor in floats.items()}
    save_file(shuffled, tmp_path / "floats" / "model.safetensors", {"format": "pt"})
    quantized.edit(tmp_path, lambda t: t.update({DOWN: t[DOWN][:, order], f"{DOWN}_g_idx": (order // 16).int()}))
    assert all(DOWN in held for held, _ in ranks(3).run(_equals_one_process, tmp_path))


def test_scales_that_are_bare_exponents(ranks, tmp_path):
    quantized.write(tiny("llama", **ODD), tmp_path, "fp8")
    floats, scale = load_file(tmp_path / "floats" / "model.safetensors"), f"{DOWN}_scale_inv"

    def change(tensors):
        tensors[scale] = torch.full_like(tensors[scale], 2**-11).to(torch.float8_e8m0fnu)
        changed = {key: tensors[key].float() * 2**-11 if key == DOWN else t.clone() for key, t in floats.items()}
        save_file(changed, tmp_path / "floats" / "model.safetensors", {"format": "pt"})

    quantized.edit(tmp_path, change)
    assert all(DOWN in held for held, _ in ranks(3).run(_equals_one_process, tmp_path))


@pytest.mark.slow
def test_stacked_experts_that_are_stored_as_a_list_of_layers(ranks, tmp_path):
    quantized.write(tiny("llama4_text"), tmp_path, "float8")
    floats = {key: tensor.clone() for key, tensor in load_file(tmp_path / "floats" / "model.safetensors").items()}

    def as_list(tensors):
        for prefix in [key.removesuffix("gate_up_proj") for key in tensors if key.endswith("experts.gate_up_proj")]:
            stacks = *floats[f"{prefix}gate_up_proj"].chunk(2, 2), floats[f"{prefix}down_proj"]
            del tensors[f"{prefix}gate_up_proj"], tensors[f"{prefix}down_proj"]
            for layer, stack in zip(("gate", "up", "down"), stacks, strict=True):
                for at, weight in enumerate(stack):
                    stored, rounded = quantized.compressed(weight.t().contiguous(), "float8")
                    tensors |= {f"{prefix}{at}.{layer}_proj.weight{suffix}": t for suffix, t in stored.items()}
                    weight.copy_(rounded.t())

    quantized.edit(tmp_path, as_list)
    save_file(floats, tmp_path / "floats" / "model.safetensors", {"format": "pt"})
    for held, _ in ranks(2).run(_equals_one_process, tmp_path):
        assert any(name.endswith("experts.gate_up_proj") for name in held)


def _reads_and_holds(folder):
    read, original = [], StoredWeight.read_codes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredWeight, "read_codes", lambda *args: read.append(original(*args)) or read[-1])
        parallel, model = pair(folder, dtype=torch.bfloat16)
    layers = [p for p in parallel.model.layers.parameters() if p.dim() == 2]
    held = sum(part.untyped_storage().nbytes() for p in layers for part in p.parts if part is not None)
    assert held == sum(p.nbytes for p in layers)
    with torch.no_grad():
        got, want = (side(tokens(2, 9)).logits for side in (parallel, model))
    assert got.dtype == torch.bfloat16 and (got - want).abs().max() < 0.05 * want.abs().max()
    return sum(map(torch.numel, read)) / model.num_parameters(), held / sum(2 * p.numel() for p in layers)


@pytest.mark.parametrize(
    ("scheme", "changes", "most"), [("fp8", {"block": (128, 128)}, 0.56), ("int4", {"group_size": 128}, 0.31)]
)
def test_a_rank_reads_only_its_codes_and_keeps_them_narrow(ranks, tmp_path, scheme, changes, most):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
    quantized.write(tiny("llama", **sizes), tmp_path, scheme, **changes)
    for read, held in ranks(2).run(_reads_and_holds, tmp_path):
        assert read < 0.51 and held < most


def _with_lora(model, **options):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **options))


def _trains_lora(folder, out, **options):
    import peft

    sides = [_with_lora(side, **options).train() for side in pair(folder)]
    sides[0].gradient_checkpointing_enable()
    for side in sides:
        optimizer = torch.optim.AdamW(side.parameters(), lr=1e-3, eps=1e-3)
        for length in (5, 21):
            side(input_ids=tokens(2, length), labels=tokens(2, length)).loss.backward()
            torch.nn.utils.clip_grad_norm_(side.parameters(), 1.0)
            optimizer.step()
    assert_same_step(*(side.eval() for side in sides), input_ids=tokens(2, 6), use_cache=False)
    want = sides[1](tokens(2, 5)).logits
    sides[0].save_pretrained(out)
    served = peft.PeftModel.from_pretrained(pair(folder)[0], out)
    assert len(narrow(served)) == len(narrow(sides[0])) > 0
    assert_same_outputs(served(tokens(2, 5)).logits, want)
    assert_same_outputs(served.merge_and_unload()(tokens(2, 5)).logits, want)


def test_lora_trains_saves_and_merges(ranks, written, tmp_path):
    ranks(3).run(_trains_lora, written(), tmp_path, target_modules="all-linear", modules_to_save=["lm_head"])


@pytest.mark.slow
def test_lora_on_stacked_experts_and_on_an_embedding(ranks, written, tmp_path):
    targets = {"target_modules": ["embed_tokens", "o_proj"], "target_parameters": ["experts.down_proj"]}
    ranks(2).run(_trains_lora, written("qwen3_moe", tie_word_embeddings=False), tmp_path, **targets)


def _lora_on_stages(folder):
    parallel, model = (_with_lora(side, target_modules="all-linear") for side in pair(folder, mesh_of(pp=2)))
    for schedule in ("1f1b", "zero_bubble"):
        assert_same_scheduled_step(codegen.pipeline(parallel, 2, schedule), parallel, model, labelled(4, 7))
    assert_same_outputs(parallel.merge_and_unload()(tokens(2, 5)).logits, model(tokens(2, 5)).logits)


@pytest.mark.slow
def test_lora_on_stages(ranks, written):
    ranks(2).run(_lora_on_stages, written())


def _data_parallel(folder, wrapper):
    mesh = mesh_of(dp=2, tp=2)
    parallel, model = (_with_lora(side, target_modules="all-linear").train() for side in pair(folder, mesh))
    before = narrow(parallel)
    take_steps(parallel, model, mesh, wrapper)
    assert narrow(parallel) == before


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_lora_under_data_parallelism(ranks, written, wrapper):
    ranks(4).run(_data_parallel, written(), wrapper)


def _in_a_script(folder, out):
    parallel, model = pair(folder)
    weight, full, before = parallel.get_parameter(DOWN), model.get_parameter(DOWN), narrow(parallel)
    assert_same_outputs((weight.norm(), weight[3], weight @ torch.ones(112)), (full.norm(), full[3], full.sum(1)))
    with codegen.whole(weight) as gathered:
        assert torch.equal(gathered, full)
    assert parallel.num_parameters() == model.num_parameters()

    writes = (
        lambda: weight.data.add_(2),
        lambda: weight.data.view(-1).zero_(),
        lambda: weight.data[:, 3:].zero_(),
        lambda: codegen.local(weight)[:, :2].zero_(),
        lambda: setattr(weight, "data", torch.zeros(weight.shape)),
        lambda: torch.nn.init.normal_(weight),
    )
    for write in writes:
        with pytest.raises(ShardError, match=f"{DOWN} is quantized, and cannot be changed"):
            write()
    parallel.load_state_dict(model.state_dict())
    codegen.save_state({"model": parallel}, out / "state")
    dcp.load({"model": parallel}, checkpoint_id=out / "state")
    torch.save(parallel.state_dict(), out / "state.pt")
    codegen.save_pretrained(parallel, out / "saved")
    dist.barrier()
    assert_bit_equal(torch.load(out / "state.pt"), model.state_dict())
    assert_bit_equal(type(model).from_pretrained(out / "saved").state_dict(), model.state_dict())

    alive = parallel(tokens(2, 5)).logits
    assert parallel.double().float().share_memory() is parallel and alive.requires_grad
    trainer = transformers.Trainer(parallel, transformers.TrainingArguments(out, use_cpu=True, report_to=[]))
    with pytest.raises(InstallError, match="add a LoRA adapter"):
        trainer.train()

    twin = copy.deepcopy(parallel).double()
    assert narrow(twin) == narrow(parallel) == before and (twin.dtype, parallel.dtype) == (torch.float64, torch.float32)
    want = model(tokens(2, 5)).logits
    assert_same_outputs(twin(tokens(2, 5)).logits.float(), want)
    assert_same_outputs(parallel.bfloat16().float().get_parameter(DOWN).norm(), full.norm())
    with torch.autocast("cpu"):
        got = twin.float()(tokens(2, 5)).logits
    assert got.dtype == torch.bfloat16 and (got - want).abs().max() < 0.05 * want.abs().max()


def test_a_script_reads_floats_and_cannot_write(ranks, written, tmp_path):
    ranks(3).run(_in_a_script, written(), tmp_path)


def _in_floats(folder):
    parallel, model = pair(folder, dequantize=True)
    assert not narrow(parallel)
    assert_same_step(parallel, model, input_ids=tokens(2, 5), use_cache=False)


def test_dequantize_gives_weights_that_train(ranks, written):
    ranks(3).run(_in_floats, written(scheme="int4-zeros"))


def _decodes_compiled(folder, sizes):
    torch.compiler.reset()
    parallel, model = pair(folder, mesh_of(**sizes))
    compilations = codegen.compile_decode(parallel)
    with mock.patch.object(Quantized, "dequantized", side_effect=AssertionError("a whole weight was dequantized")):
        assert_same_text(parallel, model, tokens=8)
    assert [each.graphs for each in compilations] == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme", "axis"),
    [("llama", "fp8", "tp"), ("llama", "int4-zeros", "tp"), ("qwen3_moe", "fp8", "tp"), ("qwen3_moe", "fp8", "ep")],
)
def test_compiled_decoding(ranks, written, name, scheme, axis):
    ranks(2).run(_decodes_compiled, written(name, scheme), {axis: 2})


def _trains_compiled(folder):
    assert_compiles(*pair(folder), language_step)


@pytest.mark.slow
def test_a_compiled_training_step(ranks, written):
    ranks(2).run(_trains_compiled, written())


def _of_the_library(folder, want):
    parallel = codegen.from_pretrained(folder, mesh=tp_mesh(), dtype=torch.float32)
    assert len(narrow(parallel)) == 14
    assert_same_outputs(parallel(tokens(2, 7)).logits, want)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16"])
def test_a_folder_that_compressed_tensors_wrote_equals_transformers(ranks, tmp_path, preset):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny("llama", hidden_size=128, intermediate_size=384, head_dim=32, num_hidden_layers=2)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = layer.weight.detach().view(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), layer.quantization_scheme.weights)
        layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ranks(2).run(_of_the_library, tmp_path, plain(tokens(2, 7)).logits.detach())


def _refuses(folder):
    def refused(cause, settings, change=None, **options):
        def write():
            quantized.set_settings(folder, settings)
            quantized.edit(folder, change or len)

        on_first_rank(write)
        with pytest.raises(CheckpointError, match=cause):
            codegen.from_pretrained(folder / "quantized", mesh=tp_mesh(), **options)

    fp8, int4 = quantized.settings_of("fp8"), quantized.settings_of("int4")
    for method in ("gptq", "awq", "mxfp4", "one-that-is-unknown"):
        refused(f"quantized with {method}, and only", {"quant_method": method})
    refused("bitsandbytes", {"load_in_4bit": True})
    refused("fmt='e5m2'", fp8 | {"fmt": "e5m2"})
    refused("nvfp4-pack-quantized", int4 | {"format": "nvfp4-pack-quantized"})
    refused("compressed-tensors' int3", quantized.settings_of("int4", num_bits=3))
    refused("with transforms", int4 | {"transform_config": {"config_groups": {}}})
    refused("sparse-24-bitmask", int4 | {"sparsity_config": {"format": "sparse-24-bitmask"}})
    refused("quantization_config cannot be read", fp8 | {"weight_block_size": [0, 1]})
    refused("do not fit .* blocks of 128 by 128", fp8 | {"weight_block_size": [128, 128]})
    refused("no quantization_config", None)
    refused("leave out quantization_config", fp8, quantization_config=transformers.FineGrainedFP8Config())
    refused(f"{DOWN} holds a NaN", fp8, lambda tensors: tensors[DOWN].view(torch.uint8)[5, -1].fill_(255))
    refused(f"{DOWN} is quantized, and has no scales", fp8, lambda tensors: tensors.pop(f"{DOWN}_scale_inv"))


def test_other_formats_and_broken_files_are_refused_by_name(ranks, tmp_path):
    quantized.write(tiny("llama", **ODD), tmp_path, "fp8")
    ranks(3).run(_refuses, tmp_path)
