"""Expert parallelism on a mesh with an ep axis, against one process."""

import functools
import warnings
from unittest import mock

import expert_models as plain
import pytest
import torch
import torch.distributed as dist
from equality import (
    CONFIGS,
    assert_same_generation,
    assert_same_outputs,
    assert_same_step,
    perturbed,
    share,
    tiny,
    tokens,
)
from expert_parallel import emitted, mesh_of, spread
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import codegen
from codegen.cli import main
from codegen.plan.errors import CodegenError
from codegen.runtime.collectives import eager
from codegen.runtime.parallel.experts import region
from codegen.runtime.sharding.parameters import full_gradients
from codegen.runtime.transport import cuda_graphs

KINDS = {
    plain.Routed: "routed_experts",
    plain.Picked: "picked_experts",
    plain.Sorted: "sorted_experts",
    plain.Dense: "dense_experts",
    plain.Listed: "listed_experts",
    plain.BySlot: "listed_experts",
    plain.Soft: "listed_experts",
}


def plain_blocks(block, count, folder):
    model = plain.network(block, count, slots=1 if count == 2 else 2)
    emitted(model, folder, ep=dist.get_world_size())
    for crowded in (None, 0, count - 1):
        if crowded is not None:
            plain.crowd(model, crowded)
        parallel, _ = spread(model, folder, shared_memory=crowded != 0)
        for shape in ((3, 7), (1, 1), (1, 3)):
            assert_same_step(parallel, model, plain.rows(*shape))
            with torch.no_grad():
                assert_same_outputs(parallel(plain.rows(*shape)), model(plain.rows(*shape)))
        assert_same_outputs(codegen.full_state_dict(parallel), model.state_dict())
    assert share(parallel, model) < 0.85
    return codegen.plan.load(folder / "plan.json").injections[0].local_compute_fn.path


@pytest.mark.parametrize("block", KINDS)
def test_each_kind_of_block_equals_one_process(ranks, tmp_path, block):
    assert set(ranks(2).run(plain_blocks, block, 5, tmp_path)) == {KINDS[block]}


@pytest.mark.parametrize("block", [plain.Routed, plain.Dense, plain.Listed])
def test_ranks_without_an_expert(ranks, tmp_path, block):
    assert set(ranks(4).run(plain_blocks, block, 2, tmp_path)) == {KINDS[block]}


def modes(block, folder):
    model = plain.network(block, slots=1)
    plain.crowd(model, 4)
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    for x in (plain.rows(3, 7), plain.rows(1, 2)):
        for side in (model, parallel):
            side.forward = functools.partial(checkpoint, type(side).forward, side, use_reentrant=False)
        assert_same_step(parallel, model, x)
        del model.forward, parallel.forward
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(parallel(x), model(x), atol=0.1, rtol=0.05)

    for side in (model, parallel):
        for name, parameter in side.named_parameters():
            parameter.requires_grad_("experts" in name)
    for side in (model, parallel):
        side.zero_grad()
        side(plain.rows(3, 7)).square().sum().backward()
    want = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_same_outputs(full_gradients(parallel), want)


@pytest.mark.parametrize("block", [plain.Routed, plain.Listed])
def test_an_idle_rank_under_checkpointing_autocast_and_frozen_weights(ranks, tmp_path, block):
    ranks(2).run(modes, block, tmp_path)


def compiled(block, backend, folder):
    model = plain.network(block)
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    torch.compiler.reset()
    parallel.compile(backend=backend, fullgraph=block not in (plain.Listed, plain.Sorted))
    for seed in range(2):
        assert_same_step(parallel, model, plain.rows(3, 7, seed=seed))
        assert not eager._graphs, "the kept autograd graphs end with the step"
    with torch.no_grad():
        assert_same_outputs(parallel(plain.rows(3, 7)), model(plain.rows(3, 7)))


@pytest.mark.parametrize(
    ("block", "backend"),
    [
        (plain.Routed, "aot_eager"),
        *(pytest.param(block, "inductor", marks=pytest.mark.slow) for block in list(KINDS)[:5]),
    ],
)
def test_compiled(ranks, tmp_path, block, backend):
    ranks(2).run(compiled, block, backend, tmp_path)


def without_waiting(block, count, folder):
    model = plain.network(block, count, slots=min(count, 2))
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    for x in (plain.rows(1, 1), plain.rows(2, 3)):
        with mock.patch.object(cuda_graphs, "has_graphs", lambda _: True), mock.patch.object(region, "InPlace", None):
            assert_same_step(parallel, model, x)


@pytest.mark.parametrize(("block", "count"), [(plain.Routed, 5), (plain.Picked, 3), (plain.Routed, 2)])
def test_a_devices_way_with_few_tokens(ranks, tmp_path, block, count):
    ranks(2).run(without_waiting, block, count, tmp_path)


def dense_work(folder):
    model = tiny("qwen2_moe", num_hidden_layers=1, layer_types=["full_attention"])
    work = {}
    for name, options in {"shared": {}, "repeated": {"tp": 1}}.items():
        parallel, _ = spread(model, emitted(model, folder / name, ep=2, **options))
        assert_same_step(parallel, model, input_ids=tokens(2, 9), use_cache=False)
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            parallel(tokens(2, 9), use_cache=False)
        work[name] = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert work["shared"] < 0.55 * work["repeated"]
    folded, _ = spread(model, folder / "shared", mesh_of(dp=2))
    assert folded.lm_head.weight.shape == model.lm_head.weight.shape and share(folded, model) < 0.9
    assert_same_step(folded, model, input_ids=tokens(2, 9), use_cache=False)


def test_the_ranks_of_an_ep_axis_share_the_dense_work(ranks, tmp_path):
    ranks(2).run(dense_work, tmp_path)


def randomness(folder):
    model = plain.network(plain.BySlot).train()
    parallel, _ = spread(model, emitted(model, folder / "noise", ep=2))
    results, calls = [], []
    parallel.layers[0].gate.register_forward_hook(lambda *_: calls.append(1))
    for side in (model, parallel):
        torch.manual_seed(1)
        results.append(side(plain.rows(3, 7)))
    assert_same_outputs(results[1], results[0])
    assert len(calls) == 1

    model = plain.network(plain.Listed, dropout=0.5).train()
    parallel, _ = spread(model, emitted(model, folder / "dropout", ep=2))
    first, second = (parallel(plain.rows(3, 7)) for _ in range(2))
    assert not torch.allclose(first, second)
    return first.tolist(), torch.rand(1).item()


def test_a_noisy_router_runs_once_and_dropout_keeps_the_ranks_alike(ranks, tmp_path):
    first, second = ranks(2).run(randomness, tmp_path)
    assert first == second


def architecture(name, changes, implementations, folder):
    warnings.simplefilter("ignore")
    model = tiny(name, **changes)
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    assert share(parallel, model) < 0.9
    for implementation in implementations:
        for side in (model, parallel):
            side.set_experts_implementation(implementation)
        for ids in (tokens(2, 11), tokens(1, 1)):
            labels = {"labels": ids} if ids.numel() > 1 else {}
            assert_same_step(parallel, model, input_ids=ids, use_cache=False, output_router_logits=True, **labels)
    assert assert_same_generation(parallel, model)


@pytest.mark.parametrize(
    "name, changes, implementations",
    [
        ("qwen3_moe", {"num_experts": 5, "num_hidden_layers": 2}, ("eager", "grouped_mm", "batched_mm")),
        pytest.param("gpt_oss", {}, ("eager", "grouped_mm", "batched_mm"), marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {}, ("grouped_mm",), marks=pytest.mark.slow),
        pytest.param("jetmoe", {}, ("eager",), marks=pytest.mark.slow),
    ],
)
def test_transformers_with_router_logits_and_auxiliary_loss(ranks, tmp_path, name, changes, implementations):
    ranks(2).run(architecture, name, changes, implementations, tmp_path)


def logs(folder):
    model = plain.network(plain.Routed, 4)
    parallel, report = spread(model, emitted(model, folder, ep=2))
    found = []
    for x in (plain.rows(4, 8), plain.rows(1, 2)):
        with codegen.record(parallel) as log, torch.no_grad():
            parallel(x)
        found.append([op for op in log if op.boundary == "layers.0.experts"])
    index = model.layers[0].gate(model.first(plain.rows(4, 8))).topk(2).indices.flatten(0, 1)
    return found, index.clamp(max=3).tolist(), str(report)


def test_the_op_log_shows_loads_and_that_a_token_travels_to_a_rank_once(ranks, tmp_path):
    for rank, ((many, few), index, report) in enumerate(ranks(2).run(logs, tmp_path)):
        loads = {op.expert: op.tokens for op in many if op.expert is not None}
        assert loads == {e: sum(row.count(e) for row in index) for e in (2 * rank, 2 * rank + 1)}
        _, rows, *_ = sent = [op for op in many if op.kind == "comm"]
        assert [op.name for op in sent] == ["all_gather", *["all_to_all"] * 3, "all_gather"]
        trips = sum(len({e // 2 for e in row}) for row in index[16 * rank :][:16])
        assert rows.bytes == trips * plain.WIDTH * 4 and trips < 32
        assert [op.name for op in few if op.kind == "comm"] == ["all_reduce"]
        assert "all_to_all via shared_memory" in report and "for a few tokens" in report


@pytest.mark.parametrize(
    "block, reason",
    [
        (plain.Capped, "their results change"),
        (plain.Peeking, "code outside them uses experts.0.3.bias"),
        (plain.Inline, "no module computes just the experts"),
        (plain.Chained, "no mixture-of-experts block"),
    ],
)
def test_what_cannot_be_proven_stays_replicated_with_a_reason(block, reason):
    plan = codegen.freeze(plain.network(block), ep=2)
    assert not plan.injections and not plan.param_plan
    assert reason in " ".join(plan.replicated.values())


def test_an_override_keeps_one_block_replicated():
    plan = codegen.freeze(plain.network(plain.Routed), ep=2, overrides={"layers.0": "replicate"})
    assert [rule.match for rule in plan.injections] == [("layers.2.experts",)]


@pytest.mark.parametrize(
    "block, old, new, cause",
    [
        (plain.Routed, '"experts": 5', '"experts": 4', "does not run over 4 experts"),
        (plain.Routed, '"S(0)"', '"S(1)"', "its injection needs S(0)"),
        (plain.Routed, '"S(0)"', '"R"', "no parameter is sharded on ep"),
        (plain.Routed, '"counters"', '"counter"', "has no keyword 'counter'"),
        (plain.Routed, '"rows": "x"', '"rows": "x); print(1"', "has no argument"),
        (plain.Listed, "C(0,0:1|)", "C(0,|0:1)", "its injection needs C(0,0:1|)"),
    ],
)
def test_an_edited_plan_is_refused(tmp_path, block, old, new, cause):
    text = codegen.plan.files.dumps(codegen.freeze(plain.network(block), ep=2))
    assert old in text
    (tmp_path / "plan.json").write_text(text.replace(old, new))
    with pytest.raises(CodegenError) as error:
        codegen.emit(tmp_path / "plan.json")
    assert cause in str(error.value)


SMALL = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
DECODER = SMALL | {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
OTHERS = {
    "llama4_text": DECODER
    | {"num_hidden_layers": 1, "head_dim": 8, "intermediate_size": 24, "intermediate_size_mlp": 24}
    | {"num_local_experts": 3, "num_experts_per_tok": 1},
    "dbrx": SMALL
    | {"d_model": 32, "n_heads": 4, "n_layers": 1, "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"hidden_size": 32, "ffn_hidden_size": 24, "moe_num_experts": 3, "moe_top_k": 2}},
    "switch_transformers": SMALL
    | {"d_model": 32, "d_kv": 8, "d_ff": 24, "num_heads": 4, "num_experts": 3, "num_layers": 2}
    | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
}


def other_layouts(name, folder):
    import transformers

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **OTHERS[name])
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = perturbed(auto.from_config(config))
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    for ids in (tokens(2, 11), tokens(1, 1)):
        more = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        assert_same_step(parallel, model, input_ids=ids, use_cache=False, **more)
    plan = codegen.plan.load(folder / "plan.json")
    return [rule.local_compute_fn.path for rule in plan.injections][:1], plan.replicated


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kind",
    [("llama4_text", "dense_experts"), ("dbrx", "routed_experts"), ("switch_transformers", "listed_experts")],
)
def test_other_layouts_in_transformers(ranks, tmp_path, name, kind):
    assert ranks(2).run(other_layouts, name, tmp_path)[0] == ([kind], {})


def listed():
    return plain.network(plain.Listed)


@pytest.mark.parametrize("model", [str(CONFIGS / "qwen3_moe"), "test_experts:listed"])
def test_check_explain_and_trace(tmp_path, capsys, model):
    plan = str(tmp_path / "plan.json")
    assert main(["freeze", model, "--ep", "2", "-o", plan]) == 0
    for command in ("emit", "check", "explain"):
        assert main([command, plan]) == 0
    capsys.readouterr()
    assert main(["trace", plan]) == 0
    assert "all_to_all" in capsys.readouterr().out


@pytest.mark.slow
def test_verify(tmp_path):
    plan = str(tmp_path / "plan.json")
    assert main(["freeze", str(CONFIGS / "qwen3_moe"), "--ep", "2", "-o", plan]) == 0
    assert main(["verify", plan]) == 0
