"""Decides in which form a replica holds each table of a float program, and adapts the program."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, fx, nn

from rowdelta.errors import ArgumentError
from rowdelta.ir.passes import peepholes, pipelines
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.tables import bags, fetches, native, uses
from rowdelta.model.storage.packing import Quantize, RowFormat
from rowdelta.model.storage.remote import RemoteSpec, RemoteTable
from rowdelta.ops import calls
from rowdelta.specs import PackedSpec, TableSpec, join

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableOptions:
    """How a replica holds the tables of its programs.

    Attributes:
        max_local_bytes: With a row store, the size of the largest table that the replica keeps.
    """

    quantize: Quantize | None = None
    max_local_bytes: int | None = None

    @property
    def names(self) -> str:
        """The arguments that are given, for a message. It is empty if there are none."""
        given = {"quantize": self.quantize, "row_store": self.max_local_bytes}
        return " and ".join(name for name, value in given.items() if value is not None)

    def is_remote(self, nbytes: int) -> bool:
        return self.max_local_bytes is not None and nbytes > self.max_local_bytes


@dataclass(frozen=True)
class TableConversion:
    """The tables of one program that are not held as it was exported, by their tensors' names.

    Attributes:
        quantized: The tables that are quantized, and held whole.
        remote: The others, each with its number in ``remote_tables``.
    """

    quantized: dict[str, RowFormat] = field(default_factory=dict)
    remote: dict[str, int] = field(default_factory=dict)
    remote_tables: list[RemoteTable] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.quantized or self.remote)

    def manifest(self, described: Manifest) -> Manifest:
        """Return a manifest that describes the tables in their new form."""
        collections = {
            path: replace(spec, tables=tuple(self._spec(path, table) for table in spec.tables))
            for path, spec in described.collections.items()
        }
        return replace(described, collections=collections)

    def weights(self, on_meta: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a state on the meta device, with a vector of bytes for each converted table."""
        sizes = {name: len(on_meta[name]) * each.stride for name, each in self.quantized.items()}
        weights = dict(on_meta)
        for name, size in (sizes | dict.fromkeys(self.remote, 0)).items():
            weights[name] = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False)
        return weights

    def rewrite(self, module: fx.GraphModule, state_names: list[str]) -> fx.GraphModule:
        """Return a copy of the module that takes the converted tables. It runs only in Python."""
        module = pipelines.apply(module, [peepholes.drop_tracepoints, peepholes.read_sizes_at_once])
        formats = uses.inputs_with(module, state_names, self.quantized)
        remote = uses.inputs_with(module, state_names, self.remote)
        for part in calls.graph_modules(module):
            bags.split_bags(formats.keys() | remote.keys(), part.graph)
            if remote:
                formats |= fetches.insert_fetches(remote, self.remote_tables, part.graph)
            native.use_kernel(formats, part.graph)
            part.recompile()
        return module

    def _spec(self, path: str, table: TableSpec) -> TableSpec:
        own_name, name = table.tensor_name, join(path, table.tensor_name)
        if name in self.remote:
            dtype = self.remote_tables[self.remote[name]].format.dtype
            return replace(table, dtype=dtype, packed=RemoteSpec(own_name, 0, 0, self.remote[name]))
        if name in self.quantized:
            new = self.quantized[name]
            return replace(table, dtype=new.dtype, packed=PackedSpec(own_name, 0, new.stride))
        return table


def plan(
    options: TableOptions,
    described: Manifest,
    module: fx.GraphModule,
    state_names: list[str],
    source: str,
) -> TableConversion:
    """Convert the tables as ``options`` ask. Log a warning for each that has to stay as it is.

    Raises:
        ArgumentError: The program is quantized already, and has a table that is for the row store.
    """
    conversion = TableConversion()
    obstacle_of = _obstacles(described, module, state_names)
    for first, (fqn, table) in _tables_by_first_name(described).items():
        if table.packed is not None:
            if options.is_remote(table.rows * table.packed.row_bytes):
                raise ArgumentError(
                    f"{source} was quantized before its export, and so cannot read a row store. "
                    "Publish the float program, and let the replica quantize it."
                )
            if options.quantize is not None:
                logger.warning("table %r stays %s, as it was exported", fqn, table.dtype)
            continue
        row_format = RowFormat.of(table.dim, table.dtype, options.quantize)
        is_remote = options.is_remote(table.rows * row_format.stride)
        if options.quantize is not None and not row_format.is_quantized:
            logger.warning("table %r is not quantized: int4 needs an even dimension", fqn)
        if not is_remote and not row_format.is_quantized:
            continue
        names = [first, *(name for name, other in described.tied.items() if other == first)]
        if obstacle := next(filter(None, map(obstacle_of, names)), None):
            logger.warning("table %r is held whole, as floats: %s", fqn, obstacle)
        elif is_remote:
            conversion.remote.update(dict.fromkeys(names, len(conversion.remote_tables)))
            conversion.remote_tables.append(RemoteTable(fqn, table.rows, row_format))
        else:
            conversion.quantized.update(dict.fromkeys(names, row_format))
    return conversion


def _tables_by_first_name(described: Manifest) -> dict[str, tuple[str, TableSpec]]:
    """Return the fqn and spec of each table, by its tensor's name. Tied tables count as one."""
    tables: dict[str, tuple[str, TableSpec]] = {}
    for path, table in described.tables():
        name = join(path, table.tensor_name)
        tables.setdefault(described.tied.get(name, name), (join(path, table.key), table))
    return tables


def _obstacles(
    described: Manifest, module: fx.GraphModule, state_names: list[str]
) -> Callable[[str], str | None]:
    """Return a function that tells why the tensor of some name cannot be converted, if so."""
    tables = {join(path, table.tensor_name) for path, table in described.tables()}
    inputs = uses.inputs_with(module, state_names, {name: name for name in tables})
    other_uses = {name: op for node, name in inputs.items() if (op := uses.other_use(node))}

    def obstacle_of(name: str) -> str | None:
        if name not in tables:
            return f"it is tied to {name!r}"
        return f"the program passes it to {other_uses[name]}" if name in other_uses else None

    return obstacle_of
