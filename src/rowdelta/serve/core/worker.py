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
from rowdelta.replica.subscription import needs_reopening
from rowdelta.serve.core.model import Model
from rowdelta.serve.core.settings import Settings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_CHECK_SECONDS = 1.0
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Noticeboard:
    """What a server's workers tell each other and their supervisor, in its temporary folder."""

    folder: Path
    supervisor: int  # its pid

    @property
    def has_been_ready(self) -> bool:
        return (self.folder / "ready").exists()

    def note_ready(self) -> None:
        with contextlib.suppress(OSError):  # a cleaner of temporary files has been
            (self.folder / "ready").touch()

    @property
    def failure(self) -> str | None:
        path = self.folder / "failure"
        return path.read_text() if path.exists() else None

    def give_up(self, reason: str) -> None:
        """Stop the whole server."""
        (self.folder / "failure").write_text(reason, errors="backslashreplace")
        os.kill(self.supervisor, signal.SIGTERM)


class Worker:
    """A server listens from the start, so that probes can tell "not ready yet" from "dead".

    But once any of its workers has been ready, the others must not turn requests away: one that is
    still loading makes them wait, and a replacement takes none until it has loaded.

    Attributes:
        model: None until it is ready.
        absence: Why it is not.
    """

    def __init__(self, settings: Settings, board: Noticeboard) -> None:
        self.model: Model | None = None
        self.absence = settings.subscription.waiting
        self._settings = settings
        self._board = board
        self._is_left_behind = False  # it has failed where another worker has not
        self._stopping = threading.Event()

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        threading.Thread(target=self._run, name="rowdelta-open", daemon=True).start()
        await self.ready_model()
        yield
        self._stopping.set()
        if self.model is not None:  # without waiting: a sync may be cut short at any point
            threading.Thread(target=self.model.replica.close, daemon=True).start()

    async def ready_model(self) -> Model | None:
        while self.model is None and self._board.has_been_ready and not self._is_left_behind:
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
        settings, old = self._settings, self.model
        replica = settings.subscription.open(settings.threads, self._note_failure)
        model = Model(settings.name, replica, settings.trusts_ids)
        replica.follow(settings.subscription.interval)
        self._board.note_ready()  # first, so that no worker refuses once one has said "ready"
        self.model = model
        logger.info("worker %d is ready at %s", os.getpid(), replica.position)
        if old is not None:
            old.replica.close()

    def _fail(self, error: Exception) -> None:
        self._note_failure(str(error) if isinstance(error, RowDeltaError) else repr(error))
        if self.model is None and not self._board.has_been_ready:
            self._stopping.set()
            self._board.give_up(self.absence)
            return
        logger.error("this worker cannot open its replica: %s", self.absence)  # the others go on
        self._stopping.wait(_RETRY_SECONDS)

    def _note_failure(self, reason: str) -> None:
        self.absence = reason
        self._is_left_behind = self._board.has_been_ready
