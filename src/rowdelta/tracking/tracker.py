"""``track``, and the ``Tracker`` that it returns."""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from rowdelta._utils.arguments import check_flag, check_type, checked_names
from rowdelta._utils.locks import DEFAULT_TIMEOUT, Mutex
from rowdelta._utils.ranks import Ranks
from rowdelta.errors import ArgumentError, RowDeltaWarning, TrackingError
from rowdelta.model.storage import access
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import refreshed, view_of
from rowdelta.ops.library import mute
from rowdelta.tracking import arguments, stats
from rowdelta.tracking.consumer import Consumer, ReadTransaction
from rowdelta.tracking.draining import Drainer
from rowdelta.tracking.hooks import attach
from rowdelta.tracking.hooks.connect import ModelHooks
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.pending.modes import Mode, ModeName
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.recorder import Recorder
from rowdelta.tracking.top_k import Selection
from rowdelta.tracking.writes import fsdp
from rowdelta.types import Delta, FeatureStats, RawIds, UniqueRows

DEFAULT_CONSUMER = "default"


def track(
    model: nn.Module,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    skip: Sequence[str] = (),
) -> "Tracker":
    """Start recording which embedding rows ``model`` looks up or changes, in place.

    Args:
        model: An eager or DistributedModelParallel model. Track after sharding.
        mode: What to keep of each row: ``id_only``, ``embedding``, ``momentum_last``,
            ``momentum_diff`` or ``rowwise_adagrad``, as a string or as TorchRec's ``TrackingMode``.
        consumers: The names of the readers. Each has its own pending rows.
        skip: Tables to leave out. An entry matches whole dotted components of a table's fqn.

    Raises:
        TrackingError: The model is tracked already, has no table to track or one under FSDP, or
            has a fused optimizer without the state that ``mode`` reads.
    """
    return Tracker(model, mode, consumers, skip)


def tracker_of(model: nn.Module) -> "Tracker | None":
    """Return the tracker of ``model``, or None if it has none or that has been detached."""
    arguments.check_model(model)
    return next((tracker for _, tracker in _trackers(view_of(model))), None)


class Tracker:
    """Keeps the rows of a model that each consumer has yet to read. ``track`` makes one.

    A row is *pending* if it was looked up or changed since the consumer's last read. A read lists
    every tracked table by fqn, with sorted global ids. Any thread may read while others run the
    model. On a sharded model, reads cover this rank's rows. ``consumer=None`` means ``"default"``.

    A read that raises, as on Ctrl-C, has consumed nothing. Reads raise ``TrackingError`` if the
    tracker is detached or stale, or if another process tracks the model in shared memory.
    """

    # An exception can arise on any line, the last one included. So each read is undone by its own
    # outermost frame, and no helper or context manager stands between that and the caller.

    def __init__(
        self, model: nn.Module, mode: ModeName, consumers: Sequence[str], skip: Sequence[str]
    ) -> None:
        arguments.check_model(model)
        names = checked_names("consumers", (DEFAULT_CONSUMER,) if consumers is None else consumers)
        if len(set(names)) != len(names):
            raise ArgumentError(f"consumers has a name twice: {names}")
        self._model = model
        self._mode = Mode.parse(mode)
        self._skip = checked_names("skip", () if skip is None else skip)
        fsdp.check_model(model)
        self._view = view = view_of(model)
        self._latest_view = view  # unlike ``_view``, renewed when the dense state changes
        for caveat in view.caveats:
            warnings.warn(caveat, RowDeltaWarning, stacklevel=3)

        self._lock = Mutex("the tracker's pending rows", TrackingError)  # no capture takes it
        self._tables = {
            fqn: TrackedTable(view.tables[fqn], self._mode, self._lock)
            for fqn in arguments.tracked_fqns(view, self._skip)
        }
        self._detach_stale_trackers()
        self._detached = False
        self._hooks = ModelHooks(model, view, self._tables, self._lock, owner=self)
        self._drainer = Drainer(
            self._tables.values(), self._hooks.detector, self._hooks.warner, self._check_readable
        )
        self._side_ranks: Ranks | None = None
        self._recorder = Recorder(view, self._tables.values())
        self._consumers: dict[str, Consumer] = {}
        self._all_consumers: weakref.WeakSet[Consumer] = weakref.WeakSet()  # unnamed ones too
        self.steps = 0
        for name in names:
            self.add_consumer(name)

    @property
    def mode(self) -> str:
        """The name of the tracking mode."""
        return self._mode.value

    @property
    def consumers(self) -> list[str]:
        """The names of the consumers."""
        return list(self._consumers)

    @property
    def nbytes(self) -> int:
        """The bytes of memory that tracking holds, on all devices together."""
        marks = sum(marks.marks.nbytes for marks in self._hooks.marks)
        samples = sum(consumer.spot_check.nbytes for consumer in self._consumers.values())
        tables = self._lock.run(sum, (tracked.nbytes for tracked in self._tables.values()))
        return marks + samples + tables

    @property
    def is_stale(self) -> bool:
        """Whether a module was replaced or added, or a table resized. Then ``track`` again."""
        return self._view.replaced() is not None

    def fqn_to_feature_names(self) -> dict[str, list[str]]:
        """Return the names of the features that each tracked table reads."""
        return {fqn: list(tracked.table.spec.features) for fqn, tracked in self._tables.items()}

    def add_consumer(self, name: str) -> None:
        """Add a consumer under a new name. It starts with nothing pending."""
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"name must be a name, not {name!r}")
        consumer = Consumer(self._view, self._tables, self._lock, self._drainer, name)
        try:
            self._lock.run(self._add_consumer, name, consumer)
        except BaseException:
            if self._consumers.get(name) is consumer:
                del self._consumers[name]
            consumer.close()
            raise

    def open_consumer(self) -> Consumer:
        """Open a consumer without a name, as a Publisher does. The caller must close it.

        :meta private:
        """
        self._check_readable()
        _check_shippable(refreshed(self._view))
        consumer = Consumer(self._view, self._tables, self._lock, self._drainer, name=None)
        try:
            self._lock.run(self._open, consumer)
            return consumer
        except BaseException:
            consumer.close()
            raise

    def forget_owners(self) -> None:
        """Free the copies of the id maps, and report no eviction from before the next read.

        :meta private:
        """
        for tracked in self._tables.values():
            if tracked.raw_ids is not None:
                self._lock.run(tracked.raw_ids.forget_owners)

    def get_unique_ids(self, consumer: str | None = None, peek: bool = False) -> dict[str, Tensor]:
        """Return the ids of the pending rows, and consume them unless ``peek`` is set.

        The consumer's next ``get_delta`` still holds these rows.
        """
        transaction = self._transaction(consumer, peek)
        try:
            return self._lock.run(self._read_ids, transaction)
        except BaseException:
            transaction.give_back()
            raise

    def get_unique(
        self,
        consumer: str | None = None,
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        *,
        max_age: int | None = None,
        peek: bool = False,
    ) -> dict[str, UniqueRows]:
        """Return the pending rows with the states that the mode keeps, and consume them.

        Args:
            top_percentage: The fraction of each table's pending rows to return: the most changed,
                rounded up. The rest stay pending. Mode ``id_only`` cannot rank rows, and needs 1.
            per_table_percentage: Overrides ``top_percentage`` for some tables, by fqn.
            max_age: A row that this many reads have left out is returned whatever its rank.
            peek: Leave the rows pending.
        """
        selection = arguments.selection(top_percentage, per_table_percentage, max_age)
        transaction = self._transaction(consumer, peek)
        try:
            return self._lock.run(self._read_unique, transaction, selection)
        except BaseException:
            transaction.give_back()
            raise

    def get_delta(
        self,
        consumer: str | None = None,
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        *,
        max_age: int | None = None,
    ) -> Delta:
        """Return the current values of the pending rows and the dense state, for ``apply_delta``.

        The delta covers all rows since the consumer's last one, even if another read has listed
        them. It selects and consumes rows as ``get_unique`` does. If it leaves rows out and a
        table's columns are spread over ranks, all ranks must make the call, to choose alike.

        Raises:
            TrackingError: The model's state cannot be shipped, as when dense layers are under FSDP
                or a program has no weights yet.
        """
        selection = arguments.selection(top_percentage, per_table_percentage, max_age)
        transaction = self._transaction(consumer, for_delta=True)
        try:
            return self._lock.run(self._read_delta, transaction, selection)
        except BaseException:
            transaction.give_back()
            raise

    def get_raw_ids(self, consumer: str | None = None, peek: bool = False) -> dict[str, RawIds]:
        """Return the raw ids and evictions of each managed-collision table, by fqn.

        This consumes them unless ``peek`` is set. The rows themselves stay pending.
        """
        transaction = self._transaction(consumer, peek)
        try:
            return self._lock.run(transaction.take_raw_ids)
        except BaseException:
            transaction.give_back()
            raise

    def feature_stats(self, reset: bool = False) -> dict[str, dict[str, FeatureStats]]:
        """Count the ids that were looked up, and those out of range, by table and feature.

        The counts start at ``track``, or at the last call with ``reset=True``.
        """
        check_flag("reset", reset)
        self._check_live()
        transaction = stats.StatsTransaction(self._hooks.sites, self._tables)
        try:
            return self._lock.run(transaction.take, reset)
        except BaseException:
            transaction.give_back()
            raise

    def record_ids(self, kjt: KeyedJaggedTensor) -> None:
        """Make a batch's rows pending in the tables of its features, without running the model.

        Ids out of range are ignored, and so are raw ids that own no row.

        Raises:
            ArgumentError: No table reads any of the batch's features.
        """
        check_type("kjt", kjt, KeyedJaggedTensor, "a KeyedJaggedTensor")
        self._check_attached()
        self._recorder.record(kjt)

    def mark(self, fqn: str, ids: Tensor | Sequence[int] | None = None) -> None:
        """Make the rows ``ids`` pending, or the whole table, after a write through ``.data``.

        It only adds rows. A write that torch reveals, such as an in-place op on the weight itself,
        makes the whole table pending with or without this call.

        Raises:
            ArgumentError: ``fqn`` is not a tracked table, or an id is out of range.
        """
        self._check_attached()
        if not isinstance(fqn, str) or fqn not in self._tables:
            self._check_live()
            raise ArgumentError(f"fqn {fqn!r} is not among the tracked {list(self._tables)}")
        self._refuse_if_replaced(self._view.replaced_around(fqn))
        tracked = self._tables[fqn]
        if ids is not None:
            ids = arguments.row_ids(ids, fqn, tracked.table.spec.rows) - tracked.table.row_offset
        tracked.mark(ids)

    def step(self) -> None:
        """Add one to ``steps``. Calling this is optional: no result depends on it."""
        self.steps += 1

    def clear(self, consumer: str | None = None) -> None:
        """Drop what is pending for one consumer, and what its next delta would hold."""
        transaction = self._transaction(consumer, for_delta=True)
        try:
            self._lock.run(transaction.take_all)
        except BaseException:
            transaction.give_back()
            raise

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore this thread's lookups in a ``with`` block. Changed rows still become pending.

        Raises:
            TrackingError: The model is a package that was compiled with ``lowering="aten"``.
        """
        if not getattr(self._view.root, "can_pause", True):
            raise TrackingError("a package compiled with lowering='aten' cannot be paused")
        self._hooks.warner.note_pause()
        with mute(self._hooks.buffers()):
            yield

    def detach(self) -> None:
        """Stop tracking, and leave the model as it was before."""
        self._lock.run(self._detach)

    def __reduce__(self) -> NoReturn:
        raise TrackingError(
            "a Tracker cannot be pickled or sent to another process. Send only the model: rows "
            "that a worker trains in shared memory reach this tracker."
        )

    def __copy__(self) -> "Tracker":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tracker":
        """Make a tracker of the model's copy, with the same ids pending."""
        model = copy.deepcopy(self._model, memo)
        # If the model holds its own tracker, its copy is still an empty shell at this point.
        copy_is_unfinished = not vars(model)
        if self._detached or copy_is_unfinished:
            clone = copy.copy(self)
            clone._detached = True  # noqa: SLF001
            return clone
        # The copy of a loaded program has started a tracker of its own.
        clone = tracker_of(model) or Tracker(model, self.mode, self.consumers, self._skip)
        for name, consumer in self._consumers.items():
            target = clone._consumers[name]  # noqa: SLF001
            transaction = ReadTransaction(consumer, peek=True, for_delta=False)
            transaction.take(Selection(), Ranks())
            for fqn, rows in transaction.rows.items():
                target.pending[fqn].put_back(rows)
                target.pending[fqn].unshipped.add(*consumer.pending[fqn].unshipped.ids())
            for fqn, raw in target.pending_raw_ids.items():
                raw.former_owners = consumer.pending_raw_ids[fqn].former_owners
        return clone

    def _read_ids(self, transaction: ReadTransaction) -> dict[str, Tensor]:
        transaction.take_ids()
        return self._global_ids(transaction)

    def _read_unique(
        self, transaction: ReadTransaction, selection: Selection
    ) -> dict[str, UniqueRows]:
        transaction.take(selection, Ranks())
        result = {}
        for fqn, ids in self._global_ids(transaction).items():
            rows = transaction.rows[fqn]
            states = self._tables[fqn].state_reader.states(rows.ids, rows.earlier)
            result[fqn] = UniqueRows(ids, states)
        return result

    def _read_delta(self, transaction: ReadTransaction, selection: Selection) -> Delta:
        view = self._latest_view = refreshed(self._latest_view)
        ranks = self._ranks_that_select(selection)
        ranks.call(lambda: transaction.take(selection, ranks))
        _check_shippable(view)
        evictions = transaction.evictions()
        # Ship the id maps as of the drain, to match the evictions. They may have changed since.
        owners = {
            view.tables[fqn].id_map: transaction.consumer.history(fqn).owners for fqn in evictions
        }
        wanted = [(view.tables[fqn], ids) for fqn, ids in transaction.ids.items()]
        copies = access.read_rows(wanted, owners.__getitem__)
        tables = {
            fqn: replace(rows, ids=ids)
            for (fqn, ids), rows in zip(self._global_ids(transaction).items(), copies, strict=True)
        }
        held = [name for name in view.dense if name not in view.absent]
        dense = {name: view.dense[name]().detach().clone() for name in held}
        extra_state = copy.deepcopy(view.read_extra_state())
        base, position = transaction.take_position()
        delta = Delta(view.schema.fingerprint, base, position, tables, dense, view.schema)
        return replace(delta, evictions=evictions, extra_state=extra_state)

    def _global_ids(self, transaction: ReadTransaction) -> dict[str, Tensor]:
        local_ids = [(self._tables[fqn].table, ids) for fqn, ids in transaction.id_tensors.items()]
        return dict(zip(transaction.ids, access.global_ids(local_ids), strict=True))

    def _ranks_that_select(self, selection: Selection) -> Ranks:
        """Return the ranks that must agree on a selection, in a process group of their own.

        The training group's collectives may be under way on another thread.
        """
        tables = self._view.tables.values()
        if not selection.is_limited or not any(table.split_columns for table in tables):
            return Ranks()
        if self._side_ranks is None:
            self._side_ranks = Ranks.connect(self._view.group, DEFAULT_TIMEOUT)
        return self._side_ranks

    def _detach(self) -> None:
        if self._detached:
            return
        self._detached = True
        self._hooks.remove()
        if self._side_ranks is not None:
            self._side_ranks.close()
        for consumer in self._all_consumers:
            consumer.close()

    def _detach_stale_trackers(self) -> None:
        """Detach trackers from before sharding or quantization, and raise for any other."""
        for path, other in _trackers(self._view):
            if not other.is_stale:
                raise TrackingError(
                    f"{path or 'the model'!r} is already tracked; "
                    "rowdelta.tracker_of returns that tracker, to use or to detach"
                )
            other.detach()

    def _check_attached(self) -> None:
        if self._detached:
            raise TrackingError("this tracker is detached; call rowdelta.track on the model again")

    def _check_live(self) -> None:
        self._check_attached()
        self._refuse_if_replaced(self._view.replaced())

    def _refuse_if_replaced(self, path: str | None) -> None:
        if path is not None:
            fsdp.check_model(self._model)
            raise TrackingError(
                f"{path!r} was replaced, added or resized after tracking began. "
                "Call rowdelta.track again; after sharding, call track on the sharded model."
            )

    def _check_readable(self) -> None:
        self._check_live()
        if self._hooks.sharing.is_borrower:
            raise TrackingError(
                "the model is in shared memory, and another process tracks it. Read the rows "
                "there, this process's among them; or track a copy.deepcopy of the model here."
            )

    def _open(self, consumer: Consumer) -> None:
        self._all_consumers.add(consumer)
        if not self._hooks.sharing.is_borrower:  # its reads raise, but it may run the model
            consumer.open()

    def _add_consumer(self, name: str, consumer: Consumer) -> None:
        if name in self._consumers:
            raise ArgumentError(f"consumer {name!r} exists already")
        self._open(consumer)
        self._consumers[name] = consumer

    def _transaction(
        self, name: str | None, peek: bool = False, for_delta: bool = False
    ) -> ReadTransaction:
        if name is None:
            name = DEFAULT_CONSUMER
        if not isinstance(name, str) or name not in self._consumers:
            raise ArgumentError(f"consumer {name!r} is not one of {self.consumers}")
        check_flag("peek", peek)
        self._check_attached()
        return ReadTransaction(
            self._consumers[name], peek, wants_rows=not for_delta, for_delta=for_delta
        )


def _trackers(view: ModelView) -> Iterator[tuple[str, Tracker]]:
    """Yield the tracker of each of the model's marks, after the path at which it knows them."""
    for module in attach.capturing_modules(view):
        marks = scratch_child(module)
        if isinstance(marks, Marks) and marks.owner.value is not None:
            yield marks.spec.path, marks.owner.value


def _check_shippable(view: ModelView) -> None:
    """Raise if no delta could make a replica answer as this model does."""
    if view.delta_errors:
        raise TrackingError(view.delta_errors[0])
    if (path := view.unfilled_program()) is not None:
        raise TrackingError(f"{path or 'the program'!r} has no weights yet, and so none to ship")
    fsdp.check_dense(view.dense)
