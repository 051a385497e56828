"""The collectives over a channel: each rank fills its slot, and reads its peers' slots directly.

Python costs more than copying does for small tensors. So all that follows from a call's shape and
dtype is worked out once, in a `_prepare_*` function, and the closure that it returns is cached.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import NoReturn

import torch
from torch import Tensor

from codegen.runtime.transport.base import Route, Transport
from codegen.runtime.transport.channel import Channel, TransportError, label
from codegen.runtime.transport.mailboxes import Mailboxes
from codegen.runtime.transport.tensors import (
    check_counts,
    check_messages,
    check_pieces,
    check_root,
    dense,
    is_one_add,
    large_empty,
    ordered_sum,
    require_cpu,
    resized,
)

_CACHED_CALLS = 128
_Prepared = Callable[[Tensor], Tensor]


def shared_memory_transport(channel: Channel) -> Transport:
    reduce, gather, scatter, spread = (
        lru_cache(_CACHED_CALLS)(partial(prepare, channel))
        for prepare in (
            _prepare_all_reduce,
            _prepare_all_gather,
            _prepare_reduce_scatter,
            _prepare_broadcast,
        )
    )
    outboxes = lru_cache(_CACHED_CALLS)(partial(_outboxes, channel))
    mailboxes = Mailboxes(channel)

    def refuse() -> NoReturn:
        failure = channel.failure and f"an earlier collective failed: {channel.failure}"
        raise TransportError(failure or "another thread is in a collective on this group")

    def run(prepared: _Prepared, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            require_cpu(tensor)
        if channel.busy:
            refuse()
        try:
            channel.busy = True
            result = prepared(tensor.detach() if tensor.requires_grad else tensor)
        except BaseException as error:  # even Ctrl-C leaves the ranks out of step
            channel.fail(error)
            raise
        channel.busy = False
        return result

    def all_reduce(tensor: Tensor) -> Tensor:
        return run(reduce(tensor.shape, tensor.dtype), tensor)

    def all_gather(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return run(gather(tensor.shape, tensor.dtype, dim, tuple(sizes)), tensor)

    def reduce_scatter(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        return run(scatter(tensor.shape, tensor.dtype, dim, tuple(sizes)), tensor)

    def all_to_all(tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        check_counts(tensor.shape, counts, channel.size, channel.rank)
        return run(partial(_exchange, channel, outboxes(tensor.dtype), counts), tensor)

    def broadcast(tensor: Tensor, root: int) -> Tensor:
        return run(spread(tensor.shape, tensor.dtype, root), tensor)

    def send_receive(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        check_messages(sends, receives, channel.size, channel.rank)
        for tensor in (*sends.values(), *receives.values()):
            require_cpu(tensor)
        sends = {peer: dense(tensor) for peer, tensor in sends.items()}
        if channel.busy:
            refuse()
        try:
            channel.busy = True
            mailboxes.send_receive(sends, receives)
        except BaseException as error:
            channel.fail(error)
            raise
        channel.busy = False

    return Transport(
        channel.rank,
        Route("all_reduce", "shared_memory", "direct_sum", channel.size, all_reduce),
        Route("all_gather", "shared_memory", "direct_copy", channel.size, all_gather),
        Route("reduce_scatter", "shared_memory", "direct_sum", channel.size, reduce_scatter),
        Route("all_to_all", "shared_memory", "direct_copy", channel.size, all_to_all),
        Route("broadcast", "shared_memory", "direct_copy", channel.size, broadcast),
        Route("send_receive", "shared_memory", "mailbox", channel.size, send_receive),
    )


def _prepare_all_reduce(channel: Channel, shape: torch.Size, dtype: torch.dtype) -> _Prepared:
    call = label(f"all_reduce({dtype}{list(shape)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize
    fits = prod(shape) <= capacity
    slots = _slots(channel, dtype, [shape if fits else (capacity,)] * channel.size)
    own = [parts[rank] for parts in slots]
    one_add = is_one_add(dtype, channel.size)
    sums = [partial(torch.add, *parts) if one_add else partial(ordered_sum, parts) for parts in slots]

    def at_once(tensor: Tensor) -> Tensor:
        turn = channel.turn
        own[turn].copy_(tensor)
        channel.meet(call)
        return sums[turn]()

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            parts = [slot[: len(source)] for slot in slots[channel.turn]]
            parts[rank].copy_(source)
            channel.meet(call)
            ordered_sum(parts, target)
        return result

    return at_once if fits else in_chunks


def _prepare_all_gather(
    channel: Channel, shape: torch.Size, dtype: torch.dtype, dim: int, sizes: tuple[int, ...]
) -> _Prepared:
    check_pieces(shape, dim, sizes, channel.size, channel.rank)
    whole = resized(shape, dim, sum(sizes))
    call = label(f"all_gather({dtype}{list(whole)}, dim={dim}, sizes={list(sizes)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize
    rows, widths = _as_matrices(shape, dim, sizes)
    fits = rows * max(widths) <= capacity
    slots = _slots(channel, dtype, [resized(shape, dim, size) if fits else (capacity,) for size in sizes])

    def at_once(tensor: Tensor) -> Tensor:
        parts = slots[channel.turn]
        parts[rank].copy_(tensor)
        channel.meet(call)
        return torch.cat(parts, dim, out=tensor.new_empty(whole))  # with `out`, autocast keeps away

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, whole)
        source, pieces = tensor.reshape(rows, widths[rank]), result.view(rows, sum(widths)).split(widths, 1)
        for tile in _tiles(rows, max(widths), capacity):
            targets = [piece[tile] for piece in pieces]
            parts = [_front(slot, target.shape) for slot, target in zip(slots[channel.turn], targets, strict=True)]
            parts[rank].copy_(source[tile])
            channel.meet(call)
            for target, part in zip(targets, parts, strict=True):
                target.copy_(part)
        return result

    return at_once if fits else in_chunks


def _prepare_reduce_scatter(
    channel: Channel, shape: torch.Size, dtype: torch.dtype, dim: int, sizes: tuple[int, ...]
) -> _Prepared:
    check_pieces(shape, dim, sizes, channel.size, None)
    call = label(f"reduce_scatter({dtype}{list(shape)}, dim={dim}, sizes={list(sizes)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize // channel.size
    rows, widths = _as_matrices(shape, dim, sizes)
    slots = _slots(channel, dtype, [(channel.size, capacity)] * channel.size)  # a row for each receiver

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, resized(shape, dim, sizes[rank]))
        pieces, target = tensor.reshape(rows, sum(widths)).split(widths, 1), result.view(rows, widths[rank])
        for tile in _tiles(rows, max(widths), capacity):
            senders, sources = slots[channel.turn], [piece[tile] for piece in pieces]
            for receiver, source in enumerate(sources):
                if receiver != rank:
                    _front(senders[rank][receiver], source.shape).copy_(source)
            channel.meet(call)
            kept = sources[rank]
            parts = [kept if peer == rank else _front(slot[rank], kept.shape) for peer, slot in enumerate(senders)]
            ordered_sum(parts, target[tile])
        return result

    return in_chunks


def _prepare_broadcast(channel: Channel, shape: torch.Size, dtype: torch.dtype, root: int) -> _Prepared:
    check_root(root, channel.size)
    call = label(f"broadcast({dtype}{list(shape)}, root={root})")
    is_root, capacity = channel.rank == root, channel.layout.slot_bytes // dtype.itemsize
    fits = prod(shape) <= capacity
    slots = [parts[root] for parts in _slots(channel, dtype, [shape if fits else (capacity,)] * channel.size)]

    def at_once(tensor: Tensor) -> Tensor:
        slot = slots[channel.turn]
        if is_root:
            slot.copy_(tensor)
        channel.meet(call)
        return slot.clone()

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            slot = slots[channel.turn][: len(source)]
            if is_root:
                slot.copy_(source)
            channel.meet(call)
            target.copy_(slot)
        return result

    return at_once if fits else in_chunks


def _outboxes(channel: Channel, dtype: torch.dtype) -> list[list[Sequence[Tensor]]]:
    """By turn, sender and receiver."""
    shape = channel.size, channel.layout.slot_bytes // dtype.itemsize // channel.size
    with torch.inference_mode(False):
        return [[slot.unbind() for slot in slots] for slots in _slots(channel, dtype, [shape] * channel.size)]


def _exchange(
    channel: Channel, outboxes: list[list[Sequence[Tensor]]], counts: Sequence[Sequence[int]], tensor: Tensor
) -> Tensor:
    """Not prepared, as the counts follow the data."""
    rank, width, capacity = channel.rank, prod(tensor.shape[1:]), outboxes[0][0][0].numel()
    call = label(f"all_to_all({tensor.dtype}{list(tensor.shape[1:])}, counts={[list(row) for row in counts]})")
    result = large_empty(tensor, resized(tensor.shape, 0, sum(row[rank] for row in counts)))
    sources = tensor.reshape(-1).split([rows * width for rows in counts[rank]])
    targets = result.view(-1).split([row[rank] * width for row in counts])
    targets[rank].copy_(sources[rank])
    peers = [peer for peer in range(channel.size) if peer != rank]
    longest = width * max(rows * (s != r) for s, row in enumerate(counts) for r, rows in enumerate(row))
    for start in range(0, max(1, longest), capacity):
        boxes = outboxes[channel.turn]
        for peer in peers:
            part = sources[peer][start : start + capacity]
            boxes[rank][peer][: part.numel()].copy_(part)
        channel.meet(call)
        for peer in peers:
            part = targets[peer][start : start + capacity]
            part.copy_(boxes[peer][rank][: part.numel()])
    return result


def _slots(channel: Channel, dtype: torch.dtype, shapes: Sequence[Sequence[int]]) -> list[list[Tensor]]:
    """By turn and rank, the front of each slot in that rank's shape."""
    with torch.inference_mode(False):  # these outlive the caller's mode
        return [[_front(channel.slot(turn, r, dtype), shape) for r, shape in enumerate(shapes)] for turn in (0, 1)]


def _front(flat: Tensor, shape: Sequence[int]) -> Tensor:
    return flat[: prod(shape)].view(shape)


def _as_matrices(shape: Sequence[int], dim: int, sizes: Sequence[int]) -> tuple[int, list[int]]:
    """Seen as matrices, the pieces lie side by side: their common height, and the width of each."""
    return prod(shape[:dim]), [size * prod(shape[dim + 1 :]) for size in sizes]


def _tiles(rows: int, width: int, capacity: int) -> Iterator[tuple[slice, slice]]:
    """Cover a matrix with tiles of at most `capacity` elements. An empty one gets a tile, so ranks still meet."""
    height = max(1, capacity // max(1, width))
    for row in range(0, max(1, rows), height):
        for column in range(0, max(1, width), capacity):
            yield slice(row, row + height), slice(column, column + capacity)
