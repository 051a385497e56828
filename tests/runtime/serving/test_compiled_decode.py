import contextlib
from unittest import mock

import attrs
import pytest
import torch
import torch.distributed as dist
from compiled import assert_same_text, decoding, without_building
from cuda_graphs_on_cpu import graphs_on_cpu
from equality import assert_same_outputs, installed, perturbed, tiny, tokens
from torch import nn

import codegen
from codegen.runtime.serving import segments
from codegen.runtime.serving.tape import Tape
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.transport import TransportError, cuda_graphs


@contextlib.contextmanager
def steps():
    """Counts the steps that pass dynamo's guards, and those that are replayed."""
    with (
        mock.patch.object(
            segments.Program, "__call__", autospec=True, side_effect=segments.Program.__call__
        ) as guarded,
        mock.patch.object(segments.Run, "again", autospec=True, side_effect=segments.Run.again) as replayed,
    ):
        yield guarded, replayed


def decodes_as_asked(folder):
    model, parallel, compilations = decoding(
        tiny("qwen2", num_hidden_layers=4, layer_types=["full_attention"] * 4), folder
    )
    with without_building():
        assert_same_text(parallel, model)
        with steps() as (guarded, replayed):
            assert_same_text(parallel, model, length=60, tokens=12)
        assert (guarded.call_count, replayed.call_count) == (2, 9), "one check for each length of the cache"
        program = guarded.call_args.args[0]
        assert program.segments <= 6 and len(program.joins) == 2 * 4
        assert_same_text(parallel, model, do_sample=True, top_k=9, repetition_penalty=1.5, output_scores=True)
        assert_same_text(parallel, model, no_repeat_ngram_size=1, max_time=60)
        assert_same_text(parallel, model, tokens=1)
        assert [each.graphs for each in compilations] == [1], "one graph serves all lengths"

        continues(parallel, model)
        with torch.no_grad():
            for side in (model, parallel):
                side.model.layers[0].mlp.up_proj.weight.mul_(2)
                side.model.layers[1].self_attn.k_proj.weight.data = (
                    2 * side.model.layers[1].self_attn.k_proj.weight.data
                )
        assert_same_text(parallel, model)
        assert_same_outputs(codegen.full_state_dict(parallel), dict(model.state_dict()))
    with steps() as (guarded, _):
        assert_same_text(parallel, model, disable_compile=True)
        assert_same_text(parallel, model, cache_implementation="dynamic")
        assert_same_text(parallel, model, use_cache=False)
        assert_same_text(parallel, model, batch=1, prompt_lookup_num_tokens=2)
    assert not guarded.called and parallel.generation_config == model.generation_config


def continues(parallel, model):
    texts = []
    for side in (model, parallel):
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
        first = side.generate(tokens(2, 6), **options)
        name = "cache" if "cache" in first else "past_key_values"
        texts.append(
            side.generate(torch.cat([first.sequences, tokens(2, 3)], 1), **options, **{name: first[name]}).logits
        )
    assert_same_outputs(*texts)


def test_generate_gives_the_same_tokens_and_logits(ranks, tmp_path):
    ranks(2).run(decodes_as_asked, tmp_path)


def follows_changes(folder):
    model, parallel, _ = decoding(tiny("llama", num_hidden_layers=1), folder)
    with without_building():
        assert_same_text(parallel, model, batch=1, num_beams=2)
        assert_same_text(parallel, model)
        for side in (model, parallel):
            side.model.layers[0].self_attn.scaling *= 3
        assert_same_text(parallel, model)
        seen = {side: [] for side in (model, parallel)}
        for side, outputs in seen.items():
            side.model.norm.register_forward_hook(lambda _, args, output, outputs=outputs: outputs.append(output))
        assert_same_text(parallel, model, tokens=5)
    assert len(seen[parallel]) == 5
    assert_same_outputs(seen[parallel], seen[model])


@pytest.mark.slow
def test_a_changed_model_and_its_hooks_run(ranks, tmp_path):
    ranks(2).run(follows_changes, tmp_path)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"vocab_size": 251, "d_model": 24, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 3}
    return perturbed(T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)))


SLOW_KINDS = ("sequence parallel", "windows", "encoder and decoder", "experts")
KINDS = {
    "sequence parallel": (lambda: tiny("llama"), {"sequence_parallel": True, "loss_parallel": True}),
    "one sequence-parallel layer": (lambda: tiny("llama", num_hidden_layers=1), {"sequence_parallel": True}),
    "windows": (lambda: tiny("gemma2", sliding_window=7), {}),
    "encoder and decoder": (t5, {}),
    "experts": (lambda: tiny("qwen3_moe"), {"ep": 2}),
}


def replays(kind, folder):
    build, plan = KINDS[kind]
    model, parallel, compilations = decoding(build(), folder, **plan)
    with without_building():
        with steps() as (guarded, replayed):
            assert_same_text(parallel, model, length=58, tokens=14)
        assert guarded.call_count <= 3 and guarded.call_count + replayed.call_count == 13
        with graphs_on_cpu(parallel) as device:
            assert_same_text(parallel, model, length=75, tokens=9)
        assert device.counts["replay"] == 6
        assert len(compilations) == 1
        if kind == "windows":
            continues(parallel, model)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW_KINDS)) for kind in KINDS]
)
def test_steps_are_replayed(ranks, kind, tmp_path):
    ranks(2).run(replays, kind, tmp_path)


class Streamer(list):
    def put(self, value):
        if len(self) == getattr(self, "fails_at", None):
            raise ConnectionError("the client has left")
        self.append(value.tolist())

    def end(self):
        self.append("end")


def in_cuda_graphs(folder):
    model, parallel, _ = decoding(tiny("llama", num_hidden_layers=1), folder)
    sampling = {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3, "output_scores": True}
    with without_building(), graphs_on_cpu(parallel) as device:
        text = assert_same_text(parallel, model, tokens=20, min_new_tokens=0, **sampling)
        device.events.clear()
        assert_same_text(parallel, model, tokens=8, **sampling)
        assert device.events == ["capture", "replay", *["replay", "wait"] * 5, "wait", "release"]

        # Both sequences end early, so a step too many has been queued.
        ends = {"eos_token_id": [int(text[0, 12]), int(text[1, 15])], "pad_token_id": 1, **sampling}
        assert assert_same_text(parallel, model, tokens=20, min_new_tokens=0, **ends).shape[1] <= 16
        assert_same_text(parallel, model, tokens=20, min_new_tokens=9, **ends)
        device.events.clear()
        assert_same_text(parallel, model, tokens=8, no_repeat_ngram_size=1)
        assert device.counts == {"capture": 1, "replay": 6, "release": 1}

        device.events.clear()
        parallel.generate(tokens(2, 5), max_new_tokens=8, min_new_tokens=8, streamer=Streamer(), **sampling)
        assert device.events == ["capture", "replay", *["replay", "wait"] * 5, "wait", "release"]
        streamers = Streamer(), Streamer()
        for side, streamer in zip((model, parallel), streamers, strict=True):
            torch.manual_seed(0)
            side.generate(tokens(2, 5), max_new_tokens=20, streamer=streamer, **ends)
        assert streamers[0] == streamers[1]
        (leaving := Streamer()).fails_at = 5
        with contextlib.nullcontext() if dist.get_rank() else pytest.raises(ConnectionError):
            parallel.generate(tokens(2, 5), max_new_tokens=40, streamer=None if dist.get_rank() else leaving)
        assert_same_text(parallel, model, tokens=8)
        assert device.counts["capture"] == device.counts["release"], "a graph would keep NCCL from ending"

        parallel.model.norm.register_forward_hook(lambda _, args, output: output + 0 * torch.tensor([1.0]))
        device.events.clear()
        assert_same_text(parallel, model, tokens=9)
        assert not device.events, "a step that needs the host cannot be captured"


def test_tokens_follow_each_other_in_one_graph(ranks, tmp_path):
    ranks(2).run(in_cuda_graphs, tmp_path)


def captured_by_others(folder):
    parallel = installed(tiny("llama", num_hidden_layers=1), folder)
    tp = parallel.lm_head.tp
    with mock.patch.object(cuda_graphs, "is_capturing", lambda _: True):
        tp.expect_equal(torch.tensor([dist.get_rank()]), "this would wait for the host")
        with pytest.raises(TransportError, match="a CUDA graph cannot hold a collective over"):
            tp.axis.run_directly("all_reduce", "lm_head", torch.ones(2))

    def backend(module, inputs):
        operators.extend(node.target for node in module.graph.nodes if "codegen" in str(node.target))
        return module

    operators = []
    torch.compiler.reset()
    torch.no_grad()(torch.compile(parallel, backend=backend, fullgraph=True))(tokens(2, 5), use_cache=False)
    assert operators and all(torch.Tag.cudagraph_unsafe in operator.tags for operator in operators)

    group = dist.new_group()
    with mock.patch.object(torch.compiler, "reset") as release:
        cuda_graphs.note_collective()
        dist.destroy_process_group(group)
    assert release.call_count == 1


def test_graphs_of_others_hold_no_host_work_and_end_with_the_group(ranks, tmp_path):
    ranks(2).run(captured_by_others, tmp_path)


def test_a_tape_does_not_hold_work_that_follows_the_data():
    values = torch.tensor([1.0, -2.0, 3.0])
    with (tape := Tape()).watching({}, []):
        total = values[torch.tensor([0, 2])].cumsum(0)[1:].mul_(2)
    values.add_(1)
    tape.replay()
    assert tape.is_complete and total == 12
    for work in (lambda: values[values > 0], lambda: values.sum().item()):
        with (tape := Tape()).watching({}, []):
            work()
        assert not tape.is_complete


def refusals(folder):
    with pytest.raises(codegen.InstallError, match="no plan is installed"):
        codegen.compile_decode(nn.Linear(2, 2))
    with pytest.raises(codegen.InstallError, match=r"Qwen2Model has no transformers' generate"):
        codegen.compile_decode(installed(tiny("qwen2").model, folder))


def test_refusals_name_the_cause(ranks, tmp_path):
    ranks(2).run(refusals, tmp_path)


def builds_once(name, folder):
    build, plan = KINDS.get(name, (lambda: tiny(name), {}))
    model, parallel, compilations = decoding(build(), folder, **plan)
    with mock.patch.dict(segments.OPTIONS, size_asserts=True):
        assert_same_text(parallel, model, length=58, tokens=14)
        with mock.patch.object(Tape, "replay", autospec=True, side_effect=Tape.replay) as replay:
            assert_same_text(parallel, model, length=70, tokens=6, do_sample=True)
        assert len(compilations) == 1 and replay.call_count == 3
        torch.compiler.reset()
        again = codegen.compile_decode(parallel)
        assert_same_text(parallel, model, length=58, tokens=14)
        assert again[0].cached
        if name == "qwen2":
            assert_same_text(parallel, model, batch=9, tokens=7)  # whose matmuls are torch's
            assert_same_text(parallel, model, batch=1, num_beams=3)
            with torch.autocast("cpu", torch.bfloat16):
                forced = {"prefix_allowed_tokens_fn": lambda _, text: [len(text)], "return_dict_in_generate": True}
                texts = [
                    each.generate(tokens(1, 5), max_new_tokens=6, output_logits=True, **forced)
                    for each in (parallel, model)
                ]
            torch.testing.assert_close(*(each.logits for each in texts), atol=0.15, rtol=0.05)
            keeps_errors(parallel)


def with_transformers_compiler(folder):
    from transformers import CompileConfig

    model, options = tiny("llama", num_hidden_layers=2), CompileConfig(mode="default")
    parallel, options._compile_all_devices = installed(model, folder, sequence_parallel=True), True
    parallel.generation_config.update(cache_implementation="static", compile_config=options)
    assert_same_text(parallel, model)


@pytest.mark.slow
def test_a_rank_without_tokens_keeps_the_order_of_the_collectives(ranks, tmp_path):
    ranks(2).run(with_transformers_compiler, tmp_path)


def keeps_errors(parallel):
    for error in (TransportError("rank 1 died"), KeyboardInterrupt()):
        with contextlib.ExitStack() as patches, pytest.raises(type(error)) as raised:
            for axis in installation_of(parallel).all_axes:
                route = axis.routes["all_reduce"]

                def fail_on_a_token(tensor, real=route.run, error=error):
                    if tensor.shape[1] == 1:
                        raise error
                    return real(tensor)

                patches.enter_context(mock.patch.dict(axis.routes, all_reduce=attrs.evolve(route, run=fail_on_a_token)))
            parallel.generate(tokens(2, 5), max_new_tokens=3, min_new_tokens=3)
        assert raised.value is error


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("qwen2", 3), ("gpt2", 2), *((kind, 2) for kind in KINDS)])
def test_the_built_kernels_agree_and_are_cached(name, size, tmp_path):
    from codegen.harness.ranks import LocalRanks

    with LocalRanks(size, timeout=900) as ranks:
        ranks.run(builds_once, name, tmp_path)
