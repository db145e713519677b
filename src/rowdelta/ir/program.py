"""A loaded program: the model's module tree, holding its state, and a graph that runs on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn

from rowdelta.errors import FormatError
from rowdelta.ir.manifest import Manifest
from rowdelta.ir.signature import Signature
from rowdelta.specs import AccessedFeatures, join
from rowdelta.tracking.layout import Layout
from rowdelta.tracking.marks import CHILD, Local, Marks, RawIdPairs, is_scratch
from rowdelta.tracking.tracker import Tracker, track


class Runner(Protocol):
    """Computes a program's flat outputs. It keeps no weights, so copies of a program share it."""

    signature: Signature
    can_pause: bool

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]: ...

    def on(self, device: torch.device) -> "Runner":
        """A runner for state that has moved to ``device``."""


class Program(nn.Module):
    """What ``rowdelta.load`` returns. It takes the model's arguments and has its state_dict keys.

    Its graph behaves as the model did at export: ``train()`` reaches only rebuilt modules.
    """

    def __init__(self, runner: Runner, state: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__()
        adopt_state(self, state)
        self._runner = runner
        self._tracking_options = dict(options)
        self._tracker = Local()

    @property
    def tracker(self) -> Tracker:
        """The program's tracker. After its collections are quantized, this makes a new one."""
        tracker = self._tracker.value
        if tracker is None or tracker._ledger.layout.replaced() is not None:
            tracker = self._tracker.value = track(self, **self._tracking_options)
        return tracker

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _ = self.tracker  # a copy records from its first call

    @property
    def can_pause(self) -> bool:
        return self._runner.can_pause

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self._runner.signature
        outputs = self._runner(self, signature.flatten(args, kwargs))
        return pytree.tree_unflatten(outputs, signature.out_spec)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        some = next(self.buffers(), None)
        if some is not None and (device := fn(some.new_empty(0)).device) != some.device:
            self._runner = self._runner.on(device)
        return super()._apply(fn, recurse)


def adopt_state(module: nn.Module, state: nn.Module) -> None:
    """Make ``module`` hold the children, parameters and buffers of ``state``."""
    module._modules.update(state._modules)
    module._parameters.update(state._parameters)
    module._buffers.update(state._buffers)
    module._non_persistent_buffers_set.update(state._non_persistent_buffers_set)
    if declared := vars(state).get("get_accessed_features"):
        vars(module)["get_accessed_features"] = declared


def fetch(root: nn.Module, path: Sequence[str]) -> Any:
    """The tensor or module at ``path``, looked up now: either may have been replaced."""
    module: Any = root
    for name in path[:-1]:
        module = module._modules[name]
    if path[-1] in module._parameters:
        return module._parameters[path[-1]]
    if path[-1] in module._buffers:
        return module._buffers[path[-1]]
    return module._modules[path[-1]]


def container(root: nn.Module, path: str) -> nn.Module:
    """The module at ``path``, made along with its parents if need be."""
    for name in path.split(".") if path else ():
        if root._modules.get(name) is None:
            root._modules[name] = nn.Module()
        root = root._modules[name]  # type: ignore[assignment]
    return root


class _Declared(list[AccessedFeatures]):
    """Stands in for a module's ``get_accessed_features`` method."""

    def __call__(self) -> list[AccessedFeatures]:
        return list(self)


def build_state(
    persistent: Mapping[str, Tensor], transient: Mapping[str, Tensor], manifest: Manifest
) -> nn.Module:
    """A tree of bare modules that holds the tensors, without copying, and blank marks."""
    root, tied = nn.Module(), dict[Any, Tensor]()
    for name, tensor in (*persistent.items(), *transient.items()):
        path, _, leaf = name.rpartition(".")
        if is_scratch(name):
            continue
        module = container(root, path)
        if isinstance(tensor, nn.Parameter):
            # Tied tables load as two parameters on one storage, and only one would be trained.
            key = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else name
            fresh = nn.Parameter(tensor.detach(), tensor.requires_grad)
            module._parameters[leaf] = tied.setdefault(key, fresh)  # type: ignore[assignment]
        else:
            module._buffers[leaf] = tensor.detach()
            if name not in persistent:
                module._non_persistent_buffers_set.add(leaf)

    device = None
    for path, spec in manifest.collections.items():
        for table in spec.tables:
            name = join(path, table.packed.buffer if table.packed else join(table.key, "weight"))
            weight = persistent.get(name)
            if weight is None or not (table.packed or weight.shape == (table.rows, table.dim)):
                raise FormatError(f"the program's weights do not match its description of {name!r}")
            device = weight.device
        container(root, path).add_module(CHILD, Marks(spec, device, in_graph=True))
    for table_view in Layout(root).tables.values():
        if table_view.id_map is not None:
            pairs = RawIdPairs(table_view.spec.rows, 0, table_view.device, in_graph=True)
            table_view.id_map.module.add_module(CHILD, pairs)
    for path, features in manifest.declared.items():
        vars(container(root, path))["get_accessed_features"] = _Declared(features)
    return root
