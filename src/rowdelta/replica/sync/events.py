"""Logs what a replica has applied. Deltas come every few seconds, so they are at level DEBUG."""

import logging
from collections.abc import Sequence

from rowdelta.log.format.records import Commit, ProgramFile
from rowdelta.types import Position

logger = logging.getLogger(__name__)


def log_applied(url: str, commits: Sequence[Commit], before: Position | None) -> None:
    """Log commits that became visible together, on a replica that had served ``before``."""
    first, seq = commits[0], commits[-1].seq
    is_new = before is None or first.seq > before.seq
    if before is not None and seq < before.seq:
        logger.info("%r: applied seq %d, a rollback from seq %d", url, seq, before.seq)
    elif first.rolls_back_to is not None and is_new:
        logger.info("%r: applied seq %d, after a rollback to seq %d", url, seq, first.rolls_back_to)
    elif first.kind == "snapshot":
        logger.info("%r: applied seq %d, from the snapshot at seq %d", url, seq, first.seq)
    else:
        logger.debug("%r: applied seq %d, a delta", url, seq)


def log_program_swap(url: str, commit: Commit, program: ProgramFile | None) -> None:
    """Log that one of the commit's programs has replaced another."""
    name, file = next((name, file) for name, file in commit.programs.items() if file == program)
    logger.info(
        "%r: program swap at seq %d: now serving %r, checksum %s",
        url,
        commit.seq,
        name,
        file.checksum,
    )
