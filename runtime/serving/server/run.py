"""One rank of a server, from a loaded model to the end."""

import contextlib
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import uvicorn

from codegen.plan.errors import CodegenError, PlanError, RankFailed, first_line
from codegen.plan.findings import printable
from codegen.runtime.serving.server.app import make_app
from codegen.runtime.serving.server.engine import Engine
from codegen.runtime.serving.server.prompts import Prompts
from codegen.runtime.serving.server.serial import SerialEngine
from codegen.runtime.serving.server.settings import Limits, Settings
from codegen.runtime.sharding.mesh_group import MeshGroup
from codegen.runtime.transport.host_group import HostGroup
from codegen.runtime.transport.process_group import timeout_of

_UNSTATED_CONTEXT = 8192
_GRACE_SECONDS = 2  # in which the last errors reach their clients


@torch.no_grad()
def serve(model: Any, tokenizer: Any, settings: Settings, bound: socket.socket | None) -> int:
    """All ranks of the job call this, and the first has the socket. Returns the signal that ended it, if any."""
    engine, received = _engine_for(model, settings), list[int]()

    def stop(number: int, _: object) -> None:
        received.append(number)
        engine.is_stopping = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    prompts = Prompts(model, tokenizer, engine.context)
    with contextlib.ExitStack() as stack:
        try:
            engine.run(lambda: bound and stack.enter_context(_listening(engine, prompts, settings, bound)))
        except Exception as error:
            if not received:  # otherwise the other ranks got it too, and may have gone
                raise error if isinstance(error, CodegenError) else RankFailed(first_line(error)) from error
    if bound and not received:
        raise RankFailed("another rank, or the thread that serves HTTP, has stopped")
    return next(iter(received), 0)


def _engine_for(model: Any, settings: Settings) -> Engine:
    group, limits = MeshGroup.of_job(model.device.type), settings.limits
    context = _context(model, limits)

    def batched() -> Engine:
        from codegen.runtime.serving.server.batched import (
            BatchedEngine,  # which imports parts of transformers that move
        )

        return BatchedEngine(model, limits, context)

    attention, engine = model.config._attn_implementation, None
    try:
        engine = group.attempt("batch requests", batched, PlanError)
    except PlanError as refusal:
        if dist.get_rank() == 0:
            print(printable(f"codegen: requests run one at a time; {refusal}"), file=sys.stderr)
    if engine is None:
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        ranks = HostGroup("server", group.ranks, timeout_of(dist.group.WORLD))  # type: ignore[arg-type]
        engine = group.attempt("generate", lambda: SerialEngine(model, limits, context, ranks), PlanError)
    if limits.context and engine.context < limits.context:
        raise PlanError(f"--max-context is {limits.context}, but the KV cache holds only {engine.context} tokens")
    return engine


def _context(model: Any, limits: Limits) -> int:
    config = model.config.get_text_config()
    stated = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    own = next((each for each in stated if each and each > 0), None)
    if own and limits.context and limits.context > own:
        raise PlanError(f"--max-context is {limits.context}, but the model has only {own} positions")
    return limits.context or own or _UNSTATED_CONTEXT


@contextlib.contextmanager
def _listening(engine: Engine, prompts: Prompts, settings: Settings, bound: socket.socket) -> Iterator[None]:
    app, limits = make_app(engine, prompts, settings), engine.limits
    options: Any = {"lifespan": "off", "ws": "none", "proxy_headers": False, "log_level": "warning"}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_GRACE_SECONDS, **options))

    def run() -> None:
        try:
            server.run([bound])
        finally:
            engine.is_stopping = True

    try:
        bound.listen(server.config.backlog)
    except OSError as error:  # another server took the port while this one was loading
        raise settings.address.refusal(error) from None
    thread = threading.Thread(target=run, name="codegen-http", daemon=True)
    thread.start()
    host, port = bound.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    stated = (
        f"context {engine.context} tokens, batch {limits.batch}, queue {limits.queue}, body {limits.body_bytes} bytes"
    )
    print(printable(f"serving {settings.name} at {url} ({stated})"), flush=True)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_GRACE_SECONDS + 1)
