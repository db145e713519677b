"""The replica of one server process: it is opened in the background, and then followed."""

import asyncio
import contextlib
import gc
import logging
import os
import tempfile
import threading
from typing import NamedTuple

from rowdelta.errors import RowDeltaError
from rowdelta.replica.config import needs_reopening
from rowdelta.serve.core.model import InferenceModel, ServedProgramCache
from rowdelta.serve.core.shared_status import SharedStatus
from rowdelta.serve.settings import ServerSettings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_CHECK_SECONDS = 0.5
_POLL_SECONDS = 0.02


class WorkerHealth(NamedTuple):
    """Why a worker cannot serve, if it cannot, and whether that is a fault or only its start."""

    unready_reason: str | None = None
    is_fault: bool = False


class ServerWorker:
    """Opens one process's replica in the background, and opens it again when that is needed.

    A server listens from the start, so that probes can tell "not ready yet" from "dead". But once
    any worker has been ready, the others must not turn requests away: one that is still loading
    makes them wait, and a replacement takes none until it has loaded.

    Args:
        index: Which of the server's workers this is.
    """

    def __init__(self, settings: ServerSettings, status: SharedStatus, index: int) -> None:
        self.model: InferenceModel | None = None  # until the worker is ready
        self.settings = settings
        self.status = status
        self.index = index
        self._programs = ServedProgramCache()
        self._own_fault: str | None = None  # where another worker has succeeded
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="rowdelta-open", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        if self.model is not None:  # without waiting: a sync may be cut short at any point
            threading.Thread(target=self.model.replica.close, daemon=True).start()

    async def ready_model(self) -> InferenceModel | None:
        """Return the model, if any. Wait for it to load once another worker has been ready."""
        while self.model is None and self.status.has_been_ready and self._own_fault is None:
            await asyncio.sleep(_POLL_SECONDS)
        return self.model

    def health(self) -> WorkerHealth:
        """Return the one verdict behind all readiness probes and metrics. It never blocks."""
        model = self.model
        if model is None:
            return (
                WorkerHealth(*self.status.waiting)
                if self._own_fault is None
                else WorkerHealth(self._own_fault, True)
            )
        if model.is_broken:
            return WorkerHealth("the device has failed; restart the server", True)
        if model.program_error is not None:
            return WorkerHealth(model.program_error, True)
        if model.replica.position is None:
            return WorkerHealth(str(model.replica.status.last_error or "it has no state"), True)
        return WorkerHealth()

    def _run(self) -> None:
        temporary_folder = tempfile.gettempdir()
        while not self._stopping.is_set():
            with contextlib.suppress(OSError):  # large commits and compiled programs need it
                os.makedirs(temporary_folder, exist_ok=True)
            if self.model is None or needs_reopening(self.model.replica):
                try:
                    self._open()
                except Exception as error:
                    self._fail(error)
            else:
                with contextlib.suppress(RowDeltaError):  # ``health`` reports it
                    self.model.current_signature()
            self._stopping.wait(_CHECK_SECONDS)

    def _open(self) -> None:
        settings, old = self.settings, self.model
        replica = settings.replica.open_with_retries(
            settings.threads, self._note_waiting, check_program=self._programs.of
        )
        model = InferenceModel(replica, settings.trusts_ids, self._programs)
        replica.follow(settings.replica.interval)
        if old is None:
            gc.freeze()  # a collection of all that has been loaded would stop requests for 0.2 s
        self.status.note_ready(self.index)  # first, so that no worker refuses once one is "ready"
        self.model = model
        logger.info("worker %d is ready at %s", os.getpid(), replica.position)
        if old is not None:
            old.replica.close()

    def _fail(self, error: Exception) -> None:
        """Stop the server if no worker has ever been ready. Otherwise wait, to try again."""
        reason = str(error) if isinstance(error, RowDeltaError) else repr(error)
        self._note_waiting(reason, is_fault=True)
        if self.model is None and not self.status.has_been_ready:
            self._stopping.set()
            self.status.give_up(reason)
            return
        logger.error("this worker cannot open its replica: %s", reason)
        self._stopping.wait(_RETRY_SECONDS)

    def _note_waiting(self, reason: str, is_fault: bool) -> None:
        """Share the reason, since only the worker that downloads knows how far it has got."""
        self.status.note_waiting(reason, is_fault)
        if is_fault and self.status.has_been_ready:
            self._own_fault = reason
