"""``track`` and the Tracker it returns."""

import contextlib
import copy
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.ops.library import mute
from rowdelta.specs import join
from rowdelta.tracking import attach
from rowdelta.tracking.claims import Claim, claim_rows
from rowdelta.tracking.layout import Layout
from rowdelta.tracking.ledger import Ledger
from rowdelta.tracking.marks import Marks
from rowdelta.tracking.modes import Mode
from rowdelta.tracking.peers import Peers
from rowdelta.tracking.selection import Selection
from rowdelta.types import Delta, FeatureStats, Position, RawIds, UniqueRows

DEFAULT_CONSUMER = "default"


def track(
    model: nn.Module,
    mode: Any = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    skip: Sequence[str] = (),
) -> "Tracker":
    """Start recording which embedding rows ``model`` looks up or changes, in place.

    Args:
        model: An eager or DistributedModelParallel model. Track after sharding.
        mode: ``id_only``, ``embedding``, ``momentum_last``, ``momentum_diff`` or
            ``rowwise_adagrad``, as a string or as TorchRec's ``TrackingMode``.
        consumers: The names of the readers. Each sees every row, in its own time.
        skip: Tables to leave out, by dotted components of their fqns.
    """
    return Tracker(model, mode, consumers, skip)


def tracker_of(model: nn.Module) -> "Tracker | None":
    """The tracker that ``track`` returned for ``model``, unless it has been detached."""
    for module in attach.capturing_modules(Layout(model)):
        if isinstance(marks := attach.holder(module), Marks) and marks.ledger.value is not None:
            return marks.ledger.value.tracker
    return None


def _names(argument: str, names: Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) and name for name in listed):
        raise ArgumentError(f"{argument} must be a list of names, not {names!r}")
    return listed


class Tracker:
    """The rows of a model that each consumer has yet to read.

    A row is *pending* if it was looked up or changed since the consumer's last read. A read lists
    every tracked table by fqn, with sorted global ids. Any thread may read while others run the
    model. On a sharded model, reads cover this rank's rows.
    """

    def __init__(
        self, model: nn.Module, mode: Any, consumers: Sequence[str], skip: Sequence[str]
    ) -> None:
        names = _names("consumers", (DEFAULT_CONSUMER,) if consumers is None else consumers)
        if len(set(names)) != len(names):
            raise ArgumentError(f"consumers has a name twice: {names}")
        self._skip = _names("skip", skip or ())
        self._ledger = Ledger(model, Mode.parse(mode), self._skip)
        self._ledger.tracker = self
        self._positions: dict[str, Position] = {}
        self.steps = 0
        for name in names:
            self.add_consumer(name)

    @property
    def mode(self) -> str:
        return self._ledger.mode.value

    @property
    def consumers(self) -> list[str]:
        return list(self._positions)

    @property
    def nbytes(self) -> int:
        """The memory that tracking holds, on all devices."""
        with self._ledger.lock:
            tables = self._ledger.tables.values()
            marks = {id(marks): marks.marks.nbytes for _, _, marks in self._ledger.sites}
            pending = sum(p.nbytes for watched in tables for p in watched.pending.values())
            raw = sum(watched.raw_store.nbytes for watched in tables if watched.raw_store)
            return sum(marks.values()) + pending + raw

    def fqn_to_feature_names(self) -> dict[str, list[str]]:
        return {fqn: list(w.table.spec.features) for fqn, w in self._ledger.tables.items()}

    def add_consumer(self, name: str) -> None:
        """Add a reader, with nothing pending."""
        with self._ledger.lock:
            if _names("consumers", [name])[0] in self._positions:
                raise ArgumentError(f"consumer {name!r} exists already")
            self._ledger.add_consumer(name)
            self._positions[name] = Position(uuid.uuid4().hex, 0)
            self._reset_raw_ids(name)

    def get_unique_ids(self, consumer: str | None = None, peek: bool = False) -> dict[str, Tensor]:
        """The ids of the pending rows. Consumes them unless ``peek``."""
        name = self._consumer(consumer)
        with self._ledger.lock:
            self._ledger.drain()
            return {
                fqn: w.global_ids(w.pending[name].rows.ids() if peek else w.pending[name].clear())
                for fqn, w in self._ledger.tables.items()
            }

    def get_unique(
        self,
        consumer: str | None = None,
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        *,
        max_age: int | None = None,
        peek: bool = False,
    ) -> dict[str, UniqueRows]:
        """The pending rows, with the states of the tracking mode.

        ``top_percentage``, or a table's entry in ``per_table_percentage``, keeps that fraction of
        each table's pending rows: the most changed, rounded up. The rest stay pending, and a row
        that ``max_age`` reads have left out comes with the next.
        """
        selection = Selection(top_percentage, per_table_percentage or {}, max_age=max_age)
        ledger = self._ledger
        with self._claim(self._consumer(consumer), selection, peek) as claim:
            rows = {}
            for fqn, taken in claim.taken.items():
                watched, ids = ledger.tables[fqn], torch.from_numpy(taken.ids)
                states = ledger.mode.states(watched.table, ids, taken.earlier)
                rows[fqn] = UniqueRows(watched.global_ids(taken.ids), states)
            return copy.deepcopy(rows) if peek else rows

    def get_delta(
        self,
        consumer: str | None = None,
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        *,
        max_age: int | None = None,
    ) -> Delta:
        """The current values of the pending rows and of all dense state, for ``apply_delta``.

        It selects rows as ``get_unique`` does. If it leaves rows out and a table's columns are
        spread over ranks, all ranks must make the call, so that they choose the same rows.
        """
        selection = Selection(top_percentage, per_table_percentage or {}, max_age=max_age)
        name, layout = self._consumer(consumer), self._ledger.layout
        together = selection.is_limited and any(t.split_columns for t in layout.tables.values())
        peers = Peers(layout.group) if together else None
        with self._claim(name, selection, peers=peers) as claim:
            tables = {
                fqn: layout.tables[fqn].export(torch.from_numpy(ids))
                for fqn, ids in claim.ids.items()
            }
            dense = {key: tensor().detach().clone() for key, tensor in layout.dense.items()}
            base = self._positions[name]
            position = self._positions[name] = Position(base.run_id, base.seq + 1)
            return Delta(layout.schema.fingerprint, base, position, tables, dense, layout.schema)

    def get_raw_ids(self, consumer: str | None = None, peek: bool = False) -> dict[str, RawIds]:
        """The raw ids and evictions of each managed-collision table. Leaves the rows pending."""
        name = self._consumer(consumer)
        with self._ledger.lock:
            self._ledger.drain()
            tables = self._ledger.tables.items()
            return {fqn: w.raw_store.read(name, peek) for fqn, w in tables if w.raw_store}

    def feature_stats(self, reset: bool = False) -> dict[str, dict[str, FeatureStats]]:
        """For each table and feature, the ids that lookups brought and those out of range."""
        with self._ledger.lock:
            self._ledger.check_live()
            stats: dict[str, dict[str, FeatureStats]] = {fqn: {} for fqn in self._ledger.tables}
            counts = {id(marks): marks.counts.clone() for _, _, marks in self._ledger.sites}
            for path, _, marks in self._ledger.sites:
                inputs = zip(marks.inputs, counts[id(marks)].tolist(), strict=True)
                for (index, feature, _, _), pair in inputs:
                    table = stats.get(join(path, marks.spec.tables[index].key), {})
                    table.setdefault(feature, FeatureStats(*pair))  # column shards repeat features
            if reset:
                for _, _, marks in self._ledger.sites:
                    marks.counts.sub_(counts.pop(id(marks), 0))
            return stats

    def record_ids(self, kjt: KeyedJaggedTensor) -> None:
        """Mark a batch's ids in every table that reads its features.

        Ids out of range are ignored, and so are raw ids that own no row.
        """
        if not isinstance(kjt, KeyedJaggedTensor):
            raise ArgumentError(f"kjt must be a KeyedJaggedTensor, not {type(kjt).__name__}")
        self._ledger.record(kjt)

    def mark(self, fqn: str, ids: Tensor | Sequence[int] | None = None) -> None:
        """Mark rows, or a whole table, written by neither an optimizer nor ``load_state_dict``."""
        self._ledger.check_live()
        if fqn not in self._ledger.tables:
            raise ArgumentError(f"{fqn!r} is not among the tracked {list(self._ledger.tables)}")
        watched = self._ledger.tables[fqn]
        if ids is not None:
            ids, rows = torch.as_tensor(ids).reshape(-1), watched.table.spec.rows
            if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
                raise ArgumentError(f"ids for table {fqn!r} must be integers, not {ids.dtype}")
            if len(bad := ids[(ids < 0) | (ids.long() >= rows)]):
                raise ArgumentError(f"id {int(bad[0])} is outside table {fqn!r} of {rows} rows")
            ids = ids.long() - watched.table.row_offset
        watched.changed(ids)

    def step(self) -> None:
        """Count a step in ``steps``. No result depends on it."""
        self.steps += 1

    def clear(self, consumer: str | None = None) -> None:
        """Drop what is pending for one consumer."""
        with self._ledger.lock:
            self.get_unique_ids(consumer)
            self._reset_raw_ids(self._consumer(consumer))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hide this thread's lookups. Rows that get changed still become pending."""
        if not getattr(self._ledger.layout.root, "can_pause", True):
            raise TrackingError("a package compiled with lowering='aten' cannot be paused")
        with mute(buffer for scratch in self._ledger.buffers() for buffer in scratch.buffers()):
            yield

    def detach(self) -> None:
        """Stop tracking, and leave the model as it was before."""
        with self._ledger.lock:
            self._ledger.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tracker":
        """A tracker of the model's copy, with the same ids pending."""
        model = copy.deepcopy(self._ledger.model, memo)
        if self._ledger.detached or not vars(model):  # a model that holds its own tracker
            clone = copy.copy(self)
            clone._ledger = copy.copy(self._ledger)
            clone._ledger.detached = True
            return clone
        clone = Tracker(model, self.mode, self.consumers, self._skip)
        with self._ledger.lock:
            self._ledger.drain()
            for fqn, watched in self._ledger.tables.items():
                for name, pending in clone._ledger.tables[fqn].pending.items():
                    taken = watched.pending[name].take()
                    watched.pending[name].put_back(taken)
                    pending.put_back(taken)
        return clone

    def _consumer(self, consumer: str | None) -> str:
        name = DEFAULT_CONSUMER if consumer is None else consumer
        if name not in self._positions:
            raise ArgumentError(f"consumer {name!r} is not one of {self.consumers}")
        return name

    def _reset_raw_ids(self, consumer: str) -> None:
        for watched in self._ledger.tables.values():
            if watched.raw_store is not None:
                watched.raw_store.reset(consumer)

    @contextlib.contextmanager
    def _claim(
        self, consumer: str, selection: Selection, peek: bool = False, peers: Peers | None = None
    ) -> Iterator[Claim]:
        """Rows for the block to read. They stay pending if it raises."""
        with self._ledger.lock:
            claim = claim_rows(self._ledger, consumer, selection, peers, peek=peek)
            consumed = False
            try:
                yield claim
                consumed = not peek
            finally:
                if not consumed:
                    claim.give_back()
