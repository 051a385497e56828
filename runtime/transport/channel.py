"""Slots in a shared segment, and the barrier after which ranks may read each other's.

Each rank has two slots and uses them in turn: it fills one, waits at the barrier, and reads its peers'. A peer
reaches a barrier only when it has finished reading the turn before, so one barrier a turn is enough.
POSIX requires sem_post and sem_*wait to order memory, so no data relies on the processor's own rules.
"""

import ctypes
import hashlib
import mmap
import os
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from codegen.plan.errors import TransportError
from codegen.runtime.transport import host

_SEMAPHORE_BYTES = 128  # room for two of any sem_t, and a cache line of its own
_TEXT_BYTES = 256
_SLOT_BYTES = 1 << 20
_ALL_SLOTS_BYTES = 32 << 20
_MAILBOX_BYTES = 128 << 10
_ALL_MAILBOXES_BYTES = 4 << 20
MESSAGE_LABEL_BYTES = 128
_SPINS = 5000  # about a millisecond
_POLL_NANOSECONDS = 100_000_000


def label(call: str, width: int = _TEXT_BYTES) -> bytes:
    """The fixed-width form in which ranks compare their calls."""
    text = call.encode()
    if len(text) > width:
        text = text[: width - 20] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
    return text.ljust(width, b"\0")


def text_of(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


class Layout:
    """Offsets in the segment: a semaphore for each pair of ranks, then texts, slots and mailboxes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.slot_bytes = min(_SLOT_BYTES, _ALL_SLOTS_BYTES // (2 * size)) // 64 * 64
        self._texts = size * size * _SEMAPHORE_BYTES
        self._slots = self._texts + 3 * size * _TEXT_BYTES
        self._mailboxes = self._slots + 2 * size * self.slot_bytes
        self.mailbox_bytes = max(64, min(_MAILBOX_BYTES, _ALL_MAILBOXES_BYTES // size**2) // 64 * 64)
        self._mailbox_stride = _SEMAPHORE_BYTES + MESSAGE_LABEL_BYTES + self.mailbox_bytes
        self.length = self._mailboxes + size * size * self._mailbox_stride

    def semaphore(self, sender: int, receiver: int) -> int:
        return (receiver * self.size + sender) * _SEMAPHORE_BYTES

    def mailbox(self, sender: int, receiver: int) -> tuple[int, int, slice, int]:
        """Its semaphores for "full" and for "free", its label and its data."""
        start = self._mailboxes + (receiver * self.size + sender) * self._mailbox_stride
        data = start + _SEMAPHORE_BYTES + MESSAGE_LABEL_BYTES
        return start, start + _SEMAPHORE_BYTES // 2, slice(start + _SEMAPHORE_BYTES, data), data

    def label(self, turn: int, rank: int) -> slice:
        start = self._texts + (turn * self.size + rank) * _TEXT_BYTES
        return slice(start, start + _TEXT_BYTES)

    def failure(self, rank: int) -> slice:
        return self.label(2, rank)

    def slot(self, turn: int, rank: int) -> int:
        return self._slots + (turn * self.size + rank) * self.slot_bytes


class Channel:
    """One rank's end of a segment. `processes` holds each rank's process id and start time."""

    def __init__(self, memory: mmap.mmap, token: str, rank: int, processes: Sequence[tuple[int, int | None]]) -> None:
        self.token, self.rank, self.size = token, rank, len(processes)
        self.layout = layout = Layout(self.size)
        self.turn = 0
        self.busy = False  # stays set after a failure
        self.failure = ""
        self.spin = False
        self.timeout = 1800.0
        self.memory, self._processes = memory, processes
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.address = self._bytes.data_ptr()

        # PyDLL keeps the GIL, which is cheaper for calls that never block.
        quick, blocking = ctypes.PyDLL(None), ctypes.CDLL(None, use_errno=True)
        self.post, self.try_wait, self._timed_wait = quick.sem_post, quick.sem_trywait, blocking.sem_timedwait
        self.peers = peers = [peer for peer in range(self.size) if peer != rank]
        for sender in range(self.size):
            full, free, _, _ = layout.mailbox(sender, rank)
            for offset, value in ((layout.semaphore(sender, rank), 0), (full, 0), (free, 1)):
                if blocking.sem_init(self.pointer(offset), 1, value):
                    raise OSError(f"sem_init: {os.strerror(ctypes.get_errno())}")
        self._outgoing = [self.semaphore(rank, peer) for peer in peers]
        incoming = [[(peer, self.semaphore(peer, rank), layout.label(turn, peer)) for peer in peers] for turn in (0, 1)]
        self._turns = [(layout.label(turn, rank), incoming[turn]) for turn in (0, 1)]

    def slot(self, turn: int, rank: int, dtype: torch.dtype) -> Tensor:
        start = self.layout.slot(turn, rank)
        return self._bytes[start : start + self.layout.slot_bytes].view(dtype)

    def barrier(self, call: bytes) -> None:
        """Publish this turn's slot, wait for every peer's, and move on to the next turn."""
        memory = self.memory
        own_label, incoming = self._turns[self.turn]
        memory[own_label] = call
        for semaphore in self._outgoing:
            self.post(semaphore)
        for peer, semaphore, peer_label in incoming:
            if self.try_wait(semaphore):
                self.wait(semaphore, [(peer, "join the collective")])
            if memory[peer_label] != call:
                theirs = text_of(memory[peer_label])
                raise TransportError(f"rank {self.rank} called {text_of(call)}, but rank {peer} called {theirs}")
        self.turn ^= 1

    def refusal(self) -> TransportError:
        """Why a call cannot start while the channel is busy."""
        failure = self.failure and f"an earlier collective failed: {self.failure}"
        return TransportError(failure or "another thread is in a collective on this group")

    def fail(self, error: BaseException) -> None:
        """Remember why this rank gave up, and let waiting peers know."""
        self.failure = str(error) if isinstance(error, TransportError) else repr(error)
        self.memory[self.layout.failure(self.rank)] = label(self.failure)

    def pointer(self, offset: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.address + offset)

    def semaphore(self, sender: int, receiver: int) -> ctypes.c_void_p:
        return self.pointer(self.layout.semaphore(sender, receiver))

    def wait(self, semaphore: ctypes.c_void_p, awaited: Sequence[tuple[int, str]]) -> None:
        """Take the semaphore. `awaited` holds the peers that can post it, and what each is expected to do."""
        try_wait = self.try_wait
        if any(not try_wait(semaphore) for _ in range(_SPINS if self.spin else 0)):
            return
        deadline = time.monotonic() + self.timeout
        # Short sleeps, so that Python handles Ctrl-C and we notice a peer that will never come.
        while self._timed_wait(semaphore, (ctypes.c_long * 2)(*divmod(time.time_ns() + _POLL_NANOSECONDS, 10**9))):
            for peer, expected in awaited:
                if problem := self._problem_with(peer, deadline, expected):
                    if not try_wait(semaphore):  # it has done its part after all
                        return
                    raise TransportError(f"rank {peer} of the group (pid {self._processes[peer][0]}) {problem}")

    def _problem_with(self, peer: int, deadline: float, expected: str) -> str:
        """Empty while it is worth waiting for `peer`."""
        pid, started = self._processes[peer]
        alive = host.start_time(pid) == started
        if failure := text_of(self.memory[self.layout.failure(peer)]):
            return f"gave up: {failure}"
        if not alive:
            return "died"
        if time.monotonic() > deadline:
            return f"did not {expected} within {self.timeout:g} s"
        if self.try_wait(at_barrier := self.semaphore(peer, self.rank)):
            return ""
        self.post(at_barrier)  # only a look: if this rank is at the barrier too, `wait` takes it next
        call = text_of(self.memory[self.layout.label(self.turn, peer)])
        return f"called {call}, while rank {self.rank} waits to exchange a message with it"
