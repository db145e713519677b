"""Quick ways to tell whether a kernel may be called past the dispatcher, on tensors seen before."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import profiler

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PLAIN_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def same_layout_as(tensors: Sequence[Tensor], num_fixed: int) -> Callable[..., bool]:
    """Return a test that other tensors match these in class, device, dtype and dimensions.

    The first ``num_fixed`` must have the same sizes and strides too. The test holds no tensor, and
    is faster than one in Python. It also fails where inference mode or autocast differs.
    """
    sizes: Any = [[*tensor.shape] for tensor in tensors[:num_fixed]]
    strides: Any = [[*tensor.stride()] for tensor in tensors[:num_fixed]]
    free = [[None] * tensor.dim() for tensor in tensors[num_fixed:]]
    guards = TensorGuards(
        *tensors, dynamic_dims_sizes=sizes + free, dynamic_dims_strides=strides + free
    )
    return guards.check


def are_ops_watched() -> bool:
    """Whether a profiler, a tracer, a dispatch mode or ``torch.func`` expects to see every op."""
    return are_ops_traced() or profiler._is_profiler_enabled


def are_ops_traced() -> bool:
    """Whether a tracer, a dispatch mode or ``torch.func`` expects to see every op."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_KEYS)


# True inside a call of a compiled function, also in a frame that Dynamo has given up on. It then
# traces each function that the frame calls. Ask ``is_compiling`` first, which Dynamo can answer.
is_dynamo_active: Callable[[], object] = get_eval_frame_callback


def outside_dynamo(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep Dynamo from tracing ``function``, and import Dynamo only at its first call."""
    return torch._disable_dynamo(function)
