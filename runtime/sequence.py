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
    inside = _inner_stream(site, sites)
    passed = placement_on(site.entry.out_dst.get(site.entry.output_names[0]), "tp") if inside else None
    return inside.dim if inside and passed == inside else None


def guard_layer_order(model: nn.Module, sites: Mapping[str, Site]) -> None:
    """A skipped first or last layer would leave a shard where a whole tensor is expected, or the reverse."""
    order, outer = _Order(), set[str]()
    for path, site in sites.items():
        if inside := _inner_stream(site, sites):
            takes = inside in [placement_on(layout, "tp") for layout in site.entry.in_src.values()]
            step = _Step(order, path, takes, stream_dim(site, sites) is not None)
            model.get_submodule(path).register_forward_pre_hook(step)
            outer.update(paths.ancestors(path))
    for module in map(model.get_submodule, outer):
        module.register_forward_pre_hook(order.begin)
        module.register_forward_hook(order.end)


def _inner_stream(site: Site, sites: Mapping[str, Site]) -> Shard | None:
    """The placement that a layer's own code runs on."""
    if not site.entry.returns or not site.entry.output_names or any(up in sites for up in paths.ancestors(site.path)):
        return None
    made = placement_on(site.entry.out_src.get(site.entry.output_names[0]), "tp")
    taken = [placement_on(layout, "tp") for layout in site.entry.in_dst.values()]
    return made if isinstance(made, Shard) and made.dim >= 0 and made in taken else None


class _Order:
    """Whether the stream is sharded just now. None outside a forward, as when backward recomputes a layer."""

    sharded: bool | None = None

    def begin(self, *_: object) -> None:
        self.sharded = False

    def end(self, *_: object) -> None:
        self.expect(False, "the model's end")
        self.sharded = None

    def expect(self, sharded: bool, where: str) -> None:
        if self.sharded not in (None, sharded):
            raise RuntimeError(
                f"sequence parallelism needs its first and last layer, and one was skipped before {where}"
            )


class _Step:
    def __init__(self, order: _Order, path: str, takes_shard: bool, gives_shard: bool) -> None:
        self._order, self._path, self._takes, self._gives = order, path, takes_shard, gives_shard

    def __call__(self, *_: object) -> None:
        self._order.expect(self._takes, self._path)
        if self._order.sharded is not None:
            self._order.sharded = self._gives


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
