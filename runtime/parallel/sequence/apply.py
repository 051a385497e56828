"""What install does for sequence parallelism. The transitions themselves are in the generated code."""

import functools
from typing import Any

from torch import Tensor, nn

from codegen.runtime.collectives.differentiable import Collectives, ModelInput
from codegen.runtime.parallel.sequence.fused import fuse_matmuls
from codegen.runtime.parallel.sequence.layers import gather_marks_around, guard_layer_order, mark, stream_dim
from codegen.runtime.sharding.installation import Installation, Usage, after_forward, before_forward


def apply_sequence_parallel(model: nn.Module, installation: Installation) -> None:
    if "tp" not in installation.axes:
        return
    model_input, sites = ModelInput(), installation.sites
    for site, record in installation.boundaries:
        for on_axis in record.collectives.values():
            on_axis.model_input = model_input
        if installation.axes["tp"].transport.fused:
            fuse_matmuls(site, record)
        if (dim := stream_dim(site, sites)) is not None:
            before_forward(model, model_input, with_kwargs=True)
            after_forward(record.module, functools.partial(_mark, dim, record.collectives["tp"]))
            gather_marks_around(model, site.path)
            record.usages.append(Usage(on_request=(("tp", "all_gather"),)))  # of hidden states
    guard_layer_order(model, sites)


def _mark(dim: int, tp: Collectives, _: nn.Module, args: object, result: Any) -> None:
    mark(result if isinstance(result, Tensor) else result[0], "tp", lambda shard: tp.all_gather(shard, dim))
