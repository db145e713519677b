"""Guards a model that squeezes a dynamic size, and then looks at the rank of the result.

The tracer keeps a dimension that may be larger than 1, and records no guard. The graph's own
``squeeze`` drops it when it is 1, as the model's would. But Python code that has read the shape
then took a branch, or a size, that does not hold for that request.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from rowdelta._compat import torch_export, torch_shapes
from rowdelta.ops import calls

_SQUEEZES = (torch.squeeze, Tensor.squeeze)
_SHAPE_READS = (
    *(Tensor.dim, Tensor.ndimension, Tensor.size, Tensor.__len__),
    *(Tensor.ndim.__get__, Tensor.shape.__get__),  # type: ignore[attr-defined]
)
_RELAYS = ("__torch_function__", "handle_torch_function", "__len__")


def has_dynamic(module: fx.GraphModule) -> bool:
    """Whether the graph squeezes a dimension whose size may vary."""
    graphs = [part.graph for part in calls.graph_modules(module)]
    for node in (node for graph in graphs for node in graph.nodes):
        if torch_export.op_name(node) == "aten::squeeze":
            given = torch_export.named_arguments(node)
            if _dynamic_sizes(given["self"].meta["val"], given.get("dim")):
                return True
    return False


class Watch(TorchFunctionMode):
    """Under it, a look at such a shape makes the tracer guard against the size being 1."""

    def __init__(self) -> None:
        super().__init__()
        self._doubtful = WeakTensorKeyDictionary()  # the sizes that a tensor's rank depends on

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        doubtful = [tensor for tensor in tensors if tensor in self._doubtful]
        sizes = [size for tensor in doubtful for size in self._doubtful[tensor]]
        if func in _SQUEEZES and tensors:
            dims = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            self._doubtful[result] = sizes + _dynamic_sizes(tensors[0], dims)
        elif sizes and func in _SHAPE_READS and _is_called_by_the_model():
            for size in sizes:
                _rule_out_one(size)
        elif sizes and isinstance(result, Tensor) and result.dim() == doubtful[0].dim():
            self._doubtful[result] = sizes
        return result


def _dynamic_sizes(tensor: Tensor, dims: int | Sequence[int] | None) -> list[Any]:
    sizes: Any = tensor.shape
    if dims is not None and sizes:
        sizes = [sizes[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    return [size for size in symbolic if size.node.has_hint() and not size.node.expr.is_number]


def _rule_out_one(size: torch.SymInt) -> None:
    if size == 1:  # the test itself records the guard
        raise RuntimeError(
            "the model squeezes a size that is 1 in the example, and then reads the shape; "
            "give the example a size of 2 or more there"
        )


def _is_called_by_the_model() -> bool:
    """And not by the tracer, which reads every shape."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name not in _RELAYS and frame.f_code.co_filename != __file__:
            return not torch_shapes.is_in_torch(frame.f_code.co_filename)
    return False
