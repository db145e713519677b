"""Proves that two traces of a model compute the same, for the sizes that the second one takes.

Both graphs run on the second one's fake inputs, and each value gets a number for the op and the
arguments that made it. An op that changes nothing at those sizes, such as an ``expand`` to the
shape that its input has already, passes its input's number on. The graphs are equivalent if their
outputs, and whatever they write into their inputs, end up with the same numbers.
"""

import contextlib
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from rowdelta._compat import torch_export, torch_shapes
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.pt2 import constants
from rowdelta.ir.sizes import size_guards

# If the result of one of these has as many elements as its input, they are the same, in order.
_RESHAPES = {
    f"aten::{name}"
    for name in (
        *("alias", "broadcast_to", "clone", "contiguous", "expand", "expand_as", "flatten"),
        *("narrow", "repeat", "reshape", "reshape_as", "select", "slice", "squeeze", "tile"),
        *("unflatten", "unsqueeze", "view", "view_as"),
    )
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def are_equivalent(program: ExportedProgram, other: ExportedProgram) -> bool:
    """Return True only if ``program`` is right for all inputs that ``other`` takes.

    Both must be freshly traced. What this assumes about sizes is added to the guards of ``other``.
    """
    if program.call_spec != other.call_spec:
        return False
    inputs = [node.meta.get("val") for node in constants.user_inputs(other)]
    numbers: dict[Hashable, int] = {}
    starts = [(each, _input_keys(each)) for each in (program, other)]
    try:
        with torch_shapes.fake_mode_of(other), torch.no_grad():
            first, second = (_Run(numbers).result(each, keys, inputs) for each, keys in starts)
    except Exception:  # whichever an op raises for sizes that it does not take
        return False
    return first == second


def _input_keys(program: ExportedProgram) -> list[Hashable]:
    """Identify each placeholder across traces. Each trace numbers its own tensor literals."""
    tensors = constants.tensor_constants(program)
    literals = {name: t for name, t in tensors.items() if torch_export.NAMELESS_CONSTANT in name}
    digests = constants.digests_of(literals)
    positions = {node: index for index, node in enumerate(constants.user_inputs(program))}
    keys: list[Hashable] = []
    for node, spec in constants.graph_inputs(program):
        if spec.kind == InputKind.USER_INPUT:
            keys.append(positions[node])
        elif spec.target in literals:
            keys.append(digests.get(spec.target, object()))
        else:
            keys.append(spec.target)
    return keys


@dataclass(frozen=True)
class _Value:
    """What a node computed. For a tensor, ``number`` stands for its elements and not its shape."""

    fake: Any
    number: int


class _Run:
    """Numbers the values of one graph. ``numbers`` is shared with the graph to compare it with."""

    def __init__(self, numbers: dict[Hashable, int]) -> None:
        self._numbers = numbers
        # For each storage: a tensor that keeps it alive, with the number of its last write.
        self._last_writes: dict[Hashable, _Value] = {}
        self._regions: list[Hashable] = []  # the autocast regions that the current node is in
        self._num_random_ops = 0

    def result(
        self, program: ExportedProgram, keys: list[Hashable], user_inputs: list[Any]
    ) -> tuple[Hashable, dict[Hashable, int | None]]:
        """Run the program. Return the numbers of its outputs, and of the inputs that it writes."""
        inputs = []
        for key, (node, _) in zip(keys, constants.graph_inputs(program), strict=True):
            if isinstance(key, int):
                fake = user_inputs[key]
                fake = fake.detach() if isinstance(fake, Tensor) else fake
            else:
                fake = constants.empty_like(node.meta["val"], node.meta["val"].device)
            inputs.append(_Value(fake, self._number(("input", key))))
        outputs = self._key(self._run(program.graph_module, inputs))
        writes = {
            key: self._last_write(value.fake) for key, value in zip(keys, inputs, strict=True)
        }
        return outputs, {key: write for key, write in writes.items() if write is not None}

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            args = fx.map_arg(node.args, values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "output":
                return args[0]
            elif torch_export.is_tracepoint(node):
                values[node] = args
            elif torch_export.is_region(node):
                values[node] = self._run_region(args)
            elif node.target is operator.getitem and isinstance(args[0], tuple):
                values[node] = args[0][args[1]]  # a result of one of those two
            else:
                values[node] = self._call(node, values)

    def _run_region(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Run a ``no_grad`` or ``autocast`` region, given its settings, graph and inputs."""
        at = next(index for index, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
        settings = tuple(args[:at])
        is_autocast = isinstance(settings[0], str)  # a device type, and not the flag for gradients
        self._regions.append(settings)
        with torch.autocast(*settings) if is_autocast else contextlib.nullcontext():
            results = self._run(args[at], args[at + 1 :])
        self._regions.pop()
        return tuple(results)

    def _call(self, node: fx.Node, values: dict[fx.Node, Any]) -> _Value:
        arguments: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = arguments
        fake_args, fake_kwargs = pytree.tree_map_only(_Value, lambda v: v.fake, arguments)
        op: Any = node.target
        name = torch_export.op_name(node)
        if name == "aten::_assert_scalar":  # later ops may need the fact
            torch_export.assume(fake_args[0])
        fake = op(*fake_args, **fake_kwargs)
        if name in _RESHAPES and _only_reshapes(name, fake_args, fake):
            return self._reshaped(args[0], fake)

        given: Any = args, sorted(kwargs.items())
        if name is not None:
            given = self._arguments_by_name(op, args, kwargs)
        key: Hashable = op, self._key(given), tuple(self._regions)
        runs_a_graph = any(source.op == "get_attr" for source in node.all_input_nodes)
        if runs_a_graph or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            self._num_random_ops += 1
            key = key, self._num_random_ops
        value = _Value(fake, self._number(key))

        written = node.all_input_nodes if runs_a_graph else torch_export.written_arguments(node)
        for source in pytree.tree_leaves(fx.map_arg(written, values.__getitem__)):
            if isinstance(source, _Value) and isinstance(source.fake, Tensor):
                storage = torch_export.storage_identity(source.fake)
                self._last_writes[storage] = _Value(source.fake, value.number)
        return value

    def _arguments_by_name(self, op: Any, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
        given = torch_export.with_defaults(op, args, kwargs)
        if op is torch.ops.aten.scaled_dot_product_attention.default:
            num_keys = given["key"].fake.shape[-2]
            if given["attn_mask"] is None and torch_shapes.is_always(num_keys == 1):
                given["is_causal"] = False  # every query may see the first key
        return list(given.items())

    def _reshaped(self, source: _Value, fake: Tensor) -> _Value:
        """Number a reshaped tensor. A view follows later writes to ``source``; a copy does not."""
        is_view = torch_export.storage_identity(fake) == torch_export.storage_identity(source.fake)
        return _Value(fake, source.number if is_view else self._current(source))

    def _current(self, value: _Value) -> int:
        """Return the number of a value after all writes so far."""
        write = self._last_write(value.fake)
        return value.number if write is None else self._number((value.number, write))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _last_write(self, fake: object) -> int | None:
        if not isinstance(fake, Tensor):
            return None
        write = self._last_writes.get(torch_export.storage_identity(fake))
        return None if write is None else write.number

    def _key(self, argument: Any) -> Hashable:
        """Return what identifies an argument. A size is known by its formula, however computed."""
        if isinstance(argument, _Value):
            fake = argument.fake
            if torch_shapes.depends_on_data(fake):  # each run has its own symbols for such sizes
                return self._current(argument)
            if isinstance(fake, Tensor):
                return self._current(argument), self._key(fake.shape)
            is_number = isinstance(fake, (*_SYMBOLIC, int, float))
            return self._key(fake) if is_number else argument.number
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        if isinstance(argument, fx.GraphModule):
            return _structure(argument)
        return str(argument) if isinstance(argument, _SYMBOLIC) else repr(argument)


def _only_reshapes(name: str | None, args: Sequence[Any], result: Tensor) -> bool:
    source = args[0]
    if source.dtype != result.dtype or torch_shapes.depends_on_data(source, result):
        return False
    if name == "aten::squeeze" and size_guards.dynamic_sizes(source, (*args, None)[1]):
        return False  # the shape of its result is not the same for all sizes
    return torch_shapes.is_always(source.numel() == result.numel())


def _structure(module: fx.GraphModule) -> Hashable:
    """Describe the graph of a ``torch.cond`` or the like, without the names of its nodes."""
    positions = {node: (index,) for index, node in enumerate(module.graph.nodes)}
    steps: list[Hashable] = []
    for node in module.graph.nodes:
        if node.op == "get_attr":
            part = getattr(module, node.target)
            steps.append(_structure(part) if isinstance(part, fx.GraphModule) else object())
        elif node.op != "placeholder":
            arguments = fx.map_arg((node.args, node.kwargs), positions.__getitem__)
            steps.append((node.target, repr(arguments)))
    return tuple(steps)
