"""The names of what rowdelta adds to a model, none of which is part of the model's state.

*Scratch* buffers, such as marks, are those that capture writes to. They are held by a scratch
module, which tracking adds as a child of each lookup site and id map.
"""

from collections.abc import Iterator

from torch import nn

from rowdelta._compat import torch_nn
from rowdelta.specs import CollectionSpec

SCRATCH_CHILD = "_rowdelta"  # the name of the scratch module in its parent
UNFILLED = "_rowdelta_unfilled"  # the attribute of a program that has yet to be given weights
FETCHER = "_rowdelta_fetcher"  # the attribute of a program that fetches its graph's state


class ScratchModule(torch_nn.ConvertingModule):
    """The base class of scratch modules, with all that a view needs to know of them."""

    @property
    def exported_spec(self) -> CollectionSpec | None:
        """The parent's description, if the parent is a bare module of an exported program."""
        return None

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """List this module only once, even if its parent has two names.

        ``run_decompositions`` fails on a graph that gets one buffer twice, and mutates it.
        """
        return super().named_modules(memo, prefix, remove_duplicate=True)


def scratch_child(module: nn.Module) -> nn.Module | None:
    return torch_nn.children(module).get(SCRATCH_CHILD)


def is_scratch(name: str) -> bool:
    """Return whether a dotted tensor name is that of a scratch buffer."""
    return SCRATCH_CHILD in name.split(".")[:-1]


def collection_path(marks_name: str) -> str:
    """Return the path of the marks' collection: ``a.ebc`` for ``a.ebc._rowdelta.marks``."""
    return ".".join(marks_name.split(".")[:-2])
