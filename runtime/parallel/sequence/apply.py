"""What install does for sequence parallelism. The transitions themselves are in the generated code."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.placement import R, Shard
from codegen.runtime.collectives.differentiable import Collectives, ModelInput
from codegen.runtime.collectives.ports import by_key, ports_by_key
from codegen.runtime.parallel.sequence.fused import fuse_matmuls
from codegen.runtime.parallel.sequence.layers import (
    gather_marks_around,
    guard_layer_order,
    inner_stream,
    mark,
    stream_dim,
)
from codegen.runtime.sharding.installation import Installation, InstalledModule, Usage, after_forward, before_forward
from codegen.runtime.sharding.recomputation import recomputing


def apply_sequence_parallel(model: nn.Module, installation: Installation) -> None:
    if "tp" not in installation.axes:
        return
    model_input, sites = ModelInput(), installation.sites
    installation.carried.append(model_input)
    for site, record in installation.boundaries:
        for on_axis in record.collectives.values():
            on_axis.model_input = model_input
        if installation.axes["tp"].transport.fused:
            fuse_matmuls(site, record)
        if inside := inner_stream(site, sites, "tp"):
            before_forward(model, model_input, with_kwargs=True)
            _note_the_length(site, record, inside.dim, model_input)
        elif _gathers_the_sequence(site, sites):
            hook = functools.partial(_note_first_input, record.collectives["tp"])
            before_forward(record.module, hook, with_kwargs=True)
        if (dim := stream_dim(site, sites)) is not None:
            after_forward(record.module, functools.partial(_mark, dim, record.collectives["tp"]))
            gather_marks_around(model, site.path)
            record.usages.append(Usage(on_request=(("tp", "all_gather"),)))  # of hidden states
    guard_layer_order(model, sites)


def _gathers_the_sequence(site: Site, sites: Mapping[str, Site]) -> bool:
    """Whether it lies in a layer that runs on a shard of the sequence, and that shard is the one input it gathers."""
    streams = [inner_stream(sites[outer], sites, "tp") for outer in paths.ancestors(site.path) if outer in sites]
    at = site.contract.axes.index("tp")
    gathered = [port.src[at] for port in site.contract.inputs if port.op]
    return len(gathered) == 1 and gathered[0] in streams


def _note_first_input(tp: Collectives, _: nn.Module, args: Any, kwargs: Any) -> None:
    """Other tensors that the block gathers, such as its attention weights, may be sharded along the same dimension."""
    if not torch.compiler.is_compiling():
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        tp.first_input = None if first is None else weakref.ref(first)


def _note_the_length(site: Site, layer: InstalledModule, dim: int, model_input: ModelInput) -> None:
    """The layer that shards the sequence knows its length, which holds until a layer gathers it."""
    at = site.contract.axes.index("tp")
    ports = ports_by_key(layer.module, site.contract.inputs)
    sharding = [key for key, port in ports.items() if (port.src[at], port.dst[at]) == (R, Shard(dim))]
    # Under cp the layer first takes that axis's share of the sequence, so the ranks have to ask.
    if sharding and "cp" not in site.contract.axes and all(port.src[at] == R for port in ports.values()):
        before_forward(layer.module, functools.partial(_begin, model_input, sharding, dim), with_kwargs=True)
    if stream_dim(site, layer.installation.sites) is None:
        after_forward(layer.module, functools.partial(_end, model_input))


def _begin(model_input: ModelInput, keys: list[Any], dim: int, _: nn.Module, args: Any, kwargs: Any) -> None:
    if not (torch.compiler.is_compiling() or recomputing()):
        values = by_key(args, kwargs)
        full = next((values[key] for key in keys if isinstance(values.get(key), Tensor)), None)
        model_input.sequence = None if full is None else (dim, full.shape[dim])


def _end(model_input: ModelInput, *_: object) -> None:
    if not torch.compiler.is_compiling():
        model_input.sequence = None


def _mark(dim: int, tp: Collectives, _: nn.Module, args: object, result: Any) -> None:
    mark(result if isinstance(result, Tensor) else result[0], "tp", lambda shard: tp.all_gather(shard, dim))
