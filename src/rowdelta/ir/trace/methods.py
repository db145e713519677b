"""Has ``torch.export``, which only traces ``forward``, trace another method of the same model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from rowdelta._compat import torch_nn
from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError
from rowdelta.ir.trace import batch_size_hooks
from rowdelta.ir.trace.tracing import shadow
from rowdelta.model.view import unwrap

Method = Callable[..., Any]


def find(model: nn.Module, name: str) -> Method | None:
    """The method or submodule at this dotted name. None stands for the model's own call."""
    check_type("method", name, str, "the name of a method")
    if name == "forward":
        return None
    found: Any = model
    for part in name.split("."):
        found = getattr(unwrap(found) if isinstance(found, nn.Module) else found, part, None)
    if not callable(found):
        raise ArgumentError(f"{type(model).__name__} has no method or submodule {name!r}")
    owner = getattr(found, "__self__", None)
    if isinstance(owner, nn.Module) and name.endswith(".forward"):
        return owner  # only a call of the module itself is known to be one, and can be rebuilt
    return found


@contextlib.contextmanager
def as_forward(model: nn.Module, method: Method | None) -> Iterator[None]:
    """Until the block ends, a call of the model is a call of ``method``, without the user's hooks.

    Inside the method the model is its usual self, so the method may call it.
    """
    if method is None:
        yield
        return

    def disguise() -> None:
        shadow(undo, model, "forward", forward)
        for name, hooks in torch_nn.without_hooks(model, keep=batch_size_hooks.HOOKS).items():
            shadow(undo, model, name, hooks)

    @functools.wraps(method.forward if isinstance(method, nn.Module) else method, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        undo.close()
        try:
            return method(*args, **kwargs)
        finally:
            disguise()

    with contextlib.ExitStack() as undo:
        disguise()
        yield
