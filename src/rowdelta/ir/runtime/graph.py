"""Runs an exported graph on a Program's state. Pickles of programs name this module."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from rowdelta._compat.torch_guards import is_dynamo_active
from rowdelta._compat.torch_nn import Fetcher, fetch
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import offsets
from rowdelta.ir.inputs.fast_path import PlainRequests
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.passes import fusion, jagged_checks, peepholes, training_ops
from rowdelta.model.storage.scratch import FETCHER, is_scratch
from rowdelta.ops import calls
from rowdelta.tracking.pending.marks import Local

STATE = "rowdelta_state"  # in a placeholder's meta: the name of the tensor or module that it takes
_USER_OUTPUTS = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)


def editable_graph(program: ExportedProgram) -> fx.Graph:
    """A copy of the graph that mutates its buffers in place and returns only the user's outputs."""
    graph = fx.Graph()  # a deep copy would remember export's tracer, which cannot be unpickled
    graph.output(graph.graph_copy(program.graph, {}))
    signature = program.graph_signature
    inputs = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind in (InputKind.TOKEN, InputKind.CUSTOM_OBJ):
            raise ExportError(
                f"programs with a {spec.kind.name} input ({node.name}) are not supported"
            )
        if spec.kind != InputKind.USER_INPUT:
            node.meta[STATE] = spec.target
        inputs[spec.target or node.name] = node
    calls.make_in_place(graph)

    output, results = graph.output_node(), []
    values: Any = output.args[0]
    for value, out in zip(values, signature.output_specs, strict=True):
        if out.kind in _USER_OUTPUTS:
            results.append(value)
            continue
        target = inputs[str(out.target)]  # the buffer or input whose new value this is
        if value is not target:
            with graph.inserting_before(output):
                graph.call_function(_overwrite, (target, value))
    output.args = (tuple(results),)
    return graph


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """The placeholders that a request fills."""
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]


def traced_device(program: ExportedProgram) -> torch.device:
    """Where the graph takes its tables to be, even if the program holds no weights."""
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    tensors = [(spec, node.meta.get("val")) for node, spec in inputs]
    marks = [value for spec, value in tensors if is_scratch(spec.target or "")]
    others = [value for _, value in tensors if isinstance(value, Tensor)]
    return (marks or others)[0].device


@fx.node.has_side_effect
def _overwrite(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)


class GraphRunner:
    """Runs a graph from ``editable_graph``, with its state fetched from the program at each call.

    State is passed to the graph as arguments, so no table name ever becomes generated code.
    """

    can_pause = True
    fast: Callable[..., Sequence[Any]] | None = None  # set by ``_fast_forward``

    def __init__(self, attributes: nn.Module, graph: fx.Graph, signature: Signature) -> None:
        self.signature = signature
        self.plain_requests = PlainRequests(signature)
        placeholders = graph.find_nodes(op="placeholder")
        state = [node for node in placeholders if STATE in node.meta and node.users]
        for node in placeholders:
            if STATE in node.meta and not node.users:
                graph.erase_node(node)
        self._paths = [tuple(node.meta[STATE].split(".")) for node in state]
        self._module = fx.GraphModule(attributes, graph)
        self._check_offsets()
        self._check_jagged()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["plain_requests", "fast"])  # they are made again

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.plain_requests = PlainRequests(self.signature)
        self._check_offsets()  # the first release pickled graphs without the checks
        self._check_jagged()

    @property
    def module(self) -> fx.GraphModule:
        return self._module

    @property
    def state_names(self) -> list[str]:
        """Of what ``module`` takes before the inputs."""
        return [".".join(path) for path in self._paths]

    @property
    def output_slots(self) -> list[Slot]:
        results: Any = self._module.graph.output_node().args[0]
        examples = [r.meta.get("val") if isinstance(r, fx.Node) else r for r in results]
        return [Slot.of(example, {}) for example in examples]

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        had_grad = torch.is_grad_enabled()
        try:
            if torch.compiler.is_compiling() or is_dynamo_active():
                return self._module.forward(*[fetch(root, path) for path in self._paths], *inputs)
            return self._fast_forward()(*self._state(root), *inputs)
        except BaseException:
            torch.set_grad_enabled(had_grad)  # a graph's no_grad region does not undo itself
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphRunner":
        return self

    def warm_up(self) -> None:
        """Do now what would slow the first request on a CPU, which may include compiling."""
        self._fast_forward()
        for part in calls.graph_modules(self._module):
            fusion.compile_kernels(part.graph)

    def on(self, device: torch.device) -> "GraphRunner":
        def move(value: Any) -> Any:
            return device if isinstance(value, torch.device) else value

        def edit(node: fx.Node) -> None:
            node.args = fx.node.map_aggregate(node.args, move)
            node.kwargs = fx.node.map_aggregate(node.kwargs, move)

        return self._edited(edit)

    def in_eval_mode(self) -> "GraphRunner":
        """A runner whose dropout and batch norm are off. That is this one, if they are already."""
        return (
            self._edited(training_ops.switch_off) if training_ops.first_in(self._module) else self
        )

    def lowered(self, lowerings: Mapping[Any, Callable[..., object]]) -> "GraphRunner":
        """A runner that calls these functions in place of these ops and functions."""

        def edit(node: fx.Node) -> None:
            if node.op == "call_function" and node.target in lowerings:
                node.target = lowerings[node.target]

        return self._edited(edit)

    def fused(self) -> "GraphRunner":
        """A runner to compile, which captures and pools in one op."""
        edited = copy.copy(self)
        edited._module = _rewritten(self._module, fusion.fuse_into_ops)  # noqa: SLF001
        return edited

    def _fast_forward(self) -> Callable[..., Sequence[Any]]:
        """What runs. ``module`` stays as it was saved, for all that reads or traces a graph."""
        if self.fast is None:
            self.fast = _rewritten(self._module, fusion.fuse, peepholes.use_bindings).forward
        return self.fast

    def _state(self, root: nn.Module) -> list[Tensor | nn.Module]:
        """The program keeps the way to it, since programs share a runner, which outlives them."""
        local: Local[Fetcher] = vars(root)[FETCHER]
        fetcher = local.value
        state = fetcher(root) if fetcher is not None and fetcher.paths is self._paths else None
        if state is not None:
            return state
        local.value = Fetcher(root, self._paths)
        return [fetch(root, path) for path in self._paths]

    def _check_offsets(self) -> None:
        nodes = (node for part in calls.graph_modules(self._module) for node in part.graph.nodes)
        if any(map(offsets.needs_check, nodes)):
            self._module = _edited_copy(self._module, offsets.insert_check)

    def _check_jagged(self) -> None:
        def graphs(module: fx.GraphModule) -> Iterator[tuple[fx.GraphModule, Any]]:
            for part in calls.graph_modules(module):
                yield part, self.signature.in_spec if part is module else None

        if any(jagged_checks.needs_checks(part.graph, spec) for part, spec in graphs(self._module)):
            self._module = copy.deepcopy(self._module)
            for part, spec in graphs(self._module):
                jagged_checks.insert_checks(part.graph, spec)
                part.recompile()

    def _edited(self, edit: Callable[[fx.Node], None]) -> "GraphRunner":
        edited = copy.copy(self)
        edited._module = _edited_copy(self._module, edit)  # noqa: SLF001
        return edited


def _edited_copy(module: fx.GraphModule, edit: Callable[[fx.Node], None]) -> fx.GraphModule:
    def edit_each(graph: fx.Graph) -> None:
        for node in graph.nodes:
            edit(node)

    return _rewritten(module, edit_each)


def _rewritten(module: fx.GraphModule, *rewrites: Callable[[fx.Graph], None]) -> fx.GraphModule:
    module = copy.deepcopy(module)
    for part in calls.graph_modules(module):
        for rewrite in rewrites:
            rewrite(part.graph)
        part.recompile()
    return module
