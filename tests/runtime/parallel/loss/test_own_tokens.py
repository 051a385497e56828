import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from context_parallel import installed
from equality import assert_same_gradients, assert_same_outputs, tiny, tokens
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import codegen


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone() * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def shares_the_head(name, folder, options):
    model = tiny(name, vocab_size=263)
    parallel = installed(model, folder, loss_parallel=True, **options)
    ids, labels = tokens(2, 37), tokens(2, 37).flip(1)
    labels[0, 2:25], labels[1, -1] = -100, 256
    uses = [lambda out: 0, lambda out: out.logits[:, 1:].float().square().mean()]
    uses += [lambda out: Doubled.apply(out.logits).square().mean()] * (not options)
    for use in uses:
        results, work = [], []
        for side in (model, parallel):
            side.zero_grad()
            with mock.patch.object(functional, "linear", wraps=functional.linear) as linear:
                output = side(ids, labels=labels, use_cache=False)
            results.append(output.loss + use(output))
            results[-1].backward()
            heads = (call.args for call in linear.call_args_list if call.args[1].shape == side.lm_head.weight.shape)
            work.append(sum(rows.shape[:-1].numel() for rows, *_ in heads))
        assert_same_outputs(results[1], results[0])
        assert_same_gradients(parallel, model)
        assert work[0] == 74 and 0 < work[1] <= -(-74 * options.get("tp", 1) // dist.get_world_size())
    if options:
        return

    want, got = (side(ids, labels=labels, use_cache=False).logits for side in (model, parallel))
    with torch.no_grad():
        parallel.lm_head.weight.zero_()
    with pytest.raises(codegen.ShardError, match="without labels"):
        got.retain_grad()
    if dist.get_rank() == 0:  # alone, and as they were before the weights changed
        views = [each[:, :-1] for each in (got, want)]
        for logits in (got, want):
            logits[..., 3] = 0
        assert_same_outputs(views[0] + 0, views[1])
        assert_same_outputs(pickle.loads(pickle.dumps(got)), want)
        assert_same_outputs(*(functional.cross_entropy(each[0], ids[0]) for each in (got, want)))
    assert type(parallel(ids, use_cache=False).logits) is torch.Tensor


def copied_and_changed(side, output):
    copy, half = output.logits.clone(), output.logits / 2
    output.logits[..., 3] = 0
    return (copy + half + output.logits).square().mean()


def after_a_metric(side, output):
    with torch.inference_mode():
        output.logits.argmax(-1)
    return output.logits.square().mean()


USES = [
    copied_and_changed,
    after_a_metric,
    lambda _, output: torch.as_tensor(output.logits, dtype=torch.float64).square().mean().float(),
    lambda _, output: torch.asarray(output.logits.detach(), copy=True).square().mean(),
    lambda _, output: output.logits.to(torch.long).float().square().mean().round(),
    lambda _, output: checkpoint(lambda logits: logits.exp().mean(), output.logits, use_reentrant=False),
    lambda _, output: torch.compile(lambda logits: logits.square().mean(), backend="eager")(output.logits),
    lambda side, _: checkpoint(lambda: side(IDS, labels=IDS, use_cache=False).loss, use_reentrant=False),
]
IDS = tokens(2, 37)


def used_like_any_tensor(folder):
    model = tiny("llama", num_hidden_layers=1)
    parallel = installed(model, folder, loss_parallel=True)
    for use in USES:
        results = []
        for side in (model, parallel):
            side.zero_grad()
            output = side(IDS, labels=IDS, use_cache=False)
            results.append(use(side, output))
            (output.loss + results[-1]).backward()
        assert_same_outputs(results[1], results[0])
        assert_same_gradients(parallel, model)
    output = parallel(IDS, labels=IDS, use_cache=False)
    with pytest.raises(codegen.ShardError, match="without labels"):
        torch.autograd.grad(output.loss, output.logits, allow_unused=True)
    assert type(installed(model, folder)(IDS, labels=IDS).logits) is torch.Tensor


def test_the_deferred_logits_act_like_real_ones(ranks, tmp_path):
    ranks(2).run(used_like_any_tensor, tmp_path)


@pytest.mark.parametrize(("size", "name", "options"), [(2, "gemma2", {}), (3, "llama", {}), (4, "llama", {"tp": 2})])
def test_each_rank_takes_the_loss_of_its_own_tokens(ranks, size, name, options, tmp_path):
    ranks(size).run(shares_the_head, name, tmp_path, options)
