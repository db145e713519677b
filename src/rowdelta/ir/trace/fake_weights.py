"""Traces a model whose weights are on the meta device as if they were on a real one.

A trace on the meta device would name that device all over the graph, and would fail on any tensor
that ``forward`` makes on the CPU. Fake tensors claim a real device, and have no memory either.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_export, torch_nn
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.passes import pipelines
from rowdelta.ir.pt2 import constants
from rowdelta.ir.trace.example import is_on_meta
from rowdelta.ir.trace.overrides import override
from rowdelta.ops import calls

_BARE_ATTRIBUTES = vars(nn.Module()).keys()  # its dicts of children, tensors and hooks


class FakeWeights:
    """A fake tensor on ``device`` for each of a model's tensors on the meta device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mode = torch_export.fake_mode()
        self._fakes: dict[Tensor, Tensor] = {}
        self._originals: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        """Give the model the fakes, and ``device`` as its own device, until the block ends."""
        has_meta = any(map(is_on_meta, itertools.chain(model.parameters(), model.buffers())))
        with contextlib.ExitStack() as undo:
            if has_meta:
                for module in model.modules():
                    self._install(module, undo)
            yield

    def remove_from(self, program: ExportedProgram) -> None:
        """Put the model's own tensors where the program has their fakes."""
        if self._originals:  # ``installed`` misses a meta device that is kept in a config, say
            for part in calls.graph_modules(program.graph_module):
                pipelines.map_arguments(self._off_meta)(part.graph)
                part.recompile()
        stores: list[dict[str, Any]] = [program.state_dict, program.constants]
        for store in stores:
            for name, value in store.items():
                if isinstance(value, Tensor):
                    store[name] = self._originals.get(value, value)

    def _install(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        stores: list[Any] = [torch_nn.parameters(module), torch_nn.buffers(module)]
        for store in stores:
            for name, tensor in store.items():
                if is_on_meta(tensor):
                    undo.callback(store.__setitem__, name, tensor)
                    store[name] = self._fake(tensor)
        for name, value in list(vars(module).items()):
            if "dev" in name and isinstance(value, str) and value == "meta":
                value = torch.device(value)
            if name not in _BARE_ATTRIBUTES and any(map(is_on_meta, pytree.tree_leaves(value))):
                override(undo, module, name, pytree.tree_map(self._off_meta, value))

    def _fake(self, tensor: Tensor) -> Tensor:
        if tensor not in self._fakes:
            with self._mode:
                fake = constants.empty_like(tensor, device=self._device)
            self._fakes[tensor], self._originals[fake] = fake, tensor
        return self._fakes[tensor]

    def _off_meta(self, value: Any) -> Any:
        """Return a real device or tensor for one on the meta device, and any other value as it is.

        Export refuses a fake tensor in a plain attribute, so the tensor is one zero, expanded.
        """
        if not is_on_meta(value):
            return value
        if isinstance(value, torch.device):
            return self._device
        expanded = torch.zeros((), dtype=value.dtype, device=self._device).expand(value.shape)
        self._originals[expanded] = value
        return expanded
