import copy
import math

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_gradients
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm  # imported before any install
from training_jobs import assert_same_norm, assert_same_weights, backward, loss_of, pair, tokens

import codegen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def every_norm(folder, tp, changes):
    parallel, model = pair(folder, tp, changes)
    for order in (2, 1, 3.5, math.inf, -math.inf, 0):
        for clip in (codegen.clip_grad_norm_, lambda m, *args: clip_grad_norm_(m.parameters(), *args)):
            for side in (parallel, model):
                side.zero_grad()
                backward(side)
                side.model.norm.weight.grad = side.model.layers[0].mlp.up_proj.weight.grad = None
            assert_same_norm(clip(parallel, 0.3, order), clip_grad_norm_(model.parameters(), 0.3, order))
            assert_same_gradients(parallel, model)


@pytest.mark.parametrize(("tp", "changes"), [(2, {}), (3, {"num_key_value_heads": 2})])
def test_every_element_counts_once(ranks, folder, tp, changes):
    ranks(tp).run(every_norm, folder, tp, changes)


def other_callers(folder):
    parallel, model = pair(folder)
    assert float(codegen.clip_grad_norm_(parallel, 1.0)) == 0
    parallel = copy.deepcopy(parallel)
    extra = nn.Parameter(torch.zeros(3))
    extra.grad = torch.ones(3)
    backward(parallel, model)
    for choose in (
        lambda m: [p.grad.detach() for p in m.parameters()],
        lambda m: [extra.grad, m.lm_head.weight.grad],
        lambda m: m.model.layers[1].self_attn.k_proj.weight.grad,
        lambda m: m.parameters(),
        lambda m: [p.grad.half().float() for p in m.parameters()],
    ):
        assert_same_norm(get_total_norm(choose(parallel)), get_total_norm(choose(model)))
    for foreach in (True, False):
        norms = [clip_grad_norm_(side.parameters(), 0.9 - 0.1 * foreach, foreach=foreach) for side in (parallel, model)]
        assert_same_norm(*norms)
        for side in (parallel, model):
            clip_grad_value_(side.parameters(), 0.01 + 0.01 * foreach, foreach=foreach)
        assert_same_gradients(parallel, model)
    if dist.get_rank() == 0:  # a plain model needs no other rank
        assert clip_grad_norm_(extra, 1.0) == pytest.approx(3**0.5)

    parallel, model = parallel.model.layers, model.model.layers  # the rest of the model is gone
    model[0].mlp.up_proj.weight.grad[49:] = 0
    if dist.get_rank() == 1:
        parallel[0].mlp.up_proj.weight.grad = None
    assert_same_norm(codegen.clip_grad_norm_(parallel, 0.1), clip_grad_norm_(model.parameters(), 0.1))

    if dist.get_rank() == 1:
        codegen.local(parallel[0].mlp.down_proj.weight.grad)[0, 0] = math.nan
    for order in (2, math.inf):
        with pytest.raises(RuntimeError, match="non-finite"):
            codegen.clip_grad_norm_(parallel, 1.0, order, error_if_nonfinite=True)
    with pytest.raises(TypeError, match="takes the model"):
        codegen.clip_grad_norm_(parallel.parameters(), 1.0)


def test_copies_subsets_and_gradients_that_only_some_ranks_have(ranks, folder):
    ranks(2).run(other_callers, folder)


def drift(folder):
    parallel, _ = pair(folder)

    def clip_by_hand(model, optimizer):
        norm = torch.stack([codegen.local(p.grad).norm() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad /= norm

    def change_a_copied_head(model, optimizer):
        model.model.layers[1].self_attn.k_proj.weight.data *= 1 + 0.01 * dist.get_rank()

    def change_the_rate(model, optimizer):
        optimizer.param_groups[0]["lr"] *= 1 + dist.get_rank()

    def drop_a_gradient(model, optimizer):
        if dist.get_rank():
            model.model.norm.weight.grad = None

    for fault, message in (
        (clip_by_hand, "drifted apart on axis tp: its gradient norm"),
        (change_a_copied_head, "layers.1.self_attn.k_proj.weight have drifted"),
        (change_the_rate, "learning rate is 0.001 on rank 0 and 0.002 on rank 1"),
        (drop_a_gradient, "missing on rank 1"),
    ):
        model = copy.deepcopy(parallel)
        optimizer = torch.optim.AdamW(model.parameters())
        backward(model)
        optimizer.step()
        fault(model, optimizer)
        before = model.lm_head.weight.clone()
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
        assert torch.equal(model.lm_head.weight, before)


def test_replicas_that_drift_stop_the_step_on_every_rank(ranks, folder):
    ranks(2).run(drift, folder)


def skip_alone(folder):
    parallel, _ = pair(folder)
    optimizer = torch.optim.SGD(parallel.parameters())
    backward(parallel)
    if not dist.get_rank():
        with pytest.raises(codegen.RanksDiffer, match="steps an optimizer, but rank 1 calls model"):
            optimizer.step()
    backward(parallel)


def test_a_rank_that_skips_a_step_alone_is_noticed(ranks, folder):
    ranks(2).run(skip_alone, folder)


def overflow(folder):
    for fused in (False, True):
        parallel, model = pair(folder)
        for side in (parallel, model):
            optimizer = torch.optim.SGD(side.parameters(), lr=0.1, fused=fused)
            scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            for step in range(3):
                optimizer.zero_grad()
                scaler.scale(loss_of(side, tokens(2, 7))).backward()
                if step == 1 and (side is model or dist.get_rank() == 1):
                    codegen.local(side.model.layers[0].mlp.up_proj.weight.grad)[-1, 0] = math.inf
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 512
        assert_same_weights(parallel, model)


def test_an_overflow_in_one_shard_skips_the_step_everywhere(ranks, folder):
    ranks(2).run(overflow, folder)


class AdamW(torch.optim.Optimizer):
    """Its name says nothing: it takes a mean and a norm over each tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.1)
            parameter -= 0.1 * moment * parameter.norm() / (moment.abs().mean() + 1)


def full_tensor_optimizers(folder):
    parallel, model = pair(folder)
    backward(parallel, model)
    norms = []
    for side in (parallel, model):
        torch.optim.Adafactor([side.model.norm.weight]).step()
        AdamW(side.parameters()).step()
        (optimizer := torch.optim.SGD(side.parameters(), momentum=0.9)).step()
        norms.append(optimizer.state[side.lm_head.weight]["momentum_buffer"].norm())
    assert_same_weights(parallel, model)
    assert_same_norm(*norms)


def test_an_optimizer_that_takes_norms_is_right_whatever_its_name(ranks, folder):
    ranks(2).run(full_tensor_optimizers, folder)
