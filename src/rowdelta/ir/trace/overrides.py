"""Overrides attributes of modules for the length of a trace, including the model's ``forward``."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

from torch import nn

from rowdelta._compat import torch_nn
from rowdelta._utils.arguments import check_type
from rowdelta.errors import ArgumentError
from rowdelta.ir.trace.variadic import ForwardSignature
from rowdelta.model.adapters.wrappers import unwrap

Method = Callable[..., Any]


def override(undo: contextlib.ExitStack, module: nn.Module, name: str, value: object) -> None:
    """Hide an attribute, method or child of ``module`` behind ``value``, until ``undo`` closes."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


def find_method(model: nn.Module, name: str) -> Method | None:
    """Return the method or submodule at a dotted name, or None for the model's own call."""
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
        return owner  # a rebuild needs the module's call, which torch sees only through __call__
    return found


def function_of(model: nn.Module, method: Method | None) -> Method:
    """Return the function that gets the arguments of ``method``, or else of the model's call."""
    called = model if method is None else method
    return unwrap(called).forward if isinstance(called, nn.Module) else called


@contextlib.contextmanager
def as_forward(
    model: nn.Module, method: Method | None, parameters: ForwardSignature, kept_hooks: Container
) -> Iterator[None]:
    """Make a call of the model run ``method``, with only ``kept_hooks``, until the block ends.

    ``torch.export`` traces only ``forward``. The override is lifted while the method runs, so the
    method may call the model. It has the flat signature of ``parameters``, if there is one.
    """
    if method is None and parameters.flat is None:
        yield
        return
    # Not the model's __call__, which the tracer would record as a second call of the module.
    called = getattr(model, torch_nn.CALL) if method is None else method

    def redirect() -> None:
        override(undo, model, "forward", forward)
        for name, hooks in torch_nn.without_hooks(model, keep=kept_hooks).items():
            override(undo, model, name, hooks)

    @functools.wraps(function_of(model, method), updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        undo.close()
        try:
            return called(*args, **parameters.without_aliases(kwargs))
        finally:
            redirect()

    if parameters.flat is not None:
        vars(forward)["__signature__"] = parameters.flat
    with contextlib.ExitStack() as undo:
        redirect()
        yield
