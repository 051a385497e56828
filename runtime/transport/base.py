"""What a transport offers: collectives, each as one named route."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import torch

from codegen.runtime.transport.profile.decisions import BySize, Decisions, Offer, Overlap


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@attrs.frozen
class Choice:
    """Which algorithm runs a collective. The size is that of the full tensor, which all ranks know."""

    offer: Offer
    measured: Mapping[str, BySize[str]]

    def at(self, dtype: torch.dtype, nbytes: int) -> str:
        return self.measured.get(dtype_name(dtype), self.offer.default).at(nbytes)


def choose(
    collective: str, decisions: Mapping[str, Decisions], algorithms: Collection[str], default: BySize[str] | None = None
) -> Choice:
    """The default is the first algorithm, unless one is given."""
    offer = Offer(tuple(algorithms), default or BySize((next(iter(algorithms)),)))
    tables = {dtype: decided.algorithms.get(collective) for dtype, decided in decisions.items()}
    return Choice(offer, {dtype: table for dtype, table in tables.items() if table})


@attrs.frozen
class Route:
    """How one collective runs. Dispatch calls `run`, and the route lines print the other fields.

    `algorithm` names what runs without a profile, with the ranges of size if there are several.
    """

    collective: str
    transport: str
    algorithm: str
    group_size: int
    run: Callable[..., Any] = attrs.field(eq=False, repr=False)
    choice: Choice | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen
class FusedMatmuls:
    """A collective that overlaps with a matmul. The shards are equal, and `dim` is not the last.

    gather_matmuls(shard, matrices, dim)  # the full tensor, and then its product with each matrix
    matmul_scatter(rows, matrix, dim)  # this rank's shard of the sum of the ranks' products
    """

    gather_matmuls: Callable[..., list[torch.Tensor]]
    matmul_scatter: Callable[..., torch.Tensor]


@attrs.frozen
class Transport:
    """Collectives over one process group, in the group's rank order and outside autograd.

    None changes its argument, and each returns a new contiguous tensor. `dim` is not negative, and
    `sizes[r]` is rank r's extent along it, possibly zero.

        all_reduce.run(tensor)
        all_gather.run(tensor, dim, sizes)
        reduce_scatter.run(tensor, dim, sizes)
        all_to_all.run(tensor, counts)  # rank s sends counts[s][r] rows to rank r; rows lie in rank order
        broadcast.run(tensor, root)  # the other ranks' tensors give only the shape and the dtype

    Only the ranks that it names take part in `send_receive`. Its messages travel at once, so two ranks may send to each
    other. It fills the contiguous tensors of `receives`, and returns nothing. A send may wait for its receive.

        send_receive.run(sends, receives)  # each maps peers to tensors
    """

    rank: int
    all_reduce: Route
    all_gather: Route
    reduce_scatter: Route
    all_to_all: Route
    broadcast: Route
    send_receive: Route
    fused: FusedMatmuls | None = attrs.field(default=None, eq=False, kw_only=True)
    note: str = ""  # why a faster transport is not in use
    profile_notes: tuple[str, ...] = ()
    overlaps: Mapping[str, BySize[Overlap]] = attrs.field(factory=dict, eq=False)  # by dtype; empty without a profile

    def overlap(self, dtype: torch.dtype, nbytes: int) -> Overlap:
        """For an all_reduce of this size. All ranks get the same answer."""
        table = self.overlaps.get(dtype_name(dtype))
        return table.at(nbytes) if table else Overlap()

    @property
    def offers(self) -> dict[str, Offer]:
        return {route.collective: route.choice.offer for route in self.routes if route.choice}

    @property
    def routes(self) -> list[Route]:
        return [value for value in attrs.astuple(self, recurse=False) if isinstance(value, Route)]
