"""Finds what an optimizer's parameters are in the model, and walks TorchRec's wrappers."""

import collections
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.optim import KeyedOptimizer, OptimizerWrapper

from rowdelta._compat import torchrec_optim
from rowdelta.model.storage.tables import Shard, Table
from rowdelta.model.view import ModelView
from rowdelta.specs import join

_STOCK_CLASSES = (Optimizer, KeyedOptimizer, OptimizerWrapper)


class TableShard(NamedTuple):
    """A shard of a table, which lies ``start`` elements into a parameter."""

    table: Table
    shard: Shard
    start: int = 0


class OptimizerParam(NamedTuple):
    """One of an optimizer's parameters.

    Attributes:
        names: Those of its tables, or its name in the model, or else a number.
        shards: The shards of tables that it consists of, if any.
        is_in_model: False if only the training state can hold its value.
    """

    tensor: Tensor
    names: list[str]
    shards: list[TableShard]
    is_in_model: bool


class ParamGroup(NamedTuple):
    """A parameter group. That of a fused optimizer has ``names``, but no parameters of its own."""

    optimizer: Optimizer
    settings: dict[str, Any]
    parameters: list[OptimizerParam]
    names: list[str]


class ParameterIndex:
    """Looks up a model's parameters by their memory, and its fused kernels' shards.

    Attributes:
        kernels: For each FBGEMM kernel that has a fused optimizer, its shards in its own order.
    """

    def __init__(self, view: ModelView) -> None:
        self.kernels: dict[nn.Module, list[TableShard]] = {}
        for where, collection in view.collections.items():
            for site in collection.sites:
                if site.module in self.kernels or not any(s.fused_optimizer for s in site.shards):
                    continue
                tables = [view.tables[join(where, spec.key)] for spec in site.spec.tables]
                self.kernels[site.module] = list(map(TableShard, tables, site.shards))
        self._shards: dict[Hashable, TableShard] = {}  # a tied weight goes by its first name
        for table in view.tables.values():
            for shard in table.shards:
                if shard.fused_optimizer is None:
                    self._shards.setdefault(_address(shard.weight()), TableShard(table, shard))
        self._dense: dict[Hashable, str] = {}
        for name, getter in view.dense.items():
            self._dense.setdefault((_address(getter()), getter().shape), name)

    def groups_of(self, optimizer: Optimizer) -> list[ParamGroup]:
        """Return the optimizer's groups, in the order of its ``param_groups``."""
        groups: list[ParamGroup] = []
        namer = _Namer()
        for leaf in leaves_of(optimizer):
            kernel = self.kernel_of(leaf)
            for settings in leaf.param_groups:
                if kernel is None:
                    tensors = [t for t in settings["params"] if _has_memory(t)]
                    parameters = [self._parameter(tensor, namer) for tensor in tensors]
                    names = [name for parameter in parameters for name in parameter.names]
                else:
                    parameters, names = [], namer.of_tables(self.kernels[kernel])
                groups.append(ParamGroup(leaf, settings, parameters, names))
        return groups

    def kernel_of(self, optimizer: Optimizer) -> nn.Module | None:
        """Return the model's kernel that a fused optimizer stands for."""
        kernel = torchrec_optim.fused_kernel(optimizer)
        return kernel if kernel in self.kernels else None

    def _parameter(self, tensor: Tensor, namer: "_Namer") -> OptimizerParam:
        if shards := self._shards_in(tensor):
            return OptimizerParam(tensor, namer.of_tables(shards), shards, is_in_model=True)
        name = self._dense.get((_address(tensor), tensor.shape))
        return OptimizerParam(tensor, [namer.unique(name or "#")], [], is_in_model=name is not None)

    def _shards_in(self, parameter: Tensor) -> list[TableShard]:
        """Return the shards that fill a parameter, one after the other, or else none."""
        shards, start = [], 0
        while start < parameter.numel():
            found = self._shards.get(_address(parameter, start))
            if found is None or not found.shard.rows * found.shard.cols:
                return []
            shards.append(found._replace(start=start))
            start += found.shard.rows * found.shard.cols
        return shards if start == parameter.numel() and parameter.is_contiguous() else []


class _Namer:
    """Numbers the names that come more than once in an optimizer."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def unique(self, name: str) -> str:
        self._counts[name] += 1
        count = self._counts[name]
        return name if count == 1 and name != "#" else f"{name.removesuffix('#')}#{count}"

    def of_tables(self, shards: list[TableShard]) -> list[str]:
        return [self.unique(fqn) for fqn in dict.fromkeys(part.table.fqn for part in shards)]


def has_stock_state(optimizer: Optimizer) -> bool:
    """Return whether ``state`` and ``param_groups`` are all that the optimizer saves and loads."""
    cls = type(optimizer)
    for method in ("state_dict", "load_state_dict"):
        if all(getattr(cls, method) is not getattr(stock, method) for stock in _STOCK_CLASSES):
            return False
    has_own_state = "state" in vars(optimizer) or isinstance(optimizer, torchrec_optim.COMBINING)
    return has_own_state and not torchrec_optim.has_state_hooks(optimizer)


def optimizers_in(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield the optimizers inside TorchRec's wrappers, each before the wrapper around it."""
    yield from itertools.chain.from_iterable(map(optimizers_in, _children(optimizer) or ()))
    yield optimizer


def leaves_of(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that do the arithmetic, or that keep their state in their own way."""
    return [inner for inner in optimizers_in(optimizer) if _children(inner) is None]


def _children(optimizer: Optimizer) -> list[Optimizer] | None:
    return torchrec_optim.wrapped_optimizers(optimizer) if has_stock_state(optimizer) else None


def _has_memory(tensor: Tensor) -> bool:
    """Leave out the empty parameters of a rank that has no part of a table, and sharded ones."""
    return not torchrec_optim.is_distributed(tensor) and tensor.numel() > 0


def _address(tensor: Tensor, element: int = 0) -> Hashable:
    return tensor.device, tensor.data_ptr() + element * tensor.element_size()
