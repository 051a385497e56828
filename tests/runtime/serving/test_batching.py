"""transformers' continuous batching on an installed model, against `generate()` in one process."""

import contextlib
import copy
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from compiled import without_building
from equality import installed, perturbed, tiny, tokens
from expert_parallel import emitted, mesh_of, spread
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.initialization import FALLBACK_DEFAULTS

import codegen
from codegen.runtime.integrations import transformers_batching
from codegen.runtime.sharding import lockstep

PROMPTS = [tokens(1, length)[0].tolist() for length in (3, 21, 10)]


def llama(**changes):
    """On 2 ranks, one has two KV heads and the other has one."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48, "vocab_size": 251}
    return tiny("llama", num_hidden_layers=2, attention_bias=True, mlp_bias=True, **sizes | changes)


def configs(cache=(), **options):
    """The longest prompt runs in two parts."""
    sizes = {"page_size": 8, "num_blocks": 32, "max_batch_tokens": 16} | dict(cache)
    return {
        "generation_config": GenerationConfig(
            **{"do_sample": False, "max_new_tokens": 6, "eos_token_id": -1} | options
        ),
        "continuous_batching_config": ContinuousBatchingConfig(**sizes),
    }


def alone(model, prompt, count=6):
    result = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    return result[0, len(prompt) :].tolist()


def answers(model, prompts=PROMPTS, **options):
    results = model.generate_batch(prompts, **configs(**options)).values()
    assert [result.error for result in results if result.error] == []
    return [result.generated_tokens for result in results]


def assert_batches(parallel, model, prompts=PROMPTS, count=6, **options):
    want = [alone(model, prompt, count) for prompt in prompts]
    assert answers(parallel, prompts, max_new_tokens=count, **options) == want


def of_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def is_first():
    return dist.get_rank() == 0


def greedy(parallel, model):
    with torch.inference_mode():
        assert_batches(parallel, model)
    assert_batches(parallel, model, count=20, cache={"num_blocks": 7})  # so that requests are evicted
    with pytest.raises(codegen.RanksDiffer, match="inputs"):
        answers(parallel, PROMPTS[dist.get_rank() :])
    with pytest.raises(codegen.RanksDiffer, match="continuous_batching_config"):
        answers(parallel, cache={"num_blocks": 32 + dist.get_rank()})


def sampling(parallel, model):
    cache = {"seed": 5 + dist.get_rank(), "return_logprobs": True}
    options = {"do_sample": True, "top_k": 9, "num_return_sequences": 2, "cache": cache}
    assert answers(parallel, **options) == of_ranks(answers(model, **options))[0]
    torch.manual_seed(dist.get_rank())
    # As another thread of the script would, between the ranks' agreement and the draw.
    with parallel.register_forward_hook(lambda *_: [torch.rand(9 * dist.get_rank()), None][1]):
        first, second = of_ranks(answers(parallel, do_sample=True))
    assert first == second != [alone(model, prompt) for prompt in PROMPTS]


def sized_by_memory(parallel, model):
    cache = {"num_blocks": None, "max_memory_percent": 0.001 * (1 + dist.get_rank())}
    with parallel.continuous_batching_context_manager(**configs(cache)) as manager:
        cache = manager.batch_processor.cache
        heads = cache.cache_allocators["full_attention"].num_key_value_heads
        assert sorted(of_ranks(heads)) == [1, 2] and len(set(of_ranks(cache.num_sectors))) == 1
    want = model.generate(tokens(2, 5), max_new_tokens=4, eos_token_id=None)
    options = {"max_new_tokens": 4, "eos_token_id": -1, "cache_implementation": "paged"}
    with mock.patch.dict(FALLBACK_DEFAULTS, max_batch_tokens=16), mock.patch("psutil.virtual_memory") as memory:
        memory.return_value.total = psutil.Process().memory_info().rss + (50 << 20)  # the default takes most of it
        assert torch.equal(parallel.generate(tokens(2, 5), **options)[0], want)


def requests_of_the_first_rank(parallel, model):
    with parallel.continuous_batching_context_manager(**configs({"cpu_group_timeout": 1})) as manager:
        if is_first():  # the other leaves the block at once
            start = time.process_time()
            time.sleep(1.5)
            assert time.process_time() - start < 0.75, "an idle manager sleeps"
            manager.add_request(PROMPTS[0], "cancelled", max_new_tokens=100, streaming=True)
            assert manager.get_result().generated_tokens == alone(model, PROMPTS[0], 1)
            with manager.pause():
                manager.cancel_request("cancelled")
            name = manager.add_request(PROMPTS[1], streaming=True)
            streamed = [result.generated_tokens for result in manager.request_id_iter(name)]
            assert streamed == [alone(model, PROMPTS[1])[: count + 1] for count in range(6)]
    finished = [result for result in iter(manager.get_result, None) if result.is_finished()]
    assert [result.generated_tokens for result in finished] == ([] if is_first() else [alone(model, PROMPTS[1])])


def requests_that_some_ranks_leave_out(parallel, model):
    with parallel.continuous_batching_context_manager(**configs(), timeout=5) as manager:
        if is_first():  # the other waits for it, in spite of the timeout
            time.sleep(0.3)
            assert manager.add_request(PROMPTS[0]) and manager.get_result().generated_tokens == alone(model, PROMPTS[0])
    with parallel.continuous_batching_context_manager(**configs()) as manager:
        if is_first():
            manager.add_request(PROMPTS[0])
        name = manager.add_request(PROMPTS[1])
        with contextlib.nullcontext() if is_first() else pytest.raises(codegen.RanksDiffer, match="another prompt"):
            assert list(manager.request_id_iter(name))[-1].generated_tokens == alone(model, PROMPTS[1])


def calls_beside_the_manager(parallel, model):
    with parallel.continuous_batching_context_manager(**configs(max_new_tokens=60)) as manager:
        time.sleep(0.2 * dist.get_rank())
        name = manager.add_request(PROMPTS[0])
        for _ in range(3):
            assert alone(parallel, PROMPTS[2]) == alone(model, PROMPTS[2])
        with manager.pause():
            assert alone(parallel, PROMPTS[2]) == alone(model, PROMPTS[2])
        result = manager.get_result()
        assert (result.request_id, result.generated_tokens) == (name, alone(model, PROMPTS[0], 60))

        with mock.patch.object(lockstep, "PATIENCE_SECONDS", 0.2):
            manager.add_request(PROMPTS[0])
            with pytest.raises(codegen.RanksDiffer) if is_first() else contextlib.nullcontext():
                parallel(tokens(1, 4)) if is_first() else None
            assert manager.get_result().generated_tokens == result.generated_tokens


def failures(parallel, model):
    from transformers.generation.continuous_batching import cache, continuous_api, input_outputs

    places = [
        (torch.nn.functional, "scaled_dot_product_attention"),
        (input_outputs.ContinuousBatchingIOs, "prepare_batch_tensors"),
        (continuous_api.ContinuousBatchProcessor, "update_batch"),
        (cache.PagedAttentionCache, "_create_allocator"),
    ]
    for at, (owner, name) in enumerate(places):
        manager = parallel.init_continuous_batching(**configs())
        if at < 3:
            manager.warmup()
        manager.add_request(PROMPTS[0])
        failing = mock.patch.object(owner, name, side_effect=MemoryError("too large"))
        with failing if dist.get_rank() == at % 2 else contextlib.nullcontext():
            manager.start()
            result = manager.get_result()
            manager.stop()
        assert result.error if at < 3 or is_first() else result is None
        manager.destroy()
    assert_batches(parallel, model)


class Leaving:
    def __init__(self, after):
        self.left = after

    def put(self, _):
        self.left -= 1
        if self.left < 0:
            raise BrokenPipeError("the client has left")

    def end(self):
        raise BrokenPipeError("the client has left")


def streamer_that_raises(parallel, model):
    for rank, after, count in (0, 2, 2), (1, 0, 1), (1, 99, 6):
        streamer = Leaving(after) if dist.get_rank() == rank else None
        with pytest.raises(BrokenPipeError) if streamer else contextlib.nullcontext():
            got = parallel.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6, eos_token_id=None, streamer=streamer)
            assert len(got[0]) in (3 + count, 4 + count)
            assert got[0, 3:].tolist() == alone(model, PROMPTS[0])[: len(got[0]) - 3]
        assert alone(parallel, PROMPTS[1]) == alone(model, PROMPTS[1])


def older_transformers(parallel, model):
    with mock.patch.dict(transformers_batching._RELIES_ON, {f"{transformers_batching.MANAGER}.gone": ""}):
        with pytest.raises(codegen.InstallError, match=r"lacks what it needs .*gone"):
            answers(parallel)
        assert_batches(model, model)


_pair = []


def _with_tp(check, folder):
    if not _pair:
        model = llama()
        _pair.extend([installed(model, folder), model])
    # transformers collects garbage at each stop, which takes longer than these tests.
    with mock.patch("gc.collect"):
        check(*_pair)
    assert not any("generation_loop" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize(
    "check",
    [
        greedy,
        sampling,
        sized_by_memory,
        requests_of_the_first_rank,
        requests_that_some_ranks_leave_out,
        calls_beside_the_manager,
        failures,
        streamer_that_raises,
        older_transformers,
    ],
)
def test_under_tp(ranks, tmp_path, check):
    ranks(2).run(_with_tp, check, tmp_path)


def _layout(folder, name, changes, layout):
    model = llama(**changes) if name == "llama" else tiny(name, **changes)
    sizes = {axis: layout[axis] for axis in ("ep", "tp") if axis in layout}
    assert_batches(spread(model, emitted(model, folder, **layout), mesh_of(**sizes))[0], model)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("size", "name", "changes", "layout"),
    [
        (2, "llama", {"num_key_value_heads": 1}, {"tp": 2, "sequence_parallel": True, "loss_parallel": True}),
        slow(2, "mixtral", {}, {"ep": 2}),
        slow(4, "qwen3_moe", {}, {"ep": 2, "tp": 2}),
        slow(4, "llama", {}, {"tp": 4}),
        slow(2, "gemma2", {"sliding_window": 8, "attn_implementation": "eager"}, {"tp": 2}),
        slow(2, "deepseek_v3", {}, {"tp": 2}),
    ],
)
def test_other_layouts(ranks, tmp_path, size, name, changes, layout):
    ranks(size).run(_layout, tmp_path, name, changes, layout)


def _replicas(folder):
    model, mesh = llama(), mesh_of(tp=2, dp=2)
    parallel, _ = spread(model, emitted(model, folder / "tp", tp=2), mesh)
    for _ in range(1 + 2 * (replica := mesh["dp"].get_local_rank())):
        assert_batches(parallel, model, PROMPTS[replica:])
    dist.barrier()
    model = tiny("mixtral")
    folded, _ = spread(model, emitted(model, folder / "ep", ep=4, tp=1), mesh_of(dp=4))
    with pytest.raises(codegen.InstallError, match="replicas"):
        answers(folded)


@pytest.mark.slow
def test_replicas_are_independent_unless_they_share_experts(ranks, tmp_path):
    ranks(4).run(_replicas, tmp_path)


def _context_parallel(folder):
    model = tiny("llama", num_hidden_layers=1)
    parallel, _ = spread(model, emitted(model, folder, cp=2), mesh_of(cp=2))
    with pytest.raises(codegen.InstallError, match="under cp"):
        answers(parallel)
    assert alone(parallel, PROMPTS[1]) == alone(model, PROMPTS[1])


def test_cp_is_refused_on_every_rank(ranks, tmp_path):
    ranks(2).run(_context_parallel, tmp_path)


def _compiled_by_transformers(folder):
    model, config = llama(), CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    parallel = installed(model, folder, loss_parallel=True)
    cache = {"decode_compile_config": config, "max_requests_per_batch": 4, "kv_padding_interval_size": 64}
    assert_batches(parallel, model, cache=cache)


@pytest.mark.slow
def test_with_a_compile_config(ranks, tmp_path):
    ranks(2).run(_compiled_by_transformers, tmp_path)


def _adapted_and_compiled(folder):
    import peft

    model = llama()
    config = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = perturbed(peft.get_peft_model(copy.deepcopy(model), config))
    assert_batches(installed(adapted, folder / "lora"), adapted)
    parallel = installed(model, folder / "plain")
    codegen.compile_decode(parallel)
    with without_building():
        for _ in range(2):
            assert alone(parallel, PROMPTS[0]) == alone(model, PROMPTS[0])
            assert_batches(parallel, model)
        streamer_that_raises(parallel, model)
    for _ in range(2):
        results = parallel.generate_batch(PROMPTS, **configs(), persistent_manager=True).values()
        assert [result.generated_tokens for result in results] == [alone(model, prompt) for prompt in PROMPTS]
    parallel.destroy_cached_continuous_batching_manager()


@pytest.mark.slow
def test_with_lora_after_compile_decode_and_with_a_persistent_manager(ranks, tmp_path):
    ranks(2).run(_adapted_and_compiled, tmp_path)
