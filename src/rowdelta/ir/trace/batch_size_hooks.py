"""Forward hooks that keep ``export`` from tracing per-feature batch sizes wrongly."""

import contextlib
from typing import Any

from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.quant import embedding_modules as quant

from rowdelta._compat import patches
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.ir.serializers import registry
from rowdelta.model.view import ModelView


def install(undo: contextlib.ExitStack, view: ModelView) -> None:
    """Add the hooks until ``undo`` closes.

    torch flattens each batch that enters or leaves the model, or a module with a serializer. That
    drops the keys of its inverse indices, so the hooks put those in the order of the batch's keys.
    """
    undo.enter_context(patches.accepting_traced_strides(KeyedJaggedTensor))
    for module in set(view.modules.values()):
        if module is view.root or registry.nearest(type(module)) is not None:
            undo.enter_context(module.register_forward_pre_hook(_order_inputs, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(_order_output))
        if isinstance(module, quant.EmbeddingBagCollection):
            undo.enter_context(module.register_forward_pre_hook(_refuse, with_kwargs=True))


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
