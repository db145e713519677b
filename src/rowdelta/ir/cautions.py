"""Warns of what a trace has fixed for good, though its author will hardly have meant it to."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from rowdelta.errors import RowDeltaWarning
from rowdelta.ir import module_stacks
from rowdelta.ir.graph import user_inputs
from rowdelta.ir.signature import Signature
from rowdelta.private import torch_export

_MOST_NAMED = 5


def warn_of_training_mode(traced: nn.Module) -> None:
    """For dropout, which makes answers random, and batch norm, which learns from each request."""
    graphs = [part.graph for part in traced.modules() if isinstance(part, fx.GraphModule)]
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
    if given.get("p") or given.get("dropout"):
        return "dropout"
    return "random slope" if "rrelu" in name else None


def warn_of_frozen_sizes(program: ExportedProgram) -> None:
    """For a program whose sizes were all offered to the tracer as dynamic.

    The first size of a tensor is its batch, or its number of ids. A later size may well be fixed by
    a layer, so it counts only in a tensor of ids, and where Python code took it for an int.
    """
    names = Signature.of(program, None).input_names()
    found = []
    for name, node in zip(names, user_inputs(program), strict=True):
        example = node.meta.get("val")
        if not isinstance(example, Tensor):
            continue
        sizes: Any = example.shape
        for dim, size in enumerate(sizes):
            if not isinstance(size, torch.SymInt) or not size.node.expr.is_number:
                continue
            line = torch_export.frozen_at(size)
            if dim == 0 or (line is not None and not example.is_floating_point()):
                cause = "" if line is None else f" (at {line})"
                found.append(f"dimension {dim} of {name} at {size}{cause}")
    if found:
        _warn(
            f"the export froze {_listed(found)}, and the program will refuse any other size. "
            "Use sizes in torch's ops only, not in int(), range(), len() or NumPy. If the size is "
            "meant to be fixed, say so with dynamic_shapes."
        )


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


def _warn(message: str) -> None:
    warnings.warn(message, RowDeltaWarning, stacklevel=4)
