"""What a program says about itself. ir/manifest.schema.json is the schema."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from torch.export import ExportedProgram

from rowdelta import specs
from rowdelta.errors import FormatError
from rowdelta.ir.pt2.boundaries import ModuleCall
from rowdelta.model.storage.scratch import collection_path
from rowdelta.ops.calls import described_buffers
from rowdelta.specs import AccessedFeatures, AccessedInputs, CollectionSpec, is_within, join

META_KEY = "rowdelta"
_INPUTS = "_rowdelta_inputs"  # the attribute of a loaded program that holds its manifest's
_TRACE = "_rowdelta_trace"  # and the one that holds its ``TraceMetadata``


@dataclass(frozen=True)
class ModuleRecord:
    """A serializable module: its settings, or else the ``problem`` that kept them from the file."""

    qualname: str
    settings: Any = None
    problem: str | None = None
    training: bool = False
    same_as: str | None = None  # the first path of a module that the model holds twice


@dataclass(frozen=True)
class Manifest:
    """The mappings are keyed by module path. ``calls`` holds for the graph with this digest."""

    collections: dict[str, CollectionSpec]
    declared: dict[str, list[AccessedFeatures]] = field(default_factory=dict)
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    calls: list[ModuleCall] = field(default_factory=list)
    graph_digest: str = ""
    # As of the export: decomposition adds guards against size 1 that the graph does not need.
    guards: list[str] | None = None
    method: str = "forward"  # of the model, that the graph was traced from
    inputs: AccessedInputs | None = None  # the first release did not record them
    has_weights: bool = True  # False if some of the state_dict was on the meta device
    # Keys without values that are one tensor, each with the first. torch's files do not tell.
    tied: dict[str, str] = field(default_factory=dict)
    # The next two are None unless ``rowdelta.export`` has recorded them.
    training: bool | None = None  # its argument of that name
    attributes: dict[str, str] | None = None  # a digest of each attribute that the trace read
    constants: dict[str, str] = field(default_factory=dict)  # in a package: those of its tensors
    frozen_copy: str | None = None  # a parameter of which ``load`` finds that only a copy is read
    format_version: int = specs.PROGRAM_FORMAT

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
        return [
            join(path, table.key)
            for path, spec in self.collections.items()
            for table in spec.tables
            if not table.tracked
        ]


def outermost(paths: Sequence[str]) -> list[str]:
    """Those of ``paths``, given in the order of a walk, that lie inside none of the others."""
    found: list[str] = []
    for path in paths:
        if not found or not is_within(path, found[-1]):
            found.append(path)
    return found


def from_captures(captures: Iterable[tuple[str, CollectionSpec]], source: str) -> Manifest:
    """The manifest of a plain export, from each capture op's marks name and description."""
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
    if text := program.graph_module.meta.get("custom", {}).get(META_KEY):
        return specs.decode(text, Manifest, source)
    return from_captures(described_buffers(program), source)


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
    """None for a module that is not a loaded program."""
    return TraceMetadata(*vars(module).get(_TRACE, ())) if _INPUTS in vars(module) else None


def remembered_inputs(program: nn.Module) -> AccessedInputs | None:
    return vars(program).get(_INPUTS)
