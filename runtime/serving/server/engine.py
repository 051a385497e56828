"""What the HTTP side sees of the model: it submits requests, and gets their tokens as they come."""

import abc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from codegen.plan.errors import first_line
from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.settings import Limits

TICK_SECONDS = 0.1


@attrs.frozen
class Progress:
    """A request's new tokens."""

    tokens: Sequence[int] = ()
    is_last: bool = False
    error: ApiError | None = None


@attrs.frozen
class Request:
    """`options` are those of `generate()`. `report` is called on the engine's thread."""

    id: str
    prompt: list[int]
    options: dict[str, Any]
    seed: int
    report: Callable[[Progress], object]


class Engine(abc.ABC):
    """Every rank runs one, and only the first rank's gets requests. `submit` and `cancel` are for any thread."""

    def __init__(self, limits: Limits, context: int) -> None:
        self.limits, self.context = limits, context
        self.is_stopping = False  # a signal handler sets this
        self._open: dict[str, Request] = {}
        self._lock = threading.Lock()
        self._closed_because = ""

    def require_room(self, count: int = 1) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)
        if len(self._open) + count > self.limits.batch + self.limits.queue:
            message = f"the queue is full, with {self.limits.queue} requests waiting; try again later"
            raise ApiError(503, message, code="queue_full")

    def submit(self, requests: Sequence[Request]) -> None:
        """All of them or none."""
        with self._lock:
            self.require_room(len(requests))
            for request in requests:
                self._start(request)
                self._open[request.id] = request

    def cancel(self, request_id: str) -> None:
        """It may have ended already."""
        with self._lock:
            if self._open.pop(request_id, None):
                self._forget(request_id)

    def run(self, on_ready: Callable[[], object]) -> None:
        """Takes requests from `on_ready` until a rank is stopping, or raises what ended it. No request stays open."""
        try:
            self._run(on_ready)
        except BaseException as error:
            self._close(500, f"the server has failed: {first_line(error)}")
            raise
        self._close()

    def _close(self, status: int = 503, reason: str = "the server is shutting down") -> None:
        with self._lock:
            self._closed_because = self._closed_because or reason
        for request_id in list(self._open):
            self._report(request_id, Progress(is_last=True, error=ApiError(status, reason)))

    def _report(self, request_id: str, progress: Progress) -> None:
        if request := self._open.get(request_id):
            if progress.is_last:  # first, so that the client's next request finds the slot free
                self.cancel(request_id)
            request.report(progress)

    @abc.abstractmethod
    def _start(self, request: Request) -> None: ...

    @abc.abstractmethod
    def _forget(self, request_id: str) -> None: ...

    @abc.abstractmethod
    def _run(self, on_ready: Callable[[], object]) -> None: ...
