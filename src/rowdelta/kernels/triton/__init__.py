"""Triton kernels for the GPU. Each module is imported on first use."""

from typing import TYPE_CHECKING

from rowdelta._utils.worker import lazy_submodules

if TYPE_CHECKING:
    from rowdelta.kernels.triton import (
        embedded,
        launch,
        lookup,
        marks,
        offsets,
        pooling,
        rows,
        sets,
    )

__all__ = ["embedded", "launch", "lookup", "marks", "offsets", "pooling", "rows", "sets"]
__getattr__ = lazy_submodules(__name__, __all__)
