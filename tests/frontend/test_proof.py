"""The kinds of module that a proof of single blocks, on one example, gets wrong."""

import contextlib
import copy
import types
import warnings
from unittest import mock

import pytest
import torch
import transformers
from equality import (
    assert_same_gradients,
    assert_same_step,
    emit_on_first_rank,
    installed,
    perturbed,
    share,
    tiny,
    tokens,
)
from hand_written import mesh_of
from torch import nn
from torch.nn import functional

import codegen
from codegen import UnprovenError
from codegen.plan import contracts

KEPT = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.squash, self.count = nn.Linear(7, 10), nn.Linear(10, 7), False, 0

    def forward(self, x):
        return self.down(self.up(x).tanh())


class TwoResults(Block):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(10, 7)

    def forward(self, x):
        h = self.up(x).tanh()
        return self.down(h).sin() + self.other(h)


class InPlace(Block):
    def forward(self, x):
        return self.down(self.up(x) * x.mean(-1, keepdim=True)).relu_()


class SideBySide(Block):
    def __init__(self):
        super().__init__()
        self.side, self.down = nn.Linear(7, 6), nn.Linear(16, 7)

    def forward(self, x):
        return self.down(torch.cat([self.side(x), self.up(x).tanh()], -1))


class Transposed(Block):
    def forward(self, x):
        return functional.linear(self.up(x).tanh(), self.up.weight.T)


class OnlyWithGradients(Block):
    def forward(self, x):
        h = self.up(x)
        return self.down(h.softmax(-1) if torch.is_grad_enabled() and h.requires_grad else h)


class ClipsGradient(Block):
    def forward(self, x):
        if (h := self.up(x)).requires_grad:
            h.register_hook(lambda gradient: gradient / gradient.norm())
        return self.down(h)


class KeepsATensor(Block):
    def forward(self, x):
        KEPT.append(x.square().mean())
        return super().forward(x)


class CountsUnits(Block):
    def forward(self, x):
        h = self.up(x)
        self.count += h.numel()
        return self.down(h)


class CountsCalls(Block):
    def forward(self, x):
        self.count += 1
        return super().forward(x)


def _equal(block, folder):
    torch.manual_seed(0)
    model = perturbed(nn.Sequential(nn.LayerNorm(7), block(), block()))
    parallel = installed(model, folder, example_inputs=torch.randn(2, 5, 7))
    assert_same_step(parallel, model, torch.randn(3, 4, 7))
    for side in (model, parallel):
        KEPT.clear()
        (side(torch.ones(1, 2, 7).cumsum(-1)).sum() + 100 * sum(KEPT)).backward()
    assert_same_gradients(parallel, model)
    assert parallel[1].count == model[1].count
    return parallel[1].down.weight.shape[1] < model[1].down.weight.shape[1]


BY_ROW = [TwoResults, InPlace, SideBySide, CountsCalls, KeepsATensor]


@pytest.mark.parametrize("block", [*BY_ROW, Transposed, OnlyWithGradients, ClipsGradient, CountsUnits])
def test_a_block_is_right_and_sharded_where_it_can_be(block, ranks, tmp_path):
    assert ranks(2).run(_equal, block, tmp_path) == [block in BY_ROW] * 2


def four_linears():
    return nn.Sequential(nn.Linear(7, 10), nn.Linear(10, 7), nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7))


def _four_linears(folder):
    torch.manual_seed(0)
    model = perturbed(four_linears())
    parallel = installed(model, folder)
    assert_same_step(parallel, model, torch.randn(3, 4, 7))
    return share(parallel, model)


def test_a_bias_between_two_blocks_counts_once(ranks, tmp_path):
    assert max(ranks(2).run(_four_linears, tmp_path)) < 0.6


def test_the_finished_plan_is_proven_against_the_sums_that_install_adds():
    assert not codegen.freeze(four_linears(), tp=2).replicated
    with mock.patch.object(contracts, "_after_exit", lambda contract, around: around):
        plan = codegen.freeze(four_linears(), tp=2)
    assert "the gradient of bias, or a part of it, would count on every rank" in plan.replicated["1"]


class Switched(Block):
    def forward(self, x, mode="", mask=None):
        if mode == "skip":
            return x
        h = self.up(x)
        if mask is not None:
            h = h.masked_fill(mask, 0) * 2
        y = self.down(h.softmax(-1) if mode == "softmax" else h)
        if self.squash:
            y = y.tanh()
        return y


def _switched(folder):
    torch.manual_seed(0)
    model, x = perturbed(Switched()), torch.randn(2, 5, 7)
    parallel = installed(model, folder / "one", example_inputs=x)
    assert_same_step(parallel, model, x, mask=x[..., :1] > 0)
    for mode in ("skip", "softmax"):
        model(x, mode)
        with pytest.raises(UnprovenError, match=r"line \d+ of .*test_proof.py .* more_examples"):
            copy.deepcopy(parallel)(x, mode)
    parallel.squash = model.squash = True
    with pytest.raises(UnprovenError):
        parallel(x)
    with pytest.raises(UnprovenError):
        torch.compile(parallel, backend="eager")(x)
    parallel = installed(model, folder / "more", example_inputs=x, more_examples=[(x, "softmax")])
    assert_same_step(parallel, model, x, "softmax")


def test_a_branch_that_no_example_took_is_refused_if_it_could_be_wrong(ranks, tmp_path):
    ranks(2).run(_switched, tmp_path)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.tokens = Block(), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return x + self.mlp(self.before(x))

    def before(self, x):
        return x


class CountsTokens(Layer):
    def before(self, x):
        self.tokens += x.shape[1]
        return x


class CountsInABuffer(Layer):
    def before(self, x):
        self.seen += x.shape[1]
        return x


class Centres(Layer):
    def before(self, x):
        if x.shape[-2] > 6:
            x = x - x.mean(1, keepdim=True)
        return x


class Optional(nn.Module):
    """Its middle layer runs only on request, as one that attends to an image does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, skipped=1):
        for layer in [layer for at, layer in enumerate(self.layers) if at != skipped]:
            x = layer(x)
        return x


def _on_tokens(model, layout, folder, *examples):
    emit_on_first_rank(model, folder, example_inputs=examples or torch.randn(2, 5, 7), **layout)
    codegen.install(parallel := copy.deepcopy(model), folder, mesh_of(**{next(iter(layout)): 2}))
    return parallel


def _layers(layout, folder):
    torch.manual_seed(0)
    x = torch.randn(2, 17, 7)
    for layer in (CountsTokens, CountsInABuffer):
        model = perturbed(nn.Sequential(layer(), layer()))
        assert_same_step(parallel := _on_tokens(model, layout, folder / layer.__name__), model, x)
        assert (parallel[1].tokens, parallel[1].seen) == (model[1].tokens, model[1].seen)
    model = perturbed(Optional())
    assert_same_step(_on_tokens(model, layout, folder / "optional"), model, x, skipped=None)
    model = perturbed(nn.Sequential(Centres()))
    parallel = _on_tokens(model, layout, folder / "centres")
    with contextlib.nullcontext() if "cp" in layout else pytest.raises(UnprovenError):  # cp tries other lengths
        assert_same_step(parallel, model, x)


LAYOUTS = pytest.mark.parametrize("layout", [{"tp": 2, "sequence_parallel": True}, {"cp": 2}], ids=["sequence", "cp"])


@LAYOUTS
def test_state_that_a_layer_writes_and_a_layer_that_did_not_run(layout, ranks, tmp_path):
    ranks(2).run(_layers, layout, tmp_path)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x, text):
        keys = self.kv(text)[:, None]
        return functional.scaled_dot_product_attention(self.q(x)[:, None], keys, keys)[:, 0]


class Reads(Layer):
    def __init__(self):
        super().__init__()
        self.attention = CrossAttention()

    def forward(self, x, text):
        return super().forward(x + self.attention(x, text))


class Reader(nn.ModuleList):
    def forward(self, x, text):
        return self[0](x, text)


def _equal_lengths(folder):
    torch.manual_seed(0)
    model, x = perturbed(Reader([Reads()])), torch.randn(2, 6, 7)
    assert_same_step(_on_tokens(model, {"cp": 2}, folder, x, x), model, torch.randn(2, 11, 7), torch.randn(2, 7, 7))


def test_two_lengths_that_are_equal_in_the_example_stay_two(ranks, tmp_path):
    ranks(2).run(_equal_lengths, tmp_path)


class Gated(Block):
    def forward(self, x, extras):
        return self.down(self.up(x) * extras.gate)


def test_a_tensor_inside_an_object_may_need_a_gradient():
    inputs = torch.randn(2, 5, 7), types.SimpleNamespace(gate=torch.randn(2, 5, 1))
    assert "shares a tensor" in codegen.freeze(Gated(), tp=2, example_inputs=inputs).replicated["down"]


class Flagged(Block):
    def forward(self, x, scale=True):
        return self.down(self.up(x) * scale)


def _flagged(folder):
    torch.manual_seed(0)
    model, x, scale = perturbed(Flagged()), torch.randn(2, 5, 7), torch.tensor(1.5, requires_grad=True)
    with pytest.raises(UnprovenError, match="annotate it as a Tensor"):
        installed(model, folder / "unseen", example_inputs=x)(x, scale)
    parallel = installed(model, folder / "seen", example_inputs=(x, scale))
    torch.testing.assert_close(*(torch.autograd.grad(side(x, scale).sum(), scale) for side in (parallel, model)))


def test_a_learned_tensor_in_the_place_of_a_flag(ranks, tmp_path):
    ranks(2).run(_flagged, tmp_path)


def _transformers(folder):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    sizes = {"vocab_size": 251, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = perturbed(
        transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=18, **sizes))
    )
    parallel, ids = installed(model, folder / "bert"), tokens(2, 5)
    torch.testing.assert_close(parallel.bert(ids).pooler_output, model.bert(ids).pooler_output)

    config = transformers.T5Config(vocab_size=251, d_model=16, d_kv=4, d_ff=18, num_layers=2, num_heads=2)
    config.decoder_start_token_id = 0
    model = perturbed(transformers.T5ForConditionalGeneration(config))
    parallel = installed(model, folder / "t5", sequence_parallel=True)
    assert_same_step(parallel, model, input_ids=tokens(2, 9), labels=ids, use_cache=False)


def test_an_inner_model_returns_full_tensors_and_t5_takes_sequence_parallelism(ranks, tmp_path):
    ranks(2).run(_transformers, tmp_path)


def _prefix(folder):
    model = tiny("llama", num_key_value_heads=1, num_hidden_layers=1)
    parallel, ids = installed(model, folder), tokens(1, 5)
    prefix, cache = torch.ones(1, 1, 3, model.config.head_dim, requires_grad=True), transformers.DynamicCache()
    cache.update(prefix * 2, prefix * 3, 0)
    with pytest.raises(UnprovenError, match="learned prefix"):
        parallel(ids, past_key_values=cache)
    for side in (model, parallel):  # the model's own keys keep their gradient
        side(ids, past_key_values=side(ids).past_key_values).logits.square().sum().backward()
    assert_same_gradients(parallel, model)


def test_a_learned_prefix_in_a_cache_is_refused(ranks, tmp_path):
    ranks(2).run(_prefix, tmp_path)
