import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from codegen.runtime.kernels import decode
from codegen.runtime.kernels.decode import rewrite_for_one_token
from codegen.runtime.kernels.joined_weights import joined


def rewritten_for_one_token(function):
    """Returns the function as the backend rewrites it, and the operations that are left in it."""
    left = []

    def backend(module, inputs):
        rewrite_for_one_token(module.graph)
        module.recompile()
        left.extend(node.target for node in module.graph.nodes)
        return module

    torch.compiler.reset()
    return torch.no_grad()(torch.compile(function, backend=backend, fullgraph=True)), left


@pytest.mark.parametrize(
    ("rows", "height", "dtype", "rewritten"),
    [
        ((1, 1), 13, torch.float32, True),
        ((3, 1), 2, torch.bfloat16, True),
        ((), 5, torch.float32, True),
        ((2, 9), 13, torch.float32, False),
        ((1, 1), 0, torch.float32, False),
        ((1, 1), 13, torch.float64, False),
    ],
)
def test_products_of_few_rows_become_sums(rows, height, dtype, rewritten):
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(dtype) for shape in ((*rows, 7), (height, 7), (height,))]
    run, left = rewritten_for_one_token(lambda x, weight, bias: functional.linear(x, weight, bias=bias))
    torch.testing.assert_close(run(*operands), functional.linear(*operands))
    assert (functional.linear not in left) == rewritten


@pytest.mark.parametrize(
    ("queries", "mask", "options", "rewritten"),
    [
        (1, None, {}, True),
        (1, "boolean", {"scale": 0.7}, True),
        (1, "additive", {}, True),
        (1, None, {"is_causal": True}, False),
        (2, "boolean", {}, False),
    ],
)
def test_attention_of_one_query_becomes_sums(queries, mask, options, rewritten):
    torch.manual_seed(0)
    seen = torch.rand(2, 1, queries, 9) > 0.4
    seen[0] = False  # as for a sequence that is all padding
    masks = {None: None, "boolean": seen, "additive": torch.randn(seen.shape).masked_fill(~seen, -math.inf)}
    operands = torch.randn(2, 3, queries, 6), torch.randn(2, 3, 9, 6), torch.randn(2, 3, 9, 4), masks[mask]

    def attend(query, key, value, mask):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, **options)

    run, left = rewritten_for_one_token(attend)
    torch.testing.assert_close(run(*operands), attend(*operands))
    assert (functional.scaled_dot_product_attention not in left) == rewritten


def repeated(heads, times):
    batch, groups, length, width = heads.shape
    return heads[:, :, None].expand(batch, groups, times, length, width).reshape(batch, -1, length, width)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize("form", ["repeated", "grouped", "written out"])
def test_attention_reads_shared_keys_in_place(form, mask_heads, on_device):
    torch.manual_seed(0)
    operands = [torch.randn(shape) for shape in ((2, 6, 1, 5), (2, 2, 9, 5), (2, 2, 9, 3), (2, mask_heads, 1, 9))]

    def attend(query, key, value, mask):
        if form == "grouped":
            return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        key, value = repeated(key, 3), repeated(value, 3)
        if form == "repeated":
            return functional.scaled_dot_product_attention(query, key, value, mask)
        return torch.matmul((torch.matmul(query, key.transpose(2, 3)) + mask).softmax(-1), value)

    def backend(module, inputs):
        with mock.patch.object(decode, "_has_own_loops", lambda _: not on_device):
            rewrite_for_one_token(module.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        shapes.extend(getattr(node.meta.get("example_value"), "shape", None) for node in module.graph.nodes)
        return module

    shapes = []
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(attend, backend=backend, fullgraph=True)(*operands), attend(*operands))
    assert (2, 2, 9, 5) in shapes and (2, 6, 9, 5) not in shapes and (2, 6, 9, 3) not in shapes


def test_joined_weights_stay_separate_tensors(tmp_path):
    from safetensors.torch import load_file, save_file

    weights = [nn.Parameter(torch.randn(rows, 7)) for rows in (5, 3, 3)]
    want = torch.cat(weights).detach()
    block = joined(weights)
    assert joined(weights) is block and torch.equal(block, want)
    with torch.no_grad():
        weights[1].mul_(2)
    assert torch.equal(block, torch.cat(weights))
    assert [weight.untyped_storage().nbytes() for weight in weights] == [weight.nbytes for weight in weights]
    save_file({str(at): weight.detach() for at, weight in enumerate(weights)}, tmp_path / "file")
    assert torch.equal(load_file(tmp_path / "file")["1"], 2 * want[5:8])
    weights[2].data = torch.randn(3, 7)
    assert torch.equal(joined(weights), torch.cat(weights))


def test_a_weight_does_not_leave_its_views_behind():
    weights = [nn.Parameter(torch.randn(3, 7)) for _ in range(2)]
    view = weights[0].detach()
    joined(weights)
    view.zero_()
    assert not joined(weights)[:3].any()
