"""Under sequence parallelism layers return shards, which a model may collect as its hidden states.

Each such shard is marked, and the modules around the layers gather what is marked in their results.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.placement import Shard
from codegen.plan.records import placement_on
from codegen.runtime.collectives import Collectives, each_tensor

_SHARD = "_parallel_sequence_shard"


def stream_dim(site: Site, sites: Mapping[str, Site]) -> int | None:
    """For a layer that hands a shard of the sequence to the next, the dimension of that sequence."""
    if not site.entry.returns or not site.entry.output_names or any(up in sites for up in paths.ancestors(site.path)):
        return None
    passed = placement_on(site.entry.out_dst.get(site.entry.output_names[0]), "tp")
    taken = [placement_on(layout, "tp") for layout in site.entry.in_dst.values()]
    return passed.dim if isinstance(passed, Shard) and passed.dim >= 0 and passed in taken else None


def report_whole_activations(model: nn.Module, layer: str, dim: int, collectives: Collectives) -> None:
    model.get_submodule(layer).register_forward_hook(_Mark(dim, collectives))
    for outer in map(model.get_submodule, paths.ancestors(layer)):
        if _gather_marked not in outer._forward_hooks.values():
            outer.register_forward_hook(_gather_marked, prepend=True)


class _Mark:
    def __init__(self, dim: int, collectives: Collectives) -> None:
        self._dim, self._collectives = dim, collectives

    def __call__(self, _: nn.Module, args: object, result: Any) -> None:
        setattr(result if isinstance(result, Tensor) else result[0], _SHARD, (self._dim, self._collectives))


def _gather_marked(_: nn.Module, args: object, result: Any) -> Any:
    def whole(tensor: Tensor) -> Tensor:
        dim, collectives = getattr(tensor, _SHARD, (0, None))
        gathered: Tensor = collectives.all_gather(tensor, dim) if collectives else tensor
        return gathered

    return each_tensor(whole, result)
