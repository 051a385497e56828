import warnings

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_generation, assert_same_gradients, installed, perturbed, tiny, tokens
from plain_models import Convolutions, Gpt
from torch.nn.attention import SDPBackend, sdpa_kernel

import codegen


def assert_same_loss(parallel, model, loss_of):
    for side in (model, parallel):
        side.zero_grad()
    with warnings.catch_warnings(action="error", category=UserWarning), codegen.record(parallel) as log:
        (want, full), (got, logits) = loss_of(model), loss_of(parallel)
        want.sum().backward()
        got.sum().backward()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    local = codegen.local(logits)
    torch.testing.assert_close(logits.log_softmax(-1), full.log_softmax(-1), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(local, full.chunk(dist.get_world_size(), -1)[dist.get_rank()], rtol=1e-3, atol=1e-3)
    assert max(op.bytes for op in log if op.name == "all_gather") < local.nbytes / 2
    assert_same_gradients(parallel, model)


def _language_model(name, folder, sequence_parallel):
    model = tiny(name, vocab_size=257)
    parallel = installed(model, folder, loss_parallel=True, sequence_parallel=sequence_parallel)
    ids, labels = tokens(2, 7), tokens(2, 7).flip(1)
    labels[0, 2:5], labels[1, -1] = -100, 256
    for options in ({}, {"num_items_in_batch": torch.tensor(31)}):
        assert_same_loss(parallel, model, lambda side, o=options: side(input_ids=ids, labels=labels, **o)[:2])
    assert assert_same_generation(parallel, model)


@pytest.mark.parametrize(
    ("size", "name", "sequence_parallel"), [(2, "gemma2", False), (3, "llama", True), (2, "bert", False)]
)
def test_the_loss_is_global_and_the_logits_stay_sharded(size, name, sequence_parallel, ranks, tmp_path):
    ranks(size).run(_language_model, name, tmp_path / "generated", sequence_parallel)


def _plain(folder):
    torch.manual_seed(0)
    model = perturbed(Gpt())
    parallel = installed(model, folder, loss_parallel=True)
    ids, targets = tokens(2, 7), tokens(2, 7).flip(1)
    ignored = int(targets[0, 0])
    for options in ({"ignore_index": ignored}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.2}):
        assert_same_loss(parallel, model, lambda side, o=options: side(ids, targets, **o)[::-1])
    for side in (model, parallel):
        side.zero_grad()
        with sdpa_kernel(SDPBackend.MATH):  # which has a second derivative
            loss = side(ids, targets, label_smoothing=0.2)[1]
        torch.autograd.grad(loss, side.ln_f.weight, create_graph=True)[0].square().sum().backward()
    assert_same_gradients(parallel, model)
    assert parallel(ids, torch.full_like(targets, -100))[1].isnan()
    with pytest.raises(IndexError, match="outside the vocabulary"):
        parallel(ids, targets + 251)
    weight = torch.rand(251)
    torch.testing.assert_close(parallel(ids, targets, weight=weight)[1], model(ids, targets, weight=weight)[1])


def test_a_plain_model_keeps_its_own_loss_code(ranks, tmp_path):
    ranks(2).run(_plain, tmp_path / "generated")


def test_a_model_without_a_head_is_refused():
    with pytest.raises(codegen.PlanError, match="needs a head"):
        codegen.freeze(Convolutions(), tp=2, loss_parallel=True, example_inputs=torch.randn(2, 3, 9))
