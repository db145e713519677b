"""The manifest, in which a program describes itself. Its schema is ir/manifest.schema.json."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import xxhash
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ArgumentSpec, ConstantArgument

from rowdelta import specs
from rowdelta._compat.torch_export import OpOverload, pytree
from rowdelta.errors import ExportError, FormatError
from rowdelta.model.storage.scratch import collection_path
from rowdelta.ops.calls import described_buffers
from rowdelta.specs import (
    AccessedFeatures,
    AccessedInputs,
    CollectionSpec,
    TableSpec,
    is_within,
    join,
)

META_KEY = "rowdelta"  # of the manifest, in a graph's custom metadata
# The attributes in which a loaded program keeps its manifest's ``inputs``, and ``TraceMetadata``.
_INPUTS, _TRACE = "_rowdelta_inputs", "_rowdelta_trace"


NonFinite = Literal["nan", "inf", "-inf"]


def keep_non_finite(record: Any) -> None:
    """Make a frozen record's ``constant`` and ``non_finite`` agree.

    JSON turns NaN and the infinities into null, so ``non_finite`` carries such a constant as text.
    """
    if record.non_finite is not None:
        vars(record)["constant"] = float(record.non_finite)
    elif isinstance(record.constant, float) and not math.isfinite(record.constant):
        vars(record)["non_finite"] = str(record.constant)


@dataclass(frozen=True)
class ModuleRecord:
    """A serializable module: its settings, or else the ``problem`` that kept them from the file."""

    qualname: str
    settings: Any = None
    problem: str | None = None
    training: bool = False
    same_as: str | None = None  # the first path of a module that the model holds twice
    # The settings as Python's json module writes them, if they hold NaN or an infinity.
    non_finite_settings: str | None = None

    def __post_init__(self) -> None:
        if self.non_finite_settings is not None:
            vars(self)["settings"] = json.loads(self.non_finite_settings)
            return
        try:
            json.dumps(self.settings, allow_nan=False)
        except ValueError:
            vars(self)["non_finite_settings"] = json.dumps(self.settings)


@dataclass(frozen=True)
class CallArgument:
    """An input or output of a module call: a graph node, by name, or else a constant."""

    node: str | None = None
    constant: Any = None
    non_finite: NonFinite | None = None

    def __post_init__(self) -> None:
        keep_non_finite(self)


@dataclass(frozen=True)
class ModuleCall:
    """One call of the module at ``path``: its flat inputs and outputs, and how they nest."""

    path: str
    in_spec: str
    out_spec: str
    inputs: list[CallArgument]
    outputs: list[CallArgument]


@dataclass(frozen=True)
class Manifest:
    """What a program records of its model and its trace. Modules are named by their paths."""

    collections: dict[str, CollectionSpec]
    declared: dict[str, list[AccessedFeatures]] = field(default_factory=dict)
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    calls: list[ModuleCall] = field(default_factory=list)
    graph_digest: str = ""  # of the graph whose nodes ``calls`` names
    # As of the export: decomposition adds guards against size 1 that the graph does not need.
    guards: list[str] | None = None
    method: str = "forward"  # the model's method that was traced
    # The parameters that positional arguments go to. If None, those of the example, in its order.
    positional: list[str] | None = None
    inputs: AccessedInputs | None = None  # None in older files
    has_weights: bool = True  # False if some of the state_dict was on the meta device
    # The first key of each tied weight that has no values. torch's files do not record such ties.
    tied: dict[str, str] = field(default_factory=dict)
    # The next two are None unless ``rowdelta.export`` has recorded them.
    training: bool | None = None  # the argument of ``export``
    attributes: dict[str, str] | None = None  # a digest of each attribute that the trace read
    constants: dict[str, str] = field(default_factory=dict)  # their digests, in a package
    frozen_copy: str | None = None  # a parameter of which ``load`` finds that only a copy is read
    format_version: int = specs.PROGRAM_FORMAT

    def tables(self) -> Iterator[tuple[str, TableSpec]]:
        """Yield each table, after the path of its collection."""
        return ((path, table) for path, spec in self.collections.items() for table in spec.tables)

    def accessed_features(self) -> dict[str, list[AccessedFeatures]]:
        accessed = {
            join(path, table.key): [AccessedFeatures(spec.feature_type, list(table.features))]
            for path, spec in self.collections.items()
            for table in spec.tables
        }
        for path, features in self.declared.items():
            accessed.setdefault(path, []).extend(features)
        return dict(sorted(accessed.items()))

    def skipped_tables(self) -> list[str]:
        return [join(path, table.key) for path, table in self.tables() if not table.tracked]


def outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie inside none of the others. ``paths`` must be in preorder."""
    found: list[str] = []
    for path in paths:
        if not found or not is_within(path, found[-1]):
            found.append(path)
    return found


def from_captures(captures: Iterable[tuple[str, CollectionSpec]], source: str) -> Manifest:
    """Make a manifest for a plain export, from each capture op's marks name and description."""
    collections: dict[str, CollectionSpec] = {}
    declared: dict[str, list[AccessedFeatures]] = {}
    for marks_name, spec in captures:
        path = collection_path(marks_name)
        declared |= spec.declared_at(path)
        collections[path] = spec
    if not collections:
        raise FormatError(
            f"{source} is not described by rowdelta: it has no capture op. "
            "Export the model with rowdelta.export, or track it before torch.export.export."
        )
    located = {path: replace(s, path=path, declared={}) for path, s in collections.items()}
    return Manifest(located, declared)


def of_program(program: ExportedProgram, source: str = "the program") -> Manifest:
    """Return the manifest that ``export`` recorded, or else one made from the capture ops."""
    if text := program.graph_module.meta.get("custom", {}).get(META_KEY):
        return specs.decode(text, Manifest, source)
    return from_captures(described_buffers(program), source)


def take_module_calls(program: ExportedProgram) -> list[ModuleCall]:
    """Remove the submodules' call signatures from ``program``, and return them for its manifest.

    A rebuild needs them to call the real modules. Left in the program, they make ``unflatten``
    permute every KeyedTensor, and break ``run_decompositions`` on an unused output.
    """
    calls = []
    for entry in program.module_call_graph[1:]:
        signature = entry.signature
        if signature is None:
            continue
        entry.signature = None
        if not signature.inputs and not signature.outputs:
            continue  # a module with two paths, which was called only by the other
        path = entry.fqn.partition("@")[0]  # a second call is named path@1
        try:
            in_spec = pytree.treespec_dumps(signature.in_spec)
            out_spec = pytree.treespec_dumps(signature.out_spec)
        except NotImplementedError as error:
            raise ExportError(
                f"{path!r} takes or returns a type that cannot be saved: {error}"
            ) from error
        inputs = [_from_spec(argument) for argument in signature.inputs]
        outputs = [_from_spec(argument) for argument in signature.outputs]
        calls.append(ModuleCall(path, in_spec, out_spec, inputs, outputs))
    return calls


def _from_spec(argument: ArgumentSpec) -> CallArgument:
    if isinstance(argument, ConstantArgument):
        return CallArgument(constant=argument.value)
    return CallArgument(node=argument.name)


def graph_digest(graph: fx.Graph) -> str:
    """Return a hash of the graph's node names and ops.

    Saving and loading keep it the same. A pass that could change what a name means changes it.
    """
    ops = [
        (node.name, str(node.target))
        for node in graph.nodes
        if isinstance(node.target, OpOverload) and node.users
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(ops).encode())


class TraceMetadata(NamedTuple):
    """How a loaded program was traced: the fields of its manifest that have these names."""

    training: bool | None = None
    attributes: dict[str, str] | None = None
    frozen_copy: str | None = None


def remember(program: nn.Module, described: Manifest) -> None:
    """Keep on a loaded program what it needs of its manifest."""
    vars(program)[_INPUTS] = described.inputs
    vars(program)[_TRACE] = described.training, described.attributes, described.frozen_copy


def remembered_trace(module: nn.Module) -> TraceMetadata | None:
    """Return how a loaded program was traced, or None for any other module."""
    return TraceMetadata(*vars(module).get(_TRACE, ())) if _INPUTS in vars(module) else None


def remembered_inputs(program: nn.Module) -> AccessedInputs | None:
    return vars(program).get(_INPUTS)
