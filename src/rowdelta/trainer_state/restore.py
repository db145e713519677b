"""``restore``: brings a trainer's model and training state to a commit of its log."""

import copy
import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from rowdelta._utils import extra_state
from rowdelta._utils.arguments import checked_count, checked_names, checked_timeout
from rowdelta._utils.ranks import Ranks
from rowdelta.delta.apply import Target
from rowdelta.delta.update import Update
from rowdelta.errors import ArgumentError, DeltaError, FormatError, TrackingError
from rowdelta.log.format.digests import can_hold
from rowdelta.log.format.records import Commit, Digests, data_name, digests_after, schema_of
from rowdelta.log.read.downloads import BadFileError, newest_dense
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.training_state import restart_seq, state_of
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url, WatchedStore, open_store
from rowdelta.model.view import ModelView
from rowdelta.specs import Position
from rowdelta.trainer_state.adapters.base import PendingLoad
from rowdelta.trainer_state.adapters.objects import ObjectAdapter
from rowdelta.trainer_state.filling import check_tables, fill_tables
from rowdelta.trainer_state.loading import EXTRA_STATE, TrainingStateLoader, load_all_or_none
from rowdelta.trainer_state.origins import note_origin, origins
from rowdelta.trainer_state.state import NamedAdapter, StatefulObjects, group_of
from rowdelta.types import check_dense, dtype_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    """The commit that ``restore`` has loaded.

    Attributes:
        position: Its run and seq.
        metadata: What the trainer passed to ``publish``, such as its step.
    """

    position: Position
    metadata: dict[str, Any] | None


def restore(
    model: nn.Module,
    url: Url,
    *,
    training_state: Mapping[str, Any] | None = None,
    seq: int | None = None,
    skip: Sequence[str] = (),
    process_group: dist.ProcessGroup | None = None,
    timeout: float = 300.0,
    storage_options: StorageOptions = None,
) -> Restored | None:
    """Load a trainer's model and training state from its log, in place, bit for bit.

    Call it before making the ``Publisher``. On a sharded model it is collective, and each rank
    downloads its own rows. The number of ranks and the sharding plan may differ from before. The
    optimizers need not have stepped.

    Args:
        model: The trainer's model, tracked or not.
        url: The log's directory or fsspec URL.
        training_state: The objects that the publisher was given, under the same names. Without it,
            only the model is loaded.
        seq: The commit to load. By default the newest, or with ``training_state`` that of the last
            ``publish`` or rollback.
        skip: The names of objects to leave as they are, and of those in the log to do without.
        process_group: The ranks of a data-parallel model, if the publisher was given them.
        timeout: How many seconds to wait for a store or a rank that makes no progress.
        storage_options: Passed to fsspec.

    Returns:
        The commit's position and metadata, or None if the log is empty.

    Raises:
        DeltaError: The log's model or training state does not fit. Nothing has been changed.
        ArgumentError: The log does not hold ``seq``.
        FormatError: A file is missing or damaged, and no other commits lead to that state.
        StreamError: The store or another rank has failed.
    """
    seq = None if seq is None else checked_count("seq", seq)
    skipped, timeout = set(checked_names("skip", skip)), checked_timeout(timeout)
    if skipped and training_state is None:
        raise ArgumentError("skip needs a training_state")
    store, target = open_store(url, storage_options), Target(model)
    for reason in target.view.delta_errors:
        raise TrackingError(reason)
    state = None if training_state is None else StatefulObjects(training_state, target.view)
    ranks = Ranks.connect(group_of(target.view, process_group), timeout)
    try:
        log = Log(WatchedStore(store, ranks.keep_alive, timeout))
        return ranks.call(lambda: _Restore(log, target, state, skipped, ranks).run(seq))
    finally:
        ranks.close()


@dataclass
class _Restore:
    """One call of ``restore``. Its methods are collective."""

    log: Log
    target: Target
    state: StatefulObjects | None
    skip: Set[str]
    ranks: Ranks
    has_written: bool = False

    def run(self, seq: int | None) -> Restored | None:
        """Load the commit. If a file is bad, or retention has just deleted it, try another way."""
        bad_files: dict[str, str] = {}  # the error for each, by name
        try:
            while commits := self.ranks.on_rank0(lambda: self._plan(seq, bad_files)):
                try:
                    return self._load(commits)
                except BadFileError as error:
                    ours = {} if error.file is None else {error.file.name: str(error)}
                    for theirs in self.ranks.gather(ours):
                        bad_files.update(theirs)
        except FormatError as error:
            if not self.has_written:
                raise
            raise type(error)(
                f"{error}. The model is partly written now, so restore an earlier commit with seq=."
            ) from error
        return None

    def _plan(self, seq: int | None, bad_files: Mapping[str, str]) -> Sequence[Commit]:
        """Return a snapshot and its deltas without a known bad file, or none for an empty log."""
        planner = Planner(self.log, self.log.listing())
        if seq is None and not planner.listing.head and not self.has_written:
            return ()
        goal = seq or (planner.listing.head if self.state is None else restart_seq(planner))
        planner.listing.check_holds(goal)
        while True:
            commits = planner.way_to(goal)
            bad = [(c, f.name) for c in commits for f in c.all_files if f.name in bad_files]
            if not bad:
                return commits
            commit, name = bad[0]
            planner.reject(commit, FormatError(f"seq {commit.seq}: {bad_files[name]}"))

    def _load(self, commits: Sequence[Commit]) -> Restored:
        last, recorded, ranks = commits[-1], digests_after(commits), self.ranks
        extra = extra_state.decode(last.extra_state)
        try:
            view = ranks.on_all_ranks(lambda: self._checked_view(commits, recorded))
            ranks.on_rank0(lambda: self._check_files_exist(commits))
            dense = ranks.on_all_ranks(lambda: self._read_dense(commits, view))
            loader, loads = None, _extra_state_loads(view, extra)
            if self.state is not None:
                loader = TrainingStateLoader(self.log, commits, self.state, self.skip, ranks)
                loads += loader.opaque_loads()
            load_all_or_none(loads, ranks)
        except DeltaError as error:
            raise DeltaError(f"seq {last.seq} of {self.log.url!r}: {error}") from error

        self.has_written = True
        origins.pop(view.root, None)
        if self.target.position is not None:  # a Replica must not take it for that of the model
            self.target.set_position(None)
        ranks.run(lambda: fill_tables(self.log, commits, view, view.tables, ranks))
        ranks.run(lambda: Update(view, tuple, dense, extra).write())
        if recorded is not None:
            check_tables(view.tables, recorded, last.seq, ranks)
        if loader is not None:
            loader.load_optimizers()
        metadata = last.metadata
        if self.state is None:
            note_origin(view.root, last.position, metadata, None)
        else:
            if state_of(last).restart_at is not None:
                metadata = None  # it is that of an earlier step
            restored = {n: value for n, value in self.state.objects.items() if n not in self.skip}
            note_origin(view.root, last.position, metadata, restored)
        logger.info("%r: restored seq %d of run %s", self.log.url, last.seq, last.run_id)
        return Restored(last.position, metadata)

    def _checked_view(self, commits: Sequence[Commit], recorded: Digests | None) -> ModelView:
        """Return the view to write through. Raise DeltaError unless the model fits exactly."""
        schema = schema_of(commits[0])
        if self.state is not None:
            if commits[-1].training_state is None:
                raise DeltaError(
                    "it has no training state. Leave training_state out to restore the model alone."
                )
            for fqn, count in self.target.view.schema.id_maps.items():
                if schema.id_maps.get(fqn, count) != count:
                    raise DeltaError(
                        f"the managed collision of {fqn!r} has split its raw ids over "
                        f"{schema.id_maps[fqn]} ranks, so its state has no meaning on {count}"
                    )
        view = self.target.view_for(schema.fingerprint, schema)
        if recorded is not None:
            dtypes = {fqn: table.dtype for fqn, table in view.tables.items() if table.shards}
            dtypes |= {name: getter().dtype for name, getter in view.dense.items()}
            for name, digest in (recorded.tables | recorded.dense).items():
                if name in dtypes and not can_hold(dtypes[name], digest):
                    raise DeltaError(
                        f"{name!r} is {dtype_name(dtypes[name])}, which cannot hold the log's "
                        f"{digest.dtype} exactly"
                    )
        return view

    def _check_files_exist(self, commits: Sequence[Commit]) -> None:
        files = [f for c in commits for f in (c.files if self.state is None else c.all_files)]
        missing = set(self.log.missing_data_files(files))
        for file in files:
            if data_name(file) in missing:
                raise BadFileError.of(file, f"{self.log.describe(data_name(file))} is missing")

    def _read_dense(self, commits: Sequence[Commit], view: ModelView) -> dict[str, Tensor]:
        dense = dict(newest_dense(self.log, commits, view.dense.keys() - view.absent))
        check_dense(dense, view.schema)
        return dense


def _extra_state_loads(
    view: ModelView, saved: Mapping[str, Any]
) -> list[tuple[NamedAdapter, PendingLoad]]:
    """Return loads that show whether modules accept their extra state, before a weight changes."""
    loads = []
    for where in saved.keys() & view.extra_state.keys():
        module = view.extra_state[where]
        adapter = ObjectAdapter((module.get_extra_state, module.set_extra_state), where)
        load = adapter.prepare_load({where: copy.deepcopy(saved[where])})
        loads.append((NamedAdapter(EXTRA_STATE, "", adapter), load))
    return loads
