import functools

import torch
from equality import assert_same_step, installed, tiny, tokens
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import codegen


def asks_for_no_sizes(folder):
    model = tiny("llama", num_hidden_layers=3)
    parallel = installed(model, folder, sequence_parallel=True)
    for length in (7, 1, 8):
        with codegen.record(parallel) as log:
            assert_same_step(parallel, model, input_ids=tokens(2, length), use_cache=False)
        asking = {op.boundary for op in log if op.kind == "comm" and op.bytes == torch.long.itemsize}
        assert asking == {"model.layers.2"}, "only the layer that gathers the sequence for good"
    for side in (model, parallel):
        side.set_attn_implementation("eager")
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False, output_attentions=True)


def test_blocks_know_the_sizes_of_the_shards(ranks, tmp_path):
    ranks(3).run(asks_for_no_sizes, tmp_path)


def selectively_checkpointed(folder):
    model = tiny("llama", num_hidden_layers=3).train()
    parallel = installed(model, folder, sequence_parallel=True).train()
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    parallel.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same_step(parallel, model, input_ids=tokens(2, 7), use_cache=False)


def test_a_selective_checkpoint_may_ask_for_the_sizes_when_it_runs_again(ranks, tmp_path):
    ranks(3).run(selectively_checkpointed, tmp_path)
