"""Registers the container types in a program's signature, which torch must know by name."""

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

_accepts_unknown_types = False

patches.keep_key_dim(KeyedTensor)


@dataclass
class _UnknownContainer:
    """Holds the items of a container whose class this process lacks. Graphs take only items."""

    rowdelta_items: list[Any]
    rowdelta_context: Any

    def __getattr__(self, field: str) -> Any:
        """Read a dataclass's field. Its context lists the fields that are set, then the others."""
        present, absent = self.rowdelta_context
        if field in absent:
            return None
        if field not in present:
            raise AttributeError(field)
        return self.rowdelta_items[present.index(field)]


def accept_unknown_types() -> None:
    """Accept any container type from now on, in a server that has none of the model's code."""
    global _accepts_unknown_types
    _accepts_unknown_types = True


def register_known(names: Iterable[str]) -> list[str]:
    """Register TorchRec's ``Batch`` if it is among ``names``. Return those that stay unknown."""
    patches.name_return_types()
    unknown = set(names) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys()
    if _BATCH in unknown:
        batch = importlib.import_module(_BATCH_MODULE).Batch
        if batch not in pytree.SUPPORTED_NODES:
            torch.export.register_dataclass(batch, serialized_type_name=_BATCH)
            unknown.remove(_BATCH)
    while _accepts_unknown_types and unknown:
        _register_unknown(unknown.pop())
    return sorted(unknown)


def _register_unknown(name: str) -> None:
    cls = type("UnknownContainer", (_UnknownContainer,), {})
    pytree.register_pytree_node(
        cls,
        lambda value: (value.rowdelta_items, value.rowdelta_context),
        lambda items, context: cls(list(items), context),
        serialized_type_name=name,
    )
