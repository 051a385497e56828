"""Collectives inside CUDA graphs: capturing them, and letting go of the graphs before their process group ends."""

import atexit
import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

TRANSPORTS = ("nccl",)  # those that only launch kernels
_is_own_capture = False
_others_hold_collectives = False


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def to_host(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """A copy that the host does not wait for, and the event after which it holds the values."""
    return tensor.to("cpu", non_blocking=True), torch.accelerator.current_stream(tensor.device).record_event()


def is_capturing(device_type: str) -> bool:
    return device_type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def note_collective() -> None:
    """One is being captured."""
    global _others_hold_collectives
    if not (_is_own_capture or _others_hold_collectives):
        _others_hold_collectives = True
        atexit.register(release_compiled_graphs)


def release_compiled_graphs() -> None:
    """NCCL does not end a communicator while a graph holds it, and torch.compile keeps its graphs for good."""
    global _others_hold_collectives
    if _others_hold_collectives:
        _others_hold_collectives = False
        torch.compiler.reset()
        gc.collect()


@contextlib.contextmanager
def captured(work: Callable[[], Any], device: torch.device) -> Iterator[Callable[[], Any]]:
    """Yields what repeats `work`'s kernels. It returns `work`'s result, which each repeat overwrites."""
    global _is_own_capture
    graph, (stream, first) = torch.cuda.CUDAGraph(), _place_for_captures(device)
    try:
        _is_own_capture = True
        with _capturing(graph, stream, first.pool()):
            result = work()
        _is_own_capture = False

        def replay() -> Any:
            graph.replay()
            return result

        yield replay
    finally:
        _is_own_capture = False
        graph.reset()


@contextlib.contextmanager
def host_waits() -> Iterator[list[str]]:
    """Lists, at the end, the places at which the host has waited for the device. Such work cannot be captured."""
    places: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    places += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@functools.cache
def _place_for_captures(device: torch.device) -> tuple[Any, Any]:
    """A stream, and a graph that keeps a memory pool alive, so that each capture reuses the last one's memory."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with torch.inference_mode(False), _capturing(graph, stream, None):  # later graphs share its random state
        torch.zeros(1, device=device)
    return stream, graph


@contextlib.contextmanager
def _capturing(graph: Any, stream: Any, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` would also empty the allocator's cache, which costs more than a capture."""
    main = torch.cuda.current_stream(stream.device)
    stream.wait_stream(main)
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's watchdog keeps asking CUDA
        try:
            yield
        finally:
            graph.capture_end()
    main.wait_stream(stream)
