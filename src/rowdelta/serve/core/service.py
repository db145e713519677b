"""The calls of the Open Inference Protocol, apart from how HTTP and gRPC encode them."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

import rowdelta
from rowdelta.serve import collector, errors
from rowdelta.serve.core.admission import Admission, PendingRequest
from rowdelta.serve.core.metrics import ServerMetrics, Transport
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.core.rate_limited_log import RateLimitedLog
from rowdelta.serve.core.scheduler import RequestScheduler
from rowdelta.serve.core.worker import ServerWorker
from rowdelta.serve.errors import NotFoundError, RequestError, UnavailableError
from rowdelta.serve.signature.datatypes import is_finite
from rowdelta.serve.signature.outputs import Outputs, nbytes_of
from rowdelta.serve.signature.request import InferRequest
from rowdelta.serve.signature.signature import ServingSignature
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

MODEL_VERSION = "1"  # the position says which weights have answered
_PLATFORM = "rowdelta"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters", "statistics"]
_LARGE_BYTES = 256 << 10  # decoding or encoding more than this would hold up the event loop


class InferenceService:
    """What one worker offers to all transports. Call it from the event loop, except ``collect``."""

    def __init__(self, worker: ServerWorker) -> None:
        self.name = worker.settings.name
        self.limits = worker.settings.limits
        self.worker = worker
        self.admission = Admission(self.limits)
        self._metrics = ServerMetrics(worker.status.counters, worker.index)
        self.scheduler = RequestScheduler(worker.settings, self._metrics)
        self._log = RateLimitedLog(logger)
        # One thread, so that only one large message at a time takes memory while it is converted.
        self._converter = ThreadPoolExecutor(1, "rowdelta-convert")

    # Inference

    def check_name(self, name: str, version: str) -> None:
        if name != self.name or version not in ("", MODEL_VERSION):
            raise NotFoundError(
                f"there is no model {name!r} of version {version or MODEL_VERSION!r}; this server "
                f"has {self.name!r}, of version {MODEL_VERSION!r}"
            )

    async def model(self) -> InferenceModel:
        model = self.worker.model or await self.worker.ready_model()
        if model is None:
            raise UnavailableError(f"not ready: {self.worker.health().unready_reason}")
        return model

    async def convert(self, nbytes: int, action: Callable[..., _T], *args: Any) -> _T:
        """Call a function that decodes or encodes ``nbytes``: on a thread, if those are many."""
        if nbytes <= _LARGE_BYTES:
            return action(*args)
        return await asyncio.get_running_loop().run_in_executor(self._converter, action, *args)

    async def check_sizes(self, model: InferenceModel, request: InferRequest) -> None:
        """Refuse a request that is over a limit, before all of it has arrived."""
        try:
            model.served.signature.check_sizes(request, self.limits)
        except RequestError:
            (await asyncio.to_thread(model.current_signature)).check_sizes(request, self.limits)

    async def infer(
        self, model: InferenceModel, request: InferRequest, pending: PendingRequest
    ) -> tuple[Outputs, Position]:
        """Return the outputs that a request asks for, and the position that gave them.

        A refusal holds only if the program that made it is still in service. Otherwise the request
        is read again, so its names and limits are always those of the program that runs it.
        """
        while True:
            signature = model.served.signature
            try:
                batch = await self.convert(request.nbytes, signature.read, request, self.limits)
                pending.hold(max(request.nbytes, batch.nbytes), "the decoded request")
                outputs, position = await self.scheduler.submit(model, batch)
                break
            except RequestError:
                if await asyncio.to_thread(model.current_signature) is signature:
                    raise
        if request.outputs:
            outputs = {name: outputs[name] for name in request.outputs}
        pending.hold(nbytes_of(outputs), "the reply")
        for name, array in outputs.items():
            if not is_finite(array):
                self._metrics.note_non_finite()
                message = f"output {name!r} is not finite, at seq {position.seq}"
                self._log.log("not finite", logging.WARNING, message)
        return outputs, position

    def note_success(self, transport: Transport, started: float) -> None:
        self._metrics.note_reply(transport, HTTPStatus.OK, time.perf_counter() - started)

    def note_failure(
        self, transport: Transport, started: float, error: Exception
    ) -> tuple[HTTPStatus, str]:
        """Count and log an infer request that has failed. Return the status and message to send."""
        status, message = self.log_failure(error)
        self._metrics.note_reply(transport, status, time.perf_counter() - started)
        return status, message

    def log_failure(self, error: Exception) -> tuple[HTTPStatus, str]:
        """Log any request that has failed. Return the status and message to send."""
        status, message = errors.describe(error)
        if status is HTTPStatus.INTERNAL_SERVER_ERROR:
            self._log.log(status, logging.ERROR, "a request has met an internal error", error)
        else:
            self._log.log(
                status, logging.WARNING, f"refused a request with {status.value}: {message}"
            )
        return status, message

    # Health and metadata

    def is_live(self) -> bool:
        return self.worker.model is None or not self.worker.model.is_broken

    async def unready_reason(self) -> str | None:
        await self.worker.ready_model()
        return self.worker.health().unready_reason

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "rowdelta", "version": rowdelta.__version__, "extensions": _EXTENSIONS}

    async def model_metadata(self) -> dict[str, Any]:
        signature = await self._signature()
        about = {"name": self.name, "versions": [MODEL_VERSION], "platform": _PLATFORM}
        return about | signature.metadata | {"properties": signature.properties}

    async def model_config(self) -> dict[str, Any]:
        """Describe the model as Triton would. ``max_batch_size`` is 0: shapes include the batch."""
        signature = await self._signature()
        config: dict[str, Any] = {"name": self.name, "platform": _PLATFORM, "backend": _PLATFORM}
        config["max_batch_size"] = 0
        for kind in ("input", "output"):
            config[kind] = [
                {
                    "name": each["name"],
                    "data_type": f"TYPE_{each['datatype']}",
                    "dims": each["shape"],
                }
                for each in signature.metadata[f"{kind}s"]
            ]
        properties = signature.properties.items()
        config["parameters"] = {
            key: {"string_value": json.dumps(value)} for key, value in properties
        }
        return config

    def statistics(self) -> dict[str, Any]:
        about = {"name": self.name, "version": MODEL_VERSION}
        return {"model_stats": [about | self._metrics.statistics()]}

    async def repository_index(self, only_ready: bool) -> list[dict[str, str]]:
        reason = await self.unready_reason()
        about = {"name": self.name, "version": MODEL_VERSION}
        if reason is None:
            return [about | {"state": "READY"}]
        return [] if only_ready else [about | {"state": "UNAVAILABLE", "reason": reason}]

    def collect(self) -> Iterator[Metric]:
        """Yield all metrics, for prometheus-client. It may wait for a commit to be written."""
        model, (unready_reason, is_fault) = self.worker.model, self.worker.health()
        if model is None:
            yield from collector.health_metrics(is_ready=False, is_failing=is_fault)
        else:
            figures = model.replica.metrics()
            yield from collector.health_metrics(
                unready_reason is None, is_fault or figures.is_failing
            )
            of_replica = collector.replica_metrics(figures)
            if figures.row_store is not None and self.worker.settings.workers > 1:
                of_replica = collector.with_label(of_replica, "worker", str(self.worker.index))
            yield from of_replica
            meaning = "1 while this worker merges the program's requests"
            yield GaugeMetricFamily(
                "rowdelta_merging", meaning, int(model.served.merger.has_passed)
            )
        yield from self._metrics.collect()
        restarts = self.worker.status.restarts.value
        yield CounterMetricFamily("rowdelta_worker_restarts", "Workers that have died", restarts)

    async def _signature(self) -> ServingSignature:
        return await asyncio.to_thread((await self.model()).current_signature)
