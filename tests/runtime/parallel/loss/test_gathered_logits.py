import pytest
import torch
from equality import assert_same_gradients, installed, perturbed, tiny, tokens
from plain_models import Gpt


def _language_model(name, folder):
    model = tiny(name, vocab_size=257)
    parallel = installed(model, folder)
    labels = tokens(2, 7).flip(1)
    labels[0, 2:5], labels[1, -1] = -100, 256
    results = []
    for side in (model, parallel):
        side.set_attn_implementation("eager")  # which has a second derivative
        with torch.profiler.profile() as profile:
            loss, logits = side(input_ids=tokens(2, 7), labels=labels)[:2]
        assert type(logits) is torch.Tensor
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
        (loss + 100 * gradient.square().sum()).backward()
        results.append((loss, logits, gradient))
        assert any("nll_loss" in event.name for event in profile.events()) == (side is model)
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
    assert_same_gradients(parallel, model)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_lean_loss_keeps_the_graph_and_the_numbers(name, ranks, tmp_path):
    ranks(2).run(_language_model, name, tmp_path / "generated")


def _plain(folder):
    torch.manual_seed(0)
    model = perturbed(Gpt())
    parallel = installed(model, folder)
    ids, targets = tokens(2, 7), tokens(2, 7).flip(1)
    uses = {"ignore_index": int(targets[0, 0])}, {"reduction": "none"}, {"reduction": "sum"}, {"label_smoothing": 0.2}
    for options in (*uses, {"weight": torch.rand(251)}):
        losses = []
        for side in (model, parallel):
            side.zero_grad()
            losses.append(side(ids, targets, **options)[1])
            losses[-1].square().sum().backward()
        torch.testing.assert_close(losses[1], losses[0], rtol=1e-4, atol=1e-5)
        assert_same_gradients(parallel, model)
    assert parallel(ids, torch.full_like(targets, -100))[1].isnan()
    with pytest.raises(IndexError, match="out of bounds"):
        parallel(ids, targets + 251)


def test_every_use_of_cross_entropy_equals_one_process(ranks, tmp_path):
    ranks(2).run(_plain, tmp_path / "generated")


def _half_precision(folder, options):
    model = tiny("llama", vocab_size=257, num_hidden_layers=1).bfloat16()
    parallel, saved = installed(model, folder, **options), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append((t.dtype, t.shape[-1:])) or t, lambda t: t):
        loss, logits = parallel(tokens(2, 7), labels=tokens(2, 7))[:2]
    assert not any(dtype == torch.float32 and width in ((257,), (129,), (128,)) for dtype, width in saved)
    want = model.loss_function(logits + 0 if options else logits, tokens(2, 7), 257)
    torch.testing.assert_close(loss, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, parallel.model.norm.weight, retain_graph=True) for each in (loss, want))
    )


@pytest.mark.parametrize("options", [{}, {"loss_parallel": True}])
def test_half_precision_logits_are_not_kept_in_fp32(ranks, tmp_path, options):
    ranks(2).run(_half_precision, tmp_path, options)
