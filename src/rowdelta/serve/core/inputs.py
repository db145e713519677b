"""Names a program's arguments as flat tensors, and builds its arguments from such tensors.

A tensor is named by its path, such as ``dense`` or ``batch.context.0``. A sparse feature is
``NAME.values`` and ``NAME.lengths``, so no client depends on the order of a KeyedJaggedTensor.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta._compat.torch_export import pytree
from rowdelta._compat.torchrec_jagged import JAGGED_FIELDS
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import naming
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.serve.core.errors import RequestError

Tensors = Mapping[str, Tensor]
_Maker = Callable[[Tensors, torch.device], Any]

_ANY_SIZE = (0, None)
_INDICES = Slot("int64", (_ANY_SIZE,))
NUMBER = Slot("float64", ((1, 1),))  # stands for a Python number, as an input or an output


class InputField(NamedTuple):
    """One named input of the server."""

    slot: Slot
    source: str = ""  # its name in ``accessed_inputs``
    feature: str | None = None  # the sparse feature whose values it holds
    is_jagged: bool = False  # its first dimension counts ids, and not examples


class InputMapping:
    """Maps named tensors to a program's arguments. ``fields`` has them in their order."""

    def __init__(self, signature: Signature) -> None:
        for qualifies_features in (False, True):  # needed if two arguments have the same feature
            walker = _ArgumentWalker(iter(signature.slots), qualifies_features)
            arguments = signature.arguments()
            self._makers = {name: walker.maker(spec, name, name) for name, spec in arguments}
            self.fields = dict(walker.fields)
            uses = collections.Counter(name for name, _ in walker.fields)
            clashes = [name for name, count in uses.items() if count > 1]
            if not clashes:
                return
        raise ExportError(f"the program has several inputs that are called {clashes[0]!r}")

    def to_arguments(self, given: Tensors, device: torch.device) -> dict[str, Any]:
        """Build the program's keyword arguments. Raises RequestError or ArgumentError."""
        self._check_names(given)
        accepted = {}
        for name, field in self.fields.items():
            tensor = given[name]
            if field.slot is not NUMBER:  # a number may come in any dtype
                tensor = field.slot.accept(tensor, f"input {name!r}")
            accepted[name] = tensor
        return {name: make(accepted, device) for name, make in self._makers.items()}

    def _check_names(self, given: Tensors) -> None:
        """Raise for a missing or unknown input. Allow extra features, for the next program."""
        for name in self.fields:
            if name not in given:
                raise RequestError(
                    f"input {name!r} is missing; the model takes {list(self.fields)}"
                )
        for name in given:
            if name in self.fields:
                continue
            feature, _, part = name.rpartition(".")
            values, lengths = f"{feature}.values", f"{feature}.lengths"
            is_another_feature = values in given and lengths in given and values not in self.fields
            if not is_another_feature or part not in ("values", "lengths", "weights"):
                raise RequestError(
                    f"input {name!r} is unknown; the model takes {list(self.fields)}"
                )


class _ArgumentWalker:
    """Visits each argument once, to collect its fields and make the function that builds it."""

    def __init__(self, slots: Iterator[Slot], qualifies_features: bool) -> None:
        self.fields: list[tuple[str, InputField]] = []
        self._slots = slots
        self._qualifies_features = qualifies_features

    def maker(self, spec: pytree.TreeSpec, name: str, source: str) -> _Maker:
        if spec.is_leaf():
            return self._leaf(name, source)
        if spec.type is KeyedJaggedTensor:
            return self._keyed_jagged(spec, name, source)
        if spec.type is JaggedTensor:
            slots = self._take_slots(spec)
            self._add_jagged_fields(slots, name, f"{source}.values()", None)
            return _JaggedBuilder([name], has_weights=slots["weights"].dtype is not None).single
        names, sources = naming.paths_of(spec, name), naming.of_children(spec, source)
        makers = [self.maker(*child) for child in zip(spec.children(), names, sources, strict=True)]
        unflatten = pytree.SUPPORTED_NODES[spec.type].unflatten_fn
        return lambda *args: unflatten([make(*args) for make in makers], spec.context)

    def _leaf(self, name: str, source: str) -> _Maker:
        slot = next(self._slots)
        if slot.symbolic:
            self.fields.append((name, InputField(NUMBER)))
            return lambda tensors, _: _number(tensors[name], name)
        if slot.dtype is None:
            return lambda *_: slot.constant
        self.fields.append((name, InputField(slot, source)))
        return lambda tensors, device: tensors[name].to(device)

    def _keyed_jagged(self, spec: pytree.TreeSpec, name: str, source: str) -> _Maker:
        slots, keys = self._take_slots(spec), list(spec.context)
        names = [f"{name}.{key}" if self._qualifies_features else key for key in keys]
        has_strides = slots.get("stride_per_key_per_rank", Slot()).dtype is not None
        has_inverse = slots.get("inverse_indices", Slot()).dtype is not None
        for key, its_name in zip(keys, names, strict=True):
            self._add_jagged_fields(slots, its_name, f"{source}[{key!r}]", key)
            if has_inverse:
                self.fields.append((f"{its_name}.inverse_indices", InputField(_INDICES)))
        has_weights = slots["weights"].dtype is not None
        return _JaggedBuilder(names, has_weights, keys, has_strides, has_inverse).keyed

    def _take_slots(self, spec: pytree.TreeSpec) -> dict[str, Slot]:
        return {field: next(self._slots) for field in JAGGED_FIELDS[spec.type][: spec.num_children]}

    def _add_jagged_fields(
        self, slots: Mapping[str, Slot], name: str, source: str, feature: str | None
    ) -> None:
        bags = slots["lengths"] if slots["lengths"].dtype else slots["offsets"]
        values = InputField(_of_any_length(slots["values"]), source, feature, is_jagged=True)
        self.fields.append((f"{name}.values", values))
        self.fields.append((f"{name}.lengths", InputField(_of_any_length(bags))))
        if slots["weights"].dtype is not None:
            weights = InputField(_of_any_length(slots["weights"]), is_jagged=True)
            self.fields.append((f"{name}.weights", weights))


class _JaggedBuilder(NamedTuple):
    """Joins features into a jagged tensor, and checks each by itself, so that errors can name it.

    Lengths that only add up over all features would give the ids of one feature to another.
    """

    names: Sequence[str]
    has_weights: bool
    keys: Sequence[str] = ()
    has_strides: bool = False
    has_inverse: bool = False

    def single(self, tensors: Tensors, device: torch.device) -> JaggedTensor:
        return JaggedTensor(**self._joined(tensors, device))

    def keyed(self, tensors: Tensors, device: torch.device) -> KeyedJaggedTensor:
        parts: dict[str, Any] = self._joined(tensors, device)
        if self.has_strides:
            parts["stride_per_key_per_rank"] = [[len(t)] for t in self._all(tensors, "lengths")]
        else:
            self._check_same_size(tensors, "lengths")
        if self.has_inverse:
            self._check_same_size(tensors, "inverse_indices")
            indices = torch.stack(self._all(tensors, "inverse_indices"))
            parts["inverse_indices"] = list(self.keys), indices.to(device)
        return KeyedJaggedTensor(list(self.keys), **parts)

    def _joined(self, tensors: Tensors, device: torch.device) -> dict[str, Any]:
        for name in self.names:
            self._check_feature(tensors, name)
        fields = ["values", "lengths", "weights"] if self.has_weights else ["values", "lengths"]
        return {field: torch.cat(self._all(tensors, field)).to(device) for field in fields}

    def _check_feature(self, tensors: Tensors, name: str) -> None:
        lengths, num_ids = tensors[f"{name}.lengths"].tolist(), tensors[f"{name}.values"].shape[0]
        if min(lengths, default=0) < 0:
            raise RequestError(f"input {name + '.lengths'!r} has a negative length, {min(lengths)}")
        if sum(lengths) != num_ids:
            raise RequestError(
                f"input {name + '.lengths'!r} adds up to {sum(lengths):,}, but "
                f"{name + '.values'!r} has {num_ids:,}"
            )
        if self.has_weights and tensors[f"{name}.weights"].shape[0] != num_ids:
            raise RequestError(
                f"input {name + '.weights'!r} must be as long as {name + '.values'!r}"
            )

    def _check_same_size(self, tensors: Tensors, field: str) -> None:
        first, *others = (f"{name}.{field}" for name in self.names)
        for other in others:
            if tensors[other].shape != tensors[first].shape:
                raise RequestError(
                    f"input {other!r} is for a batch of {len(tensors[other]):,}, but {first!r} for "
                    f"one of {len(tensors[first]):,}"
                )

    def _all(self, tensors: Tensors, field: str) -> list[Tensor]:
        return [tensors[f"{name}.{field}"] for name in self.names]


def _of_any_length(slot: Slot) -> Slot:
    """Return the slot of one feature's share of a tensor. The program checks the total size."""
    return replace(slot, sizes=(_ANY_SIZE, *slot.sizes[1:]))


def _number(tensor: Tensor, name: str) -> float:
    if tensor.numel() != 1:
        raise RequestError(
            f"input {name!r} must be one number, and has the shape {list(tensor.shape)}"
        )
    return tensor.item()
