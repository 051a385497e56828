"""A cache goes on only where it holds the right heads and tokens."""

import copy
import pickle

import context_parallel
import pytest
import torch
import torch.distributed as dist
from equality import assert_same_outputs, installed, tiny, tokens

from codegen.plan.errors import ShardedCacheError

IDS = tokens(2, 9)


def _filled(model, **options):
    return model(IDS[:, :7], use_cache=True, **options).past_key_values


def _goes_on(parallel, model, cache):
    assert_same_outputs(parallel(IDS[:, 7:], past_key_values=cache).logits, model(IDS).logits[:, 7:])


def _of_each_rank(cache):
    dist.all_gather_object(caches := [None] * dist.get_world_size(), cache)
    return caches


def _rebuilt(cache):
    return type(cache)([(layer.keys.clone(), layer.values.clone()) for layer in cache.layers])


@torch.no_grad()
def _under_tp(folder):
    import transformers

    model = tiny("llama", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=4)
    parallel = installed(model, folder / "tp")
    own, static = _filled(parallel), transformers.StaticCache(model.config, 12)
    for cache in (own, _filled(parallel, past_key_values=static)):
        _goes_on(parallel, model, pickle.loads(pickle.dumps(cache)))
        foreign = _of_each_rank(cache)[dist.get_rank() - 1]
        for call in (parallel, parallel.model, lambda _, **given: parallel.generate(IDS, max_new_tokens=1, **given)):
            with pytest.raises(ShardedCacheError, match=r"filled by rank \d of tp=2"):
                call(IDS[:, 7:], past_key_values=foreign)
        foreign.reset()
        _goes_on(parallel, model, _filled(parallel, past_key_values=foreign))
    _goes_on(parallel, model, _rebuilt(own))

    of_the_first = _rebuilt(_of_each_rank(own)[0])
    for _ in range(2):
        with pytest.raises(ShardedCacheError, match="by one rank for all"):
            parallel(IDS[:, 7:], past_key_values=of_the_first)
    with pytest.raises(ShardedCacheError, match="filled by one process"):
        parallel(IDS[:, 7:], past_key_values=(of_one_process := _filled(model)))
    _goes_on(model, model, of_one_process)

    striped = context_parallel.installed(model, folder / "cp")
    for side, cache in ((striped, own), (parallel, _filled(striped))):
        with pytest.raises(ShardedCacheError, match="this cache was filled by"):
            side(IDS[:, 7:], past_key_values=cache)


def test_a_cache_of_another_rank_plan_or_process_is_refused(ranks, tmp_path):
    ranks(2).run(_under_tp, tmp_path)


@torch.no_grad()
def _compiled(folder):
    model = tiny("llama", num_hidden_layers=1)
    parallel = installed(model, folder)
    compiled = torch.compile(parallel, backend="eager", fullgraph=True)
    _goes_on(compiled, model, _filled(compiled))
    with pytest.raises(ShardedCacheError, match=r"filled by rank \d"):
        parallel(IDS[:, 7:], past_key_values=_of_each_rank(_filled(compiled))[dist.get_rank() - 1])


@pytest.mark.slow
def test_a_whole_graph_marks_its_cache(ranks, tmp_path):
    ranks(2).run(_compiled, tmp_path)


@torch.no_grad()
def _one_kv_head(folder):
    model = tiny("llama", num_hidden_layers=1, num_key_value_heads=1)
    _goes_on(installed(model, folder), model, cache := _filled(model))
    assert "update" not in vars(cache)


def test_a_cache_of_one_process_goes_on_where_every_rank_has_all_heads(ranks, tmp_path):
    ranks(3).run(_one_kv_head, tmp_path)


@torch.no_grad()
def _under_cp(folder):
    model = tiny("llama", num_hidden_layers=1)
    parallel = context_parallel.installed(model, folder)
    own = _filled(parallel)
    for cache in (copy.deepcopy(own), _filled(model)):
        _goes_on(parallel, model, cache)
    with pytest.raises(ShardedCacheError, match="built from the tensors of a sharded one"):
        parallel(IDS[:, 7:], past_key_values=_rebuilt(own))
    with pytest.raises(ShardedCacheError, match="holds the tokens of rank"):
        parallel(IDS[:, 7:], past_key_values=_of_each_rank(own)[dist.get_rank() - 1])


def test_one_ranks_tokens_are_never_taken_for_the_sequence(ranks, tmp_path):
    ranks(3).run(_under_cp, tmp_path)
