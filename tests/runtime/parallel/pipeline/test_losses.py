"""A scheduled step has the loss of the whole batch, or runs on the whole batch."""

import itertools

import pytest
import torch
from equality import perturbed, tiny, tokens
from pipeline_models import WIDTH, Normalised, Tangled
from pipelines import assert_same_scheduled_step, labelled, staged
from torch import nn
from torch.nn import functional

import codegen


def per_token(model, input_ids, labels):
    return functional.cross_entropy(model(input_ids).transpose(1, 2), labels, reduction="none")


def masked_mean(model, input_ids, labels):
    return per_token(model, input_ids, labels).sum() / (labels >= 0).sum()


def two_terms(model, input_ids, labels):
    logits, weights = model(input_ids), torch.linspace(0.5, 2, 251)
    chosen = functional.cross_entropy(logits[labels >= 0], labels[labels >= 0], weights, label_smoothing=0.1)
    return (chosen + 0.3 * logits.logsumexp(-1).square().mean()) / 4


def normalised_outside(model, input_ids, labels):
    return (per_token(model, input_ids, labels) * (input_ids / input_ids.sum())).sum()


def contrastive(model, input_ids, labels):
    rows = model(input_ids).mean(1)
    return functional.cross_entropy(rows @ rows.T / 50, torch.arange(len(rows)))


def across_rows(model, input_ids, labels):
    return model(input_ids).softmax(0).square().mean()


def not_linear(model, input_ids, labels):
    return model(input_ids, labels)["loss"].sqrt()


def reads_values(model, input_ids, labels):
    loss = model(input_ids, labels)["loss"]
    return loss / loss.item()


def _losses(folder):
    torch.manual_seed(0)
    model = perturbed(Tangled())
    parallel, batch = staged(model, folder / "own", example_inputs=tokens(2, 5), splits=["blocks.2"]), labelled(6, 7)
    own = lambda model, **batch: model(**batch)["loss"]  # noqa: E731
    for schedule in ("1f1b", "zero_bubble"):
        assert_same_scheduled_step(codegen.pipeline(parallel, 6, schedule), parallel, model, batch, own)
    for loss in (masked_mean, two_terms):
        assert_same_scheduled_step(codegen.pipeline(parallel, 6, loss=loss), parallel, model, batch, loss)
    for loss in (normalised_outside, contrastive, across_rows, not_linear, reads_values):
        reason = "reads values" if loss is reads_values else "rows of the batch"
        assert_same_scheduled_step(codegen.pipeline(parallel, 3, loss=loss), parallel, model, batch, loss, reason)

    model, x = perturbed(Normalised()).train(), torch.randn(8, WIDTH)
    parallel, loss = staged(model, folder / "norm", example_inputs=x), lambda model, x: model(x).exp().mean()
    assert_same_scheduled_step(codegen.pipeline(parallel, 2, loss=loss), parallel, model, {"x": x}, loss, "the state")
    torch.testing.assert_close(codegen.full_state_dict(parallel), model.state_dict())


def test_a_loss_is_split_only_where_that_is_exact(ranks, tmp_path):
    ranks(2).run(_losses, tmp_path)


def _router_loss(folder):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    parallel, batch = staged(model, folder), labelled(6, 7)
    assert_same_scheduled_step(codegen.pipeline(parallel, 2), parallel, model, batch, unsplit_because="approximate")

    def of_each_half(model, input_ids, labels):
        halves = sum(model(half).aux_loss for half in input_ids.chunk(2)) / 2
        return model(input_ids, labels=labels, output_router_logits=False).loss + 0.5 * halves

    assert_same_scheduled_step(codegen.pipeline(parallel, 2, approximate=True), parallel, model, batch, of_each_half)


def test_a_router_loss_is_exact_unless_asked_otherwise(ranks, tmp_path):
    ranks(2).run(_router_loss, tmp_path)


class Recurrent(nn.Module):
    """Its first dimension is time."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GRU(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH)

    def forward(self, x):
        return self.second(self.first(x)[0])[0]


class WarmingUp(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def perceptron(cls=nn.Sequential, first=lambda layer: layer):
    """Its dropout draws numbers and drops nothing, so that one process is comparable."""
    torch.manual_seed(0)
    model = cls(first(nn.Linear(WIDTH, 13)), nn.Dropout(1e-12), nn.Tanh(), nn.Linear(13, 5))
    model.calls = 0
    return model


def scores(model, x):
    return model(x).square().sum(-1)


def _hidden_mixing(folder):
    model, ones, rising = perceptron(), torch.ones(8), torch.arange(1.0, 9.0)
    x = torch.randn(8, WIDTH)
    parallel = staged(model, folder / "perceptron", example_inputs=x)

    def check(loss, *steps):
        step = codegen.pipeline(parallel, 4, loss=loss)
        for w, reason in steps:
            assert_same_scheduled_step(step, parallel, model, {"x": x, "w": w}, loss, reason)

    def preferences(model, x, w):
        chosen, rejected = (scores(model, x) - w).chunk(2)
        return -functional.logsigmoid(chosen - rejected).mean()

    check(preferences, (scores(model, x).detach(), "chunk"))  # a policy that equals its reference
    check(lambda model, x, w: scores(model, x + x.flip(0)).mean(), (ones, "all rows"))
    check(lambda model, x, w: (scores(model, x) * (w / w.mean())).mean(), (ones, None), (rising, "all rows"))
    late = (rising > 4).float()
    check(lambda model, x, w: (scores(model, x) * w).sum() / max(int(w.sum()), 1), (late, None), (ones, None))
    check(lambda model, x, w: scores(model, x).topk(3).values.mean(), (ones, "a micro-batch fails"))
    check(lambda model, x, w: functional.cross_entropy(scores(model, x), w.softmax(0)), (ones, "rows of the batch"))
    check(lambda model, x, w: scores(model, x * w.mul_(-1).abs()[:, None]).mean(), (rising.clone(), None))
    counter = itertools.count(1)
    with pytest.raises(codegen.InstallError, match="other numbers each time"):
        codegen.pipeline(parallel, 4, loss=lambda model, x: scores(model, x).mean() / next(counter))(x)

    def mean(model, x):
        return scores(model, x).mean()

    spectral = perceptron(first=nn.utils.parametrizations.spectral_norm)
    cases = (Recurrent(), "mixes the rows"), (perceptron(WarmingUp), "a number in"), (spectral, "the state")
    for at, (model, reason) in enumerate(cases):
        parallel = staged(model, folder / str(at), example_inputs=x[:, None])
        assert_same_scheduled_step(codegen.pipeline(parallel, 2, loss=mean), parallel, model, {"x": x}, mean, reason)


def test_no_values_hide_what_mixes_rows_and_no_trial_leaves_a_trace(ranks, tmp_path):
    ranks(2).run(_hidden_mixing, tmp_path)
