"""Finds the sizes of a program's inputs that should be dynamic, but that the trace has frozen.

The first size of a tensor is its batch, or its number of ids. A layer may well fix a later size, so
that is reported only in a tensor of ids, and only if another cause is known. Nor is a batch of 1
beside larger ones reported, since a ranker broadcasts one user to its candidates.
"""

from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from rowdelta._compat import torch_export, torch_shapes
from rowdelta._compat.torch_shapes import Guard
from rowdelta.ir.inputs.signature import Signature
from rowdelta.ir.pt2.constants import user_inputs
from rowdelta.ir.trace.example import DynamicDims

_RECURRENT = ("aten::gru", "aten::lstm", "aten::rnn_tanh", "aten::rnn_relu")
FAR_LARGER = 1 << 10  # a multiple of a size is divisible by whatever the size is
_MOST_NAMED = 5


def warning_for(program: ExportedProgram, dims: DynamicDims) -> str | None:
    """Return a warning that names the frozen sizes, if any. The program must be freshly traced."""
    found = _find(program, dims)
    if not found:
        return None
    more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
    return (
        f"the export froze {', '.join(found[:_MOST_NAMED])}{more}, and the program will refuse any "
        "other size. Give the example sizes of 2 or more, and use sizes in torch's ops only, not "
        "in int(), range(), len() or NumPy. If a size is meant to be fixed, say so with "
        "dynamic_shapes."
    )


def _find(program: ExportedProgram, dims: DynamicDims) -> list[str]:
    signature = Signature.of(program, None)
    names, single = signature.input_names(), _single_examples(program, signature)
    equalities = [g for g in torch_shapes.guards(program) if isinstance(g.condition, sympy.Eq)]
    unrolled = _unrolled_lengths(program.graph)
    found = []
    for name, node in zip(names, user_inputs(program), strict=True):
        example = node.meta.get("val")
        if not isinstance(example, Tensor):
            continue
        is_in_jagged = name.endswith("()")
        sizes: Any = example.shape
        for dim, size in enumerate(sizes):
            if dim == 0 and node in single:
                continue
            if isinstance(size, torch.SymInt):
                cause = _cause(size, equalities, unrolled if dim else {})
                size = size.node.hint
            elif size > 1 and dims is DynamicDims.BATCH and not is_in_jagged:
                cause = " (the model could not be traced for any size)"
            else:
                continue
            if cause is not None and (dim == 0 or (cause and not example.is_floating_point())):
                found.append(f"dimension {dim} of {name} at {size}{cause}")
    return found


def _single_examples(program: ExportedProgram, signature: Signature) -> set[fx.Node]:
    """Return the inputs that have a batch of 1 in the example, if others have a larger one."""
    batches = {}
    for leaf, node in zip(signature.input_leaves(), user_inputs(program), strict=True):
        for size in getattr(node.meta.get("val"), "shape", ())[:1]:
            if leaf.size(0).kind == "batch":
                hint = size.node.hint if isinstance(size, torch.SymInt) else size
                batches[node] = leaf.size(0).count(hint)
    has_larger = any(batch > 1 for batch in batches.values())
    return {node for node, batch in batches.items() if batch == 1 and has_larger}


def _cause(size: torch.SymInt, equalities: list[Guard], unrolled: dict[int, str]) -> str | None:
    """Explain why export fixed this size.

    Returns:
        Text for the warning, which is empty if an op needed the shape, or None if the size varies.
    """
    symbols = torch_shapes.unreplaced(size).free_symbols | size.node.expr.free_symbols
    larger = dict.fromkeys(symbols, size.node.hint * FAR_LARGER)
    on_one_size = [guard for guard in equalities if len(guard.condition.free_symbols) == 1]
    fixing = [guard for guard in on_one_size if guard.condition.xreplace(larger) is sympy.false]
    if not fixing and not size.node.expr.is_number:
        return None
    for guard in fixing:
        if guard.line is not None:
            return f" (at {guard.line})"
    return unrolled.get(size.node.hint, "")


def _unrolled_lengths(graph: fx.Graph) -> dict[int, str]:
    """Return the sizes along which an op loops, each with text for the warning."""
    lengths = {}
    for node in graph.nodes:
        name = torch_export.op_name(node)
        if name == "aten::unbind":
            lengths[len(node.meta["val"])] = " (unbind is traced for one length)"
        elif name in _RECURRENT and "batch_first" in (given := torch_export.named_arguments(node)):
            length = given["input"].meta["val"].shape[int(given["batch_first"])]
            lengths[int(length)] = " (a recurrent layer is traced for one length)"
    return lengths
