"""The hooks that keep ``rowdelta.export`` from tracing per-feature batch sizes wrongly."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.quant import embedding_modules as quant

from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.ir.serializers import registry
from rowdelta.kernels import transfer
from rowdelta.model.view import ModelView


@contextlib.contextmanager
def installed(view: ModelView) -> Iterator[None]:
    """Torch flattens what crosses the boundary of the model, or of a module with a serializer."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(_taking_traced_strides())
        for module in set(view.modules.values()):
            if module is view.root or registry.nearest(type(module)) is not None:
                undo.enter_context(
                    module.register_forward_pre_hook(_order_inputs, with_kwargs=True)
                )
                undo.enter_context(module.register_forward_hook(_order_output))
            if isinstance(module, quant.EmbeddingBagCollection):
                undo.enter_context(module.register_forward_pre_hook(_refuse, with_kwargs=True))
        yield


@contextlib.contextmanager
def _taking_traced_strides() -> Iterator[None]:
    """Let a batch be made from another's ``stride_per_key_per_rank()``, as TorchRec itself does.

    The constructor would ask for the traced numbers' values. Any other call of it is as before.
    """
    original = KeyedJaggedTensor.__init__

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> None:
        given = kwargs.get("stride_per_key_per_rank")
        if isinstance(given, list) and any(map(_is_traced, pytree.tree_leaves(given))):
            traced = torch.tensor(given, dtype=torch.int32, device=transfer.HOST)
            kwargs["stride_per_key_per_rank"] = traced
        original(*args, **kwargs)

    KeyedJaggedTensor.__init__ = construct
    try:
        yield
    finally:
        KeyedJaggedTensor.__init__ = original


def _is_traced(number: object) -> bool:
    return isinstance(number, torch.SymInt)


def _order_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return inverse_indices.ordered((args, kwargs))


def _order_output(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return inverse_indices.ordered(output)


def _refuse(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if any(map(jagged.has_batch_sizes, [*args, *kwargs.values()])):
        raise ExportError(
            "TorchRec's quantized EmbeddingBagCollection ignores per-feature batch sizes. Export "
            "the float model, load it with rebuild=True, and quantize that."
        )


HOOKS = (_order_inputs, _order_output, _refuse)
