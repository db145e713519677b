"""What torch itself can tell of writes to a table: its version counter, and where it lies.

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

_SAMPLE_ROWS = 4


class Place:
    """Which tensor holds some weights, and in which memory. It keeps neither alive.

    The address would not do: ``share_memory_`` changes it, and a cast there and back may not.
    """

    def __init__(self, weight: Tensor) -> None:
        self.tensor_id = id(weight)  # swap_tensors refuses a tensor that has a weak reference
        self.storage = weakref.ref(weight.untyped_storage())
        self.layout = (weight.storage_offset(), weight.stride())
        self.dtype = weight.dtype

    def holds(self, weight: Tensor) -> bool:
        return (
            id(weight) == self.tensor_id
            and weight.untyped_storage() is self.storage()
            and (weight.storage_offset(), weight.stride()) == self.layout
            and weight.dtype == self.dtype
        )


class TableVersion:
    """A shard's place and version, as of the last write that is accounted for.

    Attributes:
        dtype: That of the values which consumers know. ``place`` may hold them in a wider one.
    """

    def __init__(self, tracked: TrackedTable, shard: Shard) -> None:
        self.tracked = tracked
        self.shard = shard
        self._had_values = False  # before it was moved to the meta device, if it is there
        self.renew(shard.weight())

    def renew(self, weight: Tensor) -> None:
        self.place, self.version, self.dtype = Place(weight), torch_nn.version(weight), weight.dtype

    def renew_version(self) -> None:
        """Accept the writes that were made in place. A change of place is still to be found."""
        weight = self.shard.weight()
        if id(weight) == self.place.tensor_id:
            self.version = torch_nn.version(weight)

    def sample(self) -> Tensor | None:
        """A copy of a few rows, for ``carry_over``. On the meta device there are none."""
        weight = self.shard.weight()
        return None if weight.is_meta else weight.detach()[:_SAMPLE_ROWS].to("cpu", copy=True)

    def carry_over(self, sample: Tensor | None) -> None:
        """Follow the weights through ``to`` and the like, if that has kept their values.

        A move does, and so does a cast to a wider type. ``to_empty`` does not, as ``sample`` shows.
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
            self.place, self.version = Place(weight), torch_nn.version(weight)

    @property
    def version_tells(self) -> bool:
        """False once a graph rescales the rows that it looks up: nothing announces those writes."""
        return not any(marks.graph_rescales_rows for marks, _ in self.tracked.regions)


# MERGED: Finds the seals that a write may break: views of one buffer share its version counter.


Parameters = Callable[[], Iterable[Tensor]]


class VersionIndex:
    """Seals by the storage of their weights, of which it keeps none alive. The caller locks it.

    Nothing announces that a table has got another storage. A seal is filed anew when it is asked
    about, and all of them are when a storage turns up that the index has never seen.

    Args:
        parameters: Lists those of the model. Knowing them spares each of many optimizers a search.
    """

    def __init__(self, seals: Sequence[TableVersion], parameters: Parameters) -> None:
        self._seals = seals
        self._parameters = parameters
        self._by_storage: weakref.WeakKeyDictionary[UntypedStorage, set[TableVersion]]
        self._by_storage = weakref.WeakKeyDictionary()
        self._filed_in: dict[TableVersion, set[TableVersion]] = {}
        for seal in seals:
            self.file(seal)

    def on(self, tensors: Sequence[Tensor]) -> list[frozenset[TableVersion]]:
        """For each tensor, the seals on its storage. Tensors on one storage get the same set."""
        storages = [_storage_of(tensor) for tensor in tensors]
        if any(storage is not None and storage not in self._by_storage for storage in storages):
            self._file_all()
        found: dict[UntypedStorage | None, frozenset[TableVersion]] = {None: frozenset()}
        for storage in storages:
            if storage is not None and storage not in found:
                found[storage] = frozenset(self._by_storage.get(storage, ()))
        return [found[storage] for storage in storages]

    def around(self, seals: Iterable[TableVersion]) -> set[TableVersion]:
        """These seals, and all others on their storages."""
        found: set[TableVersion] = set()
        for seal in seals:
            if seal not in found:
                self.file(seal)
                found |= self._filed_in[seal]
        return found

    def file(self, seal: TableVersion) -> None:
        """Follow it to its present storage. If it has moved, its neighbours may have too."""
        before = self._filed_in.get(seal, set())
        self._move(seal)
        if self._filed_in[seal] is not before:
            for neighbour in list(before):
                self._move(neighbour)

    def _move(self, seal: TableVersion) -> None:
        before = self._filed_in.get(seal, set())
        now = self._by_storage.setdefault(seal.shard.weight().untyped_storage(), set())
        if now is not before:
            now.add(seal)  # first, so that an exception cannot leave it out of both
            self._filed_in[seal] = now
            before.discard(seal)

    def _file_all(self) -> None:
        for seal in self._seals:
            self._move(seal)
        for parameter in self._parameters():
            storage = _storage_of(parameter)
            if storage is not None:
                self._by_storage.setdefault(storage, set())


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None for a kind of tensor that no table can lie in."""
    is_plain = isinstance(tensor, nn.Parameter) or type(tensor) is Tensor
    if not is_plain or tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
        return None
    if torch_fsdp.is_split_over_ranks(tensor):
        return None
    return tensor.untyped_storage()
