"""Turns a request into a program's flat inputs, matching features by name."""

import math
import numbers
from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import Awaitable

from rowdelta._compat import patches, torch_export, torch_shapes, torchrec_jagged
from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import (
    batch_sizes,
    guard_errors,
    input_sizes,
    inverse_indices,
    jagged,
    naming,
)
from rowdelta.ir.inputs.guards import Guards
from rowdelta.ir.inputs.input_sizes import InputLeaf
from rowdelta.ir.pt2.constants import graph_inputs
from rowdelta.ir.pt2.manifest import NonFinite, keep_non_finite
from rowdelta.types import dtype_name


@dataclass(frozen=True)
class Slot:
    """One flat input or output: a constant, or a tensor with (least, most) for each size."""

    dtype: str | None = None
    sizes: tuple[tuple[int, int | None], ...] = ()
    constant: Any = None
    symbolic: bool = False  # a number that may differ from call to call
    rows_read: tuple[int, ...] | None = None  # for inverse indices; None if any may be read
    non_finite: NonFinite | None = None

    def __post_init__(self) -> None:
        keep_non_finite(self)

    @staticmethod
    def of(example: Any, ranges: Mapping[Any, Any]) -> "Slot":
        """Describe an example value. ``ranges`` holds the bounds of its symbolic sizes."""
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            return Slot(symbolic=True)
        if not isinstance(example, Tensor):
            return Slot(constant=example)
        sizes = tuple(_size_range(size, ranges) for size in example.shape)
        return Slot(dtype_name(example), sizes)

    def accept(self, value: Any, name: str, part_of: InputLeaf | None = None) -> Any:
        """Return ``value`` as the graph takes it, or raise an error that calls it ``name``.

        An error about the size of a jagged tensor's field speaks of what it is ``part_of``.
        """
        if self.dtype is None:
            if not self.symbolic and not self.has_constant(value):
                raise ArgumentError(f"{name} was {self.constant!r} at export, and cannot change")
            return value
        if not isinstance(value, Tensor) or value.dim() != len(self.sizes):
            raise ArgumentError(f"{name} must be a tensor of {len(self.sizes)} dimensions")
        if not torch.compiler.is_compiling():
            self.check_sizes(value, part_of or InputLeaf(name))
        dtype = getattr(torch, self.dtype)
        if value.dtype == dtype:
            return value
        self.check_dtype(value, name)
        cast = value.to(dtype)
        if dtype == torch.int32 and not torch.compiler.is_compiling() and (cast != value).any():
            raise ArgumentError(f"{name} does not fit int32; export with an int64 example")
        return cast

    def check_sizes(self, tensor: Tensor, leaf: InputLeaf) -> None:
        for dim, (least, most) in enumerate(self.sizes):
            size = tensor.shape[dim]
            if least == most:
                fits = size == least
            else:
                fits = (not least or size >= least) and (most is None or size <= most)
            if not fits:
                raise ArgumentError(leaf.size(dim).out_of_range(int(size), least, most))

    def has_constant(self, value: Any) -> bool:
        """Return whether ``value`` is the constant. NaN is NaN, and -0.0 is not 0.0."""
        if isinstance(value, Tensor | np.ndarray):
            return False
        if not isinstance(self.constant, int | float) or not isinstance(value, numbers.Real):
            return value == self.constant
        if value == 0 == self.constant:
            return math.copysign(1, value) == math.copysign(1, self.constant)
        return value == self.constant or (self.non_finite == "nan" and math.isnan(value))

    def check_dtype(self, tensor: Tensor, name: str) -> None:
        """Raise for a wrong dtype. int32 and int64 are interchangeable, and empty tensors pass."""
        dtype = getattr(torch, str(self.dtype))
        if tensor.dtype == dtype or {tensor.dtype, dtype} == {torch.int32, torch.int64}:
            return
        if tensor.numel():
            raise ArgumentError(f"{name} must be {dtype}, not {tensor.dtype}")


_NONE = Slot()  # of a leaf that was None at export


def _size_range(size: Any, ranges: Mapping[Any, Any]) -> tuple[int, int | None]:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size), int(size)
    bounds = ranges.get(size.node.expr)
    if bounds is None:
        return 0, None
    least = int(bounds.lower)
    if least <= 2:  # torch.export takes every dynamic size to be 2 or more
        least = 0
    most = int(bounds.upper) if bounds.upper < 2**62 else None
    return least, most


@dataclass(frozen=True)
class Signature:
    """What a program takes and returns, and what its inputs must satisfy."""

    names: list[str]  # of the positional arguments, then of the keyword arguments
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    slots: list[Slot]
    guards: Guards
    positional: list[str] | None = None  # what positional arguments stand for, if not ``names``

    @staticmethod
    def of(
        program: ExportedProgram, guards: Sequence[str] | None, positional: list[str] | None = None
    ) -> "Signature":
        """Read a program's signature. If ``guards`` is None, they are read from the program too."""
        call = program.module_call_graph[0].signature
        assert call is not None
        inputs = [
            (node, getattr(spec.arg, "value", node.meta.get("val")))
            for node, spec in graph_inputs(program)
            if spec.kind == InputKind.USER_INPUT
        ]
        slots = [Slot.of(example, program.range_constraints) for _, example in inputs]
        for index, field in enumerate(naming.jagged_field_of_leaves(call.in_spec)):
            if field == "inverse_indices" and slots[index].dtype is not None:
                rows = inverse_indices.rows_read(inputs[index][0])
                slots[index] = replace(slots[index], rows_read=rows)
        by_position, keywords = call.in_spec.children()
        count = by_position.num_children
        if call.forward_arg_names:
            names = call.forward_arg_names[:count]
        else:
            names = [f"args[{index}]" for index in range(count)]
        names += keywords.context
        if guards is None:
            guards = torch_export.guard_expressions(program)
        guards = [torchrec_jagged.mended_guard(guard) for guard in guards]
        return Signature(names, call.in_spec, call.out_spec, slots, Guards(guards), positional)

    def input_names(self) -> list[str]:
        """Name each slot as a user would, such as ``x['seq']`` or ``features.values()``."""
        return [leaf for name, spec in self.arguments() for leaf in naming.of_leaves(spec, name)]

    def input_leaves(self) -> list[InputLeaf]:
        """Say for each slot which argument it is, or which field of a jagged one."""
        are_tensors = (slot.dtype is not None for slot in self.slots)
        described = (
            input_sizes.leaves_of(spec, name, are_tensors) for name, spec in self.arguments()
        )
        return [leaf for leaves in described for leaf in leaves]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Flattener":
        """Check a request, and convert it to the graph's inputs.

        Raises:
            ArgumentError: The program cannot serve the request.
        """
        given = self._by_name(args, kwargs)
        flat = Flattener(self.slots, trusted=torch.compiler.is_compiling())
        for name, spec in self.arguments():
            flat.add(given[name], spec, name)
        if torch.compiler.is_compiling():
            if not torch.compiler.is_dynamo_compiling():
                self._pass_on_guards(flat.leaves)
        elif self.guards.expressions:
            self._check_guards(flat.leaves)
        return flat

    def arguments(self) -> list[tuple[str, pytree.TreeSpec]]:
        """Return the name and the structure of each argument."""
        positional, keywords = self.in_spec.children()
        return list(zip(self.names, [*positional.children(), *keywords.children()]))  # noqa: B905

    def positional_names(self) -> list[str]:
        """Return the parameters that positional arguments go to, as in the model."""
        return self.names if self.positional is None else self.positional

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given, positional = dict(kwargs), self.positional_names()
        given.update(zip(positional, args))  # noqa: B905
        if len(args) + len(kwargs) == len(self.names) and set(given) == set(self.names):
            return given
        if len(args) > len(positional):
            got = f"{len(args)} positional arguments, and only {positional} can be positional"
        else:
            got = str([*positional[: len(args)], *kwargs])
        raise ArgumentError(f"the program takes {self.names}, but got {got}")

    def _pass_on_guards(self, leaves: list[Any]) -> None:
        """Test the sizes of traced inputs, so that a new export refuses what this program does."""
        if torch_shapes.depends_on_data(*leaves):  # the tracer could not tell the result
            return
        for value, slot, leaf in zip(leaves, self.slots, self.input_leaves(), strict=True):
            slot.check_sizes(value, leaf)
        self._check_guards(leaves)

    def _check_guards(self, leaves: list[Any]) -> None:
        if failing := self.guards.failing(self.for_guards(leaves)):
            distinct = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            simplest, arguments = min(failing, key=len), self.for_guards(distinct)
            raise ArgumentError(
                guard_errors.explain(simplest, arguments, self.input_leaves(), self.input_names())
            )

    def for_guards(self, leaves: list[Any]) -> dict[str, Any]:
        """Return the graph's inputs by the names that guards use."""
        args, kwargs = pytree.tree_unflatten(leaves, self.in_spec)
        return dict(zip(self.names, [*args, *kwargs.values()], strict=True), flat_args=leaves)


class Flattener:
    """Flattens values to the leaves that they would have if they were built like the example.

    Args:
        slots: What each leaf must be.
        trusted: Whether to leave out the checks that only a request needs.

    Attributes:
        malformed: A flag for each jagged tensor that was clamped on its device, not checked.
    """

    def __init__(self, slots: Sequence[Slot], *, trusted: bool) -> None:
        self.leaves: list[Any] = []
        self.malformed: list[Tensor] = []
        self._slots = slots
        self._trusted = trusted

    def add(self, value: Any, spec: pytree.TreeSpec, name: str) -> None:
        """Append the leaves of ``value``, whose example had the structure ``spec``."""
        if spec.is_leaf():
            slot = self._slots[len(self.leaves)]
            if slot.symbolic and not self._trusted and not isinstance(value, numbers.Real):
                raise ArgumentError(f"{name} must be a number, not {type(value).__name__}")
            self.leaves.append(slot.accept(value, name))
            return
        if isinstance(value, Awaitable):  # the output of a sharded collection
            value = value.wait()
        cls = spec.context if spec.type is namedtuple else spec.type
        if not isinstance(value, Mapping if cls in naming.MAPPINGS else cls):
            raise ArgumentError(f"{name} must be a {cls.__name__}, not {type(value).__name__}")
        if cls in (KeyedJaggedTensor, JaggedTensor):
            self._add_jagged(value, spec, name)
            return
        children = _children(value, spec, name)
        if len(children) != spec.num_children:
            raise ArgumentError(f"{name} must have {spec.num_children} items, not {len(children)}")
        names = naming.of_children(spec, name)
        for child, child_spec, child_name in zip(children, spec.children(), names):  # noqa: B905
            self.add(child, child_spec, child_name)

    def _add_jagged(self, value: jagged.Jagged, spec: pytree.TreeSpec, name: str) -> None:
        """Append the tensors that the example had, computing any that ``value`` lacks."""
        fields = naming.jagged_fields(spec)
        slots = dict(zip(fields, self._slots[len(self.leaves) :], strict=False))
        batch = jagged.unchecked(value) if self._trusted else jagged.checked(value, name)
        if spec.type is KeyedJaggedTensor:
            if value.keys() != spec.context:
                # Check now: selecting may leave no values, and an empty tensor passes as any dtype.
                slots["values"].check_dtype(batch.values, f"{name}.values()")
                positions = jagged.positions_of(spec.context, value.keys(), name)
                batch = jagged.select_keys(batch, positions)
            batch = _fit_inverse(batch, slots.get("inverse_indices", _NONE), spec.context, name)
            batch = _fit_strides(batch, slots.get("stride_per_key_per_rank", _NONE), name)
        if batch.malformed is not None:
            self.malformed.append(batch.malformed)
        present = [field for field, slot in slots.items() if slot.dtype is not None]
        leaves = input_sizes.jagged_leaves(spec, name, present)
        for (field, slot), leaf in zip(slots.items(), leaves, strict=True):
            if slot.dtype is None:
                self.leaves.append(None)
            else:
                self.leaves.append(slot.accept(batch.field(field), f"{name}.{field}()", leaf))


def _fit_strides(batch: jagged.JaggedBatch, slot: Slot, name: str) -> jagged.JaggedBatch:
    if slot.dtype is not None:
        least, most = slot.sizes[1]
        return batch_sizes.with_strides(batch, least if least == most else None)
    if batch.strides is None or slot.symbolic:
        return batch
    if torch.compiler.is_compiling() or len(set(batch.bags_per_key())) > 1:
        raise ArgumentError(
            f"{name} has per-feature batch sizes, but the program was exported without them; "
            "export it with an example that has stride_per_key_per_rank"
        )
    return replace(batch, strides=None)  # all keys have one batch size after all


def _fit_inverse(
    batch: jagged.JaggedBatch, slot: Slot, keys: list[str], name: str
) -> jagged.JaggedBatch:
    if slot.dtype is not None:
        read = range(len(keys)) if slot.rows_read is None else slot.rows_read
        return batch_sizes.with_inverse(batch, keys, read, name)
    if batch.inverse is None or slot.symbolic:
        return batch
    raise ArgumentError(
        f"{name} has the inverse_indices of per-feature batch sizes, but the program was exported "
        "without them; export it with an example that has inverse_indices"
    )


def _children(value: Any, spec: pytree.TreeSpec, name: str) -> list[Any]:
    """Return the items of a container. Those that have names come in the example's order."""
    if spec.type in naming.MAPPINGS:
        wanted = naming.keys_of(spec)
        jagged.positions_of(wanted, list(value), name)
        return [value[key] for key in wanted]
    if naming.is_dataclass(spec):
        return _fields(value, spec, name)
    if spec.type is not KeyedTensor:
        return pytree.SUPPORTED_NODES[spec.type].flatten_fn(value)[0]
    keys, key_dim = list(spec.context[0]), patches.key_dim_in(spec.context)
    if value.key_dim() != key_dim:
        raise ArgumentError(f"{name} had key_dim={key_dim} at export, not {value.key_dim()}")
    if value.keys() == keys:
        return [value.values()]
    # Quantizing or sharding a collection may reorder its output.
    return [torch.cat([value[key] for key in keys], dim=key_dim)]


def _fields(value: Any, spec: pytree.TreeSpec, name: str) -> list[Any]:
    """Return the fields of a dataclass, without those that were None at export."""
    present, absent = spec.context
    for field in absent:
        if getattr(value, field) is not None:
            raise ArgumentError(f"{name}.{field} was None at export, and cannot change")
    return [getattr(value, field) for field in present]
