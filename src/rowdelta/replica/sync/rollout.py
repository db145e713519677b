"""Replaces the target of an opened replica with one that was built and filled beside it."""

import logging
from collections.abc import Sequence

from rowdelta.delta.apply import Target
from rowdelta.errors import RowDeltaError, StreamError
from rowdelta.ir.deploy import handover
from rowdelta.log.format.records import Commit
from rowdelta.log.read.plan import Planner
from rowdelta.replica.sync.commit_reader import CommitReader
from rowdelta.replica.sync.listener import Listener
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.served_model import ServedModel, program_of

logger = logging.getLogger(__name__)


class Rollout:
    """A snapshot or a new program gets a new target, so requests wait only for the swap.

    Until then nothing touches the old target. Whatever goes wrong, it goes on serving.
    """

    def __init__(
        self,
        url: str,
        program_loader: ProgramLoader,
        served_model: ServedModel,
        commit_reader: CommitReader,
        listener: Listener,
    ) -> None:
        self._url = url
        self._program_loader = program_loader
        self._served_model = served_model
        self._commit_reader = commit_reader
        self._listener = listener

    def span(self, commits: Sequence[Commit], at_least: int) -> slice:
        """Those of a plan that go into a new target. The others are deltas for the one in service.

        Of several new programs only the last is built, so a broken one can be skipped. The first
        ``at_least`` commits must become visible together.
        """
        served, named_by = self._served_model.target.program, self._program_loader.named_by
        start = 0
        while start < len(commits) and commits[start].kind == "delta":
            if named_by(commits[start]) != served:
                break
            start += 1
        stop = len(commits)
        while stop > start + 1:
            if named_by(commits[stop - 2]) != named_by(commits[-1]):
                break
            stop -= 1
        return slice(start, max(stop, at_least))

    def replace(self, planner: Planner, commits: Sequence[Commit]) -> None:
        """Serve the state after ``commits``, with the program of the last."""
        self._commit_reader.check(commits)
        new = self._blank_for(commits[-1])
        try:
            self._fill_and_swap(new, planner, commits)
        finally:
            self._served_model.discard(
                new
            )  # unless it is served: each poll may try again, with new memory

    def _fill_and_swap(self, new: Target, planner: Planner, commits: Sequence[Commit]) -> None:
        old, last = self._served_model.target, commits[-1]
        if commits[0].kind == "delta" and not self._copy(old, new):
            commits = self._commit_reader.way_to(planner, last.seq)
        binding = self._commit_reader.bind(commits[0], new)
        self._served_model.expect(commits)

        if self._listener.is_listening and len(commits) == 1:  # it needs the rows after the swap
            with self._commit_reader.stage(last, binding.projection) as staged:
                self._commit_reader.update(last, staged, binding).write()
                new.arrive(binding.view, last.position, binding.projection)
                self._swap(new, commits)
                self._listener.tell(last, staged, binding.projection)
            return
        downloads = self._commit_reader.download(commits, binding.projection)
        for commit, files in zip(commits, downloads, strict=True):
            self._commit_reader.pour(commit, binding, files)
        new.arrive(binding.view, last.position, binding.projection)
        self._swap(new, commits)

    def _blank_for(self, commit: Commit) -> Target:
        old = self._served_model.target
        try:
            file = self._program_loader.required_by(commit)
            if old.is_unfilled and old.program == file:  # the one that ``open`` has made
                return old
            return self._program_loader.build(file, self._served_model.furnish)
        except StreamError:
            raise
        except RowDeltaError as error:
            if old.position is None:
                raise
            raise type(error)(
                f"the program of seq {commit.seq} cannot be loaded, so seq {old.position.seq} goes "
                f"on serving: {error}"
            ) from error

    def _copy(self, old: Target, new: Target) -> bool:
        """Spares a download if only the program has changed."""
        if old.naming != new.naming or old.damaged:
            return False
        return handover.copy_state(program_of(old), program_of(new))

    def _swap(self, new: Target, commits: Sequence[Commit]) -> None:
        if new is not self._served_model.target:
            self._served_model.replace(new)
        self._served_model.counters.note_commits(commits)
        logger.info("%r: applied seq %d to a new target", self._url, commits[-1].seq)
