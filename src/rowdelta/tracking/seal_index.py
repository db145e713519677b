"""Finds the seals that a write may break: views of one buffer share its version counter."""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage, nn

from rowdelta.private import torch_fsdp
from rowdelta.tracking.seals import Seal

Parameters = Callable[[], Iterable[Tensor]]


class SealIndex:
    """Seals by the storage of their weights, of which it keeps none alive. The caller locks it.

    Nothing announces that a table has got another storage. A seal is filed anew when it is asked
    about, and all of them are when a storage turns up that the index has never seen.

    Args:
        parameters: Lists those of the model. Knowing them spares each of many optimizers a search.
    """

    def __init__(self, seals: Sequence[Seal], parameters: Parameters) -> None:
        self._seals = seals
        self._parameters = parameters
        self._by_storage: weakref.WeakKeyDictionary[UntypedStorage, set[Seal]]
        self._by_storage = weakref.WeakKeyDictionary()
        self._filed_in: dict[Seal, set[Seal]] = {}
        for seal in seals:
            self.file(seal)

    def on(self, tensors: Sequence[Tensor]) -> list[frozenset[Seal]]:
        """For each tensor, the seals on its storage. Tensors on one storage get the same set."""
        storages = [_storage_of(tensor) for tensor in tensors]
        if any(storage is not None and storage not in self._by_storage for storage in storages):
            self._file_all()
        found: dict[UntypedStorage | None, frozenset[Seal]] = {None: frozenset()}
        for storage in storages:
            if storage is not None and storage not in found:
                found[storage] = frozenset(self._by_storage.get(storage, ()))
        return [found[storage] for storage in storages]

    def around(self, seals: Iterable[Seal]) -> set[Seal]:
        """These seals, and all others on their storages."""
        found: set[Seal] = set()
        for seal in seals:
            if seal not in found:
                self.file(seal)
                found |= self._filed_in[seal]
        return found

    def file(self, seal: Seal) -> None:
        """Follow it to its present storage. If it has moved, its neighbours may have too."""
        before = self._filed_in.get(seal, set())
        self._move(seal)
        if self._filed_in[seal] is not before:
            for neighbour in list(before):
                self._move(neighbour)

    def _move(self, seal: Seal) -> None:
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
