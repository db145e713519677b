"""The life of one server process: it opens its replica in the background, and follows it."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from rowdelta.errors import RowDeltaError
from rowdelta.replica.config import needs_reopening
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.core.settings import ServerSettings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_CHECK_SECONDS = 1.0
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class RuntimeDirectory:
    """A server's temporary folder, through whose files its workers and supervisor share state."""

    path: Path
    supervisor_pid: int

    @property
    def has_been_ready(self) -> bool:
        return (self.path / "ready").exists()

    def note_ready(self) -> None:
        with contextlib.suppress(OSError):  # a cleaner of temporary files may have deleted it
            (self.path / "ready").touch()

    @property
    def failure(self) -> str | None:
        path = self.path / "failure"
        return path.read_text() if path.exists() else None

    def give_up(self, reason: str) -> None:
        """Stop the whole server, and leave ``reason`` for the supervisor to report."""
        (self.path / "failure").write_text(reason, errors="backslashreplace")
        os.kill(self.supervisor_pid, signal.SIGTERM)


class ServerWorker:
    """Opens one process's replica in the background, and opens it again when that is needed.

    A server listens from the start, so that probes can tell "not ready yet" from "dead". But once
    any worker has been ready, the others must not turn requests away: one that is still loading
    makes them wait, and a replacement takes none until it has loaded.
    """

    def __init__(self, settings: ServerSettings, runtime_dir: RuntimeDirectory) -> None:
        self.model: InferenceModel | None = None  # until the worker is ready
        self.unready_reason = settings.replica.waiting_message
        self.settings = settings
        self.runtime_dir = runtime_dir
        self._has_failed_alone = False  # it has failed where another worker has not
        self._stopping = threading.Event()

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        threading.Thread(target=self._run, name="rowdelta-open", daemon=True).start()
        await self.ready_model()
        yield
        self._stopping.set()
        if self.model is not None:  # without waiting: a sync may be cut short at any point
            threading.Thread(target=self.model.replica.close, daemon=True).start()

    async def ready_model(self) -> InferenceModel | None:
        """Return the model, if any. Wait for it to load once another worker has been ready."""
        while self.model is None and self.runtime_dir.has_been_ready and not self._has_failed_alone:
            await asyncio.sleep(_POLL_SECONDS)
        return self.model

    def _run(self) -> None:
        while not self._stopping.is_set():
            if self.model is None or needs_reopening(self.model.replica):
                try:
                    self._open()
                except Exception as error:
                    self._fail(error)
            self._stopping.wait(_CHECK_SECONDS)

    def _open(self) -> None:
        settings, old = self.settings, self.model
        replica = settings.replica.open_with_retries(settings.threads, self._note_failure)
        model = InferenceModel(replica, settings.trusts_ids)
        replica.follow(settings.replica.interval)
        self.runtime_dir.note_ready()  # first, so that no worker refuses once one has said "ready"
        self.model = model
        logger.info("worker %d is ready at %s", os.getpid(), replica.position)
        if old is not None:
            old.replica.close()

    def _fail(self, error: Exception) -> None:
        """Stop the server if no worker has ever been ready. Otherwise wait, to try again."""
        self._note_failure(str(error) if isinstance(error, RowDeltaError) else repr(error))
        if self.model is None and not self.runtime_dir.has_been_ready:
            self._stopping.set()
            self.runtime_dir.give_up(self.unready_reason)
            return
        logger.error("this worker cannot open its replica: %s", self.unready_reason)
        self._stopping.wait(_RETRY_SECONDS)

    def _note_failure(self, reason: str) -> None:
        self.unready_reason = reason
        self._has_failed_alone = self.runtime_dir.has_been_ready
