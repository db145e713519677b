"""The container types in a program's signature, which ``torch.export`` must know by name."""

import importlib
from collections.abc import Iterable

import torch

from rowdelta.private import torch_export
from rowdelta.private.torch_export import pytree

# DLRMTrain and TorchRec's pipelines take this dataclass, but TorchRec does not register it.
_BATCH_MODULE, _BATCH = "torchrec.datasets.utils", "torchrec.datasets.utils.Batch"


def register_known(names: Iterable[str]) -> list[str]:
    """Register TorchRec's ``Batch`` if it is among ``names``. Returns those that stay unknown."""
    torch_export.name_return_types()
    unknown = set(names) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys()
    if _BATCH in unknown:
        batch = importlib.import_module(_BATCH_MODULE).Batch
        if batch not in pytree.SUPPORTED_NODES:
            torch.export.register_dataclass(batch, serialized_type_name=_BATCH)
            unknown.remove(_BATCH)
    return sorted(unknown)
