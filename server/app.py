"""The ASGI application: the protocol's paths, the page, and what an operator watches."""

import asyncio
import json
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from transept.core.errors import UserError
from transept.core.runtime.log import log
from transept.server.guard import MAX_BODY_BYTES, MAX_FILE_BYTES, Guard, read_fields, read_keys
from transept.server.protocol import Fields, Protocol
from transept.server.routes import Routes

Handler = Callable[[Request], Awaitable[Response]]
CLIENT_LEFT = 499
BODY_SECONDS = 60  # in which a client must have sent its request
_PAGE = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
UNWATCHED_SECONDS = 0.05  # most requests are answered by then, and watching for their clients would slow them
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def build_app(
    models: str | Path | Sequence[str | Path],
    *,
    api_keys: str | Path | None = None,
    public: bool = False,
    rate_limit: int | None = None,
    suggestions: bool = False,
    memory: str | Path | Sequence[str | Path] = (),
    **options: Any,
) -> Starlette:
    """`public` lets it answer to any host's name without keys. `options` are `glossary`, `beam`, `encoding`, and those
    of `Translator.load`."""
    if suggestions and not memory:
        raise UserError("-suggestions adds to the memory. Give -memory too; an empty file will do.")
    if (rate_limit or 0) < 0:
        raise UserError(f"-rateLimit takes 0 or more, not {rate_limit}.")
    guard = Guard(read_keys(api_keys) if api_keys else (), public, rate_limit)
    models, memory = ([own] if isinstance(own, str | Path) else own for own in (models, memory))
    routes = Routes(models, memory, **options)
    return _Service(Protocol(routes, guard.needs_key, suggestions), guard).app()


class _Service:
    def __init__(self, protocol: Protocol, guard: Guard) -> None:
        self._protocol, self._guard = protocol, guard
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._answers = prometheus.Counter("transept_requests", "Answers", ["path", "status"], registry=registry)
        self._seconds = prometheus.Histogram("transept_request_seconds", "Time to answer", ["path"], registry=registry)
        waiting = prometheus.Gauge("transept_waiting_requests", "Accepted, and not yet answered", registry=registry)
        waiting.set_function(lambda: guard.waiting)

    def app(self) -> Starlette:
        protocol = self._protocol
        calls: dict[str, Any] = {
            name: getattr(protocol, name) for name in ("translate", "detect", "translate_file", "suggest")
        }
        fixed = {"/languages": protocol.routes.languages, "/frontend/settings": protocol.settings()}
        pages = {path: _constant(_json(content)) for path, content in (fixed | {"/health": {"status": "ok"}}).items()}
        for path, (name, kind) in _PAGE.items():
            pages[path] = _constant(Response(Path(__file__).with_name(name).read_bytes(), 200, _HEADERS, kind))
        pages |= {"/metrics": self._metrics, "/download_file/{token}": self._download}
        routes = [self._route(f"/{name}", self._call(call), "POST") for name, call in calls.items()]
        routes += [self._route(path, page, "GET", *["POST"] * (path == "/languages")) for path, page in pages.items()]

        @asynccontextmanager
        async def lifespan(_: Starlette) -> AsyncIterator[None]:
            yield
            protocol.routes.close()

        return Starlette(routes=routes, exception_handlers={HTTPException: lambda _, e: _error(e)}, lifespan=lifespan)

    def _route(self, path: str, handler: Handler, *methods: str) -> Route:
        seconds = self._seconds.labels(path)

        async def answer(request: Request) -> Response:
            start = time.perf_counter()
            try:
                self._guard.check_site(request)
                response = await handler(request)
            except Exception as error:
                response = _error(error)
            self._answers.labels(path, response.status_code).inc()
            seconds.observe(time.perf_counter() - start)
            return response

        return Route(path, answer, methods=list(methods))

    def _call(self, call: Callable[[Fields], Awaitable[Any]]) -> Handler:
        is_file = call == self._protocol.translate_file
        limit = MAX_FILE_BYTES if is_file else MAX_BODY_BYTES

        async def handle(request: Request) -> Response:
            with self._guard.admitted(request, limit):
                async with asyncio.timeout(BODY_SECONDS):
                    fields = await read_fields(request, limit)
                self._guard.check_client(request, fields)
                answer = await _unless_client_leaves(request, call(fields))
            if is_file:
                answer["translatedFileUrl"] = f"{request.base_url}download_file/{answer['translatedFileUrl']}"
            return _json(answer)

        return handle

    async def _download(self, request: Request) -> Response:
        if not (found := self._protocol.downloads.get(request.path_params["token"])):
            raise HTTPException(404, "There is no such file, or it has expired")
        saved = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(found[0], safe='')}"}
        return Response(found[1], 200, _HEADERS | saved, "application/octet-stream")

    async def _metrics(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)


async def _unless_client_leaves(request: Request, work: Awaitable[Any]) -> Any:
    """Once the body is read, all that a client can still send is that it has gone."""

    async def leaving() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        limit.reschedule(0)

    def start_watching() -> None:
        afterwards.callback(asyncio.create_task(leaving()).cancel)

    try:
        async with asyncio.timeout(None) as limit:
            with ExitStack() as afterwards:
                afterwards.callback(asyncio.get_running_loop().call_later(UNWATCHED_SECONDS, start_watching).cancel)
                return await work
    except TimeoutError:
        raise ClientDisconnect from None


def _constant(response: Response) -> Handler:
    async def handle(_: Request) -> Response:
        return response

    return handle


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    body = json.dumps(content, ensure_ascii=False).encode(errors="replace")
    return Response(body, status, _HEADERS | (headers or {}), "application/json")


def _error(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect | TimeoutError):
        return _json(
            {"error": "The request was not completed"}, 408 if isinstance(error, TimeoutError) else CLIENT_LEFT
        )
    if isinstance(error, UserError):
        return _json({"error": str(error)}, 400)
    # An error's own message may quote a user's text, so the log gets only where it arose.
    log.error(f"A request failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return _json({"error": "Cannot translate text"}, 500)
