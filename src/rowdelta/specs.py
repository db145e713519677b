"""Static descriptions of tables and collections. These are stored as JSON; see ir/."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar

import msgspec
import xxhash

from rowdelta.errors import ArgumentError, FormatError, VersionError

FORMAT_VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0)]
_T = TypeVar("_T")


class FeatureType(enum.StrEnum):
    ID_LIST = "id_list"
    WEIGHTED_ID_LIST = "weighted_id_list"
    SEQUENCE = "sequence"
    DENSE = "dense"


@dataclass(frozen=True)
class AccessedFeatures:
    """Features of one type that a table or module reads."""

    feature_type: FeatureType
    feature_names: list[str]

    def __post_init__(self) -> None:
        if self.feature_type not in list(FeatureType):
            raise ArgumentError(
                f"feature_type {self.feature_type!r} is not one of {', '.join(FeatureType)}"
            )
        names = self.feature_names
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"feature_names must be a list of strings, not {names!r}")
        object.__setattr__(self, "feature_type", FeatureType(self.feature_type))
        object.__setattr__(self, "feature_names", list(names))


@dataclass(frozen=True)
class IdMapSpec:
    """The managed-collision module that maps raw ids to a table's rows."""

    kind: Literal["sorted", "hashed"]
    qualname: str


@dataclass(frozen=True)
class PackedSpec:
    """Where a quantized table's rows lie inside its kernel's flat byte buffer."""

    buffer: str
    offset: Count
    row_bytes: Count


@dataclass(frozen=True)
class TableSpec:
    """One table. ``key`` is its fqn relative to its collection."""

    name: str
    key: str
    rows: Count
    dim: Count
    dtype: str
    pooling: str
    features: tuple[str, ...]
    tracked: bool = True
    id_map: IdMapSpec | None = None
    packed: PackedSpec | None = None


@dataclass(frozen=True)
class CollectionSpec:
    """The description that a capture op carries."""

    qualname: str
    feature_type: FeatureType
    tables: tuple[TableSpec, ...]
    # False where the ids of a table's features arrive as one tensor, as in nn.Embedding.
    keyed: bool = True
    # Children that are named differently in the float model: name here -> name there.
    renamed: dict[str, str] = field(default_factory=dict)
    # Where the collection stood in the tracked model, and what that model's modules declared.
    path: str = ""
    declared: dict[str, list[AccessedFeatures]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Schema:
    """The names and logical shapes of a model's state, whatever its dtype, sharding or device."""

    tables: dict[str, tuple[Count, Count]]
    dense: dict[str, tuple[Count, ...]]
    # For each managed-collision table, the number of ranks that its raw ids are split over.
    id_maps: dict[str, Count] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        parts = sorted(self.tables.items()), sorted(self.dense.items()), sorted(self.id_maps)
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts))

    def difference(self, target: "Schema") -> str:
        """Words for the first way in which ``target`` differs."""
        pairs: list[tuple[str, Mapping[str, tuple[int, ...]], Mapping[str, tuple[int, ...]]]]
        pairs = [("table", self.tables, target.tables), ("tensor", self.dense, target.dense)]
        for kind, ours, theirs in pairs:
            for name in sorted(ours.keys() | theirs.keys()):
                if name not in theirs:
                    return f"the target has no {kind} {name!r}"
                if name not in ours:
                    return f"only the target has the {kind} {name!r}"
                if ours[name] != theirs[name]:
                    return f"{kind} {name!r} is {ours[name]}, but {theirs[name]} in the target"
        return f"only one side maps raw ids for {sorted(self.id_maps ^ target.id_maps.keys())}"


def qualname(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def join(*parts: str) -> str:
    """Join dotted names, any of which may be empty."""
    return ".".join(part for part in parts if part)


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decode(text: str | bytes, cls: type[_T], source: str) -> _T:
    """Parse and validate a versioned JSON document. ``source`` names it in errors."""
    try:
        document = msgspec.json.decode(text, type=dict)
        version = document.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise FormatError(f"{source} is damaged: it has no format version")
        if version > FORMAT_VERSION:
            raise VersionError(
                f"{source} has format version {version}, but this rowdelta reads up to "
                f"version {FORMAT_VERSION}. Upgrade rowdelta."
            )
        return msgspec.convert(document, cls)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{source} is damaged: {error}") from error
