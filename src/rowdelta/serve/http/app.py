"""The routes of the Open Inference Protocol, those of Triton that its clients call, and metrics."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, exposition
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rowdelta.errors import RowDeltaError
from rowdelta.serve import errors
from rowdelta.serve.core.admission import PendingRequest
from rowdelta.serve.core.service import MODEL_VERSION, InferenceService
from rowdelta.serve.errors import RequestError
from rowdelta.serve.http.body import BodyReader, DisconnectedError
from rowdelta.serve.http.infer import InferRoute

_MAX_INDEX_REQUEST_BYTES = 4096


class _IndexRequest(msgspec.Struct):
    """The body of a request for the repository's index."""

    ready: bool = False


def create_app(service: InferenceService) -> ASGIApp:
    endpoints, infer = _Endpoints(service), InferRoute(service)
    routes = [
        Route("/v2", endpoints.server_metadata),
        Route("/v2/health/live", endpoints.live),
        Route("/v2/health/ready", endpoints.ready),
        Route("/v2/repository/index", endpoints.repository_index, methods=["POST"]),
        Route("/metrics", endpoints.metrics),
    ]
    if service.name != "stats":
        routes.append(Route("/v2/models/stats", endpoints.statistics))
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.append(Route(f"{model}/infer", infer, methods=["POST"]))
        routes.append(Route(f"{model}/ready", endpoints.ready))
        routes.append(Route(f"{model}/config", endpoints.model_config))
        routes.append(Route(f"{model}/stats", endpoints.statistics))
        routes.append(Route(model, endpoints.model_metadata))
    kinds = (RequestError, RowDeltaError, HTTPException, DisconnectedError, Exception)
    handlers: Any = dict.fromkeys(kinds, endpoints.error)
    router = Starlette(routes=routes, exception_handlers=handlers)
    model = f"/v2/models/{service.name}"
    infer_paths = {f"{model}/infer", f"{model}/versions/{MODEL_VERSION}/infer"}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Take the usual request past the router, which would take as long as the rest."""
        is_infer = scope["path"] in infer_paths and scope["method"] == "POST"
        await (infer if is_infer else router)(scope, receive, send)

    return app


class _Endpoints:
    """The handlers of all routes but ``infer``."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._registry = CollectorRegistry()
        self._registry.register(service)  # type: ignore[arg-type]

    async def server_metadata(self, _: Request) -> Response:
        return _json(self._service.server_metadata())

    async def live(self, _: Request) -> Response:
        if not self._service.is_live():
            return _refusal(RequestError("the device has failed; restart the server"))
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        """Answer a readiness probe. In this protocol, a 4xx status means "not ready"."""
        self._check_name(request)
        reason = await self._service.unready_reason()
        if reason is not None:
            return _refusal(RequestError(f"not ready: {reason}"))
        return _json({"name": self._service.name, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        self._check_name(request)
        return _json(await self._service.model_metadata())

    async def model_config(self, request: Request) -> Response:
        self._check_name(request)
        return _json(await self._service.model_config())

    async def statistics(self, request: Request) -> Response:
        self._check_name(request)
        return _json(self._service.statistics())

    async def repository_index(self, request: Request) -> Response:
        with PendingRequest(self._service.admission) as pending:
            headers = dict(request.scope["headers"])
            reader = BodyReader(headers, request.receive, _MAX_INDEX_REQUEST_BYTES, pending)
            body = await reader.read()
        try:
            options = msgspec.json.decode(body or b"{}", type=_IndexRequest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"the request is not valid: {error}") from error
        return _json(await self._service.repository_index(options.ready))

    async def metrics(self, request: Request) -> Response:
        await self._service.worker.ready_model()
        encode, content_type = exposition.choose_encoder(request.headers.get("Accept", ""))
        text = await asyncio.to_thread(encode, self._registry)
        return Response(text, headers={"Content-Type": content_type})

    async def error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.scope['path']}"
            response = _json(
                {"error": errors.describe(RequestError(message))[1]}, error.status_code
            )
            response.headers.update(error.headers or {})
            return response
        if isinstance(error, DisconnectedError):
            return Response(status_code=HTTPStatus.BAD_REQUEST)  # nobody is left to read it
        status, message = self._service.log_failure(error)
        return _json({"error": message}, status)

    def _check_name(self, request: Request) -> None:
        path = request.path_params
        self._service.check_name(path.get("name", self._service.name), path.get("version", ""))


def _refusal(error: RequestError) -> Response:
    """Answer a probe with an error, which is not worth a line in the log."""
    status, message = errors.describe(error)
    return _json({"error": message}, status)


def _json(value: object, status: int = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(value), int(status), media_type="application/json")
