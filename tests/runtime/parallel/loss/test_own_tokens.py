import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from context_parallel import installed
from equality import assert_same_gradients, assert_same_outputs, tiny, tokens
from torch.nn import functional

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
    parallel = installed(model, folder, **options)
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


@pytest.mark.parametrize(
    ("size", "name", "options"), [(2, "gemma2", {}), (3, "llama", {}), (4, "llama", {"tp": 2, "loss_parallel": True})]
)
def test_each_rank_takes_the_loss_of_its_own_tokens(ranks, size, name, options, tmp_path):
    ranks(size).run(shares_the_head, name, tmp_path, options)
