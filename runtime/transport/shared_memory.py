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

from codegen.plan.errors import TransportError
from codegen.runtime.transport.base import Choice, Route, Transport, fixed_route
from codegen.runtime.transport.buffers import gathered_empty, large_empty
from codegen.runtime.transport.channel import Channel, label
from codegen.runtime.transport.mailboxes import Mailboxes
from codegen.runtime.transport.profile.decisions import BySize, Decisions, Offer
from codegen.runtime.transport.tensors import (
    check_counts,
    check_messages,
    check_pieces,
    check_root,
    dense,
    even_sizes,
    is_one_add,
    ordered_sum,
    require_cpu,
    resized,
)

_CACHED_CALLS = 128
_DIRECT, _TWO_STEPS = "direct_sum", "reduce_scatter+all_gather"
_DIRECT_BYTES = 256 << 10  # above it, a second meeting costs less than reading every peer's whole tensor
_WHOLE_BYTES = 128 << 10  # below it, copying one's own piece too costs less than cutting it out
_Prepared = Callable[[Tensor], Tensor]


def shared_memory_transport(channel: Channel, decisions: Mapping[str, Decisions]) -> Transport:
    default = BySize((_DIRECT, _TWO_STEPS), (_DIRECT_BYTES,)) if channel.size > 2 else BySize((_DIRECT,))
    choice = Choice.of("all_reduce", Offer((_DIRECT, _TWO_STEPS), default), decisions)
    reduce, gather, scatter, spread = (
        lru_cache(_CACHED_CALLS)(partial(prepare, channel))
        for prepare in (
            partial(_prepare_all_reduce, choice),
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

    def route(collective: str, algorithm: str, run: Callable[..., object]) -> Route:
        return fixed_route(collective, "shared_memory", algorithm, channel.size, run, decisions)

    return Transport(
        channel.rank,
        Route("all_reduce", "shared_memory", str(default), channel.size, all_reduce, choice),
        route("all_gather", "direct_copy", all_gather),
        route("reduce_scatter", _DIRECT, reduce_scatter),
        route("all_to_all", "direct_copy", all_to_all),
        route("broadcast", "direct_copy", broadcast),
        route("send_receive", "mailbox", send_receive),
    )


def _prepare_all_reduce(choice: Choice, channel: Channel, shape: torch.Size, dtype: torch.dtype) -> _Prepared:
    direct = choice.at(dtype, prod(shape) * dtype.itemsize) == _DIRECT
    return (_prepare_direct_sum if direct else _prepare_two_steps)(channel, shape, dtype)


def _prepare_direct_sum(channel: Channel, shape: torch.Size, dtype: torch.dtype) -> _Prepared:
    call = label(f"all_reduce({dtype}{list(shape)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize
    fits = prod(shape) <= capacity
    slots = _slots(channel, dtype, [shape if fits else (capacity,)] * channel.size)
    own, other = ([parts[at] for parts in slots] for at in (rank, rank - 1))
    meet, add = channel.meet, torch.add

    def of_a_pair(tensor: Tensor) -> Tensor:
        turn = channel.turn
        own[turn].copy_(tensor)
        meet(call)
        # The first operand gives the result its strides.
        return add(other[turn], tensor) if rank else add(tensor, other[turn]).contiguous()

    def at_once(tensor: Tensor) -> Tensor:
        turn = channel.turn
        own[turn].copy_(tensor)
        meet(call)
        return ordered_sum(slots[turn])

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            parts = [slot[: len(source)] for slot in slots[channel.turn]]
            parts[rank].copy_(source)
            meet(call)
            parts[rank] = source
            ordered_sum(parts, target)
        return result

    if not fits:
        return in_chunks
    return of_a_pair if is_one_add(dtype, channel.size) else at_once


def _prepare_two_steps(channel: Channel, shape: torch.Size, dtype: torch.dtype) -> _Prepared:
    """Each rank sums one piece of every chunk, so what it reads does not grow with the group."""
    call = label(f"all_reduce({dtype}{list(shape)}) in two steps")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize
    peers = [peer for peer in range(channel.size) if peer != rank]

    def cut(length: int) -> tuple[list[int], list[list[Sequence[Tensor]]]]:
        """The sizes of a chunk's pieces, and their places by turn, slot and piece."""
        sizes = even_sizes(length, channel.size)
        with torch.inference_mode(False):
            return sizes, [
                [s.split(sizes) for s in slots] for slots in _slots(channel, dtype, [(length,)] * len(sizes))
            ]

    cuts = {length: cut(length) for length in (capacity, prod(shape) % capacity)}

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            sizes, places = cuts[source.numel()]
            sources, targets = source.split_with_sizes(sizes), target.split_with_sizes(sizes)
            slots = places[channel.turn]
            for peer in peers:
                slots[rank][peer].copy_(sources[peer])
            channel.meet(call)
            ordered_sum([sources[rank] if r == rank else slot[rank] for r, slot in enumerate(slots)], targets[rank])
            slots = places[channel.turn]
            slots[rank][rank].copy_(targets[rank])
            channel.meet(call)
            for peer in peers:
                targets[peer].copy_(slots[peer][peer])
        return result

    return in_chunks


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
        result = gathered_empty(tensor, whole, dim)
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
    if prod(shape) * dtype.itemsize <= min(_WHOLE_BYTES, channel.layout.slot_bytes):
        wholes = _slots(channel, dtype, [shape] * channel.size)
        with torch.inference_mode(False):
            kept = [[whole.split(list(sizes), dim)[rank] for whole in turn] for turn in wholes]

        def at_once(tensor: Tensor) -> Tensor:
            turn = channel.turn
            wholes[turn][rank].copy_(tensor)
            channel.meet(call)
            return ordered_sum(kept[turn])

        return at_once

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
