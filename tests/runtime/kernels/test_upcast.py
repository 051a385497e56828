import copy
from unittest import mock

import pytest
import torch
from equality import installed, tiny, tokens
from torch import nn
from torch.autograd import forward_ad

from codegen.harness.comparison import relative_error
from codegen.runtime.kernels import upcast
from codegen.runtime.kernels.matmul import swap_matmul
from codegen.runtime.sharding.parameters import full_gradients


def upcasting(layer):
    swap_matmul(layer, upcast.upcast_linear)
    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [True, False])
def test_an_upcast_matmul_is_the_exact_one_rounded_once(monkeypatch, dtype, bias):
    monkeypatch.setattr(upcast, "_TILE", 1)
    torch.manual_seed(0)
    layer = upcasting(nn.Linear(37, 131, bias=bias, dtype=dtype))
    exact = nn.Linear(37, 131, bias=bias, dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())
    x, grad_output = torch.randn(5, 3, 37).to(dtype).transpose(0, 1), torch.randn(3, 5, 131).to(dtype)

    def step(module):
        given = x.to(module.weight.dtype).detach().requires_grad_()
        output = module(given).relu_()
        return output, *torch.autograd.grad(output, [given, *module.parameters()], grad_output.to(output.dtype))

    assert "_UpcastLinear" in layer(x).grad_fn.name()
    for got, want in zip(step(layer), step(exact), strict=True):
        torch.testing.assert_close(got, want.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-5)


def test_second_derivatives_and_transforms_still_work():
    torch.manual_seed(0)
    layer = upcasting(nn.Linear(9, 7, dtype=torch.bfloat16))
    plain = copy.deepcopy(layer)
    plain.__class__ = nn.Linear
    x = torch.randn(2, 11, 9, dtype=torch.bfloat16, requires_grad=True)
    for module in (layer, plain):
        grads = torch.autograd.grad(module(x).square().sum(), [x, module.weight], create_graph=True)
        sum(grad_output.square().sum() for grad_output in grads).backward()
    assert relative_error(layer.weight.grad, plain.weight.grad) < 0.02
    assert torch.equal(torch.vmap(layer)(x), torch.vmap(plain)(x))
    with forward_ad.dual_level():
        tangents = [forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent for module in (layer, plain)]
    assert torch.equal(*tangents)
    grads = torch.randn(3, 2, 11, 7, dtype=torch.bfloat16)
    batched = [torch.autograd.grad(m(x), [x, *m.parameters()], grads, is_grads_batched=True) for m in (layer, plain)]
    torch.testing.assert_close(*batched)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(torch.ones(20, 8, dtype=torch.bfloat16))


def half_precision_step(folder):
    model = tiny("qwen2").bfloat16()
    with mock.patch.object(upcast, "_is_emulated", lambda dtype: dtype == torch.bfloat16):
        parallel = installed(model, folder)
    assert all(m.matmul is upcast.upcast_linear for m in parallel.modules() if isinstance(m, nn.Linear))
    ids = tokens(2, 7)
    want, got = (side(input_ids=ids, labels=ids) for side in (model.float(), parallel))
    (want.loss + got.loss).backward()
    assert relative_error(got.logits.float(), want.logits) < 0.05
    gradients = full_gradients(parallel)
    for name, parameter in model.named_parameters():
        assert relative_error(gradients[name].float(), parameter.grad, 1e-3) < 0.15, name


def test_install_upcasts_every_layer_of_a_half_precision_model(ranks, tmp_path):
    ranks(2).run(half_precision_step, tmp_path)
