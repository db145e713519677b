"""What torch reveals of writes to a table: its version counter, its tensor and its storage.

An in-place op raises the counter, which a tensor shares with its views. A cast, a new Parameter or
an assignment to ``.data`` leaves the counter alone, but brings another tensor or another storage.
A write *through* ``.data`` or NumPy shows in neither.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage, nn

from rowdelta._compat import torch_fsdp, torch_nn
from rowdelta.model.storage.tables import Shard
from rowdelta.tracking.pending.tracked_table import TrackedTable

Parameters = Callable[[], Iterable[Tensor]]  # lists those of the model

_SAMPLE_ROWS = 4


class _WeightIdentity:
    """Which tensor holds some weights, and in which memory. It keeps neither alive.

    The address would not do: ``share_memory_`` changes it, and a cast there and back may not.
    """

    def __init__(self, weight: Tensor) -> None:
        self.tensor_id = id(weight)  # swap_tensors refuses a tensor that has a weak reference
        self.storage = weakref.ref(weight.untyped_storage())
        self.layout = (weight.storage_offset(), weight.stride())
        self.dtype = weight.dtype

    def matches(self, weight: Tensor) -> bool:
        return (
            id(weight) == self.tensor_id
            and weight.untyped_storage() is self.storage()
            and (weight.storage_offset(), weight.stride()) == self.layout
            and weight.dtype == self.dtype
        )


class TableVersion:
    """A shard's identity and version counter, as of the last write whose rows were marked.

    Attributes:
        dtype: The dtype in which consumers know the values. The weight may have a wider one.
    """

    def __init__(self, tracked: TrackedTable, shard: Shard) -> None:
        self.tracked = tracked
        self.shard = shard
        self._had_values = False  # before it was moved to the meta device, if it is there
        self.renew(shard.weight())

    def renew(self, weight: Tensor) -> None:
        identity, counter = _WeightIdentity(weight), torch_nn.version(weight)
        self.identity, self.counter, self.dtype = identity, counter, weight.dtype  # all or none

    def renew_counter(self) -> None:
        """Accept the writes that were made in place. A replaced weight is still found later."""
        weight = self.shard.weight()
        if id(weight) == self.identity.tensor_id:
            self.counter = torch_nn.version(weight)

    def sample(self) -> Tensor | None:
        """Copy a few rows for ``carry_over``, or return None on the meta device."""
        weight = self.shard.weight()
        return None if weight.is_meta else weight.detach()[:_SAMPLE_ROWS].to("cpu", copy=True)

    def carry_over(self, sample: Tensor | None) -> None:
        """Follow the weights through ``to`` and the like, if that has kept their values.

        A move keeps them, and so does a widening cast. ``to_empty`` does not, which shows in a
        comparison with ``sample``, taken before.
        """
        weight, now = self.shard.weight(), self.sample()
        if torch.promote_types(self.dtype, weight.dtype) != weight.dtype:
            return
        if sample is None:
            is_kept = not self._had_values
        else:
            self._had_values = True
            is_kept = now is not None and torch.equal(now.to(sample.dtype), sample)
        if is_kept:
            self.identity, self.counter = _WeightIdentity(weight), torch_nn.version(weight)

    @property
    def counter_shows_writes(self) -> bool:
        """False once a graph applies ``max_norm``, which raises the counter at every lookup."""
        return not any(marks.graph_rescales_rows for marks, _ in self.tracked.regions)


class VersionIndex:
    """Finds the table versions that a write affects: views of one buffer share a version counter.

    It groups them by storage, and keeps no storage alive. Nothing reports that a table has got
    another storage, so a version is regrouped when it is asked about, and all are when an unknown
    storage turns up. Knowing the storages of all ``parameters`` spares each of many optimizers
    that search. The caller does the locking.
    """

    def __init__(self, versions: Sequence[TableVersion], parameters: Parameters) -> None:
        self._versions = versions
        self._parameters = parameters
        self._by_storage: weakref.WeakKeyDictionary[UntypedStorage, set[TableVersion]]
        self._by_storage = weakref.WeakKeyDictionary()
        self._group_of: dict[TableVersion, set[TableVersion]] = {}
        for version in versions:
            self.regroup(version)

    def of_tensors(self, tensors: Sequence[Tensor]) -> list[frozenset[TableVersion]]:
        """Return the versions on each tensor's storage. Tensors on one storage share a set."""
        storages = [_storage_of(tensor) for tensor in tensors]
        if any(storage is not None and storage not in self._by_storage for storage in storages):
            self._regroup_all()
        found: dict[UntypedStorage | None, frozenset[TableVersion]] = {None: frozenset()}
        for storage in storages:
            if storage is not None and storage not in found:
                found[storage] = frozenset(self._by_storage.get(storage, ()))
        return [found[storage] for storage in storages]

    def with_neighbours(self, versions: Iterable[TableVersion]) -> set[TableVersion]:
        """Return these versions, and all others on their storages."""
        found: set[TableVersion] = set()
        for version in versions:
            if version not in found:
                self.regroup(version)
                found |= self._group_of[version]
        return found

    def regroup(self, version: TableVersion) -> None:
        """Group a version by its present storage, and its old neighbours too if it has moved."""
        before = self._group_of.get(version, set())
        self._move(version)
        if self._group_of[version] is not before:
            for neighbour in list(before):
                self._move(neighbour)

    def _move(self, version: TableVersion) -> None:
        before = self._group_of.get(version, set())
        now = self._by_storage.setdefault(version.shard.weight().untyped_storage(), set())
        if now is not before:
            now.add(version)  # first, so that an exception cannot leave it out of both
            self._group_of[version] = now
            before.discard(version)

    def _regroup_all(self) -> None:
        for version in self._versions:
            self._move(version)
        for parameter in self._parameters():
            storage = _storage_of(parameter)
            if storage is not None:
                self._by_storage.setdefault(storage, set())


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Return a tensor's storage, or None for a kind of tensor that no table can lie in."""
    is_plain = isinstance(tensor, nn.Parameter) or type(tensor) is Tensor
    if not is_plain or tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
        return None
    if torch_fsdp.is_split_over_ranks(tensor):
        return None
    return tensor.untyped_storage()
