"""The container types in a program's signature, which ``torch.export`` must know by name."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import KeyedTensor

from rowdelta._compat import patches
from rowdelta._compat.torch_export import pytree

# DLRMTrain and TorchRec's pipelines take this dataclass, but TorchRec does not register it.
_BATCH_MODULE, _BATCH = "torchrec.datasets.utils", "torchrec.datasets.utils.Batch"

_uses_stand_ins = False

patches.keep_key_dim(KeyedTensor)


@dataclass
class _StandIn:
    """Holds the items of a container whose class this process lacks. A graph never sees either."""

    rowdelta_items: list[Any]
    rowdelta_context: Any

    def __getattr__(self, field: str) -> Any:
        """As a registered dataclass's: its context has the fields that are set, then the others."""
        present, absent = self.rowdelta_context
        if field in absent:
            return None
        if field not in present:
            raise AttributeError(field)
        return self.rowdelta_items[present.index(field)]


def use_stand_ins() -> None:
    """For a process that has none of the model's code, and makes its calls from their signature."""
    global _uses_stand_ins
    _uses_stand_ins = True


def register_known(names: Iterable[str]) -> list[str]:
    """Register TorchRec's ``Batch`` if it is among ``names``. Returns those that stay unknown."""
    patches.name_return_types()
    unknown = set(names) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys()
    if _BATCH in unknown:
        batch = importlib.import_module(_BATCH_MODULE).Batch
        if batch not in pytree.SUPPORTED_NODES:
            torch.export.register_dataclass(batch, serialized_type_name=_BATCH)
            unknown.remove(_BATCH)
    while _uses_stand_ins and unknown:
        _register_stand_in(unknown.pop())
    return sorted(unknown)


def _register_stand_in(name: str) -> None:
    cls = type("StandIn", (_StandIn,), {})
    pytree.register_pytree_node(
        cls,
        lambda value: (value.rowdelta_items, value.rowdelta_context),
        lambda items, context: cls(list(items), context),
        serialized_type_name=name,
    )
