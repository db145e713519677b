"""Refuses what FSDP and DTensor have split over ranks: rowdelta could not read its rows."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from rowdelta._compat import torch_fsdp, torch_nn
from rowdelta.errors import TrackingError
from rowdelta.model.storage.tables import Table


def check_model(model: nn.Module) -> None:
    """Raise if any ``nn.Embedding`` or ``nn.EmbeddingBag`` of the model is split over ranks."""
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and _is_split(module, "weight"):
            raise TrackingError(_refusal(path))


def refusal_of(table: Table) -> str | None:
    """Return the error message for a table that has been split since ``track``, or None."""
    module, key = table.loader or (None, None)
    if module is not None and key is not None and _is_split(module, key):
        return _refusal(table.fqn)
    return None


def _is_split(module: nn.Module, name: str) -> bool:
    weight = torch_nn.parameters(module).get(name, vars(module).get(name))
    if weight is None:  # it is computed, or lies in one of TorchRec's kernels
        return False
    return torch_fsdp.is_managed(module) or torch_fsdp.is_split_over_ranks(weight)


def _refusal(fqn: str) -> str:
    return (
        f"table {fqn!r} is sharded by FSDP (fully_shard) or is a DTensor, which rowdelta cannot "
        "track. Shard tables with TorchRec's DistributedModelParallel, or replicate the model "
        "with DistributedDataParallel, and then call rowdelta.track."
    )


def check_dense(dense: Mapping[str, Callable[[], Tensor]]) -> None:
    """Raise if any dense tensor is split over ranks. That matters only to reads that ship it."""
    for name, tensor in dense.items():
        if torch_fsdp.is_split_over_ranks(tensor()):
            raise TrackingError(
                f"{name!r} is sharded by FSDP (fully_shard) or is a DTensor, so no delta can hold "
                "it. Replicate the dense layers with DistributedDataParallel, or track only the "
                "module that holds the tables."
            )
