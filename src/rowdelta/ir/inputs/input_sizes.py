"""Describes the sizes of a program's inputs as a user knows them, such as the batch of ``seq``."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torchrec import KeyedJaggedTensor

from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import naming


class InputSize(NamedTuple):
    """What one dimension of a flat input counts, in the argument called ``owner``.

    The dimension's size is ``num_keys * count + extra``. For example, the offsets of a
    KeyedJaggedTensor have one entry for each key and example, and one more.
    """

    owner: str
    kind: Literal["batch", "bags", "values", "dimension"]
    dim: int = 0
    num_keys: int = 1
    extra: int = 0

    def count(self, size: int) -> int:
        return (size - self.extra) // self.num_keys

    def size(self, count: Any) -> Any:
        return self.num_keys * count + self.extra

    def noun(self) -> str:
        """Return words such as "the batch of seq"."""
        if self.kind == "batch":
            return f"the batch of {self.owner}"
        if self.kind == "dimension":
            return f"dimension {self.dim} of {self.owner}"
        return f"the number of {self.kind} in {self.owner}"

    def amount(self, count: object) -> str:
        """Return words such as "a batch of 3"."""
        if self.kind == "batch":
            return f"a batch of {count}"
        if self.kind == "dimension":
            return f"size {count} in dimension {self.dim}"
        return f"{count} {self.kind.removesuffix('s') if count == 1 else self.kind}"

    def out_of_range(self, size: int, least: int, most: int | None) -> str:
        """Return the message for a ``size`` of the dimension that is not within these bounds."""
        fewest = max(self.count(least + self.num_keys - 1), 0)
        if most is None:
            allowed = f"{fewest} or more"
        else:
            allowed = (
                str(fewest) if fewest == self.count(most) else f"{fewest} to {self.count(most)}"
            )
        amount = self.amount(self.count(size))
        return f"{self.owner} has {amount}, but the program was exported for {allowed}"


class InputLeaf(NamedTuple):
    """A flat input: a plain value called ``owner``, or a ``field`` of the jagged tensor ``owner``.

    ``num_keys`` is None if each key has a batch size of its own.
    """

    owner: str
    field: str | None = None
    num_keys: int | None = 1

    def size(self, dim: int) -> InputSize:
        if self.field is None:
            return InputSize(self.owner, "dimension" if dim else "batch", dim)
        if self.field in ("lengths", "offsets") and dim == 0:
            extra = int(self.field == "offsets")
            if self.num_keys is None:
                return InputSize(self.owner, "bags", extra=extra)
            return InputSize(self.owner, "batch", num_keys=self.num_keys, extra=extra)
        if self.field in ("values", "weights") and dim == 0:
            return InputSize(self.owner, "values")
        if self.field == "inverse_indices" and dim == 1:
            return InputSize(self.owner, "batch", dim)
        return InputSize(f"{self.owner}.{self.field}()", "dimension", dim)


def leaves_of(spec: pytree.TreeSpec, name: str, are_tensors: Iterator[bool]) -> list[InputLeaf]:
    """Describe the leaves of the value called ``name``, taking one of ``are_tensors`` for each."""
    if spec.is_leaf():
        next(are_tensors)
        return [InputLeaf(name)]
    if fields := naming.jagged_fields(spec):
        return jagged_leaves(spec, name, [field for field in fields if next(are_tensors)])
    children = zip(spec.children(), naming.of_children(spec, name), strict=True)
    return [
        leaf for child, its_name in children for leaf in leaves_of(child, its_name, are_tensors)
    ]


def jagged_leaves(spec: pytree.TreeSpec, name: str, present: Sequence[str]) -> list[InputLeaf]:
    """Describe the leaves of a jagged tensor, of whose fields the ``present`` ones are tensors."""
    num_keys = max(len(spec.context), 1) if spec.type is KeyedJaggedTensor else 1
    has_one_batch = "stride_per_key_per_rank" not in present
    return [
        InputLeaf(name, field, num_keys if has_one_batch else None)
        for field in naming.jagged_fields(spec)
    ]
