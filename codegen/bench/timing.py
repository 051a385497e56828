"""Times a link and a matmul on this rank: alone, and each while the other runs."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

import attrs
import torch


class HostClock:
    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def synchronize(self) -> None:
        """Wait for the work that has been started. On the host, it is done when its call returns."""


class CudaClock:
    """Events on a stream of its own, so that the work of two clocks runs at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def seconds(self, work: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._stream.wait_stream(torch.cuda.default_stream(self._device))  # which filled the operands
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            start.record(self._stream)
            work()
            end.record(self._stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def synchronize(self) -> None:
        self._stream.synchronize()


def clock_for(device: torch.device) -> HostClock | CudaClock:
    return CudaClock(device) if device.type == "cuda" else HostClock()


@attrs.frozen
class Side:
    """Each `step` moves `bytes`. `start` is a barrier, outside the measured time."""

    step: Callable[[], object]
    bytes: int
    clock: HostClock | CudaClock
    start: Callable[[], object] = lambda: None


class Pass(NamedTuple):
    """Bytes a second. `compute` is None where no matmul ran meanwhile."""

    rate: float
    compute: float | None = None


def alone(side: Side, steps: int) -> Pass:
    def work() -> None:
        for _ in range(steps):
            side.step()

    side.clock.seconds(side.start)
    return Pass(steps * side.bytes / side.clock.seconds(work))


def contended(link: Side, steps: int, compute: Side, worker: Executor) -> Pass:
    """The link takes its steps on the worker thread, and this thread computes for as long as that lasts."""
    done = 0

    def work() -> None:
        nonlocal done
        while not pending.done():
            compute.step()
            compute.clock.synchronize()  # or a device's queue would outlast the link
            done += 1

    link.clock.seconds(link.start)
    pending = worker.submit(alone, link, steps)
    seconds = compute.clock.seconds(work)
    return Pass(pending.result().rate, done * compute.bytes / seconds if done else None)


def handoff_seconds(worker: Executor) -> float:
    """To wake the worker thread and hear back from it."""
    return statistics.median(HostClock().seconds(lambda: worker.submit(int).result()) for _ in range(51))
