"""The routes of the Open Inference Protocol, and ``/metrics``."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, exposition
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import rowdelta
from rowdelta.errors import RowDeltaError
from rowdelta.metrics import BUCKETS
from rowdelta.serve.core import collector
from rowdelta.serve.core.limits import Refusal, too_large
from rowdelta.serve.core.model import Model
from rowdelta.serve.core.settings import Settings
from rowdelta.serve.core.worker import Noticeboard, Worker
from rowdelta.serve.http import protocol
from rowdelta.serve.http.body import Body, size_in
from rowdelta.serve.http.protocol import HEADER_LENGTH, MODEL_VERSION, Header

_RECEIVING_SECONDS = 30  # so that stalled uploads cannot fill all places
_MAX_MESSAGE = 2000  # it may quote the request
_UNAVAILABLE = HTTPStatus.SERVICE_UNAVAILABLE


def create_app(settings: Settings, board: Noticeboard) -> Starlette:
    worker = Worker(settings, board)
    endpoints = _Endpoints(settings, worker, _HttpMetrics(settings, board, worker))
    routes = [
        Route("/v2", endpoints.server_metadata),
        Route("/v2/health/live", endpoints.live),
        Route("/v2/health/ready", endpoints.ready),
        Route("/metrics", endpoints.metrics),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.append(Route(f"{model}/infer", endpoints.infer, methods=["POST"]))
        routes.append(Route(f"{model}/ready", endpoints.ready))
        routes.append(Route(model, endpoints.model_metadata))
    handlers: Any = dict.fromkeys((Refusal, RowDeltaError, HTTPException, Exception), _error)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=worker.lifespan)


class _HttpMetrics:
    """Those of several workers go through prometheus-client's files."""

    def __init__(self, settings: Settings, board: Noticeboard, worker: Worker) -> None:
        self._worker = worker
        self.registry = CollectorRegistry()
        self.registry.register(self)  # type: ignore[arg-type]
        own = self.registry if settings.workers == 1 else None
        if own is None:
            MultiProcessCollector(self.registry, str(board.folder))
        self._replies = Counter(
            "rowdelta_http_requests", "Replies to infer, by status", ["code"], registry=own
        )
        meaning = "Time from the headers of an infer request to its reply"
        self._latency = Histogram(
            "rowdelta_http_request_seconds", meaning, buckets=BUCKETS, registry=own
        )

    def note(self, status: int, seconds: float) -> None:
        self._replies.labels(int(status)).inc()
        self._latency.observe(seconds)

    def collect(self) -> Iterable[Metric]:
        model = self._worker.model
        if model is None:
            return [collector.readiness(False)]
        return collector.Collector(model.replica).collect()


class _Endpoints:
    """Whatever may wait for the replica's lock runs on a thread, so that probes are answered."""

    def __init__(self, settings: Settings, worker: Worker, metrics: _HttpMetrics) -> None:
        self._name = settings.name
        self._limits = settings.limits
        self._worker = worker
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(settings.threads, "rowdelta-request")
        self._pending = 0

    async def server_metadata(self, _: Request) -> Response:
        extensions = ["binary_tensor_data"]
        return _json(
            {"name": "rowdelta", "version": rowdelta.__version__, "extensions": extensions}
        )

    async def live(self, _: Request) -> Response:
        model = self._worker.model
        if model is not None and model.is_broken:
            raise Refusal("the device has failed; restart the server")
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        """The protocol has a 4xx stand for "no"."""
        model = await self._model(request, HTTPStatus.BAD_REQUEST)
        if model.misfit is not None:  # another program may have come since
            with contextlib.suppress(RowDeltaError):
                await asyncio.to_thread(model.metadata)
        if model.misfit is not None:
            raise Refusal(f"not ready: {model.misfit}")
        if model.is_broken or model.replica.position is None:
            raise Refusal(f"not ready: {model.replica.status.last_error or 'it has no state'}")
        return _json({"name": self._name, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        model = await self._model(request, _UNAVAILABLE)
        return _json(await asyncio.to_thread(model.metadata))

    async def metrics(self, request: Request) -> Response:
        await self._worker.ready_model()
        encode, content_type = exposition.choose_encoder(request.headers.get("Accept", ""))
        text = await asyncio.to_thread(encode, self._metrics.registry)
        return Response(text, headers={"Content-Type": content_type})

    async def infer(self, request: Request) -> Response:
        started, status = time.perf_counter(), int(HTTPStatus.INTERNAL_SERVER_ERROR)
        self._pending += 1
        try:
            response = await self._infer(request)
            status = response.status_code
            return response
        except (Refusal, RowDeltaError) as error:
            status = _status_of(error)
            raise
        except asyncio.CancelledError as error:
            status = _UNAVAILABLE
            raise Refusal("the server is stopping, and --grace is over", _UNAVAILABLE) from error
        finally:
            self._pending -= 1
            self._metrics.note(status, time.perf_counter() - started)

    async def _infer(self, request: Request) -> Response:
        if self._pending > self._limits.max_pending:
            limit = self._limits.max_pending
            raise Refusal(f"this worker has {limit} requests already (--max-pending)", _UNAVAILABLE)
        model = await self._model(request, _UNAVAILABLE)
        try:
            async with asyncio.timeout(_RECEIVING_SECONDS):
                header, binary = await self._receive(request, model)
        except (TimeoutError, ClientDisconnect) as error:
            message = f"the body was not complete within {_RECEIVING_SECONDS} s"
            raise Refusal(message, HTTPStatus.REQUEST_TIMEOUT) from error
        loop = asyncio.get_running_loop()
        reply = await loop.run_in_executor(self._threads, model.infer, header, binary)
        if reply.header_length is None:
            return Response(reply.body, media_type="application/json")
        headers = {HEADER_LENGTH: str(reply.header_length)}
        return Response(reply.body, headers=headers, media_type="application/octet-stream")

    async def _receive(self, request: Request, model: Model) -> tuple[Header, bytes]:
        max_body, length = self._limits.max_body, size_in(request, HEADER_LENGTH)
        body = Body(request, max_body)
        if length is not None and length > max_body:
            raise too_large(HEADER_LENGTH, length, max_body, "--max-body")
        text = await body.read(length)
        if length is not None and len(text) < length:
            raise Refusal(f"{HEADER_LENGTH} is {length:,}, but the body has {len(text):,} bytes")
        header = protocol.read_header(text, max_body)
        model.interface.check_sizes(header.inputs, self._limits)
        return header, await body.read()

    async def _model(self, request: Request, unless_ready: HTTPStatus) -> Model:
        name = request.path_params.get("name", self._name)
        version = request.path_params.get("version", MODEL_VERSION)
        if (name, version) != (self._name, MODEL_VERSION):
            raise Refusal(
                f"there is no model {name!r} of version {version!r}; this server has "
                f"{self._name!r}, of version {MODEL_VERSION!r}",
                HTTPStatus.NOT_FOUND,
            )
        model = await self._worker.ready_model()
        if model is None:
            raise Refusal(f"not ready: {self._worker.absence}", unless_ready)
        return model


def _status_of(error: Exception) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, HTTPException):
        return error.status_code
    return _UNAVAILABLE if isinstance(error, RowDeltaError) else HTTPStatus.INTERNAL_SERVER_ERROR


async def _error(request: Request, error: Exception) -> Response:
    status, message = _status_of(error), str(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
    elif status == HTTPStatus.INTERNAL_SERVER_ERROR:  # the server logs the rest
        message = f"internal error: {type(error).__name__}"
    encodable = message[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
    response = _json({"error": encodable}, status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _json(value: object, status: int = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(value), int(status), media_type="application/json")
