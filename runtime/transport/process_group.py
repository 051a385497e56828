"""The collectives through torch.distributed. The group fixes each algorithm, never the tensor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from codegen.runtime.transport.base import Route, Transport
from codegen.runtime.transport.tensors import (
    check_counts,
    check_messages,
    check_pieces,
    check_root,
    dense,
    large_empty,
    ordered_sum,
    require_cpu,
    resized,
)

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the old names.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def gathered_over(groups: Iterable[ProcessGroup], value: T) -> dict[int, T]:
    """The value of each rank that these groups reach, one after another."""
    known = {dist.get_rank(): value}
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, known, group=group)
        known = {rank: item for part in gathered for rank, item in part.items()}
    return dict(sorted(known.items()))


def process_group_transport(group: ProcessGroup, device_type: str, backend: str) -> Transport:
    rank, size = group.rank(), group.size()

    def route(collective: str, algorithm: str, function: Callable[..., Tensor]) -> Route:
        def run(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
            if device_type == "cpu":
                require_cpu(tensor)
            return function(group, tensor.detach(), *args, **kwargs)

        return Route(collective, backend, algorithm, size, run)

    reduce, gather, scatter = (partial(route, name) for name in ("all_reduce", "all_gather", "reduce_scatter"))
    padded_gather = gather(f"padded_{_GATHER}", _padded_gather)
    messages = partial(_send_receive, group, device_type, backend)
    moves = (
        route("all_to_all", "all_to_all_single", _exchange),
        route("broadcast", "broadcast", _broadcast),
        Route("send_receive", backend, "batch_isend_irecv", size, messages),
    )
    if device_type != "cpu":
        # gloo stages device tensors through the host, and all_reduce is the sum it has always had for them.
        return Transport(
            rank,
            reduce("all_reduce", _native_reduce),
            padded_gather,
            scatter("all_reduce+slice", _reduce_and_slice)
            if backend == "gloo"
            else scatter(f"padded_{_SCATTER}", _padded_scatter),
            *moves,
        )

    # Summing locally fixes the order and the precision, and gloo's all_to_all is far quicker than its all_reduce.
    summed = "all_to_all_single+local_sum"
    if size == 2:
        swapped = reduce(summed, _swap_and_sum), gather("all_to_all_single", _swap_and_join)
        return Transport(rank, *swapped, scatter(summed, _deal_and_sum), *moves)
    two_steps = reduce(f"{summed}+{padded_gather.algorithm}", _scatter_and_gather)
    return Transport(rank, two_steps, padded_gather, scatter(summed, _deal_and_sum), *moves)


def _native_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, group=group)
    return result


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
    dist.all_to_all_single(_bytes(result), _bytes(tensor), incoming, outgoing, group=group)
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
    return ordered_sum(_swap(group, tensor, tensor.shape))


def _swap_and_join(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    check_pieces(tensor.shape, dim, sizes, 2, group.rank())
    return _join(_swap(group, tensor, resized(tensor.shape, dim, sizes[1 - group.rank()])), dim)


def _swap(group: ProcessGroup, tensor: Tensor, peer_shape: Sequence[int]) -> list[Tensor]:
    """The tensors of both ranks of a pair, in rank order."""
    theirs = large_empty(tensor, peer_shape)
    order = -1 if group.rank() else 1
    dist.all_to_all_single(
        _bytes(theirs), _bytes(tensor), [0, theirs.nbytes][::order], [0, tensor.nbytes][::order], group=group
    )
    return [tensor, theirs][::order]


def _deal_and_sum(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    check_pieces(tensor.shape, dim, sizes, group.size(), None)
    pieces = tensor.split(list(sizes), dim)
    own = pieces[group.rank()]
    sent, received = tensor.new_empty(tensor.numel()), tensor.new_empty(len(pieces), *own.shape)
    for part, piece in zip(sent.split([piece.numel() for piece in pieces]), pieces, strict=True):
        part.view(piece.shape).copy_(piece)
    dist.all_to_all_single(
        _bytes(received), _bytes(sent), [own.nbytes] * len(pieces), [piece.nbytes for piece in pieces], group=group
    )
    return ordered_sum(received.unbind())


def _scatter_and_gather(group: ProcessGroup, tensor: Tensor) -> Tensor:
    """Moves as many bytes as a ring does, where sending everything to everyone would grow with the group."""
    share, extra = divmod(tensor.numel(), group.size())
    sizes = [share + (rank < extra) for rank in range(group.size())]
    return _padded_gather(group, _deal_and_sum(group, tensor.reshape(-1), 0, sizes), 0, sizes).view(tensor.shape)


def _pad_into(flat: Tensor, piece: Tensor) -> Tensor:
    flat[: piece.numel()].view(piece.shape).copy_(piece)
    if piece.numel() < len(flat):
        _bytes(flat[piece.numel() :]).zero_()
    return flat


def _join(pieces: list[Tensor], dim: int) -> Tensor:
    whole = resized(pieces[0].shape, dim, sum(piece.shape[dim] for piece in pieces))
    return torch.cat(pieces, dim, out=large_empty(pieces[0], whole))  # with `out`, autocast keeps away


def _bytes(tensor: Tensor) -> Tensor:
    """Backends know only some dtypes, but all of them move bytes. A view, if the tensor is contiguous."""
    return dense(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
