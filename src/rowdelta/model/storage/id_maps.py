"""One interface to TorchRec's managed-collision modules, which map raw ids to rows.

A row's *owner* is the raw id that is mapped to it.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.kernels.sorted_pairs import Pairs
from rowdelta.model.storage import sorted_entries
from rowdelta.specs import IdMapSpec, qualname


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
        """Return ``owners`` for a read of some rows, which must not cost a scan of the map."""
        return self.owners()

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
        owners = sorted_entries.by_row(Pairs(raw_ids.numpy(), rows.numpy()), self.row_offset)
        return torch.from_numpy(owners)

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
        entries = Pairs(old_ids.numpy(), old_rows.numpy())
        assigned = Pairs(raw_ids.numpy(), rows.numpy())
        return sorted_entries.on_host(entries, self.row_offset, assigned)


class HashedIdMap(IdMap):
    """HashZch's map: an open-addressing hash table in which a raw id's slot is its row."""

    UNOWNED = -1

    def owners(self) -> Tensor:
        return torchrec_modules.hash_identities(self.module).detach()[:, 0]

    def prepare(self, rows: Tensor, raw_ids: Tensor) -> RawIdAssignment:
        def assign() -> None:
            self.owners()[rows] = raw_ids

        return RawIdAssignment(assign, [WriteRegion(self.owners(), rows)])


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
