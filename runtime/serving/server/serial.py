"""The engine that runs one request after another through `generate()`, for a model that cannot be batched."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from codegen.plan.errors import TransportError, first_line
from codegen.runtime.serving.server.engine import TICK_SECONDS, Engine, Progress, Request
from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.prompts import FIXED_OPTIONS
from codegen.runtime.serving.server.settings import Limits
from codegen.runtime.transport.host_group import HostGroup


class SerialEngine(Engine):
    """Raises unless the model can generate."""

    def __init__(self, model: Any, limits: Limits, context: int, group: HostGroup) -> None:
        super().__init__(attrs.evolve(limits, batch=1), context)
        self._model, self._group, self._has_work = model, group, threading.Event()
        self._generate([1], FIXED_OPTIONS | {"do_sample": False, "max_length": 3}, 0)

    def _start(self, request: Request) -> None:
        self._has_work.set()

    def _forget(self, request_id: str) -> None:
        """`_Client` sees that it is no longer open."""

    def _run(self, on_ready: Callable[[], object]) -> None:
        """The ranks meet on each tick, so that none times out while idle, and all notice one that has died."""
        on_ready()
        while True:
            request = self._next() if self._group.rank == 0 else None
            pickled = pickle.dumps((request.prompt, request.options, request.seed)) if request else b""
            size, is_stopping = self._group.max(len(pickled), self.is_stopping)
            if is_stopping:
                return
            if size:
                self._answer(request, *self._group.broadcast(pickled, size))

    def _next(self) -> Request | None:
        if not self._open:
            self._has_work.wait(TICK_SECONDS)
        with self._lock:
            self._has_work.clear()
            return next(iter(self._open.values()), None)

    def _answer(self, request: Request | None, prompt: list[int], options: dict[str, Any], seed: int) -> None:
        client, failure = _Client(self, request.id if request else None), None
        try:
            self._generate(prompt, options | {"streamer": client, "stopping_criteria": [client]}, seed)
        except TransportError:
            raise
        except Exception as error:  # it has ended on all ranks, and the next request works
            failure = ApiError(500, f"the request has failed: {first_line(error)}")
        (is_cut_short,) = self._group.max(self.is_stopping)
        if request and (failure or not is_cut_short):
            self._report(request.id, Progress(is_last=True, error=failure))

    def _generate(self, prompt: list[int], options: dict[str, Any], seed: int) -> None:
        torch.manual_seed(seed)
        tokens = torch.tensor([prompt], device=self._model.device)
        self._model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)


class _Client:
    """The streamer and the stopping criterion of one request. Only the first rank has its id."""

    def __init__(self, engine: SerialEngine, request_id: str | None) -> None:
        self._engine, self._id, self._has_prompt = engine, request_id, False

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt and self._id:
            self._engine._report(self._id, Progress(tokens.flatten().tolist()))
        self._has_prompt = True

    def end(self) -> None:
        pass

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        is_cancelled = self._id is not None and self._id not in self._engine._open
        return input_ids.new_full((1,), is_cancelled or self._engine.is_stopping, dtype=torch.bool)
