"""Sees each lookup that a module's own code makes in its tables, whatever it has done to the ids.

A torch function mode is on while one of the module's methods runs. Tracers follow such a mode, so
a compiled or exported graph records the same ids as the eager module.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rowdelta._compat import torch_nn

# The functions that read rows, and the names of their first parameters.
_PARAMETERS: dict[Callable[..., Any], tuple[str, ...]] = {
    functional.embedding: ("input", "weight", "padding_idx", "max_norm"),
    functional.embedding_bag: ("input", "weight", "offsets", "max_norm"),
    torch.embedding: ("weight", "indices"),
    torch.embedding_bag: ("weight", "indices"),
    torch.index_select: ("input", "dim", "index"),
    Tensor.index_select: ("input", "dim", "index"),
    Tensor.__getitem__: ("input", "index"),
}


class Lookup(NamedTuple):
    """A read of the rows ``ids``. ``tables`` has the index of each table that it reads."""

    ids: Tensor
    tables: list[int]
    rescales_rows: bool  # it has a ``max_norm``


# Records a lookup of a module, and returns the result of the function that makes it.
OnLookup = Callable[[nn.Module, Lookup, Callable[[], Any]], Any]


class LookupMode(TorchFunctionMode):
    """A torch function mode that passes each lookup in a module's tables to ``on_lookup``."""

    def __init__(self, module: nn.Module, weights: Sequence[Tensor], on_lookup: OnLookup) -> None:
        super().__init__()
        self.module = module
        self._weights = weights
        self._on_lookup = on_lookup

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _PARAMETERS:
            return function(*args, **kwargs)
        given = dict(zip(_PARAMETERS[function], args)) | dict(kwargs)  # noqa: B905
        lookup = self._of_indexing(given) if "index" in given else self._of_embedding(given)
        if lookup is None:
            return function(*args, **kwargs)
        ids, device = lookup.ids, self._weights[0].device  # the marks are with the first table
        if isinstance(ids, Tensor) and ids.device != device:
            lookup = lookup._replace(ids=ids.to(device))
        return self._on_lookup(self.module, lookup, lambda: function(*args, **kwargs))

    def _of_embedding(self, given: Mapping[str, Any]) -> Lookup | None:
        ids, weight = given["indices" if "indices" in given else "input"], given["weight"]
        if tables := self._tables_that_are(weight):
            return Lookup(ids, tables, rescales_rows=given.get("max_norm") is not None)
        if isinstance(weight, nn.Parameter) or not isinstance(weight, Tensor):
            return None
        # The weight is computed, as by a cast. It may come from any table with as many rows.
        rows = weight.shape[0]
        if isinstance(rows, int):
            tables = [index for index, own in enumerate(self._weights) if own.shape[0] == rows]
        return Lookup(ids, tables, rescales_rows=False) if tables else None

    def _of_indexing(self, given: Mapping[str, Any]) -> Lookup | None:
        weight, index = given["input"], given["index"]
        tables = self._tables_that_are(weight)
        if not tables or given.get("dim", 0) not in (0, -2):
            return None
        ids = index[0] if isinstance(index, tuple) and index else index
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
            return None
        ids = ids.remainder(weight.shape[0])  # an index may count from the end
        return Lookup(ids, tables, rescales_rows=False)

    def _tables_that_are(self, weight: object) -> list[int]:
        return [index for index, own in enumerate(self._weights) if own is weight]


def is_on_for(module: nn.Module) -> bool:
    """Return whether one of the module's methods has turned the mode on already."""
    modes = torch_nn.function_modes()
    return any(isinstance(mode, LookupMode) and mode.module is module for mode in modes)


def run_with(mode: LookupMode, function: Callable[[], Any]) -> Any:
    def run() -> Any:
        with mode:
            return function()

    return torch_nn.call_allowing_modes(run)


def run_without(function: Callable[[], Any]) -> Any:
    """Call ``function`` with these modes off, unless another mode has been turned on since."""
    modes = torch_nn.function_modes()
    if not modes or not isinstance(modes[-1], LookupMode):
        return function()
    with torch_nn.without_last_function_mode():
        return run_without(function)
