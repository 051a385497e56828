"""The collectives through torch.distributed. On CPU, all algorithms of a collective give the same bits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from codegen.runtime.transport import gloo_latency
from codegen.runtime.transport.base import Choice, Route, Transport, fixed_route
from codegen.runtime.transport.buffers import gathered_empty, large_empty
from codegen.runtime.transport.profile.decisions import BySize, Decisions, Offer
from codegen.runtime.transport.tensors import (
    accumulator,
    check_counts,
    check_messages,
    check_pieces,
    check_root,
    dense,
    even_sizes,
    full_bytes,
    ordered_sum,
    require_cpu,
    resized,
)

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the old names.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
_PADDED_GATHER, _PADDED_SCATTER = f"padded_{_GATHER}", f"padded_{_SCATTER}"
_SUMMED = "all_to_all_single+local_sum"
_TWO_STEPS = f"{_SUMMED}+{_PADDED_GATHER}"
_DIRECT_BYTES = 256 << 10  # to all peers together; above it, a second step costs less than the extra bytes

_Algorithms = dict[str, Callable[..., Tensor]]


def gathered_over(groups: Iterable[ProcessGroup], value: T) -> dict[int, T]:
    """The value of each rank that these groups reach, one after another."""
    known = {dist.get_rank(): value}
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, known, group=group)
        known = {rank: item for part in gathered for rank, item in part.items()}
    return dict(sorted(known.items()))


def process_group_transport(
    group: ProcessGroup, device_type: str, backend: str, decisions: Mapping[str, Decisions] | None = None
) -> Transport:
    size = group.size()

    def route(collective: str, algorithms: _Algorithms, default: BySize[str] | None = None) -> Route:
        """The default is the first algorithm, unless one is given."""
        offer = Offer(tuple(algorithms), default or BySize((next(iter(algorithms)),)))
        choice = Choice.of(collective, offer, decisions or {})
        used = {name for table in (offer.default, *choice.measured.values()) for name in table.values}
        only = algorithms[used.pop()] if len(used) == 1 else None

        def run(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if device_type == "cpu":
                require_cpu(tensor)
            function = only or algorithms[choice.at(tensor.dtype, full_bytes(collective, tensor, *args, **kwargs))]
            return function(group, tensor.detach(), *args, **kwargs)

        return Route(collective, backend, str(offer.default), size, run, choice)

    reduce, gather, scatter = _host_algorithms(size) if device_type == "cpu" else _device_algorithms(backend)
    by_size = BySize((_SUMMED, _TWO_STEPS), (_DIRECT_BYTES >> (size - 1).bit_length(),))
    messages = partial(_send_receive, group, device_type, backend)
    return Transport(
        group.rank(),
        route("all_reduce", reduce, by_size if device_type == "cpu" and size > 2 else None),
        route("all_gather", gather),
        route("reduce_scatter", scatter),
        route("all_to_all", {"all_to_all_single": _exchange}),
        route("broadcast", {"broadcast": _broadcast}),
        fixed_route("send_receive", backend, "batch_isend_irecv", size, messages, decisions or {}),
    )


def _host_algorithms(size: int) -> tuple[_Algorithms, _Algorithms, _Algorithms]:
    """Summing locally fixes the order and the precision, and gloo's all_to_all is far quicker than its all_reduce."""
    reduce: _Algorithms = {_SUMMED: _swap_and_sum, _TWO_STEPS: partial(_scatter_and_gather, _deal_and_sum)}
    scatter: _Algorithms = {_SUMMED: _deal_and_sum}
    if size != 2:
        return reduce, {_PADDED_GATHER: _padded_gather, "all_to_all_single": _swap_and_join}, scatter
    reduce["all_reduce"] = _widened_reduce  # only a sum of two is the same in gloo's order as in ours
    return reduce, {"all_to_all_single": _swap_and_join, _PADDED_GATHER: _padded_gather}, scatter


def _device_algorithms(backend: str) -> tuple[_Algorithms, _Algorithms, _Algorithms]:
    reduce: _Algorithms = {"all_reduce": _native_reduce, f"{_PADDED_GATHER}+local_sum": _gather_and_sum}
    gather: _Algorithms = {_PADDED_GATHER: _padded_gather}
    scatter: _Algorithms = {"all_reduce+slice": _reduce_and_slice}
    if backend == "gloo":  # it stages device tensors through the host, and all_reduce is the sum it has always had
        return reduce, gather, scatter
    reduce[f"{_PADDED_SCATTER}+{_PADDED_GATHER}"] = partial(_scatter_and_gather, _padded_scatter)
    return reduce, gather, {_PADDED_SCATTER: _padded_scatter, **scatter}


def _native_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, group=group)
    return result


def _widened_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    return _native_reduce(group, tensor.to(accumulator(tensor.dtype))).to(tensor.dtype)


def _gather_and_sum(group: ProcessGroup, tensor: Tensor) -> Tensor:
    received = tensor.new_empty(group.size(), *tensor.shape)
    getattr(dist, _GATHER)(_bytes(received), _bytes(tensor), group=group)
    return ordered_sum(received.unbind())


def _reduce_and_slice(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    check_pieces(tensor.shape, dim, sizes, group.size(), None)
    piece = _native_reduce(group, tensor).split(list(sizes), dim)[group.rank()]
    return piece.clone(memory_format=torch.contiguous_format)


def _padded_scatter(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    check_pieces(tensor.shape, dim, sizes, group.size(), None)
    pieces = tensor.split(list(sizes), dim)
    longest = max(piece.numel() for piece in pieces)
    sent, received = tensor.new_empty(len(pieces), longest), tensor.new_empty(longest)
    for row, piece in zip(sent, pieces, strict=True):
        _pad_into(row, piece)
    getattr(dist, _SCATTER)(received, sent.view(-1), group=group)
    own = pieces[group.rank()]
    return received[: own.numel()].view(own.shape)


def _padded_gather(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Pads the pieces to one length, because backends refuse uneven ones."""
    check_pieces(tensor.shape, dim, sizes, group.size(), group.rank())
    shapes = [resized(tensor.shape, dim, size) for size in sizes]
    longest = max(map(prod, shapes))
    sent = tensor if tensor.numel() == longest else _pad_into(tensor.new_empty(longest), tensor)
    received = tensor.new_empty(len(sizes), longest)
    getattr(dist, _GATHER)(_bytes(received), _bytes(sent), group=group)
    return _join([row[: prod(shape)].view(shape) for row, shape in zip(received, shapes, strict=True)], dim)


def _exchange(group: ProcessGroup, tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
    rank = group.rank()
    check_counts(tensor.shape, counts, group.size(), rank)
    arriving, row_bytes = [row[rank] for row in counts], prod(tensor.shape[1:]) * tensor.itemsize
    result = large_empty(tensor, resized(tensor.shape, 0, sum(arriving)))
    incoming, outgoing = ([rows * row_bytes for rows in side] for side in (arriving, counts[rank]))
    _all_to_all(group, _bytes(result), _bytes(tensor), incoming, outgoing)
    return result


def _broadcast(group: ProcessGroup, tensor: Tensor, root: int) -> Tensor:
    check_root(root, group.size())
    result = large_empty(tensor, tensor.shape)
    if group.rank() == root:
        result.copy_(tensor)
    dist.broadcast(_bytes(result), group=group, group_src=root)
    return result


def _send_receive(
    group: ProcessGroup, device_type: str, backend: str, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
) -> None:
    check_messages(sends, receives, group.size(), group.rank())
    if device_type == "cpu":
        for tensor in (*sends.values(), *receives.values()):
            require_cpu(tensor)

    def reachable(tensor: Tensor) -> Tensor:
        return tensor.cpu() if backend == "gloo" else tensor  # gloo sends only from the host

    targets = {peer: _bytes(tensor.detach()) for peer, tensor in receives.items()}
    landed = {peer: reachable(target) for peer, target in targets.items()}
    batch = [dist.P2POp(dist.isend, reachable(_bytes(t.detach())), group=group, group_peer=p) for p, t in sends.items()]
    batch += [dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer) for peer, tensor in landed.items()]
    for work in dist.batch_isend_irecv(batch) if batch else ():
        work.wait()
    for peer, target in targets.items():
        if landed[peer] is not target:
            target.copy_(landed[peer])


def _swap_and_sum(group: ProcessGroup, tensor: Tensor) -> Tensor:
    return ordered_sum(_swap(group, tensor, [tensor.shape] * group.size()))


def _swap_and_join(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    check_pieces(tensor.shape, dim, sizes, group.size(), group.rank())
    return _join(_swap(group, tensor, [resized(tensor.shape, dim, size) for size in sizes]), dim)


def _swap(group: ProcessGroup, tensor: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The tensors of all ranks, in rank order. Each sends its own to every peer."""
    rank, size = group.rank(), len(shapes)
    incoming, outgoing = [prod(shape) * tensor.itemsize for shape in shapes], [tensor.nbytes] * size
    incoming[rank] = outgoing[rank] = 0
    if size == 2:
        theirs = large_empty(tensor, shapes[1 - rank])
        _all_to_all(group, _bytes(theirs), _bytes(tensor), incoming, outgoing)
        return [theirs, tensor] if rank else [tensor, theirs]
    received = large_empty(tensor, (sum(incoming) // tensor.itemsize,))
    _all_to_all(group, _bytes(received), _bytes(tensor).repeat(size - 1), incoming, outgoing)
    parts = received.split([nbytes // tensor.itemsize for nbytes in incoming])
    return [tensor if peer == rank else part.view(shapes[peer]) for peer, part in enumerate(parts)]


def _deal_and_sum(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    check_pieces(tensor.shape, dim, sizes, group.size(), None)
    pieces = tensor.split(list(sizes), dim)
    own = pieces[group.rank()]
    sent, received = tensor.new_empty(tensor.numel()), tensor.new_empty(len(pieces), *own.shape)
    for part, piece in zip(sent.split([piece.numel() for piece in pieces]), pieces, strict=True):
        part.view(piece.shape).copy_(piece)
    _all_to_all(group, _bytes(received), _bytes(sent), [own.nbytes] * len(pieces), [piece.nbytes for piece in pieces])
    return ordered_sum(received.unbind())


def _all_to_all(group: ProcessGroup, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]) -> None:
    if sent.is_cpu and max(len(sent), len(received)) <= gloo_latency.POLLED_BYTES and gloo_latency.may_poll():
        gloo_latency.poll(dist.all_to_all_single(received, sent, incoming, outgoing, group=group, async_op=True))
    else:
        dist.all_to_all_single(received, sent, incoming, outgoing, group=group)


def _scatter_and_gather(scatter: Callable[..., Tensor], group: ProcessGroup, tensor: Tensor) -> Tensor:
    """Moves as many bytes as a ring does, where sending everything to everyone would grow with the group."""
    sizes = even_sizes(tensor.numel(), group.size())
    return _padded_gather(group, scatter(group, tensor.reshape(-1), 0, sizes), 0, sizes).view(tensor.shape)


def _pad_into(flat: Tensor, piece: Tensor) -> Tensor:
    flat[: piece.numel()].view(piece.shape).copy_(piece)
    if piece.numel() < len(flat):
        _bytes(flat[piece.numel() :]).zero_()
    return flat


def _join(pieces: list[Tensor], dim: int) -> Tensor:
    whole = resized(pieces[0].shape, dim, sum(piece.shape[dim] for piece in pieces))
    return torch.cat(pieces, dim, out=gathered_empty(pieces[0], whole, dim))  # with `out`, autocast keeps away


def _bytes(tensor: Tensor) -> Tensor:
    """Backends know only some dtypes, but all of them move bytes. A view, if the tensor is contiguous."""
    return dense(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
