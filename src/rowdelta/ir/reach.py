"""Works out which of a program's inputs reach each table, and which nothing reads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx
from torch.export import ExportedProgram
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta.ir import flow
from rowdelta.ir.flow import Flow, Sources
from rowdelta.ir.graph import STATE, editable_graph
from rowdelta.ir.manifest import Manifest
from rowdelta.ir.signature import Signature
from rowdelta.model.scratch import collection_path, is_scratch
from rowdelta.ops import capture, lookup
from rowdelta.private import torch_export
from rowdelta.private.torch_export import pytree
from rowdelta.specs import AccessedInputs, CollectionSpec, TableSpec, join

_INDEXING = ("embedding", "index", "index_select", "gather", "take_along_dim")


class _Input(NamedTuple):
    """What a caller calls an input, and its key if it is a feature of a KeyedJaggedTensor."""

    name: str
    key: str | None = None


def completed(described: Manifest, program: ExportedProgram) -> Manifest:
    """The manifest, with its ``inputs`` worked out unless it has them."""
    if described.inputs is not None:
        return described
    inputs: list[_Input] = []
    graph = editable_graph(program)  # its captures are plain calls, even after decomposition
    placeholders = graph.find_nodes(op="placeholder")
    given = [node for node in placeholders if STATE not in node.meta]
    flows = {node: Flow(state=node.meta[STATE]) for node in placeholders if STATE in node.meta}
    flows |= zip(given, _input_flows(Signature.of(program, []), inputs), strict=True)

    lookups = _Lookups(described, inputs)
    ordered = [flows[node] for node in placeholders]
    outputs = flow.follow(graph, program.graph_module, ordered, lookups.visit)
    state = [value for value in ordered if value.state is not None and not is_scratch(value.state)]
    read = flow.sources_in([outputs, state]).union(*lookups.sources.values())
    tables = {
        fqn: [inputs[number].name for number in sorted(sources)]
        for fqn, sources in sorted(lookups.sources.items())
    }
    unread = [name for number, (name, _) in enumerate(inputs) if number not in read]
    return replace(described, inputs=AccessedInputs(tables, unread))


def _input_flows(signature: Signature, inputs: list[_Input]) -> Iterator[Flow]:
    """A flow for each leaf of a call. Adds what they come from to ``inputs``."""

    def add(name: str, key: str | None = None) -> Sources:
        inputs.append(_Input(name, key))
        return frozenset([len(inputs) - 1])

    names, position = signature.input_names(), 0
    for spec in _leaves(signature.in_spec):
        name, slot = names[position], signature.slots[position]
        position += spec.num_leaves
        if spec.is_leaf():
            is_constant = slot.dtype is None and not slot.symbolic
            yield Flow() if is_constant else Flow(add(name))
            continue
        name = name.removesuffix(".values()")
        if spec.type is KeyedJaggedTensor:
            parts = [add(f"{name}[{key!r}]", key) for key in spec.context]
            yield from (flow.of_parts(parts) for _ in range(spec.num_leaves))
        else:
            sources = add(name)
            yield from (Flow(sources) for _ in range(spec.num_leaves))


def _leaves(spec: pytree.TreeSpec) -> Iterator[pytree.TreeSpec]:
    """With each jagged tensor as one."""
    if spec.is_leaf() or spec.type in (KeyedJaggedTensor, JaggedTensor):
        yield spec
        return
    for child in spec.children():
        yield from _leaves(child)


class _Lookups:
    """Collects the sources of each table's lookups, by fqn."""

    def __init__(self, described: Manifest, inputs: list[_Input]) -> None:
        self.sources: dict[str, set[int]] = {}
        self._collections = described.collections
        self._inputs = inputs
        self._by_weight: dict[str, tuple[str, CollectionSpec, TableSpec]] = {}
        for path, spec in described.collections.items():
            for table in spec.tables:
                self.sources[join(path, table.key)] = set()
                self._by_weight[join(path, table.tensor_name)] = (path, spec, table)
        # A collection's capture tells its keys apart better than its lookups do.
        self._plain_weights = {
            name for name, (_, spec, _) in self._by_weight.items() if not spec.keyed
        }

    def visit(self, node: fx.Node, arguments: dict[str, Any]) -> None:
        name = (torch_export.op_name(node) or "").removeprefix("aten::")
        if node.target is capture.op:
            self._captured(arguments)
        elif node.target is lookup.op:
            routes = arguments["routes"]
            for key, index in zip(routes[::3], routes[1::3], strict=True):
                self._looked_up(arguments["weights"][index], flow.lookup_sources(arguments, key))
        elif name in _INDEXING or torch_export.is_embedding_bag(node):
            weight, *others = arguments.values()
            if isinstance(weight, Flow) and weight.state in self._plain_weights:
                self._looked_up(weight, flow.sources_in(others))

    def _looked_up(self, weight: Flow, sources: Sources) -> None:
        if weight.state in self._by_weight:
            self._add(*self._by_weight[weight.state], sources)

    def _captured(self, arguments: dict[str, Any]) -> None:
        path = collection_path(arguments["marks"].state or "")
        spec = self._collections.get(path)
        if spec is None:
            return
        batch = flow.sources_in([arguments["values"], arguments["lengths"]])
        keys = iter(arguments["routes"][::3])
        for table in spec.tables:
            if not spec.keyed or not table.tracked:
                self._add(path, spec, table, batch)
                continue
            for _, key in zip(table.features, keys, strict=False):
                if key >= 0:
                    self._add(path, spec, table, flow.lookup_sources(arguments, key))

    def _add(self, path: str, spec: CollectionSpec, table: TableSpec, sources: Sources) -> None:
        """Where the keys of a batch could not be told apart, the table's own names do that."""
        keys = {self._inputs[number].key for number in sources}
        if spec.keyed and not keys.isdisjoint(table.features):
            wanted = {None, *table.features}
            sources = frozenset(n for n in sources if self._inputs[n].key in wanted)
        self.sources[join(path, table.key)] |= sources
