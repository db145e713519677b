"""The fast path for the usual request: one that is on the CPU, and built just like the example.

It accepts nothing that ``Signature.flatten`` would refuse. It repeats that method's rules as quick
yes-or-no tests, and leaves any other request to it, to be converted or refused with a reason.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta._compat import torchrec_jagged
from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import jagged, naming
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ops import bags

_Test = Callable[[Any], bool]
_Reader = Callable[[Any, list[Any]], bool]  # appends a value's leaves; False if it is unusual
_Unflattener = Callable[[Iterator[Any]], Any]

_INDEX_TYPES = ("int32", "int64")


class FastPath:
    """Flattens requests and unflattens results, with functions made once for a signature."""

    def __init__(self, signature: Signature) -> None:
        slots = iter(signature.slots)
        self._names = signature.names
        pairs = zip(signature.names, signature.positional_names(), strict=False)
        self._most_positional = len(list(itertools.takewhile(lambda p: p[0] == p[1], pairs)))
        self._readers = [_reader(spec, slots) for _, spec in signature.arguments()]
        self._guards = signature.guards
        self._unflatten = _unflattener(signature.out_spec)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """Return the graph's inputs, or None if the request needs ``Signature.flatten``."""
        if len(args) + len(kwargs) != len(self._names) or len(args) > self._most_positional:
            return None
        if kwargs:
            names = self._names[len(args) :]
            if kwargs.keys() != set(names):
                return None
            args = [*args, *(kwargs[name] for name in names)]
        leaves: list[Any] = []
        try:
            for read, value in zip(self._readers, args):  # noqa: B905
                if not read(value, leaves):
                    return None
        except ArgumentError:
            return None
        guards = self._guards
        if guards.expressions and guards.failing(dict(zip(self._names, args), flat_args=leaves)):  # noqa: B905
            return None
        return leaves

    def result(self, outputs: Sequence[Any]) -> Any:
        """Unflatten the graph's outputs, for any request, faster than ``tree_unflatten``."""
        return self._unflatten(iter(outputs))


def _unflattener(spec: pytree.TreeSpec) -> _Unflattener:
    if spec.is_leaf():
        return next
    unflatten, context = pytree.SUPPORTED_NODES[spec.type].unflatten_fn, spec.context
    if all(child.is_leaf() for child in spec.children()):
        count = spec.num_children
        return lambda leaves: unflatten(list(itertools.islice(leaves, count)), context)
    children = [_unflattener(child) for child in spec.children()]
    return lambda leaves: unflatten([build(leaves) for build in children], context)


def _reader(spec: pytree.TreeSpec, slots: Iterator[Slot]) -> _Reader:
    if spec.is_leaf():
        return _leaf_reader(_test_for(next(slots)))
    if spec.type is KeyedJaggedTensor:
        fields = naming.jagged_fields(spec)
        return _FeatureReader(spec.context, {field: next(slots) for field in fields})
    children = [_reader(child, slots) for child in spec.children()]
    cls, context = spec.type, spec.context
    flatten = pytree.SUPPORTED_NODES[cls].flatten_fn

    def read(value: Any, leaves: list[Any]) -> bool:
        if type(value) is not cls or cls is JaggedTensor:
            return False
        items, its_context = flatten(value)
        if its_context != context or len(items) != len(children):
            return False
        return all(child(item, leaves) for child, item in zip(children, items, strict=True))

    return read


def _leaf_reader(fits: _Test) -> _Reader:
    def read(value: Any, leaves: list[Any]) -> bool:
        leaves.append(value)
        return fits(value)

    return read


def _test_for(slot: Slot) -> _Test:
    if slot.symbolic:
        return lambda value: type(value) in (int, float, bool)
    if slot == Slot():
        return lambda value: value is None
    if slot.dtype is None:
        return lambda value: type(value) is type(slot.constant) and slot.has_constant(value)
    dtype, dims = getattr(torch, slot.dtype), len(slot.sizes)
    limits = [(dim, *sizes) for dim, sizes in enumerate(slot.sizes) if sizes != (0, None)]

    def fits(value: Any) -> bool:
        if type(value) is not Tensor or value.dtype is not dtype or value.dim() != dims:
            return False
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            return False
        for dim, least, most in limits:
            size = value.shape[dim]
            if size < least or (most is not None and size > most):
                return False
        return True

    return fits


class _FeatureReader:
    """Reads a KeyedJaggedTensor that has lengths, the example's keys, and one batch size."""

    def __init__(self, keys: list[str], slots: Mapping[str, Slot]) -> None:
        values, weights, lengths, offsets, *others = slots.values()
        self._keys = keys
        self._fit_values, self._fit_weights = _test_for(values), _test_for(weights)
        self._fit_lengths = _test_for(lengths)
        self._takes_weights = weights.dtype is not None
        self._takes_offsets = offsets.dtype is not None
        self._fit_offsets = _test_for(offsets if self._takes_offsets else lengths)
        self._others = [None] * len(others)
        has_one_batch_size = all(slot == Slot() for slot in others)
        has_lengths = lengths.dtype in _INDEX_TYPES and len(lengths.sizes) == 1
        has_vector = len(values.sizes) == 1 and len(weights.sizes) <= 1
        self._is_possible = has_one_batch_size and has_lengths and has_vector and bool(keys)

    def __call__(self, features: Any, leaves: list[Any]) -> bool:
        if type(features) is not KeyedJaggedTensor or not self._is_possible:
            return False
        keys, values, weights, lengths, offsets = torchrec_jagged.contents(features)
        if keys != self._keys or not self._fit_values(values) or not self._fit_lengths(lengths):
            return False
        num_ids = values.numel()
        batch_size, odd_bags = divmod(lengths.numel(), len(keys))
        if odd_bags or not batch_size or not bags.add_up_to(lengths, num_ids):
            return False
        has_weights = weights is not None or self._takes_weights
        if has_weights and not (self._fit_weights(weights) and weights.numel() == num_ids):
            return False
        has_offsets = offsets is not None or self._takes_offsets
        if has_offsets and not (
            self._fit_offsets(offsets) and bags.are_offsets_of(offsets, lengths)
        ):
            return False
        if torchrec_jagged.extras(features) != torchrec_jagged.NO_EXTRAS:
            if not torchrec_jagged.has_only_stride(features, batch_size):
                return False
            jagged.cached_sizes(features, bags.check_lengths(lengths, len(keys), num_ids, ""), "")
        leaves += (values, weights, lengths, offsets if self._takes_offsets else None)
        leaves += self._others
        return True
