"""Maps the names in a log to a target's names, by a replica's ``rename`` and ``subset``."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from rowdelta._utils.arguments import check_flag, check_type
from rowdelta.errors import DeltaError
from rowdelta.log.format.projection import Projection
from rowdelta.specs import Schema, join


@dataclass(frozen=True)
class NameMapping:
    """A replica's ``rename``, as (old, new) prefixes with the longest first, and its ``subset``."""

    rename: tuple[tuple[str, str], ...] = ()
    subset: bool = False

    @staticmethod
    def of(rename: Mapping[str, str] | None, subset: bool) -> "NameMapping":
        check_type("rename", rename, Mapping | None, "a dict of prefixes")
        check_flag("subset", subset)
        pairs = list((rename or {}).items())
        for old, new in pairs:
            check_type("each key of rename", old, str, "a prefix")
            check_type("each value of rename", new, str, "a prefix")
        pairs.sort(key=lambda pair: (-len(pair[0]), pair))
        return NameMapping(tuple(pairs), subset)

    @property
    def is_plain(self) -> bool:
        return not self.rename and not self.subset

    def project(self, source: Schema, target: Schema) -> Projection:
        """Choose and rename the log's tables and tensors, without checking that they fit."""
        tables, dense = self.apply(source.tables), self.apply(source.dense)
        if self.subset:
            tables = {fqn: ours for fqn, ours in tables.items() if _has_table(target, ours)}
            dense = {name: ours for name, ours in dense.items() if _has_tensor(target, ours)}
        return Projection(source, tables, dense, self.apply(source.extra_state))

    def unused_prefix(self, source: Schema) -> str | None:
        """Return a prefix in ``rename`` that no name of the log begins with, if any."""
        names = [*source.tables, *source.dense]
        for old, _ in self.rename:
            if not any(_with_dot(name).startswith(old) for name in names):
                return old
        return None

    def as_arguments(self) -> str:
        arguments = []
        if self.rename:
            arguments.append(f"rename={dict(self.rename)!r}")
        if self.subset:
            arguments.append("subset=True")
        return " and ".join(arguments)

    def apply(self, names: Iterable[str]) -> dict[str, str]:
        """Return the target's name for each of the log's names.

        If ``a.w`` is renamed to ``b.w`` and the log has a ``b.w`` too, that is a DeltaError, except
        that under ``subset`` the log's own ``b.w`` is left out.
        """
        theirs: dict[str, str] = {}  # by the target's name
        untouched = []
        for name in names:
            ours = self._renamed(name)
            if ours is None:
                untouched.append(name)
            elif theirs.setdefault(ours, name) != name:
                raise _clash(theirs[ours], name, ours)
        for name in untouched:
            if theirs.setdefault(name, name) != name and not self.subset:
                raise _clash(theirs[name], name, name)
        return {name: ours for ours, name in theirs.items()}

    def _renamed(self, name: str) -> str | None:
        for old, new in self.rename:
            if _with_dot(name).startswith(old):
                return (new + _with_dot(name).removeprefix(old)).strip(".")
        return None


def candidates(source: Schema, target: Schema) -> Iterator[NameMapping]:
    """Yield mappings that might fit the log to the target, the simplest first."""
    fqn = next(iter(target.tables))
    renames = []
    for theirs, shape in source.tables.items():
        if shape == target.tables[fqn]:
            renames += _prefix_pairs(theirs, fqn)
    for subset in (False, True):
        yield NameMapping((), subset)
        for pair in renames:
            yield NameMapping((pair,), subset)


def _prefix_pairs(theirs: str, ours: str) -> list[tuple[str, str]]:
    """Return the rename that turns one name into the other, if they differ only in a prefix."""
    old, new = _with_dot(theirs).split(".")[:-1], _with_dot(ours).split(".")[:-1]
    if old == new or (old and new and old[-1] != new[-1]):
        return []
    while old and new and old[-1] == new[-1]:
        old.pop()
        new.pop()
    return [(_with_dot(join(*old)), _with_dot(join(*new)))]


def _with_dot(name: str) -> str:
    """Append a dot, so that the prefix ``model.`` also matches a table named ``model``."""
    return f"{name}." if name else ""


def _has_table(target: Schema, fqn: str) -> bool:
    """Look in the dense state too, where a plain export keeps a table that forward never calls."""
    return fqn in target.tables or target.dense_key_of(fqn) is not None


def _has_tensor(target: Schema, key: str) -> bool:
    return key in target.dense or target.fqn_of(key) is not None


def _clash(first: str, second: str, ours: str) -> DeltaError:
    return DeltaError(f"rename gives both {first!r} and {second!r} the name {ours!r}")
