"""What torch itself can tell of writes to a table: its version counter, and where it lies.

An in-place op raises the counter, which a tensor shares with its views. A cast, a new Parameter or
an assignment to ``.data`` leaves the counter alone, but brings another tensor or another storage.
A write *through* ``.data`` or NumPy shows in neither.
"""

import weakref

import torch
from torch import Tensor

from rowdelta.model.tables import Shard
from rowdelta.private import torch_nn
from rowdelta.tracking.tracked_table import TrackedTable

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


class Seal:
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
