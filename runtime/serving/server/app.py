"""The routes."""

import asyncio
import json
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from codegen.plan.errors import first_line
from codegen.runtime.serving.server.access import Access
from codegen.runtime.serving.server.answers import Answer
from codegen.runtime.serving.server.engine import Engine
from codegen.runtime.serving.server.errors import ApiError
from codegen.runtime.serving.server.prompts import Prompts
from codegen.runtime.serving.server.protocol import Body, ChatBody, TextBody
from codegen.runtime.serving.server.settings import Settings

_BODY_SECONDS = 60.0
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def make_app(engine: Engine, prompts: Prompts, settings: Settings) -> FastAPI:
    access, watchers = Access(settings), set[asyncio.Task[None]]()
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "parallel-codegen"}
    card["max_model_len"] = engine.context

    async def admit(request: Request) -> None:
        access.check(request.headers)

    def require_model(name: str) -> None:
        if name != settings.name:
            message = f"this server has only the model {settings.name!r}, and not {name[:200]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def complete(request: Request, form: type[Body]) -> Response:
        body = form.read(await _read(request, engine.limits.body_bytes))
        require_model(body.model)
        count, most = body.n * len(getattr(body, "prompt", [body])), engine.limits.batch + engine.limits.queue
        if count > most:
            raise ApiError(400, f"a request may ask for {most} choices, and this one asks for {count}", "prompt")
        engine.require_room(count)
        answer = Answer(engine, prompts, body, await run_in_threadpool(prompts.tokens, body))
        watchers.add(watcher := asyncio.create_task(_close_on_disconnect(request, answer)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(answer.events(), headers=headers, media_type="text/event-stream")
        return _json(await answer.whole())

    routes = APIRouter(prefix="/v1", dependencies=[Depends(admit)])

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatBody)

    @routes.post("/completions")
    async def text(request: Request) -> Response:
        return await complete(request, TextBody)

    @routes.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        require_model(name)
        return _json(card)

    handlers: Any = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)
    app.include_router(routes)
    app.add_api_route("/health", _health)
    return app


async def _health() -> Response:
    return _json({"status": "ok"})


async def _read(request: Request, limit: int) -> bytearray:
    """A chunked body states no length, so it is counted as it comes."""
    too_large = f"the body is limited to {limit} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    # A web page can send other types without asking the server first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise ApiError(413, too_large)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS:g} s") from None
    return body


async def _close_on_disconnect(request: Request, answer: Answer) -> None:
    """The end of the response counts as one too."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.close()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return _json(ApiError(error.status_code, message).body, error.status_code, error.headers)
    if not isinstance(error, ApiError):
        error = ApiError(500, first_line(error))
    return _json(error.body, error.status, _HEADERS.get(error.status))


def _json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")
