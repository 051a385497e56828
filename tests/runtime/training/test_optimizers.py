"""Optimizers whose update needs full tensors, against one process."""

import copy
import io

import pytest
import torch
from equality import tokens
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from training_jobs import assert_same_weights, backward, fully_sharded, loss_of, mesh_of, pair

import codegen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


class Preconditioned(torch.optim.Optimizer):
    """Its state is made by the shape, and for a weight of 64 by 32 one factor has the shape of a shard."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(momentum=torch.zeros(parameter.shape), rate=10 / parameter.numel() ** 0.5)

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad.reshape(len(parameter), -1)
            state["momentum"].mul_(0.5).add_(parameter.grad)
            for width in (32, gradient.shape[1]):
                part = gradient[:, :width]
                factor = state.setdefault(f"factor{width}", torch.eye(part.shape[1])).add_(part.T @ part)
            update = state["momentum"].view(len(parameter), -1) @ torch.linalg.inv(factor) * state["factor32"].mean()
            parameter.view(-1).sub_(update.flatten(), alpha=state["rate"])


def _transformers_adafactor(parameters):
    from transformers import Adafactor

    return Adafactor(parameters, lr=0.05, relative_step=False, beta1=0.5)


def _matrices(parameters):
    return [parameter for parameter in parameters if parameter.dim() == 2]


OPTIMIZERS = {
    "muon": lambda parameters: torch.optim.Muon(_matrices(parameters), lr=0.02, adjust_lr_fn="match_rms_adamw"),
    "adafactor": lambda parameters: torch.optim.Adafactor(_matrices(parameters), lr=0.05),
    "foreach adafactor": lambda parameters: torch.optim.Adafactor(_matrices(parameters), lr=0.05, foreach=True),
    "transformers' adafactor": lambda parameters: _transformers_adafactor(_matrices(parameters)),
    "preconditioned": Preconditioned,
}


def _step(model, optimizer, length):
    model.zero_grad()
    backward(model, length=length)
    optimizer.step()


def _assert_same_change(parallel, model, before, tolerance):
    got = codegen.full_state_dict(parallel)
    for name, weight in model.state_dict().items():
        assert (got[name] - weight).norm() <= tolerance * (weight - before[name]).norm(), name


def _trains_and_resumes(folder, name, fsdp=False):
    parallel, model = pair(folder)
    parallel = fully_sharded(parallel, mesh_of(2)["dp"]) if fsdp else parallel
    before, build = copy.deepcopy(model.state_dict()), OPTIMIZERS[name]
    ours, theirs = build(list(parallel.parameters())), build(list(model.parameters()))
    for length in (40, 41):
        _step(parallel, ours, length), _step(model, theirs, length)
    for parameter, state in ours.state.items():
        assert all(state[key].shape == parameter.shape for key in state if "momentum" in key)
    if not fsdp:
        torch.save(ours.state_dict(), file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()))
        shapes = (
            {(at, key): torch.as_tensor(value).shape for at, own in each["state"].items() for key, value in own.items()}
            for each in (stored, theirs.state_dict())
        )
        assert next(shapes) == next(shapes)
        (ours := build(list(parallel.parameters()))).load_state_dict(stored)
    _step(parallel, ours, 42), _step(model, theirs, 42)
    _assert_same_change(parallel, model, before, 0.05 if name == "muon" else 2e-3)  # Muon rounds to bf16


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_and_the_saved_state_are_those_of_one_process(ranks, folder, name):
    ranks(2).run(_trains_and_resumes, folder, name)


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_under_fsdp(ranks, folder, name):
    ranks(4).run(_trains_and_resumes, folder, name, fsdp=True)


def _line_search(folder):
    parallel, model = pair(folder)
    before = copy.deepcopy(model.state_dict())
    for side in (parallel, model):
        optimizer = torch.optim.LBFGS(side.model.layers[0].parameters(), lr=0.1, max_iter=3)

        def closure(side=side):
            side.zero_grad()
            (loss := loss_of(side, tokens(2, 7))).backward()
            return loss

        optimizer.step(closure)
    _assert_same_change(parallel, model, before, 5e-3)


def test_an_optimizer_that_joins_all_parameters(ranks, folder):
    ranks(2).run(_line_search, folder)


class OnMemory(torch.optim.Optimizer):
    def __init__(self, parameters, reads_size):
        super().__init__(parameters, {})
        self.reads_size = reads_size

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            count = parameter.numel() if self.reads_size else None
            parameter.detach().numpy().reshape(-1)[:count] -= parameter.grad.numpy().reshape(-1)


def _kernels(folder):
    parallel, model = pair(folder)
    backward(parallel, model)
    with pytest.raises(codegen.ShardError, match="both the size and the memory"):
        OnMemory(parallel.parameters(), True).step()
    assert len(parallel.lm_head.weight) < 251
    for side in (parallel, model):
        OnMemory(side.parameters(), False).step()
    assert_same_weights(parallel, model, 1e-4)


def test_a_kernel_gets_the_shard_and_is_never_told_the_full_size(ranks, folder):
    ranks(2).run(_kernels, folder)


def _from_the_first_rank(folder):
    parallel, model = pair(folder)
    fully_sharded(parallel, mesh_of(2)["dp"])
    ours, theirs = (torch.optim.AdamW(side.parameters(), eps=1e-4) for side in (parallel, model))
    _step(model, theirs, 7)
    weights, state = get_state_dict(model, theirs) if torch.distributed.get_rank() == 0 else ({}, {})
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(parallel, copy.deepcopy(weights), options=options)
    set_optimizer_state_dict(parallel, ours, copy.deepcopy(state), options=options)
    _step(parallel, ours, 8), _step(model, theirs, 8)
    assert_same_weights(parallel, model, 1e-4)

    parallel = fully_sharded(pair(folder)[0], mesh_of(2)["dp"]).to("meta")
    set_model_state_dict(parallel, model.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_same_weights(parallel, model, 0)


def test_weights_and_optimizer_state_are_broadcast_under_fsdp(ranks, folder):
    ranks(4).run(_from_the_first_rank, folder)
