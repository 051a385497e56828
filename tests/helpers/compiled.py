"""An installed model under torch.compile, beside the eager one."""

import torch
from equality import assert_same_gradients, assert_same_outputs, tokens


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
