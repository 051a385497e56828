import contextlib
import math
from unittest import mock

import attrs
import pytest
import torch
from equality import assert_same_outputs, installed, tiny, tokens
from torch import nn
from torch.nn import functional

import codegen
from codegen.runtime.kernels import decode as kernels
from codegen.runtime.sharding.installation import installation_of
from codegen.runtime.transport import TransportError


def spelled_out(function):
    """Returns the function as the backend rewrites it, and the operations that are left in it."""
    left = []

    def backend(module, inputs):
        left.extend(node.target for node in kernels.spell_out(module).graph.nodes)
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
    run, left = spelled_out(lambda x, weight, bias: functional.linear(x, weight, bias=bias))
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

    run, left = spelled_out(attend)
    torch.testing.assert_close(run(*operands), attend(*operands))
    assert (functional.scaled_dot_product_attention not in left) == rewritten


def assert_same_text(parallel, model, batch=2, length=5, **options):
    prompt = tokens(batch, length)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, **options}
    results = []
    for side in (model, parallel):
        torch.manual_seed(0)
        result = side.generate(prompt, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
        results.append((result.sequences, result.logits))
    assert_same_outputs(results[1], results[0])


def without_building():
    """All but inductor's part, which takes a minute."""
    return mock.patch.object(kernels, "compile_fx", lambda module, inputs, config_patches: module)


def decodes(name, folder, build=False, **plan):
    torch.compiler.reset()
    model = tiny(name)
    parallel = installed(model, folder, **plan)
    compilations = codegen.compile_decode(parallel)
    with contextlib.nullcontext() if build else without_building():
        assert_same_text(parallel, model)
        assert compilations and all(compilation.graphs == 1 for compilation in compilations)
        assert_same_text(parallel, model, length=70)
        assert_same_text(parallel, model, do_sample=True)
    return model, parallel, compilations


def decodes_as_asked(folder):
    model, parallel, compilations = decodes("qwen2", folder)
    assert len(compilations) == 1, "one graph serves all lengths"
    with without_building():
        assert_same_text(parallel, model, batch=1, num_beams=2)
        with torch.no_grad():
            for side in (model, parallel):
                side.model.layers[0].mlp.down_proj.weight.mul_(2)
        assert_same_text(parallel, model)
    with mock.patch.object(parallel, "get_compiled_call", None):
        assert_same_text(parallel, model, disable_compile=True)
        assert_same_text(parallel, model, cache_implementation="dynamic")
        assert_same_text(parallel, model, use_cache=False)
        assert_same_text(parallel, model, batch=1, prompt_lookup_num_tokens=2)
    assert parallel.generation_config == model.generation_config


def test_generate_gives_the_same_tokens_and_logits(ranks, tmp_path):
    ranks(2).run(decodes_as_asked, tmp_path)


def refusals(folder):
    with pytest.raises(codegen.InstallError, match="no plan is installed"):
        codegen.compile_decode(nn.Linear(2, 2))
    with pytest.raises(codegen.InstallError, match=r"Qwen2Model has no transformers' generate"):
        codegen.compile_decode(installed(tiny("qwen2").model, folder))
    with pytest.raises(codegen.InstallError, match="leave out sequence_parallel"):
        codegen.compile_decode(installed(tiny("qwen2"), folder, sequence_parallel=True))


def test_refusals_name_the_cause(ranks, tmp_path):
    ranks(2).run(refusals, tmp_path)


def builds_once(name, folder):
    model, parallel, _ = decodes(name, folder, build=True)
    torch.compiler.reset()
    again = codegen.compile_decode(parallel)
    assert_same_text(parallel, model)
    assert again[0].cached
    keeps_errors(parallel)


def keeps_errors(parallel):
    for error in (TransportError("rank 1 died"), KeyboardInterrupt()):
        with contextlib.ExitStack() as patches, pytest.raises(type(error)) as raised:
            for axis in installation_of(parallel).all_axes:
                route = axis.routes["all_reduce"]

                def fail_on_a_token(tensor, real=route.run, error=error):
                    if tensor.shape[1] == 1:
                        raise error
                    return real(tensor)

                patches.enter_context(mock.patch.dict(axis.routes, all_reduce=attrs.evolve(route, run=fail_on_a_token)))
            parallel.generate(tokens(2, 5), max_new_tokens=3, min_new_tokens=3)
        assert raised.value is error


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("qwen2", 3), ("gemma2", 2), ("gpt2", 2)])
def test_the_built_kernels_agree_and_are_cached(name, size, tmp_path):
    from codegen.harness.ranks import LocalRanks

    with LocalRanks(size, timeout=900) as ranks:
        ranks.run(builds_once, name, tmp_path)
