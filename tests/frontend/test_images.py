"""Vision-language models, from their configs alone."""

import pytest
import torch
import transformers
from equality import tiny

import codegen
from codegen.check.trace import trace
from codegen.check.verify import verify
from codegen.harness import examples
from codegen.harness.models import build_named
from codegen.plan.files import dumps

TEXT = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 97, "num_hidden_layers": 1, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TOWER = {"hidden_size": 32, "intermediate_size": 47, "patch_size": 4}
GRID = TOWER | {"depth": 2, "num_heads": 4, "out_hidden_size": 64}
SQUARE = TOWER | {"num_attention_heads": 4, "num_hidden_layers": 2, "image_size": 16}
LLAMA, CLIP = TEXT | {"model_type": "llama"}, SQUARE | {"model_type": "clip_vision_model"}
CONFIGS = {
    "qwen2_5_vl": (TEXT | ROTARY, GRID | {"window_size": 16}, {}),
    "llava": (LLAMA, CLIP, {}),
    "qwen3_vl": (TEXT | ROTARY, GRID | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}, {}),
    "llava_next": (LLAMA, CLIP, {"image_grid_pinpoints": [[16, 32], [32, 16]]}),
    "gemma3": (TEXT, SQUARE, {"mm_tokens_per_image": 4}),
    "idefics3": (LLAMA, SQUARE, {"pad_token_id": 0}),
    "mistral3": (TEXT | {"model_type": "mistral"}, SQUARE | {"model_type": "pixtral", "image_size": 64}, {}),
    "paligemma": (TEXT | {"model_type": "gemma"}, SQUARE, {"projection_dim": 64, "hidden_size": 64}),
    "internvl": (TEXT | {"model_type": "qwen2"}, SQUARE | {"image_size": [16, 16], "patch_size": [4, 4]}, {}),
}
KINDS = [name if at < 2 else pytest.param(name, marks=pytest.mark.slow) for at, name in enumerate(CONFIGS)]


def saved(name, folder):
    text, vision, more = CONFIGS[name]
    config = transformers.AutoConfig.for_model(name, text_config=dict(text), vision_config=dict(vision), **more)
    config.image_token_id = 500
    config.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", KINDS)
def test_the_tower_is_sharded_and_verify_and_trace_run_it(name, ranks, tmp_path):
    plan = codegen.freeze(saved(name, tmp_path), tp=2)
    assert any("vis" in path for path in plan.param_plan)
    report = verify(plan, pool=ranks(2))
    assert report.ok and [each.stage for each in report.compared] == ["forward", "backward", "decode"]
    assert any("vis" in op.boundary for op in trace(plan).ops)
    assert trace(plan, decode=True).ops


def test_a_shrunk_model_keeps_its_image(ranks, tmp_path):
    plan = codegen.freeze(saved("qwen2_5_vl", tmp_path), tp=2)
    full = verify(plan, pool=ranks(2)).parameters
    report = verify(plan, pool=ranks(2), memory_gib=0.9 * full * 24 / 2**30)
    assert report.ok and any("vocab_size" in change for change in report.shrunk)


def test_a_plan_keeps_the_places_of_an_image_and_none_of_the_text(tmp_path):
    model = build_named(saved("llava", tmp_path)).model
    ids = torch.tensor([[7, 437, *[500] * 16, 439, 3]])
    plan = codegen.freeze(model, tp=2, example_inputs={"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)})
    assert torch.equal(examples.make(plan.source.inputs)["input_ids"] == 500, ids == 500)
    assert "437" not in dumps(plan.source.inputs) and "439" not in dumps(plan.source.inputs)


def test_a_long_example_chooses_experts_that_exist():
    model = tiny("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=0, n_routed_experts=256, n_group=8)
    assert codegen.freeze(model, tp=2, example_inputs={"input_ids": torch.randint(2, 250, (1, 256))}).param_plan
