"""Compares a replica's target with the commit that it is at.

What holds the log's own values is compared with the log's digests. What is quantized, or has a
lower precision, is compared with the log's values, which are read again and converted afresh.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rowdelta._utils.casts import are_equal
from rowdelta._utils.ranks import Ranks
from rowdelta.delta.binding import SchemaBinding, bind
from rowdelta.delta.fetch import fetch_tensors, table_digests
from rowdelta.errors import AuditError
from rowdelta.kernels import transfer
from rowdelta.log.format import digests
from rowdelta.log.format.records import Commit, Digest, Digests, digests_after
from rowdelta.log.read.fold import stream_fold
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.model.storage import access
from rowdelta.model.storage.id_maps import IdMap
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.replica.sync.served_model import ServedModel
from rowdelta.types import Position, TableRows, dtype_named


def differing_names(
    log: Log, served: ServedModel, ranks: Ranks, on_progress: Callable[[], None]
) -> list[str]:
    """Return the tables and dense tensors that differ on any rank. Nothing may write meanwhile."""
    binding, logged = ranks.on_all_ranks(lambda: _binding_and_digests(log, served))
    view, position = binding.view, served.target.position
    assert position is not None
    view.flush_caches()
    converted = set().union(*ranks.gather(_converted_names(view, logged)))
    differing = ranks.on_all_ranks(
        lambda: _differing_values(log, position, binding, converted, on_progress)
    )

    shares = {}
    tables = [table for fqn, table in view.tables.items() if fqn not in converted]
    for fqn, share in table_digests(tables, on_progress).items():
        if view.tables[fqn].sharded:
            shares[fqn] = share
        elif share.hash != logged.tables[fqn].hash:
            differing.add(fqn)
    dense = {name: get().detach() for name, get in view.dense.items() if name not in converted}
    for name, tensor in transfer.run(fetch_tensors(dense)).items():
        if not _matches(tensor, logged.dense[name]):
            differing.add(name)

    by_rank = ranks.gather((differing, Digests(shares, {})))
    differing = differing.union(*(theirs for theirs, _ in by_rank))
    for fqn, whole in digests.combine(shares for _, shares in by_rank).tables.items():
        if whole.hash != logged.tables[fqn].hash:
            differing.add(fqn)
    return sorted(differing)


def _binding_and_digests(log: Log, served: ServedModel) -> tuple[SchemaBinding, Digests]:
    """Match the target to the log, and return the digests of its state under its own names."""
    position = served.target.position
    if position is None or served.target.is_torn:
        raise AuditError("the target cannot be audited before a commit is applied")
    commit, logged = served.record_at(position)
    commit = commit or log.record(position.seq)
    if commit.position != position:
        raise AuditError(f"the target cannot be audited: the log does not hold {position}")
    if logged is None and commit.digests is not None:  # a delta has only those that it changes
        logged = digests_after(_way_to(log, position))
    if logged is None:
        raise AuditError(
            f"the target cannot be audited: seq {position.seq} is in log format 1, which has "
            "no digests. Upgrade the trainer."
        )
    view, projection = binding = bind(log, commit, served.target)
    logged = projection.digests(logged)
    missing = view.tables.keys() - logged.tables.keys()
    missing |= view.dense.keys() - logged.dense.keys()
    if missing:
        raise AuditError(f"the target cannot be audited: the log has no digest of {min(missing)!r}")
    return binding, logged


def _way_to(log: Log, position: Position) -> tuple[Commit, ...]:
    plan = Planner(log, log.listing()).plan(position.seq)
    if not plan.commits or plan.commits[-1].position != position:
        why = plan.obstacle or f"the log does not hold {position}"
        raise AuditError(f"the target cannot be audited: {why}; sync it first")
    return plan.commits


def _converted_names(view: ModelView, logged: Digests) -> set[str]:
    """Return the tables and dense tensors that cannot hold the log's values exactly."""
    names = set()
    for fqn, table in view.tables.items():
        is_narrow = bool(table.shards) and not digests.can_hold(table.dtype, logged.tables[fqn])
        if table.is_quantized or is_narrow:
            names.add(fqn)
    for name, getter in view.dense.items():
        if not digests.can_hold(getter().dtype, logged.dense[name]):
            names.add(name)
    return names


def _differing_values(
    log: Log,
    position: Position,
    binding: SchemaBinding,
    names: set[str],
    on_progress: Callable[[], None],
) -> set[str]:
    """Return those of ``names`` that do not hold what the log's values would be converted to."""
    differing: set[str] = set()
    if not names:
        return differing
    view, projection = binding.view, binding.projection.narrowed(names)
    owners_of = functools.cache(lambda id_map: id_map.owners().cpu())
    for tables, dense in stream_fold(log, _way_to(log, position), projection.table_subset):
        for fqn, rows in projection.rows(tables.items()):
            table = view.tables[fqn]
            if not _holds_rows(table, table.localize(rows), owners_of):
                differing.add(fqn)
        for name, values in projection.tensors(dense).items():
            held = view.dense[name]().detach().cpu()
            if not are_equal(held, values.to(held.dtype)):
                differing.add(name)
        on_progress()
    return differing


def _holds_rows(table: Table, rows: TableRows, owners_of: Callable[[IdMap], Tensor]) -> bool:
    if not len(rows.ids):
        return True
    if not all(shard.holds(ids, values) for shard, ids, values in access.encode(table, rows)):
        return False
    if table.id_map is None or rows.raw_ids is None:
        return True
    return torch.equal(owners_of(table.id_map)[rows.ids], rows.raw_ids)


def _matches(tensor: Tensor, logged: Digest) -> bool:
    as_logged = tensor.to(dtype_named(logged.dtype))
    if as_logged.dtype != tensor.dtype and not are_equal(as_logged.to(tensor.dtype), tensor):
        return False
    return digests.dense_digest(as_logged).hash == logged.hash
