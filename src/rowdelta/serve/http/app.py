"""The routes of the Open Inference Protocol and ``/metrics``, and the status of each error."""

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
from rowdelta.serve.core.errors import RequestError, TooLargeError, UnavailableError
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.core.settings import ServerSettings
from rowdelta.serve.core.worker import RuntimeDirectory, ServerWorker
from rowdelta.serve.http import protocol
from rowdelta.serve.http.body import BodyReader, HttpError, size_in
from rowdelta.serve.http.protocol import HEADER_LENGTH, MODEL_VERSION, RequestHeader

_RECEIVING_SECONDS = 30  # so that stalled uploads cannot use up --max-pending
_MAX_MESSAGE = 2000  # it may quote the request


def create_app(settings: ServerSettings, runtime_dir: RuntimeDirectory) -> Starlette:
    worker = ServerWorker(settings, runtime_dir)
    endpoints = _Endpoints(worker)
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
    handlers: Any = dict.fromkeys((RequestError, RowDeltaError, HTTPException, Exception), _error)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=worker.lifespan)


class _HttpMetrics:
    """The server's metrics. With several workers, prometheus-client adds them up through files."""

    def __init__(self, worker: ServerWorker) -> None:
        self._worker = worker
        self.registry = CollectorRegistry()
        self.registry.register(self)  # type: ignore[arg-type]
        own = self.registry if worker.settings.workers == 1 else None
        if own is None:
            MultiProcessCollector(self.registry, str(worker.runtime_dir.path))
        self.replies = Counter(
            "rowdelta_http_requests", "Replies to infer, by status", ["code"], registry=own
        )
        meaning = "Time from the headers of an infer request to its reply"
        self.latency = Histogram(
            "rowdelta_http_request_seconds", meaning, buckets=BUCKETS, registry=own
        )

    def collect(self) -> Iterable[Metric]:
        model = self._worker.model
        if model is None:
            return [collector.readiness(False)]
        return collector.Collector(model.replica).collect()


class _Endpoints:
    """The route handlers. What may wait for the replica runs on threads, so probes get answers."""

    def __init__(self, worker: ServerWorker) -> None:
        self._name = worker.settings.name
        self._limits = worker.settings.limits
        self._worker = worker
        self._metrics = _HttpMetrics(worker)
        self._threads = ThreadPoolExecutor(worker.settings.threads, "rowdelta-request")
        self._pending = 0

    async def server_metadata(self, _: Request) -> Response:
        about = {"name": "rowdelta", "version": rowdelta.__version__}
        return _json(about | {"extensions": ["binary_tensor_data"]})

    async def live(self, _: Request) -> Response:
        model = self._worker.model
        if model is not None and model.is_broken:
            raise RequestError("the device has failed; restart the server")
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        """Answer a readiness probe. In this protocol, a 4xx status means "not ready"."""
        model = await self._model(request, unless_ready=RequestError)
        if model.signature_error is not None:  # another program may have come since
            with contextlib.suppress(RowDeltaError):
                await asyncio.to_thread(model.current_signature)
        if model.signature_error is not None:
            raise RequestError(f"not ready: {model.signature_error}")
        if model.is_broken or model.replica.position is None:
            raise RequestError(f"not ready: {model.replica.status.last_error or 'it has no state'}")
        return _json({"name": self._name, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        model = await self._model(request, unless_ready=UnavailableError)
        signature = await asyncio.to_thread(model.current_signature)
        about = {"name": self._name, "versions": [MODEL_VERSION], "platform": "rowdelta"}
        return _json(about | signature.metadata)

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
        except (RequestError, RowDeltaError) as error:
            status = _status_of(error)
            raise
        except asyncio.CancelledError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            raise UnavailableError("the server is stopping, and --grace is over") from error
        finally:
            self._pending -= 1
            self._metrics.replies.labels(int(status)).inc()
            self._metrics.latency.observe(time.perf_counter() - started)

    async def _infer(self, request: Request) -> Response:
        if self._pending > self._limits.max_pending:
            limit = self._limits.max_pending
            raise UnavailableError(f"this worker has {limit} requests already (--max-pending)")
        model = await self._model(request, unless_ready=UnavailableError)
        try:
            async with asyncio.timeout(_RECEIVING_SECONDS):
                header, binary = await self._receive(request, model)
        except (TimeoutError, ClientDisconnect) as error:
            message = f"the body was not complete within {_RECEIVING_SECONDS} s"
            raise HttpError(message, HTTPStatus.REQUEST_TIMEOUT) from error
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._answer, model, header, binary)

    async def _receive(
        self, request: Request, model: InferenceModel
    ) -> tuple[RequestHeader, bytes]:
        max_body, length = self._limits.max_body, size_in(request, HEADER_LENGTH)
        body = BodyReader(request, max_body)
        if length is not None and length > max_body:
            raise TooLargeError(HEADER_LENGTH, length, max_body, "--max-body")
        text = await body.read(length)
        if length is not None and len(text) < length:
            message = f"{HEADER_LENGTH} is {length:,}, but the body has {len(text):,} bytes"
            raise RequestError(message)
        header = protocol.read_header(text, max_body)
        model.signature.check_sizes(header.inputs, self._limits)
        return header, await body.read()

    def _answer(self, model: InferenceModel, header: RequestHeader, binary: bytes) -> Response:
        tensors = protocol.read_tensors(header, binary)
        outputs, position = model.infer(tensors, [output.name for output in header.outputs or ()])
        reply = protocol.write_reply(self._name, header, outputs, position)
        if reply.header_length is None:
            return Response(reply.body, media_type="application/json")
        headers = {HEADER_LENGTH: str(reply.header_length)}
        return Response(reply.body, headers=headers, media_type="application/octet-stream")

    async def _model(self, request: Request, unless_ready: type[RequestError]) -> InferenceModel:
        name = request.path_params.get("name", self._name)
        version = request.path_params.get("version", MODEL_VERSION)
        if (name, version) != (self._name, MODEL_VERSION):
            raise HttpError(
                f"there is no model {name!r} of version {version!r}; this server has "
                f"{self._name!r}, of version {MODEL_VERSION!r}",
                HTTPStatus.NOT_FOUND,
            )
        model = await self._worker.ready_model()
        if model is None:
            raise unless_ready(f"not ready: {self._worker.unready_reason}")
        return model


def _status_of(error: Exception) -> int:
    if isinstance(error, HttpError | HTTPException):
        return error.status_code
    if isinstance(error, TooLargeError):
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    if isinstance(error, UnavailableError | RowDeltaError):
        return HTTPStatus.SERVICE_UNAVAILABLE
    if isinstance(error, RequestError):
        return HTTPStatus.BAD_REQUEST
    return HTTPStatus.INTERNAL_SERVER_ERROR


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
