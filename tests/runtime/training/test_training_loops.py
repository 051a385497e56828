"""What ordinary training loops do, with and without sequence parallelism."""

import copy
import functools

import pytest
import torch
from equality import assert_same_gradients, assert_same_step
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from training_jobs import assert_same_bits, backward, loss_of, pair, tokens

import codegen
from codegen.harness.comparison import relative_error
from codegen.runtime.sharding.installation import before_forward
from codegen.runtime.sharding.parameters import full_gradients

both_plans = pytest.mark.parametrize("options", [{}, {"sequence_parallel": True}], ids=["tp", "sequence"])
REPORTS = {"output_hidden_states": True, "output_attentions": True, "use_cache": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def accumulate(folder, options):
    parallel, model = pair(folder, **options)
    for length in (7, 2, 4):
        backward(parallel, model, length=length)
    for side in (parallel, model):
        loss = loss_of(side, tokens(1, 5)) + loss_of(side, tokens(3, 6))
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(parallel, model)


@both_plans
def test_accumulation_sums_each_gradient_once(ranks, folder, options):
    ranks(2).run(accumulate, folder, options)


def recompute(folder, options):
    installed, plain = pair(folder, **options)
    for kind in ("reentrant", "not reentrant", "wrapper"):
        parallel, model = copy.deepcopy(installed), copy.deepcopy(plain)
        for side in (parallel, model):
            side.set_attn_implementation("eager")
            if kind != "wrapper":
                side.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        layer, calls = parallel.model.layers[0], []
        before_forward(layer.mlp, functools.partial(lambda calls, *_: calls.append(1), calls))
        if kind == "wrapper":
            apply_activation_checkpointing(parallel, check_fn=functools.partial(lambda a, b: type(a) is type(b), layer))
        assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)
        assert len(calls) == 2, kind
        assert_same_step(parallel, model, input_ids=tokens(3, 5), **REPORTS)


@both_plans
def test_activation_checkpointing_with_hidden_states_and_attentions(ranks, folder, options):
    ranks(2).run(recompute, folder, options)


def low_precision(folder, options):
    """No further from fp32 than one process is, within a factor."""
    installed, exact = pair(folder, **options)
    plain = copy.deepcopy(exact)
    backward(exact)
    for autocast in (True, False):
        parallel, model = (copy.deepcopy(m) if autocast else copy.deepcopy(m).bfloat16() for m in (installed, plain))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            got, want = (m(tokens(2, 7), labels=tokens(2, 7), output_hidden_states=True) for m in (parallel, model))
        assert (got.loss.dtype, got.logits.dtype) == (want.loss.dtype, want.logits.dtype)
        assert [state.dtype for state in got.hidden_states] == [state.dtype for state in want.hidden_states]
        assert_same_bits(got.loss.detach())
        (got.loss + want.loss).backward()
        gradients = full_gradients(parallel)
        for (name, truth), rounded in zip(exact.named_parameters(), model.parameters(), strict=True):
            assert gradients[name].dtype == rounded.grad.dtype
            error = relative_error(rounded.grad.float(), truth.grad)
            assert relative_error(gradients[name].float(), truth.grad) <= 3 * error + 0.01, name
        norms = codegen.clip_grad_norm_(parallel, 1.0), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.testing.assert_close(*norms, rtol=0.03, atol=0)
        torch.optim.AdamW(parallel.parameters()).step()


@both_plans
def test_autocast_and_bf16(ranks, folder, options):
    ranks(2).run(low_precision, folder, options)


def freeze_and_thaw(folder, options):
    parallel, model = pair(folder, **options)
    for side in (parallel, model):
        side.requires_grad_(False)
    parallel = copy.deepcopy(parallel)
    for trained in ("k_norm", "k_proj.bias", "layers.1.self_attn.o_proj.bias", "embed", "layernorm", "down_proj", ""):
        for side in (parallel, model):
            side.zero_grad()
            for name, parameter in side.named_parameters():
                parameter.requires_grad_(trained in name)
        backward(parallel, model)
        assert_same_gradients(parallel, model)


@both_plans
def test_frozen_parameters(ranks, folder, options):
    ranks(2).run(freeze_and_thaw, folder, options)


def compiled(folder):
    installed, model = pair(folder)
    backward(model)
    for origin in ("copied", "replaced"):
        parallel = copy.deepcopy(installed)
        if origin == "replaced":
            for layer in parallel.model.layers:
                for owner in (layer.self_attn.q_norm, layer.self_attn.k_proj):
                    owner.weight = torch.nn.Parameter(owner.weight.detach().clone())
        torch.compiler.reset()
        fast = torch.compile(parallel, fullgraph=True, backend="aot_eager")
        backward(fast)
        assert_same_gradients(parallel, model)
        parallel.zero_grad()
        backward(parallel)
        assert_same_gradients(parallel, model)


@pytest.mark.slow
def test_parameter_sums_survive_torch_compile(ranks, folder):
    ranks(2).run(compiled, folder)
