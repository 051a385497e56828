"""diffusers' transformers against one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from checkpoints import assert_bit_equal
from diffusion_models import build
from equality import assert_same_outputs, assert_same_step, emit_on_first_rank, on_first_rank, share, tp_mesh
from expert_parallel import mesh_of

import codegen
from codegen.check.verify import verify

pytestmark = pytest.mark.slow
MODELS = ["flux", "sd3", "wan"]


def installed(name, sequence_parallel=False, **axes):
    model, batch = build(name)
    codegen.install(
        parallel := copy.deepcopy(model),
        mesh=mesh_of(**axes),
        example_inputs=batch,
        sequence_parallel=sequence_parallel,
    )
    return parallel, model, batch


def _step(name, axes):
    parallel, model, batch = installed(name, **axes)
    with codegen.record(parallel) as log:
        assert_same_step(parallel, model, **batch)
    assert "cp" not in axes or any(op.boundary.endswith(("attn", "attn1")) and op.name != "all_reduce" for op in log)
    parallel.train().enable_gradient_checkpointing()
    assert_same_step(parallel, model, **batch)
    assert "tp" not in axes or share(parallel, model) < 0.6


@pytest.mark.parametrize("axes", [{"tp": 2}, {"cp": 3}, {"cp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(ranks, name, axes):
    ranks(math.prod(axes.values())).run(_step, name, axes)


def _cached_before_install(folder):
    import diffusers

    model, batch = build("flux")
    emit_on_first_rank(model, folder, cp=2, example_inputs=batch)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
    with pytest.raises(codegen.InstallError, match="forward"):
        codegen.install(model, folder, mesh_of(cp=2))


def test_a_cache_from_before_install_is_refused(ranks, tmp_path):
    ranks(2).run(_cached_before_install, tmp_path)


def _round_trip(name, folder):
    model, batch = build(name)
    on_first_rank(lambda: model.save_pretrained(folder / "transformer", max_shard_size="200KB"))
    options = {"subfolder": "transformer", "torch_dtype": torch.bfloat16}
    parallel = codegen.from_pretrained(folder, mesh=tp_mesh(), example_inputs=batch, **options)
    assert share(parallel, model) < 0.6
    assert_bit_equal(codegen.full_state_dict(parallel), type(model).from_pretrained(folder, **options).state_dict())

    parallel = codegen.from_pretrained(folder / "transformer", mesh=tp_mesh(), example_inputs=batch)
    assert_same_step(parallel, model, **batch)
    for size in ("10GB", "100KB", "10GB"):
        for side in (parallel, model):
            torch.optim.SGD(side.parameters(), lr=1e-3).step()
        parallel.save_pretrained(folder / "transformer", is_main_process=dist.get_rank() == 0, max_shard_size=size)
        loaded = type(model).from_pretrained(folder / "transformer")
        assert_bit_equal(loaded.state_dict(), codegen.full_state_dict(parallel))


@pytest.mark.parametrize("name", MODELS)
def test_loading_in_slices_and_saving(ranks, tmp_path, name):
    ranks(2).run(_round_trip, name, tmp_path)


def _lora(folder):
    import peft
    from diffusers import FluxPipeline
    from safetensors.torch import load_file

    parallel, model, batch = installed("flux", tp=2)
    for side in (parallel, model):
        torch.manual_seed(0)
        side.add_adapter(peft.LoraConfig(r=3, target_modules=["to_q", "to_out.0", "proj_out"], init_lora_weights=False))
    parallel.save_lora_adapter(folder / "adapter")
    FluxPipeline.save_lora_weights(folder / "pipeline", peft.get_peft_model_state_dict(parallel))
    codegen.save_pretrained(parallel, folder / "all")
    assert_bit_equal(
        load_file(folder / "adapter/pytorch_lora_weights.safetensors"), peft.get_peft_model_state_dict(model)
    )
    assert_bit_equal(load_file(folder / "all/diffusion_pytorch_model.safetensors"), model.state_dict())

    fresh = installed("flux", tp=2)[0]
    absent = dict.fromkeys(["scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    FluxPipeline(transformer=fresh, **absent).load_lora_weights(str(folder / "pipeline"))
    model.set_adapters("default", 3 / 8)  # the file does not hold lora_alpha
    assert_same_outputs(fresh(**batch), model(**batch))


def test_a_lora_is_saved_and_loaded(ranks, tmp_path):
    ranks(2).run(_lora, tmp_path)


def test_verify_builds_the_model_from_the_plan(ranks):
    model, batch = build("flux")
    assert verify(codegen.freeze(model, tp=2, example_inputs=batch), pool=ranks(2)).ok


def _cached(name, kind, axes):
    import diffusers

    now = [0]
    clock = {"current_timestep_callback": lambda: now[0], "spatial_attention_block_skip_range": 2}
    taylor = {"taylor_factors_dtype": torch.float32, "cache_identifiers": [r".*blocks\.\d\.attn\d?"]}
    config = {
        "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=0.2),
        "magnitude": lambda: diffusers.MagCacheConfig(num_inference_steps=6, mag_ratios=[1.0, 0.99] * 3),
        "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(**clock),
        "taylor": lambda: diffusers.TaylorSeerCacheConfig(2, 1, **taylor),
        "lite": lambda: diffusers.TaylorSeerCacheConfig(2, 1, use_lite_mode=True, taylor_factors_dtype=torch.float32),
    }[kind]
    (parallel, model, batch), results = installed(name, **axes), []
    plain = copy.deepcopy(model)
    for side in (parallel, model, plain):
        if side is not plain:
            side.enable_cache(config())
        results.append([])
        for now[0], scale in zip(range(700, 100, -100), (1, 1.001, 1.002, -2, -2.001, 3), strict=True):
            with torch.no_grad(), side.cache_context("cond"):
                results[-1].append(side(**batch | {"hidden_states": batch["hidden_states"] * scale}).sample)
    assert not torch.equal(torch.stack(results[1]), torch.stack(results[2])), "no step was skipped"
    assert_same_outputs(results[0], results[1])
    parallel.disable_cache()
    assert_same_step(parallel, plain, **batch)


@pytest.mark.parametrize("axes", [{"tp": 3}, {"cp": 2}, {"cp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("kind", ["first block", "magnitude", "broadcast", "taylor", "lite"])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_step_caches(ranks, name, kind, axes):
    ranks(math.prod(axes.values())).run(_cached, name, kind, axes)


@pytest.mark.parametrize("axes", [{"tp": 4}, {"cp": 2, "tp": 2}], ids=str)
def test_a_measuring_cache_under_sequence_parallelism(ranks, axes):
    ranks(4).run(_cached, "wan", "first block", {**axes, "sequence_parallel": True})
