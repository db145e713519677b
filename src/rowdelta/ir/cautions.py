"""Warns of what a trace has fixed for good, though its author will hardly have meant it to."""

import warnings

from torch.export import ExportedProgram

from rowdelta.errors import RowDeltaWarning
from rowdelta.ir import frozen_sizes

_MOST_NAMED = 5


def warn_of_frozen_sizes(program: ExportedProgram, *, only_batch_was_free: bool) -> None:
    """For a program whose dynamic sizes were rowdelta's choice."""
    found = frozen_sizes.find(program, only_batch_was_free=only_batch_was_free)
    if found:
        _warn(
            f"the export froze {_listed(found)}, and the program will refuse any other size. "
            "Give the example sizes of 2 or more, and use sizes in torch's ops only, not in int(), "
            "range(), len() or NumPy. If a size is meant to be fixed, say so with dynamic_shapes."
        )


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


def _warn(message: str) -> None:
    warnings.warn(message, RowDeltaWarning, stacklevel=4)
