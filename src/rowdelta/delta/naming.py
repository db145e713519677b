"""``rename`` and ``subset``: how the names in a log become a target's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from rowdelta._utils.arguments import check_flag, check_type
from rowdelta.errors import DeltaError
from rowdelta.log.format.projection import Projection
from rowdelta.specs import Schema, join


@dataclass(frozen=True)
class Naming:
    """A replica's ``rename``, with the longest prefix first, and its ``subset``."""

    rename: tuple[tuple[str, str], ...] = ()
    subset: bool = False

    @staticmethod
    def of(rename: Mapping[str, str] | None, subset: bool) -> "Naming":
        check_type("rename", rename, Mapping | None, "a dict of prefixes")
        check_flag("subset", subset)
        pairs = list((rename or {}).items())
        for old, new in pairs:
            check_type("each key of rename", old, str, "a prefix")
            check_type("each value of rename", new, str, "a prefix")
        pairs.sort(key=lambda pair: (-len(pair[0]), pair))
        return Naming(tuple(pairs), subset)

    @property
    def is_plain(self) -> bool:
        return not self.rename and not self.subset

    def project(self, source: Schema, target: Schema) -> Projection:
        """It does not check that the result fits ``target``."""
        tables, dense = self.apply(source.tables), self.apply(source.dense)
        if self.subset:
            tables = {fqn: ours for fqn, ours in tables.items() if _has_table(target, ours)}
            dense = {name: ours for name, ours in dense.items() if ours in target.dense}
        return Projection(source, tables, dense, self.apply(source.extra_state))

    def unused_prefix(self, source: Schema) -> str | None:
        """One that no name of the log begins with."""
        names = [*source.tables, *source.dense]
        for old, _ in self.rename:
            if not any(_dotted(name).startswith(old) for name in names):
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
        """For each of the log's names, the target's.

        Under ``subset``, a name that was renamed hides one that had its new name already.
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
            if _dotted(name).startswith(old):
                return (new + _dotted(name).removeprefix(old)).strip(".")
        return None


def guesses(source: Schema, target: Schema) -> Iterator[Naming]:
    """Namings that might make the two fit, the simplest first."""
    fqn = next(iter(target.tables))
    renames = []
    for theirs, shape in source.tables.items():
        if shape == target.tables[fqn]:
            renames += _prefix_pairs(theirs, fqn)
    for subset in (False, True):
        yield Naming((), subset)
        for pair in renames:
            yield Naming((pair,), subset)


def _prefix_pairs(theirs: str, ours: str) -> list[tuple[str, str]]:
    """What the two names have in front of the end that they share, if they share one."""
    old, new = _dotted(theirs).split(".")[:-1], _dotted(ours).split(".")[:-1]
    if old == new or (old and new and old[-1] != new[-1]):
        return []
    while old and new and old[-1] == new[-1]:
        old.pop()
        new.pop()
    return [(_dotted(join(*old)), _dotted(join(*new)))]


def _dotted(name: str) -> str:
    """So that the prefix ``model.`` also covers a table that is ``model`` itself."""
    return f"{name}." if name else ""


def _has_table(target: Schema, fqn: str) -> bool:
    """A plain export holds a table that forward never calls as an ordinary parameter."""
    return fqn in target.tables or join(fqn, "weight") in target.dense


def _clash(first: str, second: str, ours: str) -> DeltaError:
    return DeltaError(f"rename gives both {first!r} and {second!r} the name {ours!r}")
