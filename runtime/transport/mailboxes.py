"""Messages between two ranks of a channel, through a mailbox for each ordered pair.

A mailbox holds one chunk, and two semaphores say whether it is full or free. All messages of a call move
independently, so a slow peer holds up no other. A rank that can move none sleeps on its doorbell, a semaphore that
its peers post.
"""

import ctypes
from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from codegen.plan.errors import TransportError
from codegen.runtime.transport.channel import MESSAGE_LABEL_BYTES, Channel, label, text_of


class _End:
    """This rank's end of a mailbox, and how far the current message has come."""

    def __init__(self, channel: Channel, peer: int, sending: bool) -> None:
        pair = (channel.rank, peer) if sending else (peer, channel.rank)
        full, free, self.label, data = channel.layout.mailbox(*pair)
        self.ready, self.moved = map(channel.pointer, (free, full) if sending else (full, free))
        self.doorbell = channel.semaphore(peer, peer)
        self.data = channel.address + data
        self.peer, self.sending, self.awaited = peer, sending, (peer, "receive" if sending else "send")
        self.call, self.address, self.left = b"", 0, 0

    def start(self, tensor: Tensor) -> "_End":
        self.call, self.address, self.left = _described(tensor.dtype, tensor.shape), tensor.data_ptr(), tensor.nbytes
        return self


class Mailboxes:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._doorbell = channel.semaphore(channel.rank, channel.rank)
        self._outgoing = [_End(channel, peer, True) for peer in range(channel.size)]
        self._incoming = [_End(channel, peer, False) for peer in range(channel.size)]

    def send_receive(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """All tensors are dense, and on the CPU."""
        pending = [self._outgoing[peer].start(tensor) for peer, tensor in sends.items()]
        pending += [self._incoming[peer].start(tensor) for peer, tensor in receives.items()]
        while not self._channel.try_wait(self._doorbell):
            pass  # posts from earlier calls
        while pending := [end for end in pending if not self._advance(end)]:
            self._channel.wait(self._doorbell, [end.awaited for end in pending])

    def _advance(self, end: _End) -> bool:
        """Move the chunks that need no waiting. True once the message is through."""
        channel = self._channel
        while not channel.try_wait(end.ready):
            size = min(end.left, channel.layout.mailbox_bytes)
            if end.sending:
                channel.memory[end.label] = end.call
                ctypes.memmove(end.data, end.address, size)
            elif (sent := channel.memory[end.label]) == end.call:
                ctypes.memmove(end.address, end.data, size)
            else:
                expected = f"rank {channel.rank} expected {text_of(end.call)}"
                raise TransportError(f"{expected}, but rank {end.peer} sent {text_of(sent)}")
            channel.post(end.moved)
            channel.post(end.doorbell)
            end.address += size
            end.left -= size
            if not end.left:
                return True
        return False


@lru_cache(128)
def _described(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return label(f"{dtype}{list(shape)}", MESSAGE_LABEL_BYTES)
