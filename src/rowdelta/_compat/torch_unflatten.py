"""The private part of ``torch.export.unflatten``."""

import functools
import importlib
from collections.abc import Callable

from torch import fx
from torch.export import ExportGraphSignature

from rowdelta._compat import assign, require

# The first pass over unflatten's own copy of the graph. It has buffers be written in place again.
_RESTORE_MUTATIONS = "_inplace_buffer_and_input_mutations"


def add_pass(edit: Callable[[fx.Graph], None]) -> None:
    """Have ``unflatten`` call ``edit`` on its copy of each flat graph, before it cuts that up."""
    module = importlib.import_module("torch.export.unflatten")  # the function hides its name
    restore_mutations = require(module, _RESTORE_MUTATIONS)

    @functools.wraps(restore_mutations)
    def both(graph: fx.Graph, signature: ExportGraphSignature) -> None:
        restore_mutations(graph, signature)
        edit(graph)

    assign(module, _RESTORE_MUTATIONS, both)
