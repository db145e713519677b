"""Traces a model whose weights are on the meta device as if they were on a real one.

A trace on the meta device would name that device all over the graph, and would fail on any tensor
that ``forward`` makes on the CPU. Fake tensors claim a real device, and have no memory either.
"""

import contextlib
import itertools
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_export, torch_nn
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.pt2 import constants
from rowdelta.ir.trace.tracing import shadow
from rowdelta.ops import calls

_BARE_ATTRIBUTES = vars(nn.Module()).keys()  # its dicts of children, tensors and hooks


def device_for(model: nn.Module, example: object) -> torch.device:
    """Where the example is, or else the weights that the model does have, or else the CPU."""
    values = itertools.chain(pytree.tree_leaves(example), model.parameters(), model.buffers())
    real = (value for value in values if isinstance(value, Tensor) and not value.is_meta)
    return next((tensor.device for tensor in real), torch.device("cpu"))


def real_example(example: Any, device: torch.device) -> Any:
    """Zeros for each tensor on the meta device. A trace reads sizes only."""
    if not any(map(_is_meta, pytree.tree_leaves(example))):
        return example

    def real(value: Any) -> Any:
        return torch.zeros_like(value, device=device) if _is_meta(value) else value

    return pytree.tree_map(real, example)


def _is_meta(value: object) -> bool:
    if isinstance(value, torch.device):
        return value.type == "meta"
    return isinstance(value, Tensor) and value.is_meta


class Fakes:
    """A fake tensor on ``device`` for each of a model's tensors on the meta device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mode = torch_export.fake_mode()
        self._fakes: dict[Tensor, Tensor] = {}
        self._originals: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def lent_to(self, model: nn.Module) -> Iterator[None]:
        """The model holds the fakes until the block ends, and takes ``device`` for its own."""
        has_meta = any(map(_is_meta, itertools.chain(model.parameters(), model.buffers())))
        with contextlib.ExitStack() as undo:
            if has_meta:
                for module in model.modules():
                    self._lend(module, undo)
            yield

    def take_back(self, program: ExportedProgram) -> None:
        """Put the model's own tensors where the program has their fakes."""
        if self._originals:
            self._leave_meta(program.graph_module)
        stores: list[dict[str, Any]] = [program.state_dict, program.constants]
        for store in stores:
            for name, value in store.items():
                if isinstance(value, Tensor):
                    store[name] = self._originals.get(value, value)

    def _leave_meta(self, module: fx.GraphModule) -> None:
        """The model may keep its device where ``lent_to`` cannot see it, such as in a config."""
        for part in calls.graph_modules(module):
            for node in part.graph.nodes:
                node.args = fx.node.map_aggregate(node.args, self._off_meta)
                node.kwargs = fx.node.map_aggregate(node.kwargs, self._off_meta)
            part.recompile()

    def _lend(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        stores: list[MutableMapping[str, Any]] = [
            torch_nn.parameters(module),
            torch_nn.buffers(module),
        ]
        for store in stores:
            for name, tensor in store.items():
                if _is_meta(tensor):
                    undo.callback(store.__setitem__, name, tensor)
                    store[name] = self._fake(tensor)
        for name, value in list(vars(module).items()):
            if "dev" in name and isinstance(value, str) and value == "meta":
                value = torch.device(value)
            if name not in _BARE_ATTRIBUTES and any(map(_is_meta, pytree.tree_leaves(value))):
                shadow(undo, module, name, pytree.tree_map(self._off_meta, value))

    def _fake(self, tensor: Tensor) -> Tensor:
        if tensor not in self._fakes:
            with self._mode:
                fake = constants.empty_like(tensor, device=self._device)
            self._fakes[tensor], self._originals[fake] = fake, tensor
        return self._fakes[tensor]

    def _off_meta(self, value: Any) -> Any:
        """For a plain attribute. Export refuses a fake there, so it gets one element, expanded."""
        if not _is_meta(value):
            return value
        if isinstance(value, torch.device):
            return self._device
        expanded = torch.zeros((), dtype=value.dtype, device=self._device).expand(value.shape)
        self._originals[expanded] = value
        return expanded
