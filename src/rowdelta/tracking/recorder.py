"""Marks a batch's ids without running the model, for ``Tracker.record_ids``."""

from collections.abc import Iterable

from torchrec import KeyedJaggedTensor

from rowdelta.errors import ArgumentError
from rowdelta.model.view import ModelView
from rowdelta.tracking.pending.marks import Marks, bag_lengths
from rowdelta.tracking.pending.tracked_table import TrackedTable, mark


class Recorder:
    """Marks a batch as it is where ids are local rows, and translates them for other tables."""

    def __init__(self, view: ModelView, tables: Iterable[TrackedTable]) -> None:
        self._features = {name for table in view.tables.values() for name in table.spec.features}
        readers: dict[Marks, list[TrackedTable]] = {}
        for tracked in tables:
            for region in tracked.regions:
                readers.setdefault(region.marks, []).append(tracked)

        self._direct: list[Marks] = []
        self._translated: set[TrackedTable] = set()
        for marks, its_tables in readers.items():
            if marks.spec.keyed and all(map(_takes_ids_as_rows, its_tables)):
                self._direct.append(marks)
            else:
                self._translated.update(its_tables)

    def record(self, features: KeyedJaggedTensor) -> None:
        keys = features.keys()
        if keys and self._features.isdisjoint(keys):
            raise ArgumentError(f"no table reads any of the features {keys}")
        for marks in self._direct:
            marks.mark(features.values(), bag_lengths(features), marks.routes_for(keys), len(keys))
        if self._translated:
            self._record_translated(features)

    def _record_translated(self, features: KeyedJaggedTensor) -> None:
        looked_up, present = [], set(features.keys())
        for tracked in self._translated:
            table = tracked.table
            for name in present.intersection(table.spec.features):
                ids = features[name].values().long()
                if table.id_map is None:
                    looked_up.append((tracked, ids - table.row_offset))
                else:
                    looked_up.append((tracked, table.id_map.rows_of(ids)))
        mark(looked_up)


def _takes_ids_as_rows(tracked: TrackedTable) -> bool:
    return tracked.table.row_offset == 0 and tracked.table.id_map is None
