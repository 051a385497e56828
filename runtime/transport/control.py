"""Rounds in which each rank sends all others one short message.

They have a gloo group to themselves. So they cannot be mistaken for a collective of the model or of the user's script,
they make no host wait for a device, and a rank can stop waiting for one.
"""

import ctypes
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from codegen.plan.errors import TransportError, first_line
from codegen.runtime.transport import gloo_latency
from codegen.runtime.transport.channel import label, text_of

_WIDTH = 384
_SPIN_SECONDS = 0.002
_NEVER = timedelta(days=3650)  # a round that ran out of time would break the group


class Control:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rounds = 0
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, _NEVER)
        gloo_latency.stop_preemption()
        self._sent, self._received = bytearray(size * _WIDTH), bytearray(size * _WIDTH)
        self._tensors = [torch.frombuffer(memory, dtype=torch.uint8) for memory in (self._received, self._sent)]
        self._work: dist.Work | None = None
        self._is_kept = False

    @property
    def is_pending(self) -> bool:
        return self._work is not None

    def post(self, *fields: str) -> None:
        """Start the next round. Each field is shortened to its share of the message."""
        width = _WIDTH // len(fields)
        self._sent[:] = b"".join(label(field, width) for field in fields).ljust(_WIDTH) * self._group.size()
        self._fields, self.rounds = len(fields), self.rounds + 1
        self._work = self._group.alltoall_base(*self._tensors, [], [])

    def collect(self, seconds: float) -> list[list[str]] | None:
        """Each rank's fields, or None if some rank has not posted yet."""
        work, spin_until = self._work, time.perf_counter() + _SPIN_SECONDS * gloo_latency.may_poll()
        assert work is not None
        while not work.is_completed() and time.perf_counter() < spin_until:
            os.sched_yield()
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            if not work.is_completed():
                return None
            try:
                work.wait()
            except RuntimeError as error:
                raise TransportError(f"another rank has died or ended: {first_line(error)}") from None
        self._work, width, received = None, _WIDTH // self._fields, bytes(self._received)
        return [
            [text_of(received[start + at * width : start + (at + 1) * width]) for at in range(self._fields)]
            for start in range(0, len(self._received), _WIDTH)
        ]

    def keep_forever(self) -> None:
        """For a round that may never end. Destroying the group would wait for it, so the process could not exit."""
        if not self._is_kept:
            self._is_kept = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
