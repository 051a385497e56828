"""Under sequence parallelism layers return shards, which a model may collect as its hidden states.

Each such shard is marked, and the modules around the layers gather what is marked in their results.
"""

from typing import Any

from torch import Tensor, nn

from codegen.plan import paths
from codegen.runtime.collectives import Collectives, each_tensor

_SHARD = "_parallel_sequence_shard"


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
