"""Runs an exported graph on a Program's state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from rowdelta._compat.torch_guards import is_dynamo_active, outside_dynamo
from rowdelta._compat.torch_nn import Fetcher, fetch, is_exporting
from rowdelta.errors import ExportError
from rowdelta.ir.inputs.fast_path import FastPath
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.passes import fusion, pipelines, quantized_fusion, training_ops
from rowdelta.ir.passes.in_place import STATE, editable_graph
from rowdelta.ir.pt2.constants import graph_inputs
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.tables import fetches, native
from rowdelta.ir.tables.conversion import TableConversion
from rowdelta.model.storage import remote
from rowdelta.model.storage.scratch import FETCHER, is_scratch
from rowdelta.ops import calls
from rowdelta.tracking.pending.marks import Transient


def traced_device(program: ExportedProgram) -> torch.device:
    """Return the device that the graph expects its tables on, even if it holds no weights."""
    tensors: list[Any] = [(spec, node.meta.get("val")) for node, spec in graph_inputs(program)]
    marks = [value for spec, value in tensors if is_scratch(spec.target or "")]
    others = [value for _, value in tensors if isinstance(value, Tensor)]
    return (marks or others)[0].device


class GraphRunner:
    """Runs a graph from ``editable_graph``, with its state fetched from the program at each call.

    State is passed to the graph as arguments, so no table name ever becomes generated code.
    """

    can_pause = True
    fast: Callable[..., Sequence[Any]] | None = None  # set by ``_fast_forward``
    conversion = TableConversion()  # ``module`` is not converted, and cannot run on such tables

    def __init__(
        self, program: ExportedProgram, described: Manifest, graph: fx.Graph | None = None
    ) -> None:
        """``graph`` is the program's ``editable_graph``, if the caller has edited that."""
        if graph is None:
            graph = editable_graph(program)
        self.signature = signature = Signature.of(program, described.guards, described.positional)
        self.fast_path = FastPath(signature)
        placeholders = graph.find_nodes(op="placeholder")
        state = [node for node in placeholders if STATE in node.meta and node.users]
        for node in placeholders:
            if STATE in node.meta and not node.users:
                graph.erase_node(node)
        self._paths = [tuple(node.meta[STATE].split(".")) for node in state]
        module = fx.GraphModule(program.graph_module, graph)
        self._module = pipelines.add_checks(module, signature.in_spec)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the fast path and the rewritten function, which are made again."""
        module = pipelines.for_pickle(self._module)
        return dict(vars(self), _module=module, fast_path=None, fast=None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.fast_path = FastPath(self.signature)
        # Older pickles hold graphs without the checks.
        self._module = pipelines.add_checks(self._module, self.signature.in_spec)

    @property
    def module(self) -> fx.GraphModule:
        return self._module

    @property
    def state_names(self) -> list[str]:
        """The names of the tensors and modules that ``module`` takes before the inputs."""
        return [".".join(path) for path in self._paths]

    @property
    def output_slots(self) -> list[Slot]:
        results: Any = self._module.graph.output_node().args[0]
        examples = [r.meta.get("val") if isinstance(r, fx.Node) else r for r in results]
        return [Slot.of(example, {}) for example in examples]

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        had_grad = torch.is_grad_enabled()
        try:
            is_traced = torch.compiler.is_compiling() or is_dynamo_active()
            if self.conversion:
                run = self._run_converted_untraced if is_traced else self._run_converted
                return run(root, inputs)
            if is_traced:
                return self._module.forward(*[fetch(root, path) for path in self._paths], *inputs)
            state = self._state(root)
            return (self.fast or self._fast_forward(state))(*state, *inputs)
        except BaseException:
            torch.set_grad_enabled(had_grad)  # a graph's no_grad region does not undo itself
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphRunner":
        return self

    def warm_up(self, constants: Mapping[str, Tensor]) -> None:
        """Rewrite the graph and compile its CPU kernels now, and not in the first request."""
        state = [constants.get(name) for name in self.state_names]
        fast = self._for_run(state)
        self.fast = fast.forward
        for part in calls.graph_modules(self._module):
            fusion.compile_kernels(part.graph)
        for part in calls.graph_modules(fast):
            quantized_fusion.compile_kernels(part.graph)
            native.compile_kernels(part.graph)

    def on(self, device: torch.device) -> "GraphRunner":
        def move(value: Any) -> Any:
            return device if isinstance(value, torch.device) else value

        return self.rewritten([pipelines.map_arguments(move)])

    def in_eval_mode(self) -> "GraphRunner":
        """Return a runner with dropout and batch norm off: this one, if they are off already."""
        is_training = training_ops.first_in(self._module) is not None
        return self.rewritten([training_ops.switch_off]) if is_training else self

    def rewritten(self, passes: Sequence[pipelines.Pass]) -> "GraphRunner":
        """Return a new runner, whose graph has been through these passes."""
        edited = object.__new__(GraphRunner)
        module = pipelines.apply(self._module, passes)
        edited.__setstate__(dict(vars(self), _module=module, fast=None))
        return edited

    def _fast_forward(self, state: Sequence[object]) -> Callable[..., Sequence[Any]]:
        """Make the function that serves requests. ``module`` stays readable and traceable."""
        self.fast = self._for_run(state).forward
        return self.fast

    def _for_run(self, state: Sequence[object]) -> fx.GraphModule:
        module = self._module
        if self.conversion:
            module = self.conversion.rewrite(module, self.state_names)
        return pipelines.for_run(module, state, self.signature.input_leaves())

    def _run_converted(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        state = self._state(root)
        forward = self.fast or self._fast_forward(state)
        if self.conversion.remote:
            return fetches.run(remote.source_of(root), forward, *state, *inputs)
        return forward(*state, *inputs)

    @outside_dynamo
    def _run_converted_untraced(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        if is_exporting():
            raise ExportError(
                "a replica has quantized this program's tables, or left them in a row store; "
                "export the trainer's model instead"
            )
        return self._run_converted(root, inputs)

    def _state(self, root: nn.Module) -> list[Tensor | nn.Module]:
        """Fetch the graph's state. The program holds the cache, since a runner outlives it."""
        local: Transient[Fetcher] = vars(root)[FETCHER]
        fetcher = local.value
        state = fetcher(root) if fetcher is not None and fetcher.paths is self._paths else None
        if state is not None:
            return state
        local.value = Fetcher(root, self._paths)
        return [fetch(root, path) for path in self._paths]
