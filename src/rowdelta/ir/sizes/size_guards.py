"""Corrects a program's guards, so that it takes sizes 0 and 1 unless the model branched on them.

The tracer records too many guards: ops such as ``matmul`` and ``gru`` ask whether a size is 1, to
work out strides, but the graph holds the whole op, and so does not depend on the answer.

It also records too few. When the model squeezes a dynamic size, the tracer keeps the dimension,
and the graph drops it when it is 1. Python code that has read the shape of the result, or of
anything computed from it, has then taken a branch or a size that does not hold for that request.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from rowdelta._compat import is_from_a_library, torch_export, torch_shapes
from rowdelta._compat.torch_export import pytree
from rowdelta._compat.torch_shapes import Guard
from rowdelta.ir.pt2 import constants
from rowdelta.ops import calls

_SQUEEZES = (torch.squeeze, Tensor.squeeze, Tensor.squeeze_)
_SQUEEZE_OPS = ("aten::squeeze", "aten::squeeze_")
_SHAPE_READS = (
    *(Tensor.dim, Tensor.ndimension, Tensor.size, Tensor.__len__),
    *(Tensor.ndim.__get__, Tensor.shape.__get__),  # type: ignore[attr-defined]
)
_FORWARDING_FRAMES = ("__torch_function__", "handle_torch_function", "__len__")


class TracedProgram(NamedTuple):
    """A freshly traced program, and the tests of sizes that Python code made on the way."""

    program: ExportedProgram
    branches: list[torch_shapes.SizeBranch]


def needed_guards(trace: TracedProgram) -> list[Guard]:
    """Return the tracer's guards less those about strides, and one for each test in the model.

    torch and TorchRec test for size 0 only to save work, so their tests keep no such size out.
    """
    recorded = torch_shapes.guards(trace.program)
    kept = [guard for guard in recorded if not _is_about_strides(guard)]
    has_dropped_some = len(kept) < len(recorded)
    needed = {guard.condition: guard for guard in kept}
    for condition, caller, line in trace.branches:
        is_the_models = not is_from_a_library(caller)
        is_needed = is_the_models or (has_dropped_some and not _only_excludes_zero(condition))
        if condition.free_symbols and (is_needed or condition in needed):
            needed[condition] = Guard(condition, line=line)
    return list(needed.values())


def _is_about_strides(guard: Guard) -> bool:
    condition = guard.condition
    if not guard.is_below_an_op or not isinstance(condition, sympy.Ne):
        return False
    return any(side.is_number for side in condition.args)


def _only_excludes_zero(condition: sympy.Basic) -> bool:
    """Return whether the condition holds for all positive sizes, which torch assumes unguarded."""
    positive = {size: sympy.Dummy(positive=True, integer=True) for size in condition.free_symbols}
    compares_with_zero = isinstance(condition, sympy.Ne | sympy.Gt) and condition.rhs == 0
    return compares_with_zero or condition.xreplace(positive).doit() is sympy.true


def squeezed_sizes(program: ExportedProgram) -> list[Any]:
    """Return each size that may vary, and that the program squeezes."""
    return [size for _, size in _squeezes(program)]


def for_compiled_code(program: ExportedProgram) -> list[sympy.Basic]:
    """Return the conditions under which the values are right although no such size is squeezed.

    Compiled code has one rank for each tensor, so it keeps these dimensions even when they are 1.
    """
    sizes = (
        size for node, size in _squeezes(program) if not _is_only_returned(node, program.graph)
    )
    return [sympy.Ne(size.node.expr, 1) for size in sizes]


def squeezed_outputs(program: ExportedProgram) -> list[list[int]]:
    """Return for each output the dimensions that the model squeezes, but compiled code keeps."""
    outputs: Any = program.graph.output_node().args[0]
    return [_kept_by_a_squeeze(node) for node in outputs]


def _kept_by_a_squeeze(node: fx.Node) -> list[int]:
    while _is_unary(node):
        node = node.all_input_nodes[0]
    if torch_export.op_name(node) not in _SQUEEZE_OPS:
        return []
    given = torch_export.named_arguments(node)
    source, dims = given["self"].meta["val"], given.get("dim")
    named = range(source.dim()) if dims is None else pytree.tree_leaves(dims)
    kept, position = [], 0
    for dim, size in enumerate(source.shape):
        is_named = dim in named or dim - source.dim() in named
        if is_named and dynamic_sizes(source, dim):
            kept.append(position)
        if not (is_named and torch_shapes.is_always(size == 1)):
            position += 1
    return kept


def _squeezes(program: ExportedProgram) -> Iterator[tuple[fx.Node, Any]]:
    graphs = [part.graph for part in calls.graph_modules(program.graph_module)]
    for node in (node for graph in graphs for node in graph.nodes):
        if torch_export.op_name(node) in _SQUEEZE_OPS:
            given = torch_export.named_arguments(node)
            for size in dynamic_sizes(given["self"].meta["val"], given.get("dim")):
                yield node, size


def _is_only_returned(node: fx.Node, graph: fx.Graph) -> bool:
    """Return whether a tensor only leaves ``graph``, directly or through ops like ``sigmoid``."""
    for user in node.users:
        if user.op == "output" and node.graph is graph:
            continue
        if not _is_unary(user) or not _is_only_returned(user, graph):
            return False
    return True


def _is_unary(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and len(node.all_input_nodes) == 1


def squeezes_a_column(program: ExportedProgram) -> bool:
    """Return whether the program squeezes the 1 of an input such as ``[batch, 1]``.

    The tracer has kept that dimension, so it has traced what follows with wrong shapes.
    """
    ones = {size.node.expr for size in squeezed_sizes(program) if size.node.hint == 1}
    fakes = (node.meta.get("val") for node in constants.user_inputs(program))
    tensors = [fake for fake in fakes if isinstance(fake, Tensor)]
    later = (size for t in tensors for size in dynamic_sizes(t, range(1, t.dim())))
    return any(size.node.expr in ones for size in later)


class SqueezeGuardMode(TorchFunctionMode):
    """Makes each squeeze of a dynamic size a branch on whether that size is 1.

    If it is 1 in the example, a guard would fix it there. So such a size is left free, and the
    trace fails only if Python code reads a shape that depends on it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._with_unsure_shape = WeakTensorKeyDictionary()  # used as a set

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = torch_export.tensors_in((args, kwargs))
        is_unsure = any(tensor in self._with_unsure_shape for tensor in tensors)
        if is_unsure and _reads_the_shape(func, args):
            raise RuntimeError(
                "the model squeezes a size that is 1 in the example, and then reads the shape; "
                "give the example a size of 2 or more there"
            )
        if func in _SQUEEZES:
            for size in dynamic_sizes(tensors[0], args[1] if len(args) > 1 else kwargs.get("dim")):
                # The second test records the guard.
                is_unsure |= size.node.hint == 1 or bool(size == 1)
        result = func(*args, **kwargs)
        for tensor in torch_export.tensors_in(result) if is_unsure else ():
            self._with_unsure_shape[tensor] = True
        return result


def dynamic_sizes(tensor: Tensor, dims: int | Sequence[int] | None) -> list[Any]:
    """Return the sizes that may vary among these dimensions, or else among all."""
    sizes: Any = tensor.shape
    if dims is not None and sizes:
        sizes = [sizes[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    return [size for size in symbolic if size.node.has_hint() and not size.node.expr.is_number]


def _reads_the_shape(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    if func is Tensor.__getitem__:  # the graph has the dimensions that an ellipsis stood for
        return any(index is Ellipsis for index in pytree.tree_leaves(args[1]))
    return func in _SHAPE_READS and _is_called_by_the_model()


def _is_called_by_the_model() -> bool:
    """Return whether the caller is the model, and not the tracer, which reads every shape."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name not in _FORWARDING_FRAMES and frame.f_code.co_filename != __file__:
            return not torch_shapes.is_in_torch(frame.f_code.co_filename)
    return False
