"""The collectives over a channel: each rank fills its slot, and reads its peers' slots directly.

Python costs more than copying does for small tensors. So all that follows from a call's shape and
dtype is worked out once, in a `_prepare_*` function, and the closure that it returns is cached.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import TypeVar

import torch
from torch import Tensor

from codegen.runtime.transport import checks
from codegen.runtime.transport.base import Choice, Route, Transport, choose
from codegen.runtime.transport.buffers import gathered_empty, large_empty
from codegen.runtime.transport.channel import Channel, label
from codegen.runtime.transport.mailboxes import Mailboxes
from codegen.runtime.transport.profile.decisions import BySize, Decisions
from codegen.runtime.transport.tensors import dense, even_sizes, is_one_add, ordered_sum, resized

T = TypeVar("T")

_CACHED_CALLS = 128
_DIRECT, _TWO_STEPS = "direct_sum", "reduce_scatter+all_gather"
_DIRECT_BYTES = 256 << 10  # above it, a second barrier costs less than reading every peer's full tensor
_FULL_COPY_BYTES = 128 << 10  # below it, copying the full tensor costs less than leaving one's own shard out
_NOTHING = torch.empty(0, device="cpu")
_Prepared = Callable[[Tensor], Tensor]


def shared_memory_transport(channel: Channel, decisions: Mapping[str, Decisions]) -> Transport:
    default = BySize((_DIRECT, _TWO_STEPS), (_DIRECT_BYTES,)) if channel.size > 2 else BySize((_DIRECT,))
    choice, mailboxes = choose("all_reduce", decisions, (_DIRECT, _TWO_STEPS), default), Mailboxes(channel)

    def cached(prepare: Callable[..., T], *first: object) -> Callable[..., T]:
        """The views that `prepare` makes outlive the caller's inference mode."""
        return lru_cache(_CACHED_CALLS)(partial(torch.inference_mode(False)(prepare), *first, channel))

    reduce, gather = cached(_prepare_all_reduce, choice), cached(_prepare_all_gather)
    scatter, spread, outboxes = cached(_prepare_reduce_scatter), cached(_prepare_broadcast), cached(_outboxes)

    def run(prepared: Callable[[Tensor], T], tensor: Tensor) -> T:
        if not tensor.is_cpu:
            checks.require_cpu(tensor)
        if channel.busy:
            raise channel.refusal()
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
        checks.counts(tensor.shape, counts, channel.size, channel.rank)
        return run(partial(_exchange, channel, outboxes(tensor.dtype), counts), tensor)

    def broadcast(tensor: Tensor, root: int) -> Tensor:
        return run(spread(tensor.shape, tensor.dtype, root), tensor)

    def send_receive(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        checks.messages(sends, receives, channel.size, channel.rank)
        checks.require_cpu(*sends.values(), *receives.values())
        run(lambda _: mailboxes.send_receive({peer: dense(each) for peer, each in sends.items()}, receives), _NOTHING)

    def route(name: str, algorithm: str, run: Callable[..., object]) -> Route:
        return Route(name, "shared_memory", algorithm, channel.size, run, choose(name, decisions, [algorithm]))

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
    if choice.at(dtype, prod(shape) * dtype.itemsize) == _TWO_STEPS:
        return _prepare_two_steps(channel, shape, dtype)
    call = label(f"all_reduce({dtype}{list(shape)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize
    fits = prod(shape) <= capacity
    slots = _slots(channel, dtype, [shape if fits else (capacity,)] * channel.size)
    own, other = ([parts[at] for parts in slots] for at in (rank, rank - 1))
    barrier, add = channel.barrier, torch.add

    def of_a_pair(tensor: Tensor) -> Tensor:
        turn = channel.turn
        own[turn].copy_(tensor)
        barrier(call)
        # The first operand gives the result its strides.
        return add(other[turn], tensor) if rank else add(tensor, other[turn]).contiguous()

    def at_once(tensor: Tensor) -> Tensor:
        turn = channel.turn
        own[turn].copy_(tensor)
        barrier(call)
        return ordered_sum(slots[turn])

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            parts = [slot[: len(source)] for slot in slots[channel.turn]]
            parts[rank].copy_(source)
            barrier(call)
            parts[rank] = source
            ordered_sum(parts, target)
        return result

    if not fits:
        return in_chunks
    return of_a_pair if is_one_add(dtype, channel.size) else at_once


def _prepare_two_steps(channel: Channel, shape: torch.Size, dtype: torch.dtype) -> _Prepared:
    """Each rank sums one shard of every chunk, so what it reads does not grow with the group."""
    call = label(f"all_reduce({dtype}{list(shape)}) in two steps")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize

    def sharded(length: int) -> tuple[list[int], list[list[Sequence[Tensor]]]]:
        """The sizes of a chunk's shards, and their places by turn, slot and shard."""
        sizes, turns = even_sizes(length, channel.size), _slots(channel, dtype, [(length,)] * channel.size)
        return sizes, [[slot.split(sizes) for slot in slots] for slots in turns]

    by_length, peers = {length: sharded(length) for length in (capacity, prod(shape) % capacity)}, channel.peers

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            sizes, places = by_length[source.numel()]
            sources, targets = source.split_with_sizes(sizes), target.split_with_sizes(sizes)
            slots = places[channel.turn]
            for peer in peers:
                slots[rank][peer].copy_(sources[peer])
            channel.barrier(call)
            ordered_sum([sources[rank] if r == rank else slot[rank] for r, slot in enumerate(slots)], targets[rank])
            slots = places[channel.turn]
            slots[rank][rank].copy_(targets[rank])
            channel.barrier(call)
            for peer in peers:
                targets[peer].copy_(slots[peer][peer])
        return result

    return in_chunks


def _prepare_all_gather(
    channel: Channel, shape: torch.Size, dtype: torch.dtype, dim: int, sizes: tuple[int, ...]
) -> _Prepared:
    checks.shards(shape, dim, sizes, channel.size, channel.rank)
    full = resized(shape, dim, sum(sizes))
    call = label(f"all_gather({dtype}{list(full)}, dim={dim}, sizes={list(sizes)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize
    rows, widths = _as_matrices(shape, dim, sizes)
    fits = rows * max(widths) <= capacity
    slots = _slots(channel, dtype, [resized(shape, dim, size) if fits else (capacity,) for size in sizes])

    def at_once(tensor: Tensor) -> Tensor:
        parts = slots[channel.turn]
        parts[rank].copy_(tensor)
        channel.barrier(call)
        return torch.cat(parts, dim, out=tensor.new_empty(full))  # with `out`, autocast keeps away

    def in_chunks(tensor: Tensor) -> Tensor:
        result = gathered_empty(tensor, full, dim)
        source, shards = tensor.reshape(rows, widths[rank]), result.view(rows, sum(widths)).split(widths, 1)
        for tile in _tiles(rows, max(widths), capacity):
            targets = [shard[tile] for shard in shards]
            parts = [_front(slot, target.shape) for slot, target in zip(slots[channel.turn], targets, strict=True)]
            parts[rank].copy_(source[tile])
            channel.barrier(call)
            for target, part in zip(targets, parts, strict=True):
                target.copy_(part)
        return result

    return at_once if fits else in_chunks


def _prepare_reduce_scatter(
    channel: Channel, shape: torch.Size, dtype: torch.dtype, dim: int, sizes: tuple[int, ...]
) -> _Prepared:
    checks.shards(shape, dim, sizes, channel.size, None)
    call = label(f"reduce_scatter({dtype}{list(shape)}, dim={dim}, sizes={list(sizes)})")
    rank, capacity = channel.rank, channel.layout.slot_bytes // dtype.itemsize // channel.size
    if prod(shape) * dtype.itemsize <= min(_FULL_COPY_BYTES, channel.layout.slot_bytes):
        copies = _slots(channel, dtype, [shape] * channel.size)
        kept = [[copy.split(list(sizes), dim)[rank] for copy in turn] for turn in copies]

        def at_once(tensor: Tensor) -> Tensor:
            turn = channel.turn
            copies[turn][rank].copy_(tensor)
            channel.barrier(call)
            return ordered_sum(kept[turn])

        return at_once

    rows, widths = _as_matrices(shape, dim, sizes)
    slots = _slots(channel, dtype, [(channel.size, capacity)] * channel.size)  # a row for each receiver

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, resized(shape, dim, sizes[rank]))
        shards, target = tensor.reshape(rows, sum(widths)).split(widths, 1), result.view(rows, widths[rank])
        for tile in _tiles(rows, max(widths), capacity):
            senders, sources = slots[channel.turn], [shard[tile] for shard in shards]
            for receiver, source in enumerate(sources):
                if receiver != rank:
                    _front(senders[rank][receiver], source.shape).copy_(source)
            channel.barrier(call)
            kept = sources[rank]
            parts = [kept if peer == rank else _front(slot[rank], kept.shape) for peer, slot in enumerate(senders)]
            ordered_sum(parts, target[tile])
        return result

    return in_chunks


def _prepare_broadcast(channel: Channel, shape: torch.Size, dtype: torch.dtype, root: int) -> _Prepared:
    checks.root(root, channel.size)
    call = label(f"broadcast({dtype}{list(shape)}, root={root})")
    is_root, capacity = channel.rank == root, channel.layout.slot_bytes // dtype.itemsize
    slots = [channel.slot(turn, root, dtype) for turn in (0, 1)]

    def in_chunks(tensor: Tensor) -> Tensor:
        result = large_empty(tensor, shape)
        for source, target in zip(tensor.reshape(-1).split(capacity), result.view(-1).split(capacity), strict=True):
            slot = slots[channel.turn][: len(source)]
            if is_root:
                slot.copy_(source)
            channel.barrier(call)
            target.copy_(slot)
        return result

    return in_chunks


def _outboxes(channel: Channel, dtype: torch.dtype) -> list[list[Sequence[Tensor]]]:
    """By turn, sender and receiver."""
    shape = channel.size, channel.layout.slot_bytes // dtype.itemsize // channel.size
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
    longest = width * max(rows * (s != r) for s, row in enumerate(counts) for r, rows in enumerate(row))
    for start in range(0, max(1, longest), capacity):
        boxes = outboxes[channel.turn]
        for peer in channel.peers:
            part = sources[peer][start : start + capacity]
            boxes[rank][peer][: part.numel()].copy_(part)
        channel.barrier(call)
        for peer in channel.peers:
            part = targets[peer][start : start + capacity]
            part.copy_(boxes[peer][rank][: part.numel()])
    return result


def _slots(channel: Channel, dtype: torch.dtype, shapes: Sequence[Sequence[int]]) -> list[list[Tensor]]:
    """By turn and rank, the front of each slot in that rank's shape."""
    return [[_front(channel.slot(turn, r, dtype), shape) for r, shape in enumerate(shapes)] for turn in (0, 1)]


def _front(flat: Tensor, shape: Sequence[int]) -> Tensor:
    return flat[: prod(shape)].view(shape)


def _as_matrices(shape: Sequence[int], dim: int, sizes: Sequence[int]) -> tuple[int, list[int]]:
    """Seen as matrices, the shards lie side by side: their common height, and the width of each."""
    return prod(shape[:dim]), [size * prod(shape[dim + 1 :]) for size in sizes]


def _tiles(rows: int, width: int, capacity: int) -> Iterator[tuple[slice, slice]]:
    """Cover a matrix with tiles of at most `capacity` elements. An empty one gets a tile too, for its barrier."""
    height = max(1, capacity // max(1, width))
    for row in range(0, max(1, rows), height):
        for column in range(0, max(1, width), capacity):
            yield slice(row, row + height), slice(column, column + capacity)
