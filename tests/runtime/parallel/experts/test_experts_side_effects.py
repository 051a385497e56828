"""Blocks and experts that do more than compute, and ranks whose graphs would differ."""

import warnings

import expert_models as plain
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from equality import assert_same_gradients, assert_same_outputs
from expert_parallel import emitted, mesh_of, spread
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import codegen
from codegen.harness.comparison import relative_error
from codegen.runtime.sharding.parameters import full_gradients


class Balanced(plain.Listed):
    """Nudges a bias towards even loads in training."""

    def __init__(self, count):
        super().__init__(count)
        self.balance = nn.Parameter(torch.ones(count + 1), requires_grad=False)

    def mix(self, x, index, weights):
        if self.training:
            self.nudge(1e-4 * (index.flatten().bincount(minlength=self.count) - 0.5).sign())
        return super().mix(x, index, weights)

    def nudge(self, step):
        self.balance -= step


class BalancedGate(Balanced):
    def nudge(self, step):
        self.gate.bias.data -= step


def balanced(folder):
    model = plain.network(Balanced)
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    for side in (model, parallel):
        side.train()(plain.rows(3, 7))
    assert parallel.layers[0].parallel_experts
    assert parallel.layers[0].balance.tolist() == model.layers[0].balance.tolist()


def test_a_block_updates_its_own_bias_once(ranks, tmp_path):
    ranks(2).run(balanced, tmp_path)


def test_a_block_that_would_update_its_router_twice_stays_replicated():
    plan = codegen.freeze(plain.network(BalancedGate), ep=2)
    assert not plan.injections and "twice" in " ".join(plan.replicated.values())


LOSSES, COUNTS = [], {"tokens": 0}


class KeepsLoss(plain.Listed):
    def mix(self, x, index, weights):
        LOSSES.append(weights.square().mean())
        return super().mix(x, index, weights)


class CountsTokens(plain.Listed):
    def mix(self, x, index, weights):
        COUNTS["tokens"] += len(x)
        return super().mix(x, index, weights)


@pytest.mark.parametrize("block, place", [(KeepsLoss, "len(LOSSES)"), (CountsTokens, "COUNTS.tokens")])
def test_a_block_that_would_write_to_a_global_twice_stays_replicated(block, place):
    plan = codegen.freeze(plain.network(block), ep=2)
    assert not plan.injections and f"change {place} twice" in " ".join(plan.replicated.values())


class NoisyStack(plain.RoutedStack):
    def one(self, number, x):
        return F.dropout(super().one(number, x), 0.5, self.training)


class NoisyRouted(plain.Routed):
    def __init__(self, count):
        super().__init__(count)
        self.experts = NoisyStack(count)


class NoisyMember(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


class NoisyListed(plain.Listed):
    def __init__(self, count):
        super().__init__(count)
        self.experts = nn.ModuleList(NoisyMember(plain.WIDTH, plain.WIDTH) for _ in range(count + 1))


def noisy(block, folder):
    model = plain.network(block)
    parallel, _ = spread(model, emitted(model, folder, ep=2))
    torch.manual_seed(1)
    first, second = (parallel.train()(plain.rows(3, 7)) for _ in range(2))
    assert not torch.allclose(first, second)
    return len(codegen.plan.load(folder / "plan.json").injections), torch.rand(1).item()


@pytest.mark.parametrize("block", [NoisyRouted, NoisyListed])
def test_dropout_with_no_named_rate_keeps_the_ranks_alike(ranks, tmp_path, block):
    first, second = ranks(2).run(noisy, block, tmp_path)
    assert first == second and first[0]


class Projected(plain.Listed):
    """Under autocast its experts' rows have another dtype than its argument."""

    def __init__(self, count):
        super().__init__(count)
        self.down = nn.Linear(plain.WIDTH, plain.WIDTH)

    def mix(self, x, index, weights):
        return super().mix(self.down(x), index, weights)


def without_tokens(block, folder):
    warnings.simplefilter("ignore")
    model, rank = plain.network(block), dist.get_rank()
    model.first.requires_grad_(False)
    parallel, _ = spread(model, emitted(model, folder, ep=2), mesh_of(dp=2))
    trained, batches = (
        DistributedDataParallel(parallel, find_unused_parameters=True),
        [plain.rows(1, n) for n in (0, 9)],
    )
    (model(batches[1]).square().sum() / 2).backward()
    trained(batches[rank]).square().sum().backward()
    assert_same_gradients(parallel, model)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_same_outputs(parallel(batches[rank]), model(batches[rank]))


@pytest.mark.parametrize("block", [plain.Listed, Projected])
def test_a_rank_without_tokens_behind_frozen_layers_and_under_autocast(ranks, tmp_path, block):
    ranks(2).run(without_tokens, block, tmp_path)


def mixed_precision(block, folder):
    warnings.simplefilter("ignore")
    model, mesh, x = plain.network(block), mesh_of(dp=2), plain.rows(2, 9)
    parallel, _ = spread(model, emitted(model, folder, ep=2), mesh)
    for module in (*parallel.layers, parallel):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.bfloat16()(x.bfloat16()).float().square().mean().backward()
    parallel(x[dist.get_rank()][None]).float().square().mean().backward()
    got = full_gradients(parallel)
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            assert got[name].dtype == torch.float32
            assert relative_error(got[name], parameter.grad.float()) < 0.05, name
    with torch.no_grad():
        torch.testing.assert_close(parallel(x), model(x.bfloat16()), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("block", [plain.Routed, plain.Listed])
def test_folded_experts_follow_the_mixed_precision_of_fsdp(ranks, tmp_path, block):
    ranks(2).run(mixed_precision, block, tmp_path)


class Normed(plain.Soft):
    def __init__(self, count):
        super().__init__(count)
        self.experts = nn.ModuleList(nn.Sequential(plain.mlp(), nn.BatchNorm1d(plain.WIDTH)) for _ in range(count))

    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view(x.shape)


class CappedInTrainingStack(plain.CappedStack):
    def forward(self, x, weights, index):
        return (plain.CappedStack if self.training else plain.RoutedStack).forward(self, x, weights, index)


class CappedInTraining(plain.Routed):
    def __init__(self, count):
        super().__init__(count)
        self.experts = CappedInTrainingStack(count)


@pytest.mark.parametrize("block, reason", [(Normed, "change a buffer"), (CappedInTraining, "their results change")])
def test_experts_that_mix_tokens_only_in_training_stay_replicated(block, reason):
    plan = codegen.freeze(plain.network(block), ep=2)
    assert not plan.injections and reason in " ".join(plan.replicated.values())
