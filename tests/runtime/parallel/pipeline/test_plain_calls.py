"""`model(...)`, `backward()` and `generate()` on a model with stages."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from equality import assert_same_gradients, assert_same_outputs, assert_same_step, perturbed, share, tiny, tokens
from folders import CONFIGS
from pipeline_models import WIDTH, Normalised, Tangled
from pipelines import assert_same_scheduled_step, check_architecture, labelled, staged

import codegen


def tangled(folder, dropout=0.0, **options):
    torch.manual_seed(0)
    model = perturbed(Tangled(dropout))
    return staged(model, folder, example_inputs=tokens(2, 5), splits=["blocks.2"], **options), model


def _everything_crosses(folder):
    parallel, model = tangled(folder)
    assert_same_step(parallel, model, **labelled(3, 7))
    for at in (0, 3):
        assert type(parallel.blocks[at].spread) is torch.Tensor
        torch.testing.assert_close(parallel.blocks[at].spread, model.blocks[at].spread)
    for reentrant in (False, True):
        assert_same_step(parallel, model, tokens(3, 7), reentrant=reentrant)

    extra, found = torch.randn(3, 7, WIDTH, generator=torch.Generator().manual_seed(1), requires_grad=True), []
    for side in (model, parallel):
        wanted = [extra, side.embed.weight, side.blocks[3].up.bias, side.blocks[0].gain]
        gradients = torch.autograd.grad(side(tokens(3, 7), extra=extra).square().mean(), wanted)
        found.append([gradients[0], *(each.norm() for each in gradients[1:])])
    assert_same_outputs(*reversed(found))

    for side in (model, parallel):  # two forwards in one pass, and a tied weight used outside the model
        side.zero_grad()
        losses = [side(**labelled(3, length))["loss"] for length in (5, 8)]
        (sum(losses) + side.embed.weight.square().mean() + side.blocks[3].gain ** 2).backward()
    assert_same_gradients(parallel, model)
    given = extra.detach().requires_grad_()
    watched = weakref.ref(given)
    parallel(tokens(3, 7), extra=given)
    parallel(tokens(3, 7))  # the layers keep an attribute of their last call
    del given
    gc.collect()
    assert watched() is None
    with pytest.raises(codegen.ShardError, match="gradients of gradients"):
        torch.autograd.grad(parallel(tokens(3, 7), extra=extra).sum(), extra, create_graph=True)


def test_everything_that_crosses_a_split(ranks, tmp_path):
    ranks(2).run(_everything_crosses, tmp_path)


def _dropout_and_statistics(folder):
    parallel, model = tangled(folder / "dropout", 0.3)
    results = []
    for side in (model, parallel):
        torch.manual_seed(5)
        results.append((side.train()(**labelled(3, 7)), torch.rand(3)))
        results[-1][0]["loss"].backward()
    assert_same_outputs(*reversed(results))
    assert_same_gradients(parallel, model)

    torch.manual_seed(0)
    model, x = perturbed(Normalised()).train(), torch.randn(7, WIDTH)
    parallel = staged(model, folder / "norm", example_inputs=x)
    assert_same_outputs(parallel(x), model(x))
    torch.testing.assert_close(codegen.full_state_dict(parallel), model.state_dict())


def test_dropout_and_running_statistics_are_those_of_one_process(ranks, tmp_path):
    ranks(2).run(_dropout_and_statistics, tmp_path)


def _hooks_and_caches(folder):
    model = tiny("llama", tie_word_embeddings=True, attention_bias=True, vocab_size=251)
    parallel, prompt = staged(model, folder), tokens(2, 6)
    assert share(parallel, model) < 0.6
    seen, handles = [[], []], []
    for side, kept in zip((model, parallel), seen, strict=True):
        for layer in side.model.layers[::3]:
            handles.append(layer.mlp.register_forward_hook(lambda _, __, output, kept=kept: kept.append(output)))
            handles.append(layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: (args[0] * 0.5,)))
        (side(prompt).logits.square().mean() + kept[0].square().mean() + kept[1].sum()).backward()
    assert_same_outputs(*reversed(seen))
    assert_same_gradients(parallel, model)
    for handle in handles:
        handle.remove()

    for options in ({"num_beams": 2}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}):
        ids = prompt[:1].repeat(1, 2)
        got, want = (side.generate(ids, max_new_tokens=5, do_sample=False, **options) for side in (parallel, model))
        assert got.tolist() == want.tolist(), options
    with torch.inference_mode():
        caches = [side(prompt).past_key_values for side in (parallel, model)]
        elsewhere = caches[0].layers[-1 if dist.get_rank() == 0 else 0].keys
        with pytest.raises(codegen.ShardedCacheError, match="another pipeline stage"):
            elsewhere.sum().item()
        caches = copy.deepcopy(caches)
        for cache in caches:
            cache.crop(-2)
        results = (
            side(prompt[:, :3], past_key_values=c).logits for side, c in zip((parallel, model), caches, strict=True)
        )
        assert_same_outputs(*results)

    for side in (model, parallel):  # the gradient goes through the cache, into the earlier call
        side.zero_grad()
        side(prompt[:, :2], past_key_values=side(prompt).past_key_values).logits.square().mean().backward()
    assert_same_gradients(parallel, model)
    for side in (model, parallel):  # only one of the stages uses the tied weight
        side.zero_grad()
        side.model(prompt).last_hidden_state.square().mean().backward()
    assert_same_gradients(parallel, model)
    for side in (model, parallel):  # and none
        side.zero_grad()
        side.model(inputs_embeds=torch.ones(1, 3, model.config.hidden_size)).last_hidden_state.sum().backward()
    assert parallel.lm_head.weight.grad is None
    assert_same_outputs(*(side.model.layers[3].mlp(side.model.embed_tokens(prompt)) for side in (parallel, model)))

    bad = prompt.clone()
    bad[0, 0] = 999
    for inputs in (
        {"input_ids": bad},
        {"input_ids": prompt, "labels": bad.roll(1)},
    ):  # on the first stage, and the last
        with pytest.raises((IndexError, codegen.RankFailed), match=r"out of (range|bounds)"):
            parallel(**inputs)
        assert_same_step(parallel, model, prompt, use_cache=False)


def test_hooks_caches_and_errors(ranks, tmp_path):
    ranks(2).run(_hooks_and_caches, tmp_path)


def _encoder_and_decoder(folder, split):
    torch.manual_seed(0)
    sizes = {"vocab_size": 251, "d_model": 18, "d_kv": 6, "d_ff": 23, "num_layers": 2, "num_heads": 3}
    model = perturbed(transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes)))
    parallel, batch = staged(model, folder, splits=[split]), {"input_ids": tokens(4, 7), "labels": tokens(4, 5)}
    assert_same_step(parallel, model, **batch, use_cache=False, output_hidden_states=True)
    got, want = (side.generate(batch["input_ids"], max_new_tokens=4, num_beams=2) for side in (parallel, model))
    assert got.tolist() == want.tolist()
    for schedule in ("1f1b", "zero_bubble"):
        assert_same_scheduled_step(codegen.pipeline(parallel, 2, schedule), parallel, model, batch)


@pytest.mark.parametrize("split", ["encoder.block.1", pytest.param("decoder.block.1", marks=pytest.mark.slow)])
def test_an_encoder_and_a_decoder(ranks, tmp_path, split):
    ranks(2).run(_encoder_and_decoder, tmp_path, split)


def _compiled(folder):
    model = tiny("llama")
    parallel = staged(model, folder)
    assert_same_step(torch.compile(parallel, backend="aot_eager"), model, tokens(2, 7), use_cache=False)
    for layer in parallel.model.layers:
        layer.compile(backend="aot_eager")
    assert_same_step(parallel, model, tokens(2, 7), use_cache=False)
    assert_same_scheduled_step(codegen.pipeline(parallel, 2), parallel, model, labelled(4, 7))
    with pytest.raises(codegen.InstallError, match="several pipeline stages"):
        codegen.compile_decode(parallel)


@pytest.mark.slow
def test_compiled_layers(ranks, tmp_path):
    ranks(2).run(_compiled, tmp_path)


_UNSPLIT = {"xlm": "pred_layer", "nemotron_h": "different paths"}  # a loss inside a layer; a branch on padding


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.iterdir()))
def test_every_architecture(ranks, tmp_path, name):
    changes = {"mamba_chunk_size": 4} if "mamba_chunk_size" in (CONFIGS / name / "config.json").read_text() else {}
    ranks(2).run(check_architecture, name, tmp_path, changes, unsplit_because=_UNSPLIT.get(name))


_OTHER_AXES = [
    {"tp": 2, "sequence_parallel": True, "loss_parallel": True, "schedule": "zero_bubble"},
    *(
        pytest.param(options, marks=pytest.mark.slow)
        for options in (
            {"tp": 2},
            {"cp": 2, "stages": 4},
            {"ep": 2},
            {"ep": 2, "tp": 1, "schedule": "zero_bubble"},
            {"pp": 4},
        )
    ),
]


@pytest.mark.parametrize("options", _OTHER_AXES, ids=str)
def test_with_the_other_axes(ranks, tmp_path, options):
    ranks(4).run(check_architecture, "mixtral", tmp_path, {"tie_word_embeddings": True, "vocab_size": 251}, **options)
