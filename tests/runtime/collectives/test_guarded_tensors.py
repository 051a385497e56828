"""Code that reaches past a module to a weight or a gradient gets what one process gets."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from equality import assert_same_gradients, installed, perturbed, tiny, tokens
from plain_models import Gpt
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint
from training_jobs import assert_same_weights, backward, fully_sharded, loss_of, mesh_of, pair

import codegen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def close(got, want, what=""):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5, msg=lambda text: f"{what}: {text}")


def _weights(model):
    """By rows and tied, by columns, a KV head that is copied, and a norm whose gradient is summed."""
    attention = model.model.layers[0].self_attn
    return (
        model.lm_head.weight,
        model.model.layers[1].mlp.down_proj.weight,
        attention.k_proj.weight,
        attention.q_norm.weight,
    )


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.cat([x @ weight[start : start + 50].T for start in range(0, len(weight), 50)], -1)

    @staticmethod
    def backward(ctx, grad_output):
        x, weight = ctx.saved_tensors
        return grad_output @ weight, torch.zeros_like(weight).add_(grad_output.flatten(0, 1).T @ x.flatten(0, 1))


def _hidden(model):
    return model.model(tokens(2, 7)).last_hidden_state


LOSSES = {
    "head": lambda m: functional.linear(_hidden(m), m.lm_head.weight).logsumexp(-1).sum(),
    "cast and transposed": lambda m: (_hidden(m).double() @ m.lm_head.weight.double().T).sin().sum(),
    "chunks": lambda m: sum((_hidden(m) @ part.t()).square().mean() for part in m.lm_head.weight.split(100)),
    "lookup": lambda m: (m.lm_head.weight[tokens(2, 7)] * _hidden(m)).sum(),
    "recomputed": lambda m: checkpoint(lambda h: (h @ m.lm_head.weight.T).sin().sum(), _hidden(m), use_reentrant=False),
    "own function": lambda m: Matmul.apply(_hidden(m), m.lm_head.weight).sin().sum(),
    "penalty": lambda m: loss_of(m, tokens(2, 7)) + sum(p.square().sum() + p.norm() for p in m.parameters()) / 99,
    "distance": lambda m: sum((p - 0.5 * p.detach().clone()).abs().mean() for p in m.parameters()),
    "flat": lambda m: parameters_to_vector(m.parameters()).cumsum(0).sin().sum() / 99,
    "gated": lambda m: sum((p * m.model.norm.weight[0]).tanh().sum() for p in _weights(m)),
    "inner layer": lambda m: m.model.layers[0].mlp.up_proj(_hidden(m)).cumsum(-1).sin().sum(),
    "inner norm": lambda m: m.model.layers[0].self_attn.q_norm(_hidden(m)[..., :16]).sin().sum(),
}


def _losses(folder, tp, changes, options):
    parallel, model = pair(folder, tp, changes, **options)
    for name, loss in LOSSES.items():
        values = [loss(side) for side in (parallel, model)]
        close(*values, name)
        for side, value in zip((parallel, model), values, strict=True):
            side.zero_grad()
            value.backward()
        try:
            assert_same_gradients(parallel, model)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


@pytest.mark.parametrize(
    ("tp", "changes", "options"), [(2, {}, {}), (3, {"num_key_value_heads": 2}, {"sequence_parallel": True})]
)
def test_a_loss_may_use_the_weights(ranks, folder, tp, changes, options):
    ranks(tp).run(_losses, folder, tp, changes, options)


READS = {
    "norm": lambda t: t.norm(),
    "norms": lambda t: (t.norm(1), t.norm(p=math.inf), t.norm(0), torch.linalg.vector_norm(t, 3), torch.linalg.norm(t)),
    "extremes": lambda t: (t.abs().max(), t.min(), t.argmax(), t.max(0).values.sum(), t.median()),
    "moments": lambda t: (t.mean(), t.std(), t.sum(-1), (t > 0).float().mean(), t.count_nonzero()),
    "tests": lambda t: (t.isfinite().all(), (t > 9).any(), torch.tensor(torch.equal(t, t.clone()))),
    "copies": lambda t: (t.data.half().float().norm(), copy.deepcopy(t.detach()).sum(), t.cpu().pow(2).sum()),
    "reshaped": lambda t: (
        t.view(-1).norm(),
        t.view(len(t), -1).norm(dim=1),
        t.unsqueeze(0).amax(1),
        t.flatten().std(),
    ),
    "positions": lambda t: (t[-1].clone(), t[..., 3].clone(), t.flip(0), torch.stack(list(t))),
    "foreach": lambda t: torch._foreach_norm(torch._foreach_mul([t, t], 2.0)),
}


def _reads(folder):
    parallel, model = pair(folder)
    backward(parallel, model)
    with torch.no_grad():
        for got, want in zip(_weights(parallel), _weights(model), strict=True):
            for name, read in READS.items():
                close(read(got), read(want), name)
                if name != "moments":  # a gradient that is zero in theory has no sign
                    close(read(got.grad), read(want.grad), f"{name} of the gradient")
    results = []
    for side in (parallel, model):
        seen, weights = [], _weights(side)
        hooks = [weight.register_hook(lambda gradient, seen=seen: seen.append(gradient.norm())) for weight in weights]
        gradients = torch.autograd.grad(LOSSES["recomputed"](side), weights)
        file = io.BytesIO()
        torch.save({"weights": [weight.detach() for weight in weights]}, file)
        file.seek(0)
        results.append(([each.norm() for each in gradients], sorted(seen), torch.load(file), side.num_parameters()))
        for hook in hooks:
            hook.remove()
    close(*results)
    assert parallel.num_parameters(exclude_embeddings=True) == model.num_parameters(exclude_embeddings=True)

    weight, rows = parallel.lm_head.weight, (126, 125)[dist.get_rank()]
    with codegen.record(parallel) as log, torch.no_grad():
        weight -= 0.1 * weight.grad.sign()
        assert len(weight) == len(weight.half()) == len(codegen.local(weight)) == rows
        assert type(codegen.local(weight)) is torch.Tensor and codegen.local(weight).data_ptr() == weight.data_ptr()
        assert not log
        weight.norm()
    assert [op.bytes for op in log] == [4]


def test_reductions_and_reads_are_those_of_the_full_tensor(ranks, folder):
    ranks(2).run(_reads, folder)


def _through_flat_buffer(model):
    flat = torch.cat([p.data.view(-1) for p in model.parameters()])
    vector_to_parameters(flat / flat.norm(), model.parameters())


def _stale_view(weight):
    row = weight.data[-1]
    weight.data.mul_(2)
    row.add_(row.sum())


WRITES = [
    lambda w: w.data.__setitem__(slice(-2, None), w.data[:-2].mean(0)),
    lambda w: w.data[3].zero_(),
    lambda w: w.data.t()[1:3].mul_(2),
    lambda w: w.index_fill_(0, torch.tensor([0, 9]), 0.5),
    lambda w: w.div_(w.norm(dim=-1, keepdim=True) + 1),
    lambda w: w.copy_(w.flip(0)),
    lambda w: setattr(w, "data", w.roll(1, -1)),
    lambda w: torch.add(w.flip(-1), w, out=w),
    _stale_view,
]


def _writes(folder):
    parallel, model = pair(folder)
    for write in WRITES:
        with torch.no_grad():
            for weight in (*_weights(parallel)[:3], *_weights(model)[:3]):
                write(weight)
        assert_same_weights(parallel, model, 1e-4)
    for side in (parallel, model):
        _through_flat_buffer(side)
        with codegen.whole(side.lm_head.weight) as table:
            table[-2:] = table[:5].mean(0)
    assert_same_weights(parallel, model, 1e-4)

    weight = parallel.lm_head.weight
    with pytest.raises(codegen.RanksDiffer, match="wrote different values"), codegen.whole(weight) as table:
        table[7] = dist.get_rank()
    with pytest.raises(codegen.ShardError, match=r"lm_head.weight.*codegen.whole.*codegen.local"):
        weight.data.view(-1)[5:9] = 0
    with pytest.raises(codegen.ShardError, match="must have the shape"):
        weight.data = torch.zeros(3, 3)
    with pytest.raises(codegen.ShardError, match="its replacement must have the shape"):
        parallel.lm_head.weight = nn.Parameter(torch.zeros(300, 64))
    assert_same_weights(parallel, model, 1e-4)


def test_a_write_reaches_the_rank_that_holds_its_place(ranks, folder):
    ranks(2).run(_writes, folder)


INITIALISERS = [
    nn.init.xavier_uniform_,
    nn.init.kaiming_normal_,
    nn.init.kaiming_uniform_,
    nn.init.orthogonal_,
    nn.init.eye_,
    lambda w: nn.init.trunc_normal_(w, std=0.3, a=-0.4, b=0.4),
    lambda w: w.data.normal_(0, 0.1),
    lambda w: w.data.add_(torch.randn_like(w)),
]


def _initialised(folder):
    torch.manual_seed(0)
    model = perturbed(Gpt())
    parallel = installed(model, folder)
    for at, initialise in enumerate([*INITIALISERS, None]):
        for side in (parallel, model):
            if initialise is None:
                side.to("meta").to_empty(device="cpu")
            torch.manual_seed(at)
            for module in side.modules():
                if initialise is None and hasattr(module, "reset_parameters"):
                    module.reset_parameters()
                elif isinstance(module, nn.Linear):
                    initialise(module.weight)
        got, want = codegen.full_state_dict(parallel), model.state_dict()
        close(got, dict(want), at)


def test_each_rank_gets_its_slice_of_one_initialisation(ranks, tmp_path):
    ranks(2).run(_initialised, tmp_path / "generated")


def _under_fsdp(folder):
    parallel, model = pair(folder)
    fully_sharded(parallel, mesh_of(2)["dp"])
    for side in (parallel, model):
        torch.manual_seed(0)
        for weight in _weights(side)[:2]:
            nn.init.xavier_normal_(weight)
    assert_same_weights(parallel, model)
    backward(parallel, model)
    for got, want in zip(_weights(parallel)[:2], _weights(model), strict=False):
        close(got.grad.norm(), want.grad.norm())
    for side in (parallel, model):
        torch.optim.SGD(side.parameters(), 0.1).step()
    assert_same_weights(parallel, model)


def test_the_shards_of_fsdp_are_guarded_too(ranks, folder):
    ranks(4).run(_under_fsdp, folder)


def _other_axes(folder, name, layout):
    model = tiny(name)
    parallel = copy.deepcopy(model)
    generated = codegen.emit(codegen.freeze(model, **layout), folder / str(dist.get_rank()))
    codegen.install(parallel, generated, dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=tuple(layout)))
    values = [LOSSES["penalty"](side) for side in (parallel, model)]
    close(*values)
    torch.autograd.backward(values)
    assert_same_gradients(parallel, model)


@pytest.mark.parametrize(("name", "layout"), [("mixtral", {"ep": 2}), ("llama", {"cp": 2})])
def test_a_penalty_counts_once_under_ep_and_cp(ranks, tmp_path, name, layout):
    ranks(2).run(_other_axes, tmp_path, name, layout)


def _own_collectives(folder):
    parallel, model = pair(folder)
    backward(parallel, model)
    weight = _weights(parallel)[0]
    bucket = nn.utils.parameters_to_vector(parallel.parameters()).detach()
    for mix in (
        lambda: dist.all_reduce(weight.grad),
        lambda: dist.broadcast(weight.data, 0),
        lambda: dist.all_reduce(bucket),
    ):
        with pytest.raises(codegen.ShardError, match="different tp shards"):
            mix()
    for parameter in parallel.parameters():
        dist.all_reduce(parameter.grad, group=mesh_of(2).get_group("dp"))
        parameter.grad /= 2
    assert_same_gradients(parallel, model)


def test_a_scripts_collective_may_not_blend_different_shards(ranks, folder):
    ranks(4).run(_own_collectives, folder)


def _chunks_by_the_shards_size(folder):
    weight = pair(folder)[0].lm_head.weight
    assert weight[:200].shape == (200, 64)
    with pytest.raises(codegen.ShardError, match=r"reads the size of \S+weight, which is the shard's"):
        for start in range(0, weight.shape[0], 50):
            weight[start : start + 50].sum()


def test_a_loop_over_the_shards_size_is_refused(ranks, folder):
    ranks(2).run(_chunks_by_the_shards_size, folder)
