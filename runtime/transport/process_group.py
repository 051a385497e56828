"""The collectives through torch.distributed. On CPU, all algorithms of a collective give the same bits."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from codegen.runtime.transport import checks, gloo_latency
from codegen.runtime.transport.base import Route, Transport, choose
from codegen.runtime.transport.buffers import gathered_empty, large_empty
from codegen.runtime.transport.profile.decisions import BySize, Decisions
from codegen.runtime.transport.tensors import accumulator, dense, even_sizes, full_bytes, ordered_sum, resized

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the old names.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
_PADDED_GATHER, _PADDED_SCATTER = f"padded_{_GATHER}", f"padded_{_SCATTER}"
_SUMMED, _GATHERED_SUM = "all_to_all_single+local_sum", f"{_PADDED_GATHER}+local_sum"
_TWO_STEPS = f"{_SUMMED}+{_PADDED_GATHER}"
_DIRECT_BYTES = 256 << 10  # to all peers together; above it, a second step costs less than the extra bytes

_Algorithms = dict[str, Callable[..., Tensor]]
_Gather = Callable[[ProcessGroup, Tensor, Sequence[Sequence[int]]], list[Tensor]]  # gives every rank's tensor


def all_gather_object(group: ProcessGroup, value: T) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def message_device(group: ProcessGroup | None = None) -> str:
    """NCCL takes only device tensors, and gloo sends only from the host. The host, where the group has the choice."""
    return dist.distributed_c10d._get_object_coll_device(group)


def stack_from_group(group: ProcessGroup, values: Tensor) -> Tensor:
    """Each rank's values, for a process group that is no axis of a plan."""
    sent = values.to(message_device(group)) if values.is_cpu else values
    return torch.stack(_padded_gather(group, sent, [values.shape] * group.size())).to(values.device)


def timeout_of(group: ProcessGroup) -> float:
    """In seconds. torch has no public way to read it."""
    with contextlib.suppress(AttributeError, RuntimeError):
        backend: Any = group._get_backend(group._device_types[0])
        return float(backend.options._timeout.total_seconds())
    return dist.default_pg_timeout.total_seconds()


def gathered_over(groups: Iterable[ProcessGroup], value: T) -> dict[int, T]:
    """The value of each rank that these groups reach, one after another."""
    known = {dist.get_rank(): value}
    for group in groups:
        known = {rank: item for part in all_gather_object(group, known) for rank, item in part.items()}
    return dict(sorted(known.items()))


def process_group_transport(
    group: ProcessGroup, device_type: str, backend: str, decisions: Mapping[str, Decisions]
) -> Transport:
    size = group.size()

    def route(collective: str, algorithms: _Algorithms, default: BySize[str] | None = None) -> Route:
        choice = choose(collective, decisions, algorithms, default)
        used = {name for table in (choice.offer.default, *choice.measured.values()) for name in table.values}
        only = algorithms[used.pop()] if len(used) == 1 else None

        def run(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if device_type == "cpu" and not tensor.is_cpu:
                checks.require_cpu(tensor)
            function = only or algorithms[choice.at(tensor.dtype, full_bytes(collective, tensor, *args, **kwargs))]
            return function(group, tensor.detach(), *args, **kwargs)

        return Route(collective, backend, str(choice.offer.default), size, run, choice)

    reduce, gather, scatter = _host_algorithms(size) if device_type == "cpu" else _device_algorithms(backend)
    by_size = BySize((_SUMMED, _TWO_STEPS), (_DIRECT_BYTES >> (size - 1).bit_length(),))
    messages, batched = partial(_send_receive, group, device_type, backend), "batch_isend_irecv"
    return Transport(
        group.rank(),
        route("all_reduce", reduce, by_size if device_type == "cpu" and size > 2 else None),
        route("all_gather", gather),
        route("reduce_scatter", scatter),
        route("all_to_all", {"all_to_all_single": _all_to_all}),
        route("broadcast", {"broadcast": _broadcast}),
        Route("send_receive", backend, batched, size, messages, choose("send_receive", decisions, [batched])),
    )


def _host_algorithms(size: int) -> tuple[_Algorithms, _Algorithms, _Algorithms]:
    """Summing locally fixes the order and the precision, and gloo's all_to_all is far quicker than its all_reduce."""
    reduce: _Algorithms = {_SUMMED: partial(_gather_and_sum, _send_to_all)}
    reduce[_TWO_STEPS] = partial(_scatter_and_gather, _scatter_and_sum)
    padded: _Algorithms = {_PADDED_GATHER: partial(_gather_and_cat, _padded_gather)}
    direct: _Algorithms = {"all_to_all_single": partial(_gather_and_cat, _send_to_all)}
    if size == 2:  # only a sum of two is the same in gloo's order as in ours
        reduce["all_reduce"] = _upcast_reduce
    return reduce, direct | padded if size == 2 else padded | direct, {_SUMMED: _scatter_and_sum}


def _device_algorithms(backend: str) -> tuple[_Algorithms, _Algorithms, _Algorithms]:
    reduce: _Algorithms = {"all_reduce": _native_reduce, _GATHERED_SUM: partial(_gather_and_sum, _padded_gather)}
    gather: _Algorithms = {_PADDED_GATHER: partial(_gather_and_cat, _padded_gather)}
    scatter: _Algorithms = {"all_reduce+slice": _reduce_and_slice}
    if backend == "gloo":  # it stages device tensors through the host, and all_reduce is the sum it has always had
        return reduce, gather, scatter
    reduce[f"{_PADDED_SCATTER}+{_PADDED_GATHER}"] = partial(_scatter_and_gather, _padded_scatter)
    return reduce, gather, {_PADDED_SCATTER: _padded_scatter, **scatter}


def _native_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, group=group)
    return result


def _upcast_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    return _native_reduce(group, tensor.to(accumulator(tensor.dtype))).to(tensor.dtype)


def _gather_and_sum(gather: _Gather, group: ProcessGroup, tensor: Tensor) -> Tensor:
    return ordered_sum(gather(group, tensor, [tensor.shape] * group.size()))


def _gather_and_cat(gather: _Gather, group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    checks.shards(tensor.shape, dim, sizes, group.size(), group.rank())
    shards = gather(group, tensor, [resized(tensor.shape, dim, size) for size in sizes])
    full = resized(tensor.shape, dim, sum(sizes))
    return torch.cat(shards, dim, out=gathered_empty(tensor, full, dim))  # with `out`, autocast keeps away


def _reduce_and_slice(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    checks.shards(tensor.shape, dim, sizes, group.size(), None)
    shard = _native_reduce(group, tensor).split(list(sizes), dim)[group.rank()]
    return shard.clone(memory_format=torch.contiguous_format)


def _padded_scatter(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    checks.shards(tensor.shape, dim, sizes, group.size(), None)
    shards = tensor.split(list(sizes), dim)
    longest = max(shard.numel() for shard in shards)
    sent, received = tensor.new_empty(len(shards), longest), tensor.new_empty(longest)
    for row, shard in zip(sent, shards, strict=True):
        _pad_into(row, shard)
    getattr(dist, _SCATTER)(received, sent.view(-1), group=group)
    own = shards[group.rank()]
    return received[: own.numel()].view(own.shape)


def _padded_gather(group: ProcessGroup, tensor: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Pads the shards to one length, because backends refuse uneven ones."""
    longest = max(map(prod, shapes))
    sent = tensor if tensor.numel() == longest else _pad_into(tensor.new_empty(longest), tensor)
    received = tensor.new_empty(len(shapes), longest)
    getattr(dist, _GATHER)(_bytes(received), _bytes(sent), group=group)
    if shapes.count(tensor.shape) == len(shapes):  # even shards need no view each
        return list(received.view(len(shapes), *tensor.shape).unbind())
    return [row[: prod(shape)].view(shape) for row, shape in zip(received, shapes, strict=True)]


def _all_to_all(group: ProcessGroup, tensor: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
    rank = group.rank()
    checks.counts(tensor.shape, counts, group.size(), rank)
    arriving, row_bytes = [row[rank] for row in counts], prod(tensor.shape[1:]) * tensor.itemsize
    result = large_empty(tensor, resized(tensor.shape, 0, sum(arriving)))
    incoming, outgoing = ([rows * row_bytes for rows in side] for side in (arriving, counts[rank]))
    _exchange(group, _bytes(result), _bytes(tensor), incoming, outgoing)
    return result


def _broadcast(group: ProcessGroup, tensor: Tensor, root: int) -> Tensor:
    checks.root(root, group.size())
    result = large_empty(tensor, tensor.shape)
    if group.rank() == root:
        result.copy_(tensor)
    dist.broadcast(_bytes(result), group=group, group_src=root)
    return result


def _send_receive(
    group: ProcessGroup, device_type: str, backend: str, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
) -> None:
    checks.messages(sends, receives, group.size(), group.rank())
    if device_type == "cpu":
        checks.require_cpu(*sends.values(), *receives.values())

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


def _send_to_all(group: ProcessGroup, tensor: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    rank, size = group.rank(), len(shapes)
    incoming, outgoing = [prod(shape) * tensor.itemsize for shape in shapes], [tensor.nbytes] * size
    incoming[rank] = outgoing[rank] = 0
    if size == 2:
        theirs = large_empty(tensor, shapes[1 - rank])
        _exchange(group, _bytes(theirs), _bytes(tensor), incoming, outgoing)
        return [theirs, tensor] if rank else [tensor, theirs]
    received = large_empty(tensor, (sum(incoming) // tensor.itemsize,))
    _exchange(group, _bytes(received), _bytes(tensor).repeat(size - 1), incoming, outgoing)
    parts = received.split([nbytes // tensor.itemsize for nbytes in incoming])
    return [tensor if peer == rank else part.view(shapes[peer]) for peer, part in enumerate(parts)]


def _scatter_and_sum(group: ProcessGroup, tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    checks.shards(tensor.shape, dim, sizes, group.size(), None)
    shards = tensor.split(list(sizes), dim)
    own = shards[group.rank()]
    sent, received = tensor.new_empty(tensor.numel()), tensor.new_empty(len(shards), *own.shape)
    for part, shard in zip(sent.split([shard.numel() for shard in shards]), shards, strict=True):
        part.view(shard.shape).copy_(shard)
    _exchange(group, _bytes(received), _bytes(sent), [own.nbytes] * len(shards), [shard.nbytes for shard in shards])
    return ordered_sum(received.unbind())


def _exchange(group: ProcessGroup, received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]) -> None:
    if sent.is_cpu and max(len(sent), len(received)) <= gloo_latency.POLLED_BYTES and gloo_latency.may_poll():
        gloo_latency.poll(dist.all_to_all_single(received, sent, incoming, outgoing, group=group, async_op=True))
    else:
        dist.all_to_all_single(received, sent, incoming, outgoing, group=group)


def _scatter_and_gather(scatter: Callable[..., Tensor], group: ProcessGroup, tensor: Tensor) -> Tensor:
    """Moves as many bytes as a ring does, where sending everything to everyone would grow with the group."""
    sizes = even_sizes(tensor.numel(), group.size())
    summed = scatter(group, tensor.reshape(-1), 0, sizes)
    return _gather_and_cat(_padded_gather, group, summed, 0, sizes).view(tensor.shape)


def _pad_into(flat: Tensor, shard: Tensor) -> Tensor:
    flat[: shard.numel()].view(shard.shape).copy_(shard)
    if shard.numel() < len(flat):
        _bytes(flat[shard.numel() :]).zero_()
    return flat


def _bytes(tensor: Tensor) -> Tensor:
    """Backends know only some dtypes, but all of them move bytes. A view, if the tensor is contiguous."""
    return dense(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
