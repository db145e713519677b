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
from rowdelta.ir.analysis import flow
from rowdelta.ir.analysis.flow_keys import lookup_sources
from rowdelta.ir.analysis.sources import Flow, Source, Sources, of_parts, sources_in
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.pt2.constants import lacks_values
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime.graph import STATE, editable_graph
from rowdelta.model.storage.scratch import collection_path, is_scratch
from rowdelta.ops import capture, lookup
from rowdelta.specs import AccessedInputs, join

_MOST_KEYS = 10_000  # a longer constant is no order of keys


def completed(described: Manifest, program: ExportedProgram) -> Manifest:
    """The manifest, with its ``inputs`` worked out unless it has them."""
    if described.inputs is not None:
        return described
    inputs = _Inputs(Signature.of(program, []))
    lookups = _Lookups(described)
    graph = editable_graph(program)  # its captures are plain calls, even after decomposition
    names = [node.meta[STATE] for node in graph.find_nodes(op="placeholder") if STATE in node.meta]
    state = [_state_flow(name, program, lookups.weights) for name in names]
    outputs = flow.follow(graph, program.graph_module, state + inputs.flows, lookups.visit)

    changed = [value for name, value in zip(names, state, strict=True) if not is_scratch(name)]
    read = sources_in([outputs, changed]).union(*lookups.sources.values())
    tables = {
        fqn: inputs.names_of(inputs.without_bookkeeping(sources))
        for fqn, sources in sorted(lookups.sources.items())
    }
    read_names = set(inputs.names_of(read))
    unread = [name for name in inputs.names if name not in read_names]
    return replace(described, inputs=AccessedInputs(tables, unread))


def _state_flow(name: str, program: ExportedProgram, weights: Container[str]) -> Flow:
    if name in weights:
        return Flow(state=name, tables=frozenset([name]))
    constant = program.constants.get(name)
    if not isinstance(constant, Tensor) or lacks_values(constant) or is_scratch(name):
        return Flow(state=name)
    may_be_an_order = constant.dtype in (torch.int32, torch.int64) and constant.dim() == 1
    if may_be_an_order and len(constant) <= _MOST_KEYS:
        return Flow(state=name, constant=constant.tolist())
    return Flow(state=name)


class _Inputs:
    """What a caller calls each input, by its number, and a flow for each leaf of a call."""

    def __init__(self, signature: Signature) -> None:
        self.names: list[str] = []
        self.flows: list[Flow] = []
        self._all_lengths: list[Sources] = []  # of each batch that has several keys
        leaf_names = signature.input_names()
        for spec in _leaves(signature.in_spec):
            leaves = slice(len(self.flows), len(self.flows) + spec.num_leaves)
            name, slots = leaf_names[leaves][0].removesuffix(".values()"), signature.slots[leaves]
            if spec.type is KeyedJaggedTensor:
                self._add_batch(name, spec.context, slots)
            elif slots[0].dtype is None and not slots[0].symbolic:
                self.flows.append(Flow())
            else:
                sources = frozenset([Source(len(self.names))])
                self.names.append(name)
                self.flows += [Flow(sources) for _ in slots]

    def names_of(self, sources: Iterable[Source]) -> list[str]:
        return [self.names[number] for number in sorted({source.number for source in sources})]

    def without_bookkeeping(self, sources: set[Source]) -> set[Source]:
        """To find one feature's bags, TorchRec may sum the lengths of every feature."""
        for lengths in self._all_lengths:
            has_values = any(Source(source.number) in sources for source in lengths)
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
            parts = [frozenset([Source(number, is_lengths)]) for number in numbers]
            self.flows.append(of_parts(parts, field == "lengths" and has_one_batch_size))
        if len(keys) > 1:
            self._all_lengths.append(frozenset(Source(number, True) for number in numbers))


def _leaves(spec: pytree.TreeSpec) -> Iterator[pytree.TreeSpec]:
    """With each jagged tensor as one."""
    if spec.is_leaf() or spec.type in (KeyedJaggedTensor, JaggedTensor):
        yield spec
        return
    for child in spec.children():
        yield from _leaves(child)


class _Lookups:
    """Collects the sources of each table's lookups, by fqn.

    Attributes:
        weights: The fqn of each float table, by the name of its tensor.
    """

    def __init__(self, described: Manifest) -> None:
        self.sources: dict[str, set[Source]] = {}
        self.weights: dict[str, str] = {}
        self._collections = described.collections
        for path, spec in described.collections.items():
            for table in spec.tables:
                self.sources[join(path, table.key)] = set()
                if table.packed is None:
                    self.weights[join(path, table.tensor_name)] = join(path, table.key)

    def visit(self, node: fx.Node, arguments: dict[str, Any]) -> None:
        if node.target is capture.op:
            self._captured(arguments)
        elif node.target is lookup.op:
            routes = arguments["routes"]
            for key, index in zip(routes[::3], routes[1::3], strict=True):
                self._looked_up(arguments["weights"][index], lookup_sources(arguments, key))
        elif flow.is_lookup(node):
            rows, *others = arguments.values()
            self._looked_up(rows, sources_in(others))

    def _looked_up(self, rows: Flow, sources: Sources) -> None:
        for name in rows.tables:
            self.sources[self.weights[name]] |= sources

    def _captured(self, arguments: dict[str, Any]) -> None:
        """It tells of the tables whose lookups cannot be followed, such as quantized ones."""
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
                    sources |= lookup_sources(arguments, key) if key >= 0 else set()
            elif not spec.keyed or table.packed is not None:
                sources |= batch
