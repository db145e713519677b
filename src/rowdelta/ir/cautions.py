"""Warns of what a trace has fixed for good, though its author will hardly have meant it to."""

import warnings

from torch import fx, nn
from torch.export import ExportedProgram

from rowdelta.errors import RowDeltaWarning
from rowdelta.ir import frozen_sizes, module_stacks
from rowdelta.ops import calls
from rowdelta.private import torch_export

_MOST_NAMED = 5


def warn_of_training_mode(traced: nn.Module) -> None:
    """For dropout, which makes answers random, and batch norm, which learns from each request."""
    graphs = [part.graph for part in calls.graph_modules(traced)]
    found: dict[str, None] = {}
    for graph in graphs:
        for node in graph.nodes:
            kind = _training_behaviour(node)
            if kind is not None:
                found[f"{kind} in {module_stacks.innermost(node) or 'the model'!r}"] = None
    if found:
        _warn(
            f"the program was exported in training mode, and keeps its {_listed(list(found))} on, "
            "whatever eval() is called on later. Call model.eval() before the export."
        )


def _training_behaviour(node: fx.Node) -> str | None:
    name = torch_export.op_name(node)
    if name is None or not name.startswith("aten::"):
        return None
    given = torch_export.named_arguments(node)
    if given.get("dropout_p"):  # attention
        return "dropout"
    if not any(given.get(flag) for flag in ("train", "training", "use_input_stats")):
        return None
    if given.get("running_mean") is not None:
        return "batch norm"
    if given.get("p") or (given.get("dropout") and given["num_layers"] > 1):  # between layers
        return "dropout"
    return "random slope" if "rrelu" in name else None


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
