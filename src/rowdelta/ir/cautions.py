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
from rowdelta.private import torch_export, torch_shapes

_MOST_NAMED = 5
_RECURRENT = ("aten::gru", "aten::lstm", "aten::rnn_tanh", "aten::rnn_relu")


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


def warn_of_frozen_sizes(program: ExportedProgram, *, only_batch_was_free: bool) -> None:
    """For a program whose dynamic sizes were rowdelta's choice.

    The first size of a tensor is its batch, or its number of ids. A later size may well be fixed by
    a layer, so it counts only in a tensor of ids, and only where something else is known to have
    frozen it.
    """
    names = Signature.of(program, None).input_names()
    recurrent = _recurrent_lengths(program.graph)
    found = []
    for name, node in zip(names, user_inputs(program), strict=True):
        example = node.meta.get("val")
        if not isinstance(example, Tensor):
            continue
        is_in_jagged = name.endswith("()")
        sizes: Any = example.shape
        for dim, size in enumerate(sizes):
            if isinstance(size, torch.SymInt) and size.node.expr.is_number:
                cause = _cause(size, recurrent if dim else [])
            elif isinstance(size, int) and size > 1 and only_batch_was_free and not is_in_jagged:
                cause = " (the model could not be traced for any size)"
            else:
                continue
            if dim == 0 or (cause and not example.is_floating_point()):
                found.append(f"dimension {dim} of {name} at {size}{cause}")
    if found:
        _warn(
            f"the export froze {_listed(found)}, and the program will refuse any other size. "
            "Use sizes in torch's ops only, not in int(), range(), len() or NumPy. If the size is "
            "meant to be fixed, say so with dynamic_shapes."
        )


def _cause(size: torch.SymInt, recurrent_lengths: list[int]) -> str:
    """Words for what froze the size, unless that was the shape that an op needed."""
    line = torch_shapes.frozen_at(size)
    if line is not None:
        return f" (at {line})"
    if size.node.expr in recurrent_lengths:
        return " (a recurrent layer is traced for one length)"
    return ""


def _recurrent_lengths(graph: fx.Graph) -> list[int]:
    lengths = []
    for node in graph.nodes:
        if torch_export.op_name(node) in _RECURRENT:
            given = torch_export.named_arguments(node)
            if "batch_first" in given:  # a packed sequence has no such dimension
                lengths.append(int(given["input"].meta["val"].shape[int(given["batch_first"])]))
    return lengths


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


def _warn(message: str) -> None:
    warnings.warn(message, RowDeltaWarning, stacklevel=4)
