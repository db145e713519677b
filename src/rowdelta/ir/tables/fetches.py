"""Makes a graph fetch the rows of its remote tables, and then run its own lookups on those.

A fetch returns the distinct rows that a batch needs as a small table, and the batch's ids as places
in that table. One fetch serves all lookups whose ids are known by then.

A request that cannot have its rows may be run again. So that its ids count only once, its captures
wait until it has ended.
"""

import contextvars
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from rowdelta._compat import torch_export
from rowdelta.errors import StreamError
from rowdelta.ir.passes import fusion, in_place
from rowdelta.ir.tables.batches import select_keys
from rowdelta.ir.tables.uses import EMBEDDING, weights_of
from rowdelta.kernels import transfer
from rowdelta.kernels.geometry import triples
from rowdelta.model.storage.packing import RowFormat
from rowdelta.model.storage.remote import RemoteTable, RowSource
from rowdelta.ops import bags, calls, capture, library
from rowdelta.types import dtype_named

_LOCAL = -1  # in place of the number of a remote table


class _Request(NamedTuple):
    """The call of a program that this thread is running."""

    source: RowSource
    captures: list[Callable[[], None]]


_request: contextvars.ContextVar[_Request] = contextvars.ContextVar("request")


def run(source: RowSource, forward: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """Call a graph that ``insert_fetches`` has edited, with rows from ``source``."""
    request, context = _Request(source, []), contextvars.copy_context()
    context.run(_request.set, request)
    try:
        return context.run(forward, *args)
    except StreamError:
        request.captures.clear()
        raise
    finally:
        for deferred in request.captures:
            deferred()


class _DeferredCapture:
    """A ``capture`` with its constant arguments bound, which runs when the request has ended."""

    def __init__(self, routes: Sequence[int], num_keys: int) -> None:
        self._constants = tuple(routes), num_keys

    def call(self, marks: Tensor, counts: Tensor, values: Tensor, lengths: Tensor | None) -> None:
        if not library.is_muted(marks):
            batch = values.clone(), None if lengths is None else lengths.clone()
            deferred = functools.partial(capture.run, marks, counts, *batch, *self._constants)
            _request.get().captures.append(deferred)


class _PooledIds(NamedTuple):
    """The ids of a ``pooled_lookup``: the key of each of its lookups, and that lookup's table."""

    keys: list[int]
    tables: np.ndarray
    num_keys: int

    def read(self, *tensors: Any) -> tuple[np.ndarray, Tensor, tuple[Tensor | None, ...]]:
        """Return the table of each id, the ids, and the lengths and weights that go with them."""
        values, lengths, scales = tensors
        batch = select_keys(values, lengths, scales, self.num_keys, self.keys)
        return self.tables.repeat(batch.sizes), batch.values, (batch.lengths, batch.scales)


class _FlatIds(NamedTuple):
    """The ids of an ``embedding``."""

    table: int

    def read(self, *tensors: Any) -> tuple[np.ndarray, Tensor, tuple[Tensor | None, ...]]:
        (ids,) = tensors
        bags.require_indices(ids.reshape(-1), "the ids")
        return np.full(ids.numel(), self.table), ids, ()


class _Fetch:
    """Fetches the rows of several lookups, in one round trip."""

    def __init__(self, lookups: list[_PooledIds | _FlatIds], formats: list[RowFormat]) -> None:
        self._lookups = lookups
        self._formats = formats

    def call(self, *batches: Sequence[Any]) -> list[Any]:
        """Return a table for each format, and then for each lookup its new ids and the rest."""
        parts = [each.read(*batch) for each, batch in zip(self._lookups, batches, strict=True)]
        tables, given, others = zip(*parts, strict=True)
        on_host = [each.numpy().ravel() for each in transfer.to_host(given)]
        ids = np.concatenate(on_host, dtype=np.int64, casting="unsafe")  # an empty one may be float
        rows = _request.get().source.gather(np.concatenate(tables), ids)

        results: list[Any] = [_as_table(rows[each], each) for each in self._formats]
        start = 0
        for old, flat, rest in zip(given, on_host, others, strict=True):
            places = ids[start : start + len(flat)].reshape(old.shape)
            results += [torch.from_numpy(places), *rest]
            start += len(flat)
        if given[0].is_cpu:
            return results
        return [None if each is None else each.to(given[0].device) for each in results]


def _as_table(rows: np.ndarray, row_format: RowFormat) -> Tensor:
    if row_format.is_quantized:
        return torch.from_numpy(rows.ravel())
    return torch.from_numpy(rows).view(dtype_named(row_format.dtype))


def insert_fetches(
    remote: Mapping[fx.Node, int], tables: Sequence[RemoteTable], graph: fx.Graph
) -> dict[fx.Node, RowFormat]:
    """Make the graph's lookups read fetched rows, and return the nodes that supply those.

    Args:
        remote: The inputs that stand for remote tables, each with its number in ``tables``.
    """
    waiting = [node for node in graph.nodes if any(map(remote.__contains__, weights_of(node)))]
    formats: dict[fx.Node, RowFormat] = {}
    while waiting:
        first, *later = waiting
        group = [first, *(node for node in later if _move_ids_before(node, first))]
        formats |= _fetch_for(group, remote, tables)
        waiting = [node for node in later if node not in group]
    for node in graph.find_nodes(op="call_function", target=capture.op):
        given = torch_export.named_arguments(node)
        deferred = _DeferredCapture(given["routes"], given["num_keys"])
        tensors = tuple(given[name] for name in ("marks", "counts", "values", "lengths"))
        node.target, node.args, node.kwargs = deferred.call, tensors, {}
    return formats


def _batch_of(node: fx.Node) -> tuple[Any, ...]:
    given = torch_export.named_arguments(node)
    names = ["indices"] if node.target is EMBEDDING else ["values", "lengths", "per_sample_weights"]
    return tuple(given[name] for name in names)


def _move_ids_before(node: fx.Node, first: fx.Node) -> bool:
    """Have the batch of a lookup computed before the lookup ``first``, if that changes nothing."""
    needed: set[fx.Node] = set()
    pending = [each for each in _batch_of(node) if each is not None]
    while pending:
        source = pending.pop()
        if source >= first and source not in needed:
            if weights_of(source) or not fusion.only_reads(source):
                return False
            needed.add(source)
            pending += source.all_input_nodes
    between = first
    while (between := between.next) is not node:
        is_write = in_place.written_by(between) and between.target not in calls.CAPTURE_OPS
        if is_write or any(each.op == "get_attr" for each in between.all_input_nodes):
            return False
    for source in sorted(needed):
        first.prepend(source)
    return True


def _fetch_for(
    group: list[fx.Node], remote: Mapping[fx.Node, int], tables: Sequence[RemoteTable]
) -> dict[fx.Node, RowFormat]:
    """Put one fetch before these lookups, and point them at its results."""
    graph = group[0].graph
    weights = {weight: None for node in group for weight in weights_of(node) if weight in remote}
    format_of = {weight: tables[remote[weight]].format for weight in weights}
    formats = list(dict.fromkeys(format_of.values()))
    lookups = [_ids_of(node, remote) for node in group]
    batches = [_batch_of(node) for node in group]
    with graph.inserting_before(group[0]):
        fetch = graph.call_function(_Fetch(lookups, formats).call, tuple(batches))
        count = len(formats) + sum(map(len, batches))
        results = iter([graph.call_function(operator.getitem, (fetch, n)) for n in range(count)])
    fetched = {row_format: next(results) for row_format in formats}
    in_place_of = {weight: fetched[row_format] for weight, row_format in format_of.items()}
    for node, batch in zip(group, batches, strict=True):
        pairs = [(old, next(results)) for old in batch]
        _redirect(node, in_place_of, [None if old is None else new for old, new in pairs])
    return {node: row_format for row_format, node in fetched.items()}


def _ids_of(node: fx.Node, remote: Mapping[fx.Node, int]) -> _PooledIds | _FlatIds:
    numbers = [remote.get(weight, _LOCAL) for weight in weights_of(node)]
    if node.target is EMBEDDING:
        return _FlatIds(*numbers)
    given = torch_export.named_arguments(node)
    keys, tables = given["routes"][::3], given["routes"][1::3]
    return _PooledIds(list(keys), np.array([numbers[table] for table in tables]), given["num_keys"])


def _redirect(node: fx.Node, fetched: Mapping[fx.Node, fx.Node], batch: list[Any]) -> None:
    """Make a lookup read the fetched tables, with the batch that the fetch has returned."""
    weights = [fetched.get(weight, weight) for weight in weights_of(node)]
    if node.target is EMBEDDING:
        node.args, node.kwargs = (*weights, *batch), {}
        return
    distinct, lookups = list(dict.fromkeys(weights)), []
    for key, (_, table, mode) in enumerate(triples(torch_export.named_arguments(node)["routes"])):
        lookups += [key, distinct.index(weights[table]), mode]
    node.args, node.kwargs = (distinct, *batch, lookups, len(lookups) // 3), {}
