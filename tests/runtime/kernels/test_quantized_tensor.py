"""A quantized tensor beside the floats that it stands for."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional

from codegen.plan.errors import ShardError
from codegen.runtime.kernels.quantized import matmul
from codegen.runtime.kernels.quantized.codes import INT4, Codes, as_float, as_int4
from codegen.runtime.kernels.quantized.operators import linear
from codegen.runtime.kernels.quantized.tensor import Origin, Quantized

FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": INT4}


def made(kind, *rows, zeros=False, dtype=torch.float32):
    """43 columns in 3 groups of 32 places. Returns the tensor, and its floats by the definition."""
    torch.manual_seed(0)
    values = torch.randint(-8, 8, (*rows, 96)) if kind == "int4" else torch.randint(-128, 128, (*rows, 96))
    values = values.to(torch.float8_e4m3fn if kind == "fp8" else torch.int8)
    scales, places = torch.rand(*rows, 3) / 64, torch.randperm(96)[:43]
    shifts = torch.randint(-8, 8, (*rows, 3), dtype=torch.int8) * zeros
    floats = (values.float() - shifts.repeat_interleave(32, -1)) * scales.repeat_interleave(32, -1)
    codes = Codes(as_int4(values) if kind == "int4" else values, scales, shifts if zeros else None, places)
    weight = Quantized.stored(codes, dtype, False)
    weight.origin = Origin("the weight")
    return weight, floats[..., places].to(dtype)


def never_in_full():
    return mock.patch.object(Quantized, "dequantized", side_effect=AssertionError("it was dequantized"))


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * float(want.abs().max()))


@pytest.mark.parametrize("has_kernel", [True, False], ids=["kernel", "no compiler"])
@pytest.mark.parametrize(
    ("kind", "zeros"), [("int8", False), ("int8", True), ("fp8", False), ("int4", False), ("int4", True)]
)
def test_a_linear_layer_and_its_input_gradient(kind, zeros, has_kernel, monkeypatch):
    weight, floats = made(kind, 23, zeros=zeros)
    assert matmul._kernel()
    monkeypatch.setattr(matmul, "_TILE", 500)
    if not has_kernel:
        monkeypatch.setattr(matmul, "_kernel", lambda: None)
    for rows in (1, 3, 4, 11, 40):
        inputs, bias = torch.randn(rows, 43, requires_grad=True), torch.randn(23)
        want = functional.linear(inputs, floats, bias)
        with never_in_full():
            got = functional.linear(inputs, weight, bias)
            assert_close(*(torch.autograd.grad(each.square().sum(), inputs)[0] for each in (got, want)))
            with torch.inference_mode():
                for result in (got, linear(inputs, weight, bias), functional.linear(inputs, weight, bias)):
                    assert_close(result, want.detach())


def test_every_fp8_value_is_widened_exactly():
    codes = (torch.arange(256) % 255).where(torch.arange(256) != 127, 0).to(torch.uint8).view(torch.float8_e4m3fn)
    assert torch.equal(as_float(codes), codes.float())
    columns = [matmul.matmul(rows, Codes(codes[None], torch.ones(1, 1)), True) for rows in torch.eye(256).split(5)]
    assert torch.equal(torch.cat(columns).flatten(), codes.float())


@pytest.mark.slow
def test_the_kernel_for_other_processors(monkeypatch):
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Cache

    build, sources = Cache.load_pybinding, []

    def portable(types, source):
        sources.append(source)
        return build(types, source.replace("#define HAS_AVX2", ""))

    monkeypatch.setattr(Cache, "load_pybinding", portable)
    monkeypatch.setattr(matmul, "_kernel", functools.cache(matmul._kernel.__wrapped__))
    test_every_fp8_value_is_widened_exactly()
    for kind in FORMATS:
        (weight, floats), inputs = made(kind, 23, zeros=kind != "fp8"), torch.randn(5, 43)
        assert_close(functional.linear(inputs, weight), inputs @ floats.t())
    assert matmul._kernel() and "#define HAS_AVX2" in sources[0]


USES = {
    "a strided input": lambda w, x: functional.linear(x.view(2, 4, 43)[:, 1:3], w[1]),
    "a strided input of four dimensions": lambda w, x: functional.linear(x.view(2, 2, 2, 43).transpose(0, 2), w[1]),
    "a lookup": lambda w, x: functional.embedding(torch.tensor([[3, 0], [22, 3]]), w[0]),
    "picked experts": lambda w, x: torch.bmm(x[:3, None], w[torch.tensor([2, 0, 2])].transpose(1, 2)),
    "joined experts": lambda w, x: x[:2, None] @ torch.cat([w[2:].to(w.device, copy=True), w[:1]]).mT,
    "a rescaled copy": lambda w, x: x @ w.double().div_(3).float()[0].t() + x @ w[0].t(),
    "some rows": lambda w, x: x @ w[2, 5:9].t(),
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("use", USES)
def test_what_models_do_with_a_weight_works_on_the_codes(kind, use):
    (weight, floats), inputs = made(kind, 3, 23), torch.randn(8, 43)
    with never_in_full():
        assert_close(USES[use](weight, inputs), USES[use](floats, inputs))


def test_grouped_experts():
    (weight, floats), inputs = made("fp8", 3, 23), torch.randn(8, 43, requires_grad=True)
    want = torch.cat([inputs[:5] @ floats[0].t(), inputs[5:] @ floats[2].t()])
    with never_in_full():
        got = functional.grouped_mm(inputs, weight.transpose(1, 2), offs=torch.tensor([5, 5, 8], dtype=torch.int32))
        assert_close(*(torch.autograd.grad(each.square().sum(), inputs)[0] for each in (got, want)))
    assert_close(got.detach(), want.detach())


def test_any_other_operator_gets_the_floats():
    weight, floats = made("int4", 3, 23, zeros=True)
    others = (
        lambda w: w.sum(1),
        lambda w: w.view(-1, 43)[:, 2] * 1,
        lambda w: w.mT.contiguous(),
        lambda w: w[:, 4] + 1,
    )
    for use in (*others, lambda w: torch.cat(w.split(7, 2), 2), lambda w: w.clone().mul_(2), lambda w: w.long()):
        assert_close(use(weight), use(floats))


def test_a_write_is_refused_also_through_a_view():
    weight, floats = made("int8", 23)
    for write in (torch.Tensor.zero_, lambda w: w.view(-1)[3:].fill_(1), lambda w: torch.add(floats, 1, out=w)):
        with pytest.raises(ShardError, match="cannot be changed"):
            write(weight)
    assert torch.equal(weight.copy_(floats), floats)


@pytest.mark.parametrize("inputs", [torch.ones(2, 42), torch.ones(2, 43, dtype=torch.float64)], ids=["shape", "dtype"])
def test_a_wrong_input_gets_the_error_of_torch(inputs):
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"cannot be multiplied|same dtype"):
        linear(inputs, made("int8", 23)[0])
