"""Messages and tensors between the ranks of the pp axis. All of them take part in each step, if only by counting it."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from codegen.runtime.parallel.pipeline.staged import Form
from codegen.runtime.sharding.axis import Axis

_FRAME, _LENGTH = 1024, 4  # bytes; nearly all messages fit into one


def tell(axis: Axis, source: int, message: bytes | None) -> bytes:
    def broadcast(data: bytes, size: int) -> bytes:
        sent = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        received = axis.exchange("broadcast", sent, _member(axis, source))
        return data if message is not None else bytes(received.numpy().tobytes())

    mine = b"" if message is None else len(message).to_bytes(_LENGTH) + message
    data = broadcast(mine[:_FRAME], _FRAME)
    end = _LENGTH + int.from_bytes(data[:_LENGTH])
    return (data + broadcast(mine[_FRAME:], end - _FRAME) if end > _FRAME else data)[_LENGTH:end]


def anywhere(axes: Iterable[Axis], flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether any rank of these axes has set it."""
    found = torch.tensor(flags, device="cpu")
    for axis in axes:
        found = axis.from_each_rank(found).any(0)
    return found.tolist()


def broadcast(axis: Axis, boundary: str, tensor: Tensor | None, form: Form, source: int) -> Tensor:
    """The source gets its own tensor back."""
    if 0 in form.shape:
        return form.zeros().clone() if tensor is None else tensor
    sent = torch.empty(form.shape, dtype=form.dtype, device=form.device) if tensor is None else tensor
    received = axis.run("broadcast", boundary, sent, _member(axis, source))
    return received if tensor is None else tensor


def exchange(
    axis: Axis, boundary: str, tensor: Tensor | None, form: Form, sources: Sequence[int], targets: Sequence[int]
) -> list[Tensor]:
    """Each source sends its tensor to each target. A target gets them in the order of the sources."""
    work = functools.partial(_exchange, axis, form, sources, targets, tensor)
    arrived: list[Tensor] = axis.in_call(boundary, _exchange, (form._replace(device=None), sources, targets), work)  # type: ignore[arg-type]
    for name, mine, peers in (("send", sources, targets), ("receive", targets, sources)) if axis.watchers else ():
        for peer in (peer for peer in peers if axis.rank in mine and peer != axis.rank):
            note(axis, boundary, name, form.zeros(), peer)
    return [each.to(form.device) for each in arrived]


def note(axis: Axis, boundary: str, name: str, tensor: Tensor, peer: int) -> None:
    for watcher in axis.watchers:
        watcher.computes(axis, boundary, "comm", name, tensor, peer=peer)


def _exchange(
    axis: Axis, form: Form, sources: Sequence[int], targets: Sequence[int], tensor: Tensor | None = None
) -> list[Tensor]:
    """Without its tensor, a source sends zeros, as it does for a call that has failed."""
    device = torch.device("meta" if form.device and form.device.type == "meta" else axis.device_type)
    sends, arrived = {}, {}
    if axis.rank in sources:
        own = torch.zeros(form.shape, dtype=form.dtype, device=device) if tensor is None else tensor.detach()
        arrived[axis.rank] = own = own.to(device).contiguous()
        sends = {_member(axis, peer): own for peer in targets if peer != axis.rank}
    expected = [peer for peer in sources if peer != axis.rank and axis.rank in targets]
    arrived |= {peer: torch.empty(form.shape, dtype=form.dtype, device=device) for peer in expected}
    if (sends or expected) and 0 not in form.shape:
        axis.transport.send_receive.run(sends, {_member(axis, peer): arrived[peer] for peer in expected})
    return [arrived[peer] for peer in sources] if axis.rank in targets else []


def _member(axis: Axis, position: int) -> int:
    return axis.order[position] if axis.order else position
