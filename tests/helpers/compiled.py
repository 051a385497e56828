"""An installed model under torch.compile, beside the eager one."""

from unittest import mock

import equality
import torch
from equality import assert_same_gradients, assert_same_outputs, installed, tokens

import codegen
from codegen.runtime.serving import segments


def assert_compiles(parallel, model, step, backend="aot_eager", lengths=(7,)):
    torch.compiler.reset()
    compiled = torch.compile(parallel, fullgraph=True, backend=backend)
    for length in lengths:
        results = []
        for side in (model, compiled):
            side.zero_grad()
            results.append(step(side, length))
            results[-1][0].backward()
        assert_same_outputs(results[1], results[0])
        assert_same_gradients(parallel, model)


def language_step(side, length):
    result = side(input_ids=tokens(2, length), labels=tokens(2, length).flip(1), use_cache=False)
    return result.loss, result.logits


def without_building():
    """All of a compiled decode step but inductor's part, which takes the longest."""
    return mock.patch.object(segments, "compile_fx", lambda module, *_, **__: module.forward)


def decoding(model, folder, **plan):
    torch.compiler.reset()
    parallel = installed(model, folder, **plan)
    return model, parallel, codegen.compile_decode(parallel)


def assert_same_text(parallel, model, batch=2, length=5, tokens=4, **options):
    """Also the same logits, and the same random state afterwards."""
    prompt = equality.tokens(batch, length)
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, **options}
    results = []
    for side in (model, parallel):
        torch.manual_seed(0)
        result = side.generate(prompt, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
        scores = [each.softmax(-1) for each in result.scores or ()]
        results.append((result.sequences, result.logits, scores, torch.rand(3)))
    assert_same_outputs(results[1], results[0])
    return results[0][0]
