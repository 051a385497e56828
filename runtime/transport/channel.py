"""Slots in a shared segment, and the meeting after which ranks may read each other's.

Each rank has two slots and uses them in turn: it fills one, meets its peers, and reads theirs. A peer
comes to a meeting only when it has finished reading the turn before, so one meeting a turn is enough.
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

from codegen.runtime.transport import host

_SEMAPHORE_BYTES = 128  # more than any sem_t, and a cache line of its own
_TEXT_BYTES = 256
_SLOT_BYTES = 1 << 20
_ALL_SLOTS_BYTES = 32 << 20
_SPINS = 5000  # about a millisecond
_POLL_NANOSECONDS = 100_000_000


class TransportError(RuntimeError):
    """A peer died, stalled or made a different call. The transport stays failed."""


def label(call: str) -> bytes:
    """The fixed-width form in which ranks compare their calls."""
    text = call.encode()
    if len(text) > _TEXT_BYTES:
        text = text[: _TEXT_BYTES - 20] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
    return text.ljust(_TEXT_BYTES, b"\0")


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


class Layout:
    """Offsets in the segment: a semaphore for each pair of ranks, then texts, then slots."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.slot_bytes = min(_SLOT_BYTES, _ALL_SLOTS_BYTES // (2 * size)) // 64 * 64
        self._texts = size * size * _SEMAPHORE_BYTES
        self._slots = self._texts + 3 * size * _TEXT_BYTES
        self.length = self._slots + 2 * size * self.slot_bytes

    def semaphore(self, sender: int, receiver: int) -> int:
        return (receiver * self.size + sender) * _SEMAPHORE_BYTES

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
        self._memory, self._processes = memory, processes
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)

        # PyDLL keeps the GIL, which is cheaper for calls that never block.
        quick, blocking = ctypes.PyDLL(None), ctypes.CDLL(None, use_errno=True)
        self._post, self._try_wait, self._timed_wait = quick.sem_post, quick.sem_trywait, blocking.sem_timedwait

        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(self._bytes.data_ptr() + layout.semaphore(sender, receiver))

        peers = [peer for peer in range(self.size) if peer != rank]
        for peer in peers:
            if blocking.sem_init(semaphore(peer, rank), 1, 0):
                raise OSError(f"sem_init: {os.strerror(ctypes.get_errno())}")
        self._outgoing = [semaphore(rank, peer) for peer in peers]
        self._turns = [
            (layout.label(turn, rank), [(peer, semaphore(peer, rank), layout.label(turn, peer)) for peer in peers])
            for turn in (0, 1)
        ]

    def slot(self, turn: int, rank: int, dtype: torch.dtype) -> Tensor:
        start = self.layout.slot(turn, rank)
        return self._bytes[start : start + self.layout.slot_bytes].view(dtype)

    def meet(self, call: bytes) -> None:
        """Publish this turn's slot, wait for every peer's, and move on to the next turn."""
        memory = self._memory
        own_label, incoming = self._turns[self.turn]
        memory[own_label] = call
        for semaphore in self._outgoing:
            self._post(semaphore)
        for peer, semaphore, peer_label in incoming:
            if self._try_wait(semaphore):
                self._wait(peer, semaphore)
            if memory[peer_label] != call:
                theirs = _text(memory[peer_label])
                raise TransportError(f"rank {self.rank} called {_text(call)}, but rank {peer} called {theirs}")
        self.turn ^= 1

    def fail(self, error: BaseException) -> None:
        """Remember why this rank gave up, and let waiting peers know."""
        self.failure = str(error) if isinstance(error, TransportError) else repr(error)
        self._memory[self.layout.failure(self.rank)] = label(self.failure)

    def _wait(self, peer: int, semaphore: ctypes.c_void_p) -> None:
        try_wait = self._try_wait
        for _ in range(_SPINS if self.spin else 0):
            if not try_wait(semaphore):
                return
        deadline = time.monotonic() + self.timeout
        # Short waits, so that Python handles Ctrl-C and we notice a peer that will never come.
        while self._timed_wait(semaphore, (ctypes.c_long * 2)(*divmod(time.time_ns() + _POLL_NANOSECONDS, 10**9))):
            pid, started = self._processes[peer]
            alive = host.start_time(pid) == started
            if failure := _text(self._memory[self.layout.failure(peer)]):
                problem = f"gave up: {failure}"
            elif not alive:
                problem = "died"
            elif time.monotonic() > deadline:
                problem = f"did not join the collective within {self.timeout:g} s"
            else:
                continue
            if not try_wait(semaphore):  # it may have posted just before it ended
                return
            raise TransportError(f"rank {peer} of the group (pid {pid}) {problem}")
