"""Models on a dp x tp mesh, beside one process that sees the global batch."""

import copy
import functools
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from equality import tiny, tokens
from torch.distributed.device_mesh import init_device_mesh

import codegen
from codegen.harness.comparison import relative_error

# Per-head norms, a copied KV head, deferred biases, tied weights and uneven shards, all in one model.
AWKWARD = {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_key_value_heads": 1,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "vocab_size": 251,
    "intermediate_size": 97,
}


@functools.cache
def mesh_of(tp):
    return init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))


def awkward(**changes):
    return tiny("qwen3", **{**AWKWARD, **changes})


@functools.cache
def _emitted(folder, tp, changes, options):
    folder = folder / f"tp{tp}-{'-'.join(map(str, (*changes, *options)))}"
    if dist.get_rank() == 0:
        codegen.emit(codegen.freeze(awkward(**dict(changes)), tp=tp, **dict(options)), folder)
    dist.barrier()
    return folder


def pair(folder, tp=2, changes=(), mesh=None, **options):
    """An installed model and the plain one, both in training mode."""
    warnings.simplefilter("ignore", FutureWarning)
    generated = _emitted(folder, tp, tuple(dict(changes).items()), tuple(options.items()))
    model = awkward(**dict(changes)).train()
    parallel = copy.deepcopy(model)
    codegen.install(parallel, generated, mesh or mesh_of(tp))
    return parallel, model


def loss_of(model, batch, **options):
    return model(input_ids=batch, labels=batch, use_cache=False, **options).loss


def backward(*models, length=7):
    for model in models:
        loss_of(model, tokens(2, length)).backward()


def fully_sharded(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def assert_same_weights(parallel, model, tolerance=1e-5):
    got = codegen.full_state_dict(parallel)
    for name, weight in model.state_dict().items():
        assert relative_error(got[name], weight) <= tolerance, f"{name} differs"


def assert_same_bits(tensor):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, float(tensor).hex())
    assert len(set(everyone)) == 1, everyone


def assert_same_norm(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-7)
    assert_same_bits(got)


def launched():
    """The variables that torchrun sets."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    return mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
