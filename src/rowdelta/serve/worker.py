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
from rowdelta.serve.model import Model
from rowdelta.serve.settings import Settings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_CLOSING_SECONDS = 5.0  # a sync may be cut short at any point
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
        self.absence = f"waiting for a commit of {settings.subscription.url!r}, or applying it"
        self._settings = settings
        self._board = board
        self._has_failed = False
        self._stopping = threading.Event()

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._run, name="rowdelta-open", daemon=True)
        thread.start()
        await self.ready_model()
        yield
        self._stopping.set()
        if self.model is not None:
            await asyncio.to_thread(thread.join, _CLOSING_SECONDS)

    async def ready_model(self) -> Model | None:
        while self.model is None and self._board.has_been_ready and not self._has_failed:
            await asyncio.sleep(_POLL_SECONDS)
        return self.model

    def _run(self) -> None:
        while self.model is None:
            try:
                self.model = self._open()
            except Exception as error:
                self._note_failure(str(error) if isinstance(error, RowDeltaError) else repr(error))
                if not self._board.has_been_ready:
                    self._board.give_up(self.absence)
                    return
                logger.error("this worker cannot serve: %r", error)  # the others go on
                if self._stopping.wait(_RETRY_SECONDS):
                    return
        self._board.note_ready()
        position = self.model.replica.position
        logger.info("worker %d is ready at seq %s", os.getpid(), position and position.seq)
        self._stopping.wait()
        self.model.replica.close()

    def _open(self) -> Model:
        settings = self._settings
        replica = settings.subscription.open(settings.threads, self._note_failure)
        model = Model(settings.name, replica, settings.trusts_ids)
        replica.follow(settings.subscription.interval)
        return model

    def _note_failure(self, reason: str) -> None:
        self.absence, self._has_failed = reason, True
