"""Changes to a model after install give what one process gives, or are refused."""

import copy
import types

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_generation, assert_same_step, installed, tiny, tokens
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode
from training_jobs import pair

import codegen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


class Reusing(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.weight, self.bias = old.weight, old.bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight / self.weight.abs().mean() / 9, self.bias)


class Centred(nn.Module):
    def forward(self, weight):
        return weight - weight.mean()


def _swap_all(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Reusing(module))


def _new_head(model):
    torch.manual_seed(0)
    model.lm_head = nn.Linear(64, 9)


def _new_weight(model):
    torch.manual_seed(0)
    model.model.layers[0].mlp.up_proj.weight = nn.Parameter(torch.randn(97, 64) / 9)


def _own_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = types.MethodType(lambda self, x: self.down_proj(self.up_proj(x).softmax(-1)), mlp)


def _wrapped_forward(model):
    attention = model.model.layers[1].self_attn
    attention.forward = lambda *args, inner=attention.forward, **kwargs: inner(*args, **kwargs)


def _hooks(model):
    layer = model.model.layers[1]
    layer.self_attn.o_proj.register_forward_hook(lambda _, args, output: output + 0.3)
    layer.mlp.act_fn.register_forward_pre_hook(lambda _, args: args[0].cumsum(-1) / 9)
    model.model.layers[0].mlp.register_forward_hook(lambda mlp, args, output: output * mlp.up_proj.weight.std())


def _parametrized(model):
    parametrize.register_parametrization(model.model.layers[0].self_attn.v_proj, "weight", Centred())


def _same_kernel(model):
    norm = model.model.layers[0].self_attn.q_norm
    norm.forward = lambda x: nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


def _replicated(model):
    records = [module._installed for module in model.modules() if "_installed" in vars(module)]
    return sum(bool(record.replicated_because) and not record.is_wrapped for record in records)


def _changed(folder, change, blocks):
    parallel, model = pair(folder)
    for side in (parallel, model):
        change(side)
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)
    assert change is _new_head or assert_same_generation(parallel, model)
    assert _replicated(parallel) == blocks


@pytest.mark.parametrize(
    ("change", "blocks"),
    [
        (_swap_all, 4),
        (_new_head, 0),
        (_new_weight, 0),
        (_own_forward, 0),
        (_wrapped_forward, 0),
        (_hooks, 2),
        (_parametrized, 1),
        (_same_kernel, 0),
    ],
)
def test_a_changed_block_runs_as_in_one_process(ranks, folder, change, blocks):
    ranks(2).run(_changed, folder, change, blocks)


def _refusals(folder):
    ids, (parallel, model) = tokens(2, 7), pair(folder, sequence_parallel=True)
    layer = parallel.model.layers[0]
    for module in (layer, layer.mlp.down_proj, layer.input_layernorm):
        with (
            module.register_forward_hook(lambda *_: None),
            pytest.raises(codegen.InstallError, match="a hook was added"),
        ):
            parallel(ids)
    with pytest.raises(codegen.InstallError, match="cannot be called by itself"):
        layer.mlp(torch.ones(2, 7, 64))
    layer.input_layernorm.forward = lambda x: x - x.mean(1, keepdim=True)
    with pytest.raises(codegen.InstallError, match="computes something else"):
        parallel(ids)
    del layer.input_layernorm.forward
    assert_same_step(parallel, model, input_ids=ids, use_cache=False)

    parallel, model = pair(folder)
    mlp = parallel.model.layers[0].mlp
    assert_same_step(mlp, model.model.layers[0].mlp, torch.ones(2, 7, 64))
    handle = mlp.up_proj.register_forward_hook(lambda *_: None) if dist.get_rank() else None
    with pytest.raises(codegen.RanksDiffer, match="in different ways"):
        parallel(ids)
    if handle:
        handle.remove()
    handle = parallel.lm_head.register_forward_hook(lambda _, args, output: output * (1 + dist.get_rank()))
    with handle, pytest.raises(codegen.RanksDiffer, match="logits of the model differs"):
        parallel(ids)
    assert_same_step(parallel, model, input_ids=ids, use_cache=False)
    assert not _replicated(parallel)


def test_what_would_see_a_shard_is_refused_until_it_is_undone(ranks, folder):
    ranks(2).run(_refusals, folder)


def _hook_for_all(folder):
    def shift(module, _, output):
        return output + 0.2 if isinstance(module, nn.Linear) else None

    ids, (parallel, model) = tokens(2, 7), pair(folder)
    with nn.modules.module.register_module_forward_hook(shift):
        assert_same_step(parallel, model, input_ids=ids, use_cache=False)
    with FlopCounterMode(display=False):
        parallel(ids)
    assert not _replicated(parallel)


def test_a_hook_for_all_modules_sees_full_tensors(ranks, folder):
    ranks(2).run(_hook_for_all, folder)


def _hook_after_freeze(folder):
    model, mesh = tiny("llama"), dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    generated = codegen.emit(codegen.freeze(model, tp=2), folder / str(dist.get_rank()))
    mlp = model.model.layers[0].mlp
    with (
        mlp.down_proj.register_forward_hook(lambda _, args, output: output + 1),
        pytest.raises(codegen.InstallError, match="in a dry run"),
    ):
        codegen.install(model, generated, mesh)
    mlp.up_proj.register_forward_hook(lambda _, args, output: output * 2)
    parallel = copy.deepcopy(model)
    codegen.install(parallel, generated, mesh)
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)


def test_a_hook_that_freeze_has_not_seen_gets_a_dry_run(ranks, tmp_path):
    ranks(2).run(_hook_after_freeze, tmp_path)


def _kernel_at_a_boundary(folder):
    """This norm runs across the heads, so its generated forward gathers them."""
    model = tiny("olmo2", num_hidden_layers=1)
    parallel, calls = installed(model, folder), []
    attention = parallel.model.layers[0].self_attn
    norm, other = attention.q_norm, attention.k_norm

    def kernel(x):
        calls.append(x.shape[-1])
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    norm.forward, other.forward = kernel, lambda x, inner=other.forward: inner(x)
    attention.forward = types.MethodType(type(attention).forward, attention)
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)
    assert calls == [len(norm.weight)]


def test_a_kernel_runs_between_the_collectives_of_its_boundary(ranks, tmp_path):
    ranks(2).run(_kernel_at_a_boundary, tmp_path)


def _wrapped(folder):
    parallel, logs = pair(folder)[0], []
    for _ in range(2):
        with codegen.record(parallel) as log:
            parallel(tokens(2, 7))
        logs.append([(op.boundary, op.name) for op in log if op.kind == "comm"])
        _wrapped_forward(parallel)
    assert logs[0] == logs[1]


def test_a_wrapped_forward_still_runs_in_parallel(ranks, folder):
    ranks(2).run(_wrapped, folder)
