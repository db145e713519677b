"""Where capture buffers live in a model. They are scratch: no part of the model's state."""

import abc
from collections.abc import Iterator

from torch import nn

from rowdelta._compat import torch_nn
from rowdelta.specs import CollectionSpec

CHILD = "_rowdelta"  # the child of a collection, kernel or id map that holds its capture buffers
UNFILLED = "_rowdelta_unfilled"  # the attribute of a program that has yet to be given weights
FETCHER = "_rowdelta_fetcher"  # where a program keeps the way to the state that its graph takes


class ScratchModule(torch_nn.ConvertingModule, abc.ABC):
    """All that a view needs to know of such a child."""

    @property
    @abc.abstractmethod
    def exported_spec(self) -> CollectionSpec | None:
        """The parent's description, if the parent is a bare module of an exported program."""

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Listed once, even in a module with two names.

        ``run_decompositions`` fails on a graph that gets one buffer twice, and mutates it.
        """
        return super().named_modules(memo, prefix, remove_duplicate=True)


def scratch_child(module: nn.Module) -> nn.Module | None:
    return torch_nn.children(module).get(CHILD)


def is_scratch(name: str) -> bool:
    """Whether a dotted tensor name is that of a capture buffer."""
    return CHILD in name.split(".")[:-1]


def collection_path(marks_name: str) -> str:
    """``sparse.ebc`` for ``sparse.ebc._rowdelta.marks``."""
    return ".".join(marks_name.split(".")[:-2])
