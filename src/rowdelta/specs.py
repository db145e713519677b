"""Static descriptions of tables and collections, and their JSON form. ir/ has the schemas.

Nothing here needs torch, so a command that reads only a log's records starts quickly.
"""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
import xxhash

from rowdelta.errors import ArgumentError, FormatError, VersionError

_D = TypeVar("_D")

PROGRAM_FORMAT = 1  # the version of what rowdelta stores in a .pt2; a log has its own

Count = Annotated[int, msgspec.Meta(ge=0)]
IdMapKind = Literal["sorted", "hashed"]  # MCH and HashZch


class Position(NamedTuple):
    """A point in the history of one training run: the run's id and a sequence number."""

    run_id: str
    seq: int


class FeatureType(enum.StrEnum):
    """How a feature is read: pooled, pooled with weights, id by id, or not through a table."""

    ID_LIST = "id_list"
    WEIGHTED_ID_LIST = "weighted_id_list"
    SEQUENCE = "sequence"
    DENSE = "dense"


@dataclass(frozen=True)
class AccessedFeatures:
    """The names of the features of one type that a table or module reads.

    Raises:
        ArgumentError: The type is unknown, or the names are not a list of strings.
    """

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
class AccessedInputs:
    """Which inputs of a program reach which tables, and which are never read.

    Inputs are named as a caller would write them. A tensor is one input, such as ``x['seq']``, and
    so is each feature of a KeyedJaggedTensor.

    Attributes:
        tables: For each table's fqn, the inputs whose values can decide what it looks up.
        unread: The inputs whose values reach no table and no output.
    """

    tables: dict[str, list[str]]
    unread: list[str]


@dataclass(frozen=True)
class IdMapSpec:
    """The managed-collision module that maps raw ids to a table's rows."""

    kind: IdMapKind
    qualname: str


@dataclass(frozen=True)
class PackedSpec:
    """Where a quantized table's rows lie inside its kernel's flat byte buffer."""

    buffer: str
    offset: Count
    row_bytes: Count


@dataclass(frozen=True)
class TableSpec:
    """The description of one table. ``key`` is its fqn relative to its collection."""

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
    unpruned_rows: Count | None = None  # if quantization has kept only the first ``rows``
    is_tensor: bool = False  # ``key`` names a parameter, and not a module that has a ``weight``

    @property
    def tensor_name(self) -> str:
        """The name in the collection of the tensor with the rows (if packed, after export)."""
        return self.packed.buffer if self.packed else self.state_key(self.key)

    def state_key(self, fqn: str) -> str:
        """Return the key in a float model's ``state_dict`` of this table, if it has that fqn."""
        return fqn if self.is_tensor else join(fqn, "weight")


@dataclass(frozen=True)
class CollectionSpec:
    """The description of an embedding collection, which its capture op carries in a graph."""

    qualname: str
    feature_type: FeatureType
    tables: tuple[TableSpec, ...]
    # False where the ids of a table's features arrive as one tensor, as in nn.Embedding.
    keyed: bool = True
    # Children that are named differently in the float model: name here -> name there.
    renamed: dict[str, str] = field(default_factory=dict)
    # The collection's path in the tracked model, and the features declared by that model's modules.
    path: str = ""
    declared: dict[str, list[AccessedFeatures]] = field(default_factory=dict)
    format_version: int = PROGRAM_FORMAT
    # All paths of the collection, and some tracked tables after it, so that lost ones are noticed.
    paths: tuple[str, ...] = ()
    neighbours: tuple[str, ...] = ()

    def declared_at(self, path: str) -> dict[str, list[AccessedFeatures]]:
        """Return ``declared``, keyed for a model that has this collection at ``path``."""
        own = max((p for p in self.paths if path.endswith(p)), key=len, default=self.path)
        prefix = path.removesuffix(own).rstrip(".")
        return {join(prefix, module): features for module, features in self.declared.items()}


@dataclass(frozen=True)
class Pooling:
    """How a table's rows are combined into a bag.

    ``weighted`` is None where the caller chooses. ``padding_idx`` is the row that bags leave out:
    -1 if there is none, and None if that is not known.
    """

    mode: str
    weighted: bool | None = None
    padding_idx: int | None = None

    def conflicts_with(self, other: "Pooling") -> bool:
        paddings = {self.padding_idx, other.padding_idx} - {None}
        is_weighted_once = {self.weighted, other.weighted} == {True, False}
        return self.mode != other.mode or is_weighted_once or len(paddings) > 1

    def __str__(self) -> str:
        mode = f"weighted {self.mode}" if self.weighted else self.mode
        if self.padding_idx in (None, -1):
            return mode
        return f"{mode} with padding_idx={self.padding_idx}"


@dataclass(frozen=True)
class Schema:
    """The names and logical shapes of a model's state, whatever its dtype, sharding or device."""

    tables: dict[str, tuple[Count, Count]]
    dense: dict[str, tuple[Count, ...]]
    # For each managed-collision table, the number of ranks that its raw ids are split over.
    id_maps: dict[str, Count] = field(default_factory=dict)
    # Older snapshots lack the fields from here on, so the fingerprint omits them.
    pooling: dict[str, Pooling] | None = None  # for each table that pools
    id_map_kinds: dict[str, IdMapKind] | None = None
    extra_state: tuple[str, ...] = ()  # the paths of the modules that have extra state

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = sorted(self.tables.items()), sorted(self.dense.items()), sorted(self.id_maps)
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts))

    def dense_key_of(self, fqn: str) -> str | None:
        """Return the name of the dense tensor that another model has as the table ``fqn``."""
        return next((key for key in (join(fqn, "weight"), fqn) if key in self.dense), None)

    def fqn_of(self, key: str) -> str | None:
        """Return the fqn of the table that another model has as the dense tensor ``key``."""
        module, _, name = key.rpartition(".")
        fqn = module if name == "weight" and key not in self.tables else key
        return fqn if fqn in self.tables else None

    def difference(self, target: "Schema") -> str:
        """Describe the first way in which ``target`` differs, for an error message."""
        if words := _first_difference("table", self.tables, target.tables):
            return words
        if words := _first_difference("tensor", self.dense, target.dense):
            return words
        return f"only one side maps raw ids for {sorted(self.id_maps ^ target.id_maps.keys())}"

    def lookup_conflict(self, target: "Schema") -> str | None:
        """Describe the first table whose pooling or raw id map differs in ``target``, if any."""
        for fqn, kind in (self.id_map_kinds or {}).items():
            if (target.id_map_kinds or {}).get(fqn, kind) != kind:
                return f"table {fqn!r} has another kind of managed collision in the target"
        for fqn, ours in (self.pooling or {}).items():
            theirs = (target.pooling or {}).get(fqn, ours)
            if ours.conflicts_with(theirs):
                return f"table {fqn!r} is pooled by {ours}, but by {theirs} in the target"
        return None


def _first_difference(
    kind: str, ours: Mapping[str, tuple[int, ...]], theirs: Mapping[str, tuple[int, ...]]
) -> str | None:
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in theirs:
            return f"the target has no {kind} {name!r}"
        if name not in ours:
            return f"only the target has the {kind} {name!r}"
        if ours[name] != theirs[name]:
            return f"{kind} {name!r} is {ours[name]}, but {theirs[name]} in the target"
    return None


def qualname(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def join(*parts: str) -> str:
    """Join dotted names, any of which may be empty."""
    return ".".join(part for part in parts if part)


def is_within(path: str, root: str) -> bool:
    """Tell whether the dotted name ``path`` is ``root``, or lies inside it."""
    return not root or path == root or path.startswith(f"{root}.")


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decode(text: str | bytes, cls: type[_D], source: str, newest: int | None = None) -> _D:
    """Parse and validate a versioned JSON document. ``source`` names it in errors.

    ``cls`` is a dataclass. ``newest`` is the last version that can be read, if that is not the
    default of its ``format_version``.

    Raises:
        FormatError: The document is damaged, or is too new, which is a VersionError.
    """
    newest = newest or vars(cls)["format_version"]
    try:
        document = msgspec.json.decode(text, type=dict)
        version = document.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise FormatError(f"{source} is damaged: it has no format version")
        if version > newest:
            raise VersionError(
                f"{source} has format version {version}, but this rowdelta reads up to "
                f"version {newest}. Upgrade rowdelta."
            )
        return msgspec.convert(document, cls)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"{source} is damaged: {error}") from error
