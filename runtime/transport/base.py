"""What a transport offers: collectives, each as one named route."""

from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class Route:
    """One way to run one collective. Dispatch calls `run`, and the route lines print the other fields."""

    collective: str
    transport: str
    algorithm: str
    group_size: int
    run: Callable[..., Any] = attrs.field(eq=False, repr=False)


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
    note: str = ""  # why a faster transport is not in use

    @property
    def routes(self) -> list[Route]:
        return [value for value in attrs.astuple(self, recurse=False) if isinstance(value, Route)]
