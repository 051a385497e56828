"""generate() over a sharded cache beside one process, and a schedule's way from the plan to the trace."""

import json
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from context_parallel import installed, mesh_of
from equality import assert_same_outputs, tiny, tokens
from folders import CONFIGS, ROOT

import codegen
from codegen.check.trace import trace
from codegen.cli import main
from codegen.plan import save
from codegen.plan.schedules import KINDS
from codegen.runtime.parallel.context.decode.layers import ShardedLayer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
slow = pytest.mark.slow


def generated_alike(parallel, model, prompt, caches=(None, None), **options):
    """Returns both results. The first row is padded on the left."""
    mask = torch.ones_like(prompt)
    mask[0, : min(3, prompt.shape[1] - 1) * (len(prompt) > 1)] = 0
    options |= {"max_new_tokens": 8, "min_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    got, want = (
        side.generate(prompt, attention_mask=mask, past_key_values=cache, do_sample=False, **options)
        for side, cache in zip((parallel, model), caches, strict=True)
    )
    assert_same_outputs((got.sequences, got.logits), (want.sequences, want.logits))
    return got, want


def check_generation(name, folder, changes, options):
    warnings.simplefilter("ignore")
    model = tiny(name, **changes)
    parallel, size = installed(model, folder, **options), dist.get_world_size() // options.get("tp", 1)
    generated_alike(parallel, model, tokens(1, 1))
    generated_alike(parallel, model, tokens(2, 11), num_beams=3)
    got, want = generated_alike(parallel, model, tokens(2, 13))
    pairs = zip(got.past_key_values.layers, want.past_key_values.layers, strict=True)
    counts = [(ours.keys.shape[2], full.keys.shape[2]) for ours, full in pairs if isinstance(ours, ShardedLayer)]
    assert counts and all(full // size <= ours <= -(-full // size) for ours, full in counts)
    second_turn = torch.cat([want.sequences, tokens(2, 9)], 1)
    generated_alike(parallel, model, second_turn, (got.past_key_values, want.past_key_values))
    if name in ("llama", "mistral"):
        generated_alike(parallel, model, tokens(1, 4).repeat(1, 3), prompt_lookup_num_tokens=3)  # crops
        generated_alike(parallel, model, tokens(2, 17), prefill_chunk_size=7)
        for length in (2, 11):
            generated_alike(parallel, model, tokens(2, length), cache_implementation="static")


@pytest.mark.parametrize(
    ("name", "size", "changes", "options"),
    [
        ("mistral", 3, {}, {"decode_merge": "chain"}),
        ("gpt_oss", 2, {}, {"decode_merge": "all"}),
        ("gemma2", 2, {"attn_logit_softcapping": 0.5}, {"decode_merge": "tree"}),
        ("llama", 4, {}, {"decode_merge": "two_level", "tp": 2}),
        pytest.param("gpt_oss", 4, {}, {"tp": 2}, marks=slow),
        pytest.param("deepseek_v3", 3, {}, {}, marks=slow),
        pytest.param("llama4_text", 2, {"attention_chunk_size": 5}, {}, marks=slow),
        pytest.param("falcon_h1", 2, {"mamba_chunk_size": 8}, {}, marks=slow),
        pytest.param("qwen3_next", 2, {}, {}, marks=slow),
        pytest.param("diffllama", 2, {}, {}, marks=slow),
        pytest.param("gpt2", 2, {}, {}, marks=slow),
    ],
)
def test_generation_equals_one_process(ranks, tmp_path, name, size, changes, options):
    ranks(size).run(check_generation, name, str(tmp_path / "generated"), changes, options)


def smollm_tokens(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    if folder:
        codegen.install(model, folder, mesh_of(("cp", dist.get_world_size())))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer("The three largest rivers of Europe, and the seas that they reach, are", return_tensors="pt")
    result = model.generate(**prompt, max_new_tokens=16, do_sample=False, return_dict_in_generate=True)
    return result.sequences[0].tolist(), result.past_key_values.layers[-1].keys.shape[2]


@slow
@pytest.mark.parametrize("size", [2, 3])
def test_smollm2_generates_the_single_process_tokens(ranks, tmp_path, size):
    want, length = smollm_tokens(None)
    for kind in KINDS:
        folder = codegen.emit(codegen.freeze(SMOLLM, cp=size, decode_merge=kind), tmp_path / kind)
        assert ranks(size).run(smollm_tokens, folder) == [(want, len(range(r, length, size))) for r in range(size)]


@pytest.fixture(scope="module")
def one_kv_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_kv_head")
    changes = {"num_attention_heads": 8, "num_key_value_heads": 1, "num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(json.loads((CONFIGS / "llama/config.json").read_text()) | changes))
    return folder


def logged_token(config, folder, axes):
    model, prompt = tiny(config), tokens(1, 40)
    with torch.no_grad():
        want = model(prompt).logits[:, -1:]
        codegen.install(model, folder, mesh_of(*axes.items()), debug=True)
        cache = model(prompt[:, :-1], use_cache=True).past_key_values
        with codegen.record(model) as log:
            assert_same_outputs(model(prompt[:, -1:], past_key_values=cache).logits, want)
    return log


@pytest.mark.parametrize(
    ("axes", "kind", "counts"),
    [
        ({"cp": 2, "tp": 2}, "all", (4, 12, 1, 4)),
        pytest.param({"cp": 8}, "chain", (7, 21, 7, 1), marks=slow),
        pytest.param({"cp": 8}, "tree", (7, 21, 3, 1), marks=slow),
    ],
)
def test_real_ranks_log_what_the_trace_shows(ranks, one_kv_head, tmp_path, axes, kind, counts):
    plan = codegen.freeze(one_kv_head, decode_merge=kind, **axes)
    logs = ranks(axes["cp"] * axes.get("tp", 1)).run(logged_token, one_kv_head, codegen.emit(plan, tmp_path), axes)
    ops = [op for log in logs for op in log]
    assert trace(plan, decode=True, batch=1, tokens=39).ops == ops
    sends, writes = (
        [op for op in ops if (op.name, op.boundary) == (name, "model.layers.1.self_attn")] for name in ("send", "write")
    )
    assert (len(sends), sum(op.payloads for op in sends), len({op.round for op in sends}), len(writes)) == counts
    replayed = codegen.replay(ops)
    assert len(replayed) == 2 * len(writes) and all(torch.equal(output, *op.values) for op, output in replayed)


def test_the_generated_file_and_the_trace_show_the_rounds(one_kv_head, tmp_path, capsys):
    plan = codegen.freeze(one_kv_head, cp=8, decode_merge="tree")
    text = (codegen.emit(plan, tmp_path / "generated") / "parallel.py").read_text()
    assert re.findall(r"# +round \d: send \(m, l, O\) (.*)", text) == ["1->0, 3->2, 5->4, 7->6", "2->0, 6->4", "4->0"]
    save(plan, tmp_path / "plan.json")
    assert main(["trace", str(tmp_path / "plan.json"), "--decode"]) == 0
    assert "7 sends carrying 21 payloads in 3 rounds, and 1 write" in capsys.readouterr().out


def test_a_schedule_written_in_a_plan_runs_or_is_rejected(ranks, one_kv_head, tmp_path, capsys):
    manual = (ROOT / "docs/sharded-decoding.md").read_text()
    schedule, path = json.loads(re.search(r"```json(.*?)```", manual, re.DOTALL)[1]), tmp_path / "plan.json"
    save(codegen.freeze(one_kv_head, cp=2, decode_merge="chain"), path)
    frozen = path.read_text()
    path.write_text(frozen.replace('"chain"', json.dumps(schedule)))
    assert main(["emit", str(path)]) == main(["check", str(path)]) == 0
    _, second = ranks(2).run(logged_token, one_kv_head, tmp_path / "generated", {"cp": 2})
    assert [op.peer for op in second if op.name == "send"] == [0, 0]

    schedule["steps"][4] |= {"dst": "output", "src": "merged.o"}
    path.write_text(frozen.replace('"chain"', json.dumps(schedule)))
    capsys.readouterr()
    for command in ("emit", "check"):
        assert main([command, str(path)]) == 1
        said = " ".join("".join(capsys.readouterr()).split())
        assert "steps[4], copy_to(output, merged.o) on rank 0: its destination output is not local" in said


def unusual_caches(folder):
    model = tiny("llama", num_hidden_layers=2)
    parallel = installed(model, folder)
    cache = parallel(tokens(1, 5)).past_key_values
    cache.crop(-5)
    for length in (3, 1):
        got = parallel(tokens(1, length), past_key_values=cache).logits
    assert_same_outputs(got, model(torch.cat([tokens(1, 3), tokens(1, 1)], 1)).logits[:, 3:])

    # A learned prefix, where nothing else before the head wants a gradient.
    parallel.model.requires_grad_(False)
    parallel.lm_head.weight = torch.nn.Parameter(parallel.lm_head.weight.detach())
    for filler in (model, parallel):
        cache = filler(inputs_embeds=torch.ones(1, 7, model.config.hidden_size, requires_grad=True)).past_key_values
        with pytest.raises(RuntimeError, match=r"a learned prefix|no gradient flows through a sharded cache"):
            parallel(tokens(1, 9), past_key_values=cache).logits.sum().backward()


def test_an_emptied_cache_goes_on_and_a_prefix_never_loses_its_gradient_unnoticed(ranks, tmp_path):
    ranks(2).run(unusual_caches, tmp_path)
