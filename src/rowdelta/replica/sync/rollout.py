"""Replaces the target of an opened replica with one that was built and filled beside it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rowdelta.delta.apply import Target
from rowdelta.delta.binding import SchemaBinding
from rowdelta.errors import RowDeltaError, StreamError
from rowdelta.ir.deploy import swap
from rowdelta.log.format.records import Commit
from rowdelta.log.read.plan import Planner
from rowdelta.replica.sync.commit_reader import CommitReader
from rowdelta.replica.sync.events import log_applied, log_program_swap
from rowdelta.replica.sync.notifier import CommitNotifier
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.served_model import ServedModel, program_of


@dataclass(frozen=True)
class Rollout:
    """Gives a snapshot or a new program a new target, so that requests wait only for the swap.

    Nothing touches the old target until then, so it goes on serving whatever goes wrong.
    """

    loader: ProgramLoader
    served: ServedModel
    reader: CommitReader
    notifier: CommitNotifier

    def commits_for_new_target(self, commits: Sequence[Commit], at_least: int) -> slice:
        """Return the slice of a plan that goes into a new target. The rest are applied in place.

        Of several new programs only the last is built, so a broken one can be skipped. The first
        ``at_least`` commits must become visible together.
        """
        served, named_by = self.served.target.program, self.loader.named_by
        start = 0
        while start < len(commits) and commits[start].kind == "delta":
            if named_by(commits[start]) != served:
                break
            start += 1
        stop = len(commits)
        while stop > start + 1 and named_by(commits[stop - 2]) == named_by(commits[-1]):
            stop -= 1
        return slice(start, max(stop, at_least))

    def replace(self, planner: Planner, commits: Sequence[Commit]) -> None:
        """Serve the state after ``commits``, with the last commit's program."""
        with self.new_target(commits) as new:
            self._fill_and_swap(new, planner, commits)

    @contextlib.contextmanager
    def new_target(self, commits: Sequence[Commit]) -> Iterator[Target]:
        """Yield an empty target for the last commit's program. Free it, unless it is swapped in."""
        self.reader.check_quarantine(commits)
        new = self._empty_target_for(commits[-1])
        try:
            yield new
        finally:
            self.served.discard(new)  # or each failed attempt would leak a model

    def _fill_and_swap(self, new: Target, planner: Planner, commits: Sequence[Commit]) -> None:
        old, last = self.served.target, commits[-1]
        if commits[0].kind == "delta" and not self._copy_weights(old, new):
            commits = self.reader.way_to(planner, last.seq)
        binding = self.reader.bind(commits[0], new)
        self.served.remember(commits)

        if self.notifier.has_callback and len(commits) == 1:  # on_commit needs the rows later
            with self.reader.stage(last, binding.projection) as staged:
                self.reader.prepare_update(last, staged, binding).write()
                self.swap(new, commits, binding)
                self.notifier.notify(last, staged, binding.projection)
            return
        self.stream(commits, binding)
        self.swap(new, commits, binding)

    def stream(self, commits: Sequence[Commit], binding: SchemaBinding) -> None:
        """Write commits into a new target, as their files arrive."""
        downloads = self.reader.download(commits, binding.projection, keeps_rows=False)
        for commit, files in zip(commits, downloads, strict=True):
            self.reader.stream_into(commit, binding, files)

    def _empty_target_for(self, commit: Commit) -> Target:
        old = self.served.target
        try:
            file = self.loader.required_by(commit)
            if old.is_unfilled and old.program == file:  # the one that ``open`` has made
                return old
            return self.loader.build(file, self.served.build_program)
        except StreamError:
            raise
        except RowDeltaError as error:
            if old.position is None:
                raise
            raise type(error)(
                f"the program of seq {commit.seq} cannot be loaded, so seq {old.position.seq} goes "
                f"on serving: {error}"
            ) from error

    def _copy_weights(self, old: Target, new: Target) -> bool:
        """Try to fill ``new`` from ``old``, which saves a download if only the program changed."""
        if old.name_mapping != new.name_mapping or old.damaged:
            return False
        return swap.copy_state(program_of(old), program_of(new))

    def swap(self, new: Target, commits: Sequence[Commit], binding: SchemaBinding) -> None:
        """Serve a new target, which holds the state after ``commits``."""
        url = self.reader.log.url
        before, old_program = self.served.position, self.served.target.program
        new.record_write(binding.view, commits[-1].position, binding.projection)
        if new is not self.served.target:
            self.served.replace(new)
        self.served.counters.note_commits(commits)
        log_applied(url, commits, before)
        if before is not None and new.program != old_program:
            log_program_swap(url, commits[-1], new.program)
