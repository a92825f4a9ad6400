"""The ASGI application: routing, request decoding, and the metrics, health and dashboard endpoints."""

import asyncio
import reprlib
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from urllib.parse import unquote_to_bytes

import msgspec
import prometheus_client
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tickwheel._errors import ArgumentValueError
from tickwheel._logging import logger
from tickwheel.durable import StoreError
from tickwheel.durable._internal import MAX_REQUEST_BYTES, Backend, encode_json, schemas
from tickwheel.service._auth import TokenAuthenticator
from tickwheel.service._leases import LeaseManager
from tickwheel.service._long_polls import LongPollRunner
from tickwheel.service._metrics import SnapshotCollector
from tickwheel.service._openapi import build_openapi_document
from tickwheel.service._problems import HttpError, build_problem_response, build_unavailable_error
from tickwheel.service._routes import OPERATIONS, Api
from tickwheel.service._webhooks import WebhookSender

MONITORING_TIMEOUT_SECONDS = 2.0  # how long /healthz and /metrics wait for the store
JSON_MEDIA_TYPE = "application/json"

# URL path: (file name in static/, media type)
STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
    "/chart.js": ("chart.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
STATIC_FILE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _AnyTextConvertor(PathConvertor):
    regex = r"[\s\S]*"  # a key may contain slashes and line breaks


register_url_convertor("text", _AnyTextConvertor())


class Endpoint:
    """Adapts a request handler to ASGI, and converts its exceptions to problem responses.

    Starlette's exception middleware does the same, but would cost a fifth of the time of a request.
    """

    def __init__(self, handler: Callable[[Request], Awaitable[Response]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._handler(Request(scope, receive))
        except (HttpError, StoreError, ValueError, TypeError, RecursionError) as error:
            response = build_problem_response(error)
        except ClientDisconnect:
            return
        await response(scope, receive, send)


class OperationDispatcher:
    """Serves one API path: authorizes a request, decodes it, and calls the operation for its HTTP method."""

    def __init__(self, api: Api, authenticator: TokenAuthenticator, path: str) -> None:
        self._api = api
        self._authenticator = authenticator
        self._operations_by_method = {
            operation.method: (operation, msgspec.json.Decoder(operation.request_type).decode)
            for operation in OPERATIONS
            if operation.path == path
        }

    async def handle_request(self, request: Request) -> Response:
        scope = request.scope
        headers = dict(scope["headers"])
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        self._authenticator.authorize_request(headers, method)
        if method not in self._operations_by_method:
            allowed_methods = ", ".join(self._operations_by_method)
            detail = f"method {scope['method']} is not allowed on this path; use {allowed_methods}"
            raise HttpError(405, detail, headers={"Allow": allowed_methods})
        operation, decode_body = self._operations_by_method[method]

        # The server decodes invalid UTF-8 in the path to U+FFFD, which would alias distinct keys.
        if "\ufffd" in scope["path"] and "\ufffd".encode() not in unquote_to_bytes(scope["raw_path"]):
            raw_path = reprlib.repr(scope["raw_path"].decode("latin-1"))
            raise ArgumentValueError("key", f"key must be percent-encoded UTF-8, but the path is {raw_path}")

        if method == "GET":
            params = msgspec.convert(dict(request.query_params), operation.request_type, strict=False)
        elif scope["query_string"]:
            detail = f"{method} takes no query parameters; send the options in the JSON body"
            raise HttpError(400, detail, next(iter(request.query_params), None))
        else:
            body = await _read_body(request.receive, int(headers.get(b"content-length", 0)))
            params = decode_body(body.removeprefix(BOM_UTF8) or b"{}")
        result = await operation.handler(self._api, request, params, **scope["path_params"])
        return Response(encode_json(result), media_type=JSON_MEDIA_TYPE)


async def _read_body(receive: Receive, content_length: int) -> bytes:
    """Raise `HttpError` 413 as soon as `content_length` or the received size exceeds MAX_REQUEST_BYTES."""
    chunks = []
    received_bytes = 0
    while max(received_bytes, content_length) <= MAX_REQUEST_BYTES:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message["body"])
        received_bytes += len(message["body"])
        if not message["more_body"] and received_bytes <= MAX_REQUEST_BYTES:
            return b"".join(chunks)
    raise HttpError(413, f"body exceeds {MAX_REQUEST_BYTES >> 20} MiB; send fewer timers in each request", "body")


def _load_static_responses() -> dict[str, Response]:
    static_directory = files(__package__) / "static"
    return {
        path: Response((static_directory / file_name).read_bytes(), 200, STATIC_FILE_HEADERS, media_type)
        for path, (file_name, media_type) in STATIC_FILES.items()
    }


def create_app(
    backend: Backend, long_polls: LongPollRunner, authenticator: TokenAuthenticator, senders: Sequence[WebhookSender]
) -> Router:
    leases = LeaseManager(backend, long_polls)
    api = Api(backend, long_polls, leases)
    openapi_json = encode_json(build_openapi_document())
    static_responses = _load_static_responses()

    @asynccontextmanager
    async def run_lifespan(app: object) -> AsyncIterator[None]:
        yield
        await leases.close()

    async def get_openapi_document(request: Request) -> Response:
        authenticator.authorize_request(dict(request.scope["headers"]), "GET")
        return Response(openapi_json, media_type=JSON_MEDIA_TYPE)

    async def get_metrics(request: Request) -> Response:
        authenticator.authorize_request(dict(request.scope["headers"]), "GET")
        stats_by_topic = None
        with suppress(StoreError, TimeoutError):
            stats_by_topic = await asyncio.wait_for(backend.stats(), MONITORING_TIMEOUT_SECONDS)
        exposition = prometheus_client.generate_latest(SnapshotCollector(stats_by_topic, senders))
        return Response(exposition, media_type="text/plain; version=0.0.4")

    async def check_health(request: Request) -> Response:
        senders_are_healthy = all(sender.worker.healthy for sender in senders)
        try:
            await asyncio.wait_for(backend.ping(), MONITORING_TIMEOUT_SECONDS)
        except Exception as error:
            if not isinstance(error, StoreError | TimeoutError):
                logger.exception("the health check failed")
            # This endpoint needs no token, so the response omits the store's error message.
            raise build_unavailable_error("the store is unavailable") from None
        if not senders_are_healthy:
            raise build_unavailable_error("webhooks are not being delivered")
        return Response(encode_json(schemas.HealthResponse(True)), media_type=JSON_MEDIA_TYPE)

    async def get_static_file(request: Request) -> Response:
        path = request.scope["path"]
        if path not in static_responses:
            raise HttpError(404, f"path {reprlib.repr(path)} does not exist; see /openapi.json")
        return static_responses[path]

    handlers_by_path = {
        path.replace("{key}", "{key:text}"): OperationDispatcher(api, authenticator, path).handle_request
        for path in dict.fromkeys(operation.path for operation in OPERATIONS)
    }
    handlers_by_path |= {"/openapi.json": get_openapi_document, "/metrics": get_metrics, "/healthz": check_health}
    routes = [Route(path, Endpoint(handler)) for path, handler in handlers_by_path.items()]
    return Router(routes, redirect_slashes=False, default=Endpoint(get_static_file), lifespan=run_lifespan)
