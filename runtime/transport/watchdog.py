"""A thread that speaks for a rank while the rank waits inside a collective."""

import atexit
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

TICK_SECONDS = 0.5
_watched: list["weakref.WeakMethod[Callable[[], None]]"] = []
_stop = threading.Event()
_thread = threading.Thread(target=lambda: _run(), name="codegen-watchdog", daemon=True)


def on_each_tick(method: Callable[[], None]) -> None:
    """For as long as the method's object lives."""
    _watched.append(weakref.WeakMethod(method))
    if _thread.ident is None:
        _thread.start()
        atexit.register(_end)


def _run() -> None:
    while not _stop.wait(TICK_SECONDS):
        for reference in list(_watched):
            # The store goes when the job ends. A rank that still needs it finds that out for itself.
            with contextlib.suppress(RuntimeError):
                _call(reference)


def _call(reference: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if method := reference():
        method()
    else:
        _watched.remove(reference)


def _end() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process."""
    _stop.set()
    if _thread.is_alive():
        _thread.join(5)


def collectives_so_far() -> dict[str, int]:
    """How many collectives this rank has started on each of its process groups."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(RuntimeError):  # not every backend counts
            counts[f"{name} {group.size()}"] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def waiting_in() -> Any:
    """The frame of the `torch.distributed` function that a thread is in, if any."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle, which would keep every thread's tensors until a garbage collection
    return next((frame for frame in frames.values() if frame.f_globals is vars(dist.distributed_c10d)), None)
