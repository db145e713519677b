"""Works out which of a program's inputs reach each table, and which nothing reads."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta._compat import torchrec_jagged
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.analysis import dataflow
from rowdelta.ir.analysis.dataflow import InputRef, InputRefs, Provenance, of_parts, sources_in
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.passes.in_place import STATE, editable_graph
from rowdelta.ir.pt2.constants import lacks_values
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.model.storage.scratch import collection_path, is_scratch
from rowdelta.ops import capture, lookup
from rowdelta.specs import AccessedInputs, join

_MOST_KEYS = 10_000  # a longer constant is not taken for a permutation of keys


def with_inputs(described: Manifest, program: ExportedProgram) -> Manifest:
    """Return the manifest with its ``inputs``, which are worked out from the graph if missing."""
    if described.inputs is not None:
        return described
    inputs = _ProgramInputs(Signature.of(program, []))
    lookups = _TableLookups(described)
    graph = editable_graph(program)  # its captures are plain calls, even after decomposition
    names = [node.meta[STATE] for node in graph.find_nodes(op="placeholder") if STATE in node.meta]
    state = [_of_state(name, program, lookups.weights) for name in names]
    outputs = dataflow.follow(graph, program.graph_module, state + inputs.leaves, lookups.visit)

    changed = [value for name, value in zip(names, state, strict=True) if not is_scratch(name)]
    read = sources_in([outputs, changed]).union(*lookups.sources.values())
    tables = {
        fqn: inputs.names_of(inputs.without_offsets(sources))
        for fqn, sources in sorted(lookups.sources.items())
    }
    read_names = set(inputs.names_of(read))
    unread = [name for name in inputs.names if name not in read_names]
    return replace(described, inputs=AccessedInputs(tables, unread))


def _of_state(name: str, program: ExportedProgram, weights: Container[str]) -> Provenance:
    if name in weights:
        return Provenance(state=name, tables=frozenset([name]))
    constant = program.constants.get(name)
    if isinstance(constant, Tensor) and not lacks_values(constant) and not is_scratch(name):
        may_be_an_order = constant.dtype in (torch.int32, torch.int64) and constant.dim() == 1
        if may_be_an_order and len(constant) <= _MOST_KEYS:
            return Provenance(state=name, constant=constant.tolist())
    return Provenance(state=name)


class _ProgramInputs:
    """The name of each input, by its number, and the provenance of each leaf of a call."""

    def __init__(self, signature: Signature) -> None:
        self.names: list[str] = []
        self.leaves: list[Provenance] = []
        self._all_lengths: list[InputRefs] = []  # of each batch that has several keys
        leaf_names = signature.input_names()
        for spec in _leaves(signature.in_spec):
            span = slice(len(self.leaves), len(self.leaves) + spec.num_leaves)
            name, slots = leaf_names[span][0].removesuffix(".values()"), signature.slots[span]
            if spec.type is KeyedJaggedTensor:
                self._add_batch(name, spec.context, slots)
            elif slots[0].dtype is None and not slots[0].symbolic:
                self.leaves.append(Provenance())
            else:
                sources = frozenset([InputRef(len(self.names))])
                self.names.append(name)
                self.leaves += [Provenance(sources) for _ in slots]

    def names_of(self, sources: Iterable[InputRef]) -> list[str]:
        return [self.names[number] for number in sorted({source.number for source in sources})]

    def without_offsets(self, sources: set[InputRef]) -> set[InputRef]:
        """Drop the lengths of a whole batch, which TorchRec sums to find one feature's bags."""
        for lengths in self._all_lengths:
            has_values = any(InputRef(source.number) in sources for source in lengths)
            if has_values and lengths <= sources:
                sources = sources - lengths
        return sources

    def _add_batch(self, name: str, keys: list[str], slots: list[Slot]) -> None:
        numbers = range(len(self.names), len(self.names) + len(keys))
        self.names += [f"{name}[{key!r}]" for key in keys]
        fields = dict(zip(torchrec_jagged.JAGGED_FIELDS[KeyedJaggedTensor], slots, strict=False))
        has_one_batch_size = fields.get("stride_per_key_per_rank", Slot()).dtype is None
        for field in fields:
            is_lengths = field not in ("values", "weights")
            parts = [frozenset([InputRef(number, is_lengths)]) for number in numbers]
            self.leaves.append(of_parts(parts, field == "lengths" and has_one_batch_size))
        if len(keys) > 1:
            self._all_lengths.append(frozenset(InputRef(number, True) for number in numbers))


def _leaves(spec: pytree.TreeSpec) -> Iterator[pytree.TreeSpec]:
    """Yield the leaves of a pytree spec, counting each jagged tensor as one."""
    if spec.is_leaf() or spec.type in (KeyedJaggedTensor, JaggedTensor):
        yield spec
        return
    for child in spec.children():
        yield from _leaves(child)


class _TableLookups:
    """Collects the sources of each table's lookups, by fqn.

    Attributes:
        weights: The fqn of each float table, by the name of its tensor.
    """

    def __init__(self, described: Manifest) -> None:
        self.sources: dict[str, set[InputRef]] = {}
        self.weights: dict[str, str] = {}
        self._collections = described.collections
        for path, table in described.tables():
            self.sources[join(path, table.key)] = set()
            if table.packed is None:
                self.weights[join(path, table.tensor_name)] = join(path, table.key)

    def visit(self, node: fx.Node, arguments: dict[str, Any]) -> None:
        if node.target is capture.op:
            self._captured(arguments)
        elif node.target is lookup.op:
            routes = arguments["routes"]
            for key, index in zip(routes[::3], routes[1::3], strict=True):
                self._looked_up(
                    arguments["weights"][index], dataflow.lookup_sources(arguments, key)
                )
        elif dataflow.is_lookup(node):
            rows, *others = arguments.values()
            self._looked_up(rows, sources_in(others))

    def _looked_up(self, rows: Provenance, sources: InputRefs) -> None:
        for name in rows.tables:
            self.sources[self.weights[name]] |= sources

    def _captured(self, arguments: dict[str, Any]) -> None:
        """Record a capture, which covers lookups that cannot be followed, like quantized ones."""
        path = collection_path(arguments["marks"].state or "")
        spec = self._collections.get(path)
        if spec is None:
            return
        batch = sources_in([arguments["values"], arguments["lengths"]])
        keys = iter(arguments["routes"][::3])
        for table in spec.tables:
            sources = self.sources[join(path, table.key)]
            if spec.keyed and table.tracked:
                for _, key in zip(table.features, keys, strict=False):
                    sources |= dataflow.lookup_sources(arguments, key) if key >= 0 else set()
            elif table.tracked:  # it has one route, whose key is -1 in another table's lookup
                sources |= batch if next(keys) >= 0 else set()
            elif table.packed is not None:
                sources |= batch
