"""The state behind a Tracker: it wires a model up, and keeps each consumer's pending rows."""

import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn
from torchrec import KeyedJaggedTensor

from rowdelta.errors import ArgumentError, RowDeltaWarning, TrackingError
from rowdelta.specs import join
from rowdelta.tracking import attach, ddp
from rowdelta.tracking.layout import Layout
from rowdelta.tracking.marks import Local, Marks, Scratch, bag_lengths
from rowdelta.tracking.modes import Mode
from rowdelta.tracking.optimizers import OptimizerWatch
from rowdelta.tracking.raw_store import RawIdStore
from rowdelta.tracking.selection import Selection
from rowdelta.tracking.watched import Watched


class Ledger:
    def __init__(self, model: nn.Module, mode: Mode, skip: Sequence[str]) -> None:
        self.model = model
        self.mode = mode
        self.lock = threading.RLock()
        self.layout = layout = Layout(model)
        self.detached = False
        self.tracker: Any = None  # the Tracker that fronts this ledger
        for caveat in layout.caveats:
            warnings.warn(caveat, RowDeltaWarning, stacklevel=4)
        skipped = attach.skipped_tables(layout, skip)
        # An exported graph has no routes for the tables that were skipped then.
        skipped |= {fqn for fqn, table in layout.tables.items() if not table.spec.tracked}
        self.tables = {
            fqn: Watched(table, mode, self.lock, layout.flush)
            for fqn, table in layout.tables.items()
            if fqn not in skipped
        }
        self._check_trackable()

        self.sites = attach.attach(layout, skipped)
        self._hooks: list[Any] = []
        self._connect_marks()
        self._connect_tables()
        self._optimizers = OptimizerWatch(list(self.tables.values()))
        ddp.shield(model)

    def _check_trackable(self) -> None:
        if not self.tables:
            why = "every table is skipped" if self.layout.tables else "it has no supported table"
            raise TrackingError(f"nothing to track in {type(self.layout.root).__name__}: {why}")
        for module in attach.capturing_modules(self.layout):
            marks = attach.holder(module)
            if isinstance(marks, Marks) and (other := marks.ledger.value) is not None:
                if other.layout.replaced() is None:
                    raise TrackingError(
                        f"{marks.spec.path or 'the model'!r} is already tracked; "
                        "rowdelta.tracker_of returns that tracker, to use or to detach"
                    )
                other.detach()  # left over from before sharding or quantization
        names: dict[Any, str] = {}
        for fqn, table in self.layout.tables.items():
            for shard in table.shards:
                if shard.fused_optimizer and fqn in self.tables:
                    self.mode.check(fqn, shard.fused_optimizer, shard)
            other = names.setdefault(table.loader or fqn, fqn)
            if (other in self.tables) != (fqn in self.tables):
                raise ArgumentError(f"{other!r} and {fqn!r} are one module: skip both or neither")

    def _connect_marks(self) -> None:
        for path, site, marks in self.sites:
            fqns = [join(path, table.key) for table in marks.spec.tables]
            for index, fqn in enumerate(fqns):
                if fqn in self.tables and site.shards[index].rows:
                    self.tables[fqn].slots.append((marks, index))
            marks.ledger.value = self
            if self.mode.needs_earlier:
                marks.before_change.value = functools.partial(self._before_change, fqns)

    def _before_change(self, fqns: list[str], batches: list[tuple[int, np.ndarray]]) -> None:
        with self.lock:
            self.layout.flush()
            for index, ids in batches:
                self.tables[fqns[index]].save_earlier(ids)

    def _connect_tables(self) -> None:
        ties: dict[Any, list[Watched]] = {}
        loaders: dict[nn.Module, list[tuple[str, Watched]]] = {}
        for watched in self.tables.values():
            table = watched.table
            if table.shards:
                weight = table.shards[0].weight()
                identity = id(weight) if weight.is_meta else (weight.data_ptr(), weight.shape)
                watched.tied = ties.setdefault(identity, [])
                watched.tied.append(watched)
            if table.loader is not None:
                loaders.setdefault(table.loader[0], []).append((table.loader[1], watched))
            if table.id_map is not None:
                pairs = attach.holder(table.id_map.module)
                pairs.on_evict.value = watched.evicted
                watched.raw_store = RawIdStore(table.id_map, pairs, table.local_rows)
        for module, tables in loaders.items():
            load = _LoadWatch(tables)
            self._hooks.append(module.register_load_state_dict_pre_hook(Local(load.before)))
            self._hooks.append(module.register_load_state_dict_post_hook(Local(load.after)))

    def buffers(self) -> list[Scratch]:
        stores = (watched.raw_store for watched in self.tables.values())
        marks = {id(marks): marks for _, _, marks in self.sites}
        return [*marks.values(), *(store.buffers for store in stores if store is not None)]

    def detach(self) -> None:
        if self.detached:
            return
        self.detached = True
        self._optimizers.close()
        for hook in self._hooks:
            hook.remove()
        for scratch in self.buffers():
            for reference in vars(scratch).values():
                if isinstance(reference, Local):
                    reference.value = None
        for module in attach.capturing_modules(self.layout):
            attach.detach(module)
        ddp.shield(self.model)
        for watched in self.tables.values():
            watched.pending.clear()

    def check_live(self) -> None:
        if self.detached:
            raise TrackingError("this tracker is detached; call rowdelta.track on the model again")
        if (path := self.layout.replaced()) is not None:
            raise TrackingError(
                f"{path!r} was replaced, added or resized after tracking began. "
                "Call rowdelta.track again; after sharding, call track on the sharded model."
            )

    def drain(self) -> None:
        """Bring every consumer up to date. Call it, under the lock, before reading any weight."""
        self.check_live()
        for watched in self.tables.values():
            watched.drain()

    def record(self, features: KeyedJaggedTensor) -> None:
        if self.detached:
            self.check_live()
        keys, (direct, others) = features.keys(), self._recording_plan
        if keys and self._features.isdisjoint(keys):
            raise ArgumentError(f"no table reads any of the features {keys}")
        for marks in direct:
            marks.mark(features.values(), bag_lengths(features), marks.routes_for(keys), len(keys))
        for watched in others:
            table = watched.table
            for name in set(table.spec.features).intersection(keys):
                ids = features[name].values().long()
                watched.changed(
                    table.id_map.rows_of(ids) if table.id_map else ids - table.row_offset
                )

    @functools.cached_property
    def _features(self) -> set[str]:
        return {name for table in self.layout.tables.values() for name in table.spec.features}

    @functools.cached_property
    def _recording_plan(self) -> tuple[list[Marks], list[Watched]]:
        """The marks that take a batch as it is, and the tables whose ids need translating."""
        slots = [(marks, watched) for watched in self.tables.values() for marks, _ in watched.slots]
        translated = {
            marks
            for marks, watched in slots
            if not marks.spec.keyed or watched.table.row_offset or watched.table.id_map
        }
        direct = dict.fromkeys(marks for marks, _ in slots if marks not in translated)
        return list(direct), list(dict.fromkeys(w for marks, w in slots if marks in translated))

    def add_consumer(self, name: str) -> None:
        """Start a consumer with nothing pending."""
        with self.lock:
            self.drain()
            for watched in self.tables.values():
                watched.add_consumer(name)

    def remove_consumer(self, name: str) -> None:
        with self.lock:
            for watched in self.tables.values():
                watched.pending.pop(name, None)

    def check_selection(self, selection: Selection) -> None:
        if unknown := [fqn for fqn in selection.per_table_percentage if fqn not in self.tables]:
            raise ArgumentError(
                f"per_table_percentage names {unknown}; the tracked tables are {list(self.tables)}"
            )
        if selection.is_limited and self.mode is Mode.ID_ONLY:
            raise ArgumentError(
                "mode 'id_only' cannot rank rows, as a top_percentage below 1 or a byte budget "
                "needs; track with mode 'embedding'"
            )


class _LoadWatch:
    """Marks whole tables around the ``load_state_dict`` of the module that holds them."""

    def __init__(self, tables: list[tuple[str, Watched]]) -> None:
        self._tables = tables
        self._loading: list[Watched] = []

    def before(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        self._loading = [w for key, w in self._tables if not key or prefix + key in state]
        for watched in self._loading:
            watched.will_change(None)
            watched.changed(None)  # a load that fails halfway runs no post hook

    def after(self, *_: Any) -> None:
        for watched in self._loading:
            watched.changed(None)
