"""Under sequence and context parallelism layers return shards, which a model may collect as hidden states.

Each such shard is marked, and the modules around the layers gather what is marked in their results.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan import paths
from codegen.plan.contracts import Site
from codegen.plan.placement import Shard, Zigzag
from codegen.plan.records import placement_on
from codegen.plan.unproven import UnprovenError
from codegen.runtime.collectives.containers import map_tensors
from codegen.runtime.sharding.installation import after_forward, before_forward, record_of

_SHARD = "_sequence_shard"


def stream_dim(site: Site, sites: Mapping[str, Site], axis: str = "tp") -> int | None:
    """For a layer that hands a shard of the sequence to the next, the dimension of that sequence."""
    inside = inner_stream(site, sites, axis)
    passed = placement_on(site.entry.out_dst.get(site.entry.output_names[0]), axis) if inside else None
    return inside.dim if inside and passed == inside else None


def guard_layer_order(model: nn.Module, sites: Mapping[str, Site], axis: str = "tp") -> None:
    """A skipped first or last layer would leave a shard where a full tensor is expected, or the reverse."""
    order, outer = _Order("context" if axis == "cp" else "sequence"), set[str]()
    for path, site in sites.items():
        if inside := inner_stream(site, sites, axis):
            takes = inside in [placement_on(layout, axis) for layout in site.entry.in_src.values()]
            check = functools.partial(order.before_layer, path, takes, stream_dim(site, sites, axis) is not None)
            before_forward(model.get_submodule(path), check)
            outer.update(paths.ancestors(path))
    record_of(model).installation.carried.extend([order] if outer else [])
    for module in map(model.get_submodule, outer):
        before_forward(module, order.begin)
        after_forward(module, order.end)


def inner_stream(site: Site, sites: Mapping[str, Site], axis: str) -> Shard | Zigzag | None:
    """The placement that a layer's own code runs on."""
    if not site.entry.returns or not site.entry.output_names or any(up in sites for up in paths.ancestors(site.path)):
        return None
    made = placement_on(site.entry.out_src.get(site.entry.output_names[0]), axis)
    taken = [placement_on(layout, axis) for layout in site.entry.in_dst.values()]
    return made if isinstance(made, Shard | Zigzag) and made.dim >= 0 and made in taken else None


class _Order:
    """Whether the stream is sharded just now. None outside a forward, as when backward recomputes a layer."""

    CARRIED = ("sharded",)

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.sharded: bool | None = None

    def begin(self, *_: object) -> None:
        self.sharded = False

    def end(self, *_: object) -> None:
        self.expect(False, "the model's end")
        self.sharded = None

    def expect(self, sharded: bool, where: str) -> None:
        if self.sharded not in (None, sharded):
            raise UnprovenError(
                f"{self._kind} parallelism needs its first and last layer, and one was skipped before {where}"
            )

    def before_layer(self, path: str, takes_shard: bool, gives_shard: bool, *_: object) -> None:
        if torch.compiler.is_compiling():  # a checkpointed layer may have no side effect there
            return
        self.expect(takes_shard, path)
        if self.sharded is not None:
            self.sharded = gives_shard


def gather_marks_around(model: nn.Module, layer: str) -> None:
    for outer in map(model.get_submodule, paths.ancestors(layer)):
        after_forward(outer, _gather_marked, prepend=True)


def mark(shard: Tensor, axis: str, gather: Callable[[Tensor], Tensor]) -> Tensor:
    """Marks are undone in the order in which they were made."""
    setattr(shard, _SHARD, {**getattr(shard, _SHARD, {}), axis: gather})
    return shard


def is_marked(tensor: Tensor) -> bool:
    return _SHARD in vars(tensor)


def gather_marked(result: Any) -> Any:
    def gathered(tensor: Any) -> Tensor:
        if hasattr(type(tensor), "where_made"):  # under pp, the marks are on one stage
            return tensor.where_made(gathered)
        for gather in getattr(tensor, _SHARD, {}).values():
            tensor = gather(tensor)
        return tensor

    return map_tensors(gathered, result)


def _gather_marked(_: nn.Module, args: object, result: Any) -> Any:
    return gather_marked(result)
