import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from across_ranks import assert_equal_on_ranks, from_each_rank
from equality import assert_same_gradients, installed, perturbed, tiny, tokens
from plain_models import Gpt
from torch import nn

from codegen.runtime.sharding.installation import after_forward
from codegen.runtime.sharding.parameters import full_gradients


class Wide(nn.Module):
    """Drops out of a replicated tensor, a shard and a partial sum."""

    def __init__(self):
        super().__init__()
        self.before = nn.Dropout(0.5)
        layers = nn.Linear(64, 257), nn.Dropout(0.5), nn.Linear(257, 64, bias=False), nn.Dropout(0.5)
        self.blocks = nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(2))
        self.after = nn.Dropout(0.5)

    def forward(self, x):
        x = self.before(x)
        for block in self.blocks:
            x = x + block(x)
        return self.after(x + 1)


def watch(module, see):
    """A script's hook would be refused here, as it sees shards. These tests want just those."""
    after_forward(module, lambda _, args, result: see(result))


def _masks(folder):
    torch.manual_seed(0)
    x = torch.randn(32, 64)
    parallel = installed(perturbed(Wide()), folder, example_inputs=x).train()
    masks = []
    for name, module in parallel.named_modules():
        if isinstance(module, nn.Dropout):
            watch(module, lambda out, name=name: masks.append((name, out.flatten()[:2048] == 0)))
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        assert_equal_on_ranks(parallel(x))
    drawn = []
    for name, mask in masks:
        if name.endswith(".1"):
            drawn += from_each_rank(mask)
        else:
            assert_equal_on_ranks(mask)
            drawn.append(mask)
    agreement = (torch.stack(drawn)[:, None] == torch.stack(drawn)).float().mean(-1).fill_diagonal_(0.5)
    assert len(masks) == 12 and (agreement - 0.5).abs().max() < 0.06


@pytest.mark.parametrize("size", [2, 3])
def test_masks_are_equal_on_copies_and_independent_on_shards(size, ranks, tmp_path):
    ranks(size).run(_masks, tmp_path / "generated")


def _recomputed(name, folder, rates, **options):
    warnings.simplefilter("ignore")
    parallel = installed(tiny(name, **dict.fromkeys(rates, 0.3)), folder, **options).train()
    results = []
    for reentrant in (None, False, True):
        if reentrant is not None:
            parallel.gradient_checkpointing_enable({"use_reentrant": reentrant})
        parallel.zero_grad()
        torch.manual_seed(5 + dist.get_rank())
        result = parallel(input_ids=tokens(2, 7), labels=tokens(2, 7), use_cache=False)
        with torch.no_grad():
            plain = parallel.eval()(input_ids=tokens(2, 7)).logits
        parallel.train()
        result.loss.backward()
        assert_equal_on_ranks(result.logits)
        assert not torch.allclose(result.logits, plain, atol=1e-2)
        results.append(full_gradients(parallel))
        for gradient in results[-1].values():
            assert_equal_on_ranks(gradient)
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(results[2], results[0])


@pytest.mark.parametrize(
    ("name", "rates", "options"),
    [
        ("gpt2", ("attn_pdrop", "resid_pdrop", "embd_pdrop"), {}),
        ("gpt2", ("attn_pdrop", "resid_pdrop", "embd_pdrop"), {"sequence_parallel": True}),
        ("bert", ("attention_probs_dropout_prob", "hidden_dropout_prob"), {}),
        ("llama", ("attention_dropout",), {"sequence_parallel": True}),
    ],
)
def test_recomputation_replays_the_masks_on_uneven_shards(name, rates, options, ranks, tmp_path):
    ranks(3).run(_recomputed, name, tmp_path / "generated", rates, **options)


def _untouched(folder):
    model = tiny("llama").train()
    parallel = installed(model, folder)
    for side in (model, parallel):
        torch.manual_seed(3)
        state = torch.get_rng_state()
        side(input_ids=tokens(2, 7), labels=tokens(2, 7)).loss.backward()
        assert torch.equal(torch.get_rng_state(), state)
    assert_same_gradients(parallel, model)


def test_a_model_without_dropout_leaves_the_generator_alone(ranks, tmp_path):
    ranks(2).run(_untouched, tmp_path / "generated")


def _interrupt(*_):
    raise KeyboardInterrupt


def _skipped_layers(folder):
    model = tiny("opt", num_hidden_layers=4, dropout=0.1, layerdrop=0.2)
    parallel, ran = installed(model, folder, sequence_parallel=True).train(), []
    layers = parallel.model.decoder.layers
    with parallel.lm_head.register_forward_pre_hook(_interrupt), pytest.raises(KeyboardInterrupt):
        parallel.eval()(tokens(2, 7))
    for at, layer in enumerate(layers):
        watch(layer, lambda _, at=at: ran[-1].append(at))
    torch.manual_seed(dist.get_rank())
    for _ in range(12):
        ran.append([])
        assert_equal_on_ranks(parallel.train()(tokens(2, 7), use_cache=False).logits)
    assert all(other == ran for other in from_each_rank(ran))
    assert [0, 1, 3] in ran or [0, 2, 3] in ran


def test_layerdrop_skips_alike_also_after_an_interrupt(ranks, tmp_path):
    ranks(2).run(_skipped_layers, tmp_path / "generated")


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 7), nn.Linear(7, 4)

    def forward(self, x):
        return self.down(nn.functional.dropout(self.up(x), 0.5, self.training))


def _out_of_step(folder):
    torch.manual_seed(0)
    x = torch.randn(3, 4)
    with pytest.raises(RuntimeError, match="drew different random numbers"):
        installed(perturbed(Hidden()), folder / "hidden", example_inputs=x).train()(x)
    torch.manual_seed(0)
    compiled = torch.compile(installed(perturbed(Gpt()), folder / "gpt").train(), fullgraph=True, backend="aot_eager")
    torch.manual_seed(dist.get_rank())
    assert_equal_on_ranks(compiled(tokens(2, 7))[0])
    compiled._orig_mod.compile(fullgraph=True, backend="aot_eager")
    torch.manual_seed(dist.get_rank())
    with pytest.raises(RuntimeError, match="drew different random numbers"):
        compiled._orig_mod(tokens(2, 7))


def test_ranks_that_fall_out_of_step_raise(ranks, tmp_path):
    ranks(2).run(_out_of_step, tmp_path)


def _generation(folder):
    import transformers

    model = tiny("llama")
    parallel = installed(model, folder)
    for options in ({"do_sample": True}, {"do_sample": True, "num_beams": 3}, {"num_beams": 3}):
        torch.manual_seed(0)
        want = model.generate(tokens(2, 5), max_new_tokens=6, **options)
        torch.manual_seed(dist.get_rank())
        assert torch.equal(parallel.generate(tokens(2, 5), max_new_tokens=6, **options), want)

    chunked = {"cache_implementation": "static", "prefill_chunk_size": 3, "max_new_tokens": 3}
    assert torch.equal(parallel.generate(tokens(2, 5), **chunked), model.generate(tokens(2, 5), **chunked))

    class Impatient(transformers.StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return torch.full((len(ids),), ids.shape[1] >= 7)

    only_last = dist.get_rank() == dist.get_world_size() - 1
    lengths = {"min_new_tokens": 9, "max_new_tokens": 9}
    assert parallel.generate(tokens(2, 5), stopping_criteria=[Impatient()] * only_last, **lengths).shape[1] == 7
    assert parallel.generate(tokens(2, 5), max_time=1e-9 if only_last else 1e9, **lengths).shape[1] == 6
    config = transformers.GenerationConfig(max_time=1e-9 if only_last else 1e9, **lengths)
    assert parallel.generate(tokens(2, 5), config).shape[1] == 6 and config.max_time <= 1e9
    parallel.generation_config.max_time = 1e-9
    assert parallel.generate(tokens(2, 5), max_time=None, **lengths).shape[1] == 14
    parallel.generation_config.max_time = None


def test_generate_chooses_and_stops_together(ranks, tmp_path):
    ranks(2).run(_generation, tmp_path / "generated")


class WithValueHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.language, self.value = tiny("llama", attention_dropout=0.3), nn.Linear(1, 1)

    def forward(self, ids):
        return self.value(self.language(ids, use_cache=False).logits.mean(-1, keepdim=True))


def _inner_models(folder):
    model = WithValueHead().eval()
    parallel = installed(model, folder, example_inputs=tokens(2, 5))
    torch.manual_seed(0)
    want = model.language.generate(tokens(2, 5), max_new_tokens=6, do_sample=True)
    torch.manual_seed(dist.get_rank())
    assert torch.equal(parallel.language.generate(tokens(2, 5), max_new_tokens=6, do_sample=True), want)
    torch.manual_seed(dist.get_rank())
    parallel.train().language.model(tokens(2, 5))
    assert_equal_on_ranks(torch.rand(3))


def test_a_model_inside_the_installed_one_may_be_called_by_itself(ranks, tmp_path):
    ranks(2).run(_inner_models, tmp_path / "generated")
