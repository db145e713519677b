"""One interface to TorchRec's managed-collision modules, which map raw ids to rows.

A row's *owner* is the raw id that is mapped to it.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchrec import JaggedTensor

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.kernels.sorted_pairs import Pairs
from rowdelta.model.storage import sorted_entries
from rowdelta.specs import IdMapSpec, qualname

_MIN_SLICE = 1 << 17  # entries: a map of this size is compared whole with its copy at each check
_MAX_SLICES = 64  # the most checks that it takes to compare a larger one
_SAMPLE = 256  # entries from all over the map, which show a broad write at once


class WriteRegion(NamedTuple):
    """The memory that a write changes: these rows of a tensor, or all of it if ``rows`` is None."""

    tensor: Tensor
    rows: Tensor | None = None


class RawIdAssignment(NamedTuple):
    """A prepared change of owners. ``write`` needs no sync, and is safe to repeat."""

    write: Callable[[], None]
    write_regions: Sequence[WriteRegion] = ()


class IdMap(abc.ABC):
    """One table's map. It needs only a module's buffers, so it works in a loaded program too."""

    UNOWNED: int

    def __init__(self, module: nn.Module, row_offset: int) -> None:
        self.module = module
        self.row_offset = row_offset

    @property
    def in_graph(self) -> bool:
        """Whether an exported graph does the lookups, and the module only holds the buffers."""
        return not hasattr(self.module, "remap")

    @property
    def device(self) -> torch.device:
        return self.owners().device

    @abc.abstractmethod
    def owners(self) -> Tensor:
        """Return the raw id of each local row, or ``UNOWNED``. Callers must not write to it."""

    def cached_owners(self) -> Tensor:
        """Return ``owners`` without a scan of the map, if a tracker has a current copy of them.

        The copy may lack a write through ``.data`` or NumPy, until that is found.
        """
        copy = _copies.get(id(self.module))
        return copy.owners if copy is not None and copy.is_current() else self.owners()

    def version(self) -> Hashable | None:
        """Return what changes with each write that torch reveals, or None if it would not help."""
        return None

    @abc.abstractmethod
    def prepare(self, rows: Tensor, raw_ids: Tensor) -> RawIdAssignment:
        """Prepare to give the local ``rows`` to ``raw_ids``, both on ``device``, without a sync.

        It only reads, so lookups may run meanwhile. Nothing else may write to the map until the
        result has been written.
        """

    def rows_of(self, ids: Tensor) -> Tensor:
        """Return the local rows that these input ids own, padded with -1. It changes nothing."""
        if preprocess := getattr(self.module, "preprocess", None):
            one_bag = JaggedTensor(ids, lengths=ids.new_full([1], len(ids)))
            ids = preprocess({"ids": one_bag})["ids"].values()
        owners = self.owners()
        if not len(ids):
            return ids
        ascending = ids.to(owners.device).sort().values  # torch.isin would sync
        nearest = torch.searchsorted(ascending, owners.contiguous()).clamp(max=len(ids) - 1)
        is_owned = (ascending[nearest] == owners) & (owners != self.UNOWNED)
        return torch.where(is_owned, torch.arange(len(owners), device=owners.device), -1)


class SortedIdMap(IdMap):
    """MCH's map: (raw id, row) entries sorted by raw id, so an entry's position is not its row."""

    UNOWNED = torch.iinfo(torch.int64).max

    @property
    def device(self) -> torch.device:
        raw_ids, _ = torchrec_modules.mch_entries(self.module)  # ``owners`` would copy the map
        return raw_ids.device

    def owners(self) -> Tensor:
        raw_ids, rows = torchrec_modules.mch_entries(self.module)
        if not raw_ids.is_cpu:
            return torch.empty_like(raw_ids).index_copy_(0, rows - self.row_offset, raw_ids)
        owners = torch.from_numpy(sorted_entries.by_row(self.entries(), self.row_offset))
        copy = _copies.get(id(self.module))
        if copy is not None and not (copy.is_current() and torch.equal(copy.owners, owners)):
            copy.is_stale = True  # or a later read would take back what the caller has seen
        return owners

    def entries(self) -> Pairs:
        """Return the (raw id, global row) entries of a map in host memory, as views."""
        raw_ids, rows = torchrec_modules.mch_entries(self.module)
        return Pairs(raw_ids.numpy(), rows.numpy())

    def version(self) -> Hashable | None:
        if self.in_graph:  # compiled code may write to it
            return None
        versions = []
        for tensor in torchrec_modules.mch_entries(self.module):
            counter = torch_nn.version(tensor)
            # A GPU scans sooner than it could be asked. Other processes have their own counters.
            if not tensor.is_cpu or tensor.is_shared() or counter is None:
                return None
            storage = weakref.ref(tensor.untyped_storage())
            versions.append((id(tensor), storage, tensor.storage_offset(), counter))
        return tuple(versions)

    def prepare(self, rows: Tensor, raw_ids: Tensor) -> RawIdAssignment:
        moved = self._rearrangement(rows + self.row_offset, raw_ids)
        if moved is None:
            return RawIdAssignment(lambda: None)
        positions = slice(moved.start, moved.start + len(moved.sources))
        targets = [entries[positions] for entries in torchrec_modules.mch_entries(self.module)]
        values = [moved.raw_ids, moved.rows]
        for statistic in torchrec_modules.mch_statistics(self.module):
            if statistic.is_cpu and not statistic[positions].numpy().any():  # it has never trained
                continue
            targets.append(statistic[positions])
            values.append(statistic.index_select(0, moved.sources))
        # One call, since an interrupt between two copies would corrupt the map for good.
        write = functools.partial(torch_nn.copy_all, targets, values)
        return RawIdAssignment(write, [WriteRegion(target) for target in targets])

    def _rearrangement(self, rows: Tensor, raw_ids: Tensor) -> sorted_entries.Rearrangement | None:
        old_ids, old_rows = torchrec_modules.mch_entries(self.module)
        if not old_ids.is_cpu:  # on a GPU, a full sort is faster than a sync to find the changes
            return sorted_entries.by_sorting(old_ids, old_rows, self.row_offset, raw_ids, rows)
        assigned = Pairs(raw_ids.numpy(), rows.numpy())
        return sorted_entries.on_host(self.entries(), self.row_offset, assigned)


class HashedIdMap(IdMap):
    """HashZch's map: an open-addressing hash table in which a raw id's slot is its row."""

    UNOWNED = -1

    def owners(self) -> Tensor:
        return torchrec_modules.hash_identities(self.module).detach()[:, 0]

    def prepare(self, rows: Tensor, raw_ids: Tensor) -> RawIdAssignment:
        def assign() -> None:
            self.owners()[rows] = raw_ids

        return RawIdAssignment(assign, [WriteRegion(self.owners(), rows)])


class OwnersCopy:
    """A tracker's copy of ``IdMap.owners``. While it is current, nobody needs to scan the map.

    Only the copy of an MCH map in host memory is ever current. The tracker applies the module's own
    updates to it. Any other in-place op, load or new buffer changes the map's version. A write
    through ``.data`` or NumPy does not, so it is found as such a write to a table is: by ``check``,
    or by whoever reads the whole map.

    Attributes:
        version: That of the map when it last had these owners.
        is_stale: Whether the map has been found to differ. Only a scan resets it.
    """

    def __init__(self, id_map: IdMap, owners: Tensor, version: Hashable | None) -> None:
        self.owners = owners
        self.version = version
        self.is_stale = False
        self._id_map = id_map
        self._checks = 0
        _copies[id(id_map.module)] = self

    def is_current(self) -> bool:
        if self.is_stale or self.version is None:
            return False
        return self.version == self._id_map.version()

    def check(self) -> None:
        """Compare a sample of the map's entries, and the next slice of them, with the copy."""
        if not self.is_current():
            return
        entries, owners = self._entries(), self.owners.numpy()
        slices = min(_MAX_SLICES, -(-entries.size // _MIN_SLICE))
        number, step = self._checks % slices, max(1, entries.size // _SAMPLE)
        in_turn = slice(entries.size * number // slices, entries.size * (number + 1) // slices)
        for positions in (slice(self._checks % step, None, step), in_turn):
            raw_ids, rows = entries.select(positions)
            if not np.array_equal(owners.take(rows - self._id_map.row_offset), raw_ids):
                self.is_stale = True
        self._checks += 1

    def new_owners(self, raw_ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the local rows that some of ``raw_ids`` have gained in the map, and those ids.

        Returns None if one of them owns several rows, which a search would not all find.
        """
        entries, wanted = self._entries(), raw_ids.long().numpy()
        positions = entries.keys.searchsorted(wanted)
        if (entries.keys.take(positions + 1, mode="clip") == wanted).any():
            return None
        keys, rows = entries.select(positions[entries.keys.take(positions, mode="clip") == wanted])
        rows -= self._id_map.row_offset
        is_new = self.owners.numpy()[rows] != keys
        return torch.from_numpy(rows[is_new]), torch.from_numpy(keys[is_new])

    def _entries(self) -> Pairs:
        assert isinstance(self._id_map, SortedIdMap)
        return self._id_map.entries()


# By the id of the map's module, which the copy keeps alive. Each view has an IdMap of its own.
_copies: weakref.WeakValueDictionary[int, OwnersCopy] = weakref.WeakValueDictionary()

KINDS: dict[str, type[IdMap]] = {"sorted": SortedIdMap, "hashed": HashedIdMap}


def describe(module: nn.Module) -> IdMapSpec | None:
    if torchrec_modules.is_mch(module):
        return IdMapSpec("sorted", qualname(type(module)))
    if torchrec_modules.is_hash_zch(module):
        return IdMapSpec("hashed", qualname(type(module)))
    return None


def locate(fqn: str) -> str | None:
    """Return the path at which the table's managed-collision module would be, or None."""
    parts = fqn.split(".")
    if len(parts) < 3:
        return None
    *wrapper, collection, _container, name = parts
    if collection != torchrec_modules.MC_TABLES:
        return None
    return ".".join([*wrapper, torchrec_modules.MC_COLLECTION, torchrec_modules.MC_MODULES, name])
