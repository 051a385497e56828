"""Shortens a small gloo exchange on Linux, where threads that wake each other cost more than the bytes do."""

import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch.distributed as dist

from codegen.runtime.transport import host

_THREADS = (b"gloo_tcp_loop", b"pt_gloo_runloop")
_POLL_SECONDS = 0.002
POLLED_BYTES = 64 << 10  # a longer exchange hides the wake-up, and may be overlapping with compute


def stop_preemption() -> None:
    """A gloo thread that is woken would otherwise take the core from the thread that holds the lock it needs."""
    if sys.platform == "linux":
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # the thread has ended, or a sandbox forbids it
                thread = int(task.name)
                is_gloos = (task / "comm").read_bytes().strip() in _THREADS
                if is_gloos and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


@cache
def may_poll() -> bool:
    if sys.platform != "linux":
        return False
    return host.every_rank_has_a_core([os.sched_getaffinity(0)], host.cpu_quota(), host.ranks_on_host())


def poll(work: dist.Work) -> None:
    """Wait without sleeping at first, and leave the core to gloo's threads whenever they want it."""
    deadline = time.perf_counter() + _POLL_SECONDS
    while not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
    work.wait()
