"""A loaded program: the model's module tree, holding its state, and a graph that runs on it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NotRequired, Protocol, Self, TypedDict

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_nn
from rowdelta._compat.torch_export import pytree
from rowdelta._compat.torch_guards import is_dynamo_active
from rowdelta.errors import FormatError
from rowdelta.ir.inputs import malformed
from rowdelta.ir.inputs.fast_path import FastPath
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.pt2 import constants, manifest
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.graph import GraphRunner
from rowdelta.model.storage.scratch import FETCHER, SCRATCH_CHILD, is_scratch
from rowdelta.model.walk import view_of
from rowdelta.ops import bags
from rowdelta.specs import AccessedFeatures, TableSpec, join
from rowdelta.tracking.pending.marks import Marks, RawIdPairs, Transient
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import Tracker, track


class Runner(Protocol):
    """Computes a program's flat outputs. It keeps no weights, so copies of a program share it."""

    signature: Signature
    fast_path: FastPath
    can_pause: bool

    @property
    def output_slots(self) -> list[Slot]: ...

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]: ...

    def on(self, device: torch.device) -> "Runner":
        """Return a runner for state that has moved to ``device``."""


class TrackingOptions(TypedDict):
    """What a program passes to ``track``."""

    mode: ModeName
    consumers: Sequence[str]
    skip: NotRequired[Sequence[str]]


class Program(torch_nn.ConvertingModule):
    """A loaded model, as ``load`` and ``aot_load`` return it.

    It is a module with the original model's arguments and ``state_dict`` keys, and it records the
    ids that it looks up in ``tracker``. Its graph stays in the mode that it was traced in.
    """

    _runner: Runner
    _tracking_options: TrackingOptions
    _tracker: Transient[Tracker]

    def __init__(self, runner: Runner, state: nn.Module, options: TrackingOptions) -> None:
        super().__init__()
        _adopt_state(self, state)
        # Bypass nn.Module.__setattr__, which refuses a name that one of the model's children has.
        vars(self).update(_runner=runner, _tracking_options=options.copy(), _tracker=Transient())
        vars(self)[FETCHER] = Transient()
        self._start_tracking()

    def __getstate__(self) -> dict[str, Any]:
        if self._tracker.value is not None:  # the tracker may have gained consumers
            self._tracking_options["consumers"] = self._tracker.value.consumers
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)[FETCHER] = Transient()
        self._start_tracking()  # a copy records from its first call

    @property
    def tracker(self) -> Tracker:
        """The program's tracker. Quantizing its collections replaces it with a new one."""
        tracker = self._tracker.value
        if tracker is None or tracker.is_stale:
            return self._start_tracking()
        return tracker

    @property
    def can_pause(self) -> bool:
        """Whether ``tracker.paused()`` works. It does not under ``lowering="aten"``."""
        return self._runner.can_pause

    @property
    def traced_module(self) -> nn.Module | None:
        """The graph as a module, or None if the program is compiled.

        :meta private:
        """
        return getattr(self._runner, "module", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Check a request, match its features by name, and run the graph.

        Raises:
            ArgumentError: The request is malformed, or unlike the example. On a GPU, lengths that
                do not fit their values give NaN instead.
            RowDeltaError: The program has no weights yet.
        """
        unfilled.check(self)
        runner = self._runner
        if torch.compiler.is_compiling() or is_dynamo_active():
            outputs = runner(self, self._leaves(args, kwargs))
            return pytree.tree_unflatten(outputs, runner.signature.out_spec)
        outputs = malformed.run(runner.signature.out_spec, self._run, args, kwargs)
        return runner.fast_path.result(outputs)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the rebuilt modules. The graph stays in the mode that it was traced in.

        There is one exception. If the graph has dropout or batch norm on, and ``export`` did not
        record that as intended, ``eval()`` turns them off for good.
        """
        trace = manifest.remembered_trace(self) or manifest.TraceMetadata()
        if not mode and trace.training is None and isinstance(self._runner, GraphRunner):
            vars(self).update(_runner=self._runner.in_eval_mode())
        return super().train(mode)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        runner = self._runner
        leaves = runner.fast_path.leaves(args, kwargs)
        return runner(self, self._leaves(args, kwargs) if leaves is None else leaves)

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        request = self._runner.signature.flatten(args, kwargs)
        for flag in request.malformed:
            for module in self.modules():  # the graph's ops see only clamped lengths, so count here
                if isinstance(module, Marks):
                    bags.count_malformed(module.counts, flag)
            malformed.report(flag)
        return request.leaves

    def _start_tracking(self) -> Tracker:
        tracker = self._tracker.value = track(self, **self._tracking_options)
        return tracker

    def _convert(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        missing, buffer = unfilled.of(self), next(self.buffers(), None)
        if buffer is not None:
            before = buffer.device if missing is None else missing.device
            device = convert(buffer.new_empty(0, device=before)).device
            if device != before:
                vars(self).update(_runner=self._runner.on(device))
        super()._convert(unfilled.before_conversion(self, convert), recurse)


def signature_of(program: Program) -> tuple[Signature, list[Slot]]:
    """Return the program's signature, and each output's dtype and shape."""
    runner = program._runner  # noqa: SLF001
    return runner.signature, runner.output_slots


def _adopt_state(module: nn.Module, state: nn.Module) -> None:
    """Make ``module`` hold the children, parameters and buffers of ``state``."""
    torch_nn.children(module).update(torch_nn.children(state))
    torch_nn.parameters(module).update(torch_nn.parameters(state))
    torch_nn.buffers(module).update(torch_nn.buffers(state))
    torch_nn.transient_buffers(module).update(torch_nn.transient_buffers(state))
    if "get_accessed_features" in vars(state):
        vars(module)["get_accessed_features"] = vars(state)["get_accessed_features"]


def container(root: nn.Module, path: str) -> nn.Module:
    """Return the module at ``path``, creating it and its parents if they are missing."""
    if not path:
        return root
    parent, _, name = path.rpartition(".")
    siblings = torch_nn.children(container(root, parent))
    module = siblings.get(name)
    if module is None:
        module = siblings[name] = nn.Module()
    return module


class _DeclaredFeatures(list[AccessedFeatures]):
    """Replaces a module's ``get_accessed_features`` method, and can be pickled."""

    def __call__(self) -> list[AccessedFeatures]:
        return list(self)


def build_state(
    persistent: Mapping[str, Tensor], transient: Mapping[str, Tensor], described: Manifest
) -> nn.Module:
    """Build a tree of bare modules that holds these tensors, without copying, and empty marks.

    Args:
        persistent: The tensors of the ``state_dict``, by name.
        transient: The other buffers and constants, by name.
    """
    root = _module_tree(_untie_meta(persistent, described.tied), transient)
    device = torch.device("cpu")
    for path, spec in described.collections.items():
        for table_spec in spec.tables:
            device = _table_weight(path, table_spec, persistent).device
        container(root, path).add_module(SCRATCH_CHILD, Marks(spec, device, in_graph=True))
    for table in view_of(root).tables.values():
        if table.id_map is not None:
            pairs = RawIdPairs(table.spec.rows, 0, table.device, in_graph=True)
            table.id_map.module.add_module(SCRATCH_CHILD, pairs)
    for path, features in described.declared.items():
        vars(container(root, path))["get_accessed_features"] = _DeclaredFeatures(features)
    return root


def _untie_meta(state: Mapping[str, Tensor], tied: Mapping[str, str]) -> dict[str, Tensor]:
    """Give each untied meta tensor its own storage. ``torch.export.save`` puts them all in one."""
    separate = dict(state)
    for name, tensor in state.items():
        if tensor.is_meta:
            separate[name] = constants.empty_like(tensor, device="meta")
    return separate | {name: separate[first] for name, first in tied.items()}


def _module_tree(persistent: Mapping[str, Tensor], transient: Mapping[str, Tensor]) -> nn.Module:
    root = nn.Module()
    # Tied tables load as two parameters on one storage, and only one would be trained.
    tied: dict[Hashable, nn.Parameter] = {}
    for name, tensor in (*persistent.items(), *transient.items()):
        is_never_filled = tensor.is_meta and name not in persistent  # and so never read
        if is_scratch(name) or is_never_filled:
            continue
        path, _, leaf = name.rpartition(".")
        module = container(root, path)
        if isinstance(tensor, nn.Parameter):
            identity = constants.identity(tensor) if tensor.numel() else name
            if identity not in tied:
                tied[identity] = nn.Parameter(tensor.detach(), tensor.requires_grad)
            torch_nn.parameters(module)[leaf] = tied[identity]
        else:
            torch_nn.buffers(module)[leaf] = tensor.detach()
            if name not in persistent:
                torch_nn.transient_buffers(module).add(leaf)
    return root


def _table_weight(path: str, spec: TableSpec, state: Mapping[str, Tensor]) -> Tensor:
    """Return the tensor that holds a table. Raise unless it matches ``spec``."""
    name = join(path, spec.tensor_name)
    weight = state.get(name)
    if weight is None or (spec.packed is None and weight.shape != (spec.rows, spec.dim)):
        raise FormatError(f"the program's weights do not match its description of {name!r}")
    return weight
