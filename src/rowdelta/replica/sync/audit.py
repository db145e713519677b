"""Compares a replica's target with the digests of the commit that it is at."""

from collections.abc import Callable

import torch
from torch import Tensor

from rowdelta._utils.ranks import Ranks
from rowdelta.delta.binding import bind
from rowdelta.delta.fetch import fetch_tensors, table_digests
from rowdelta.errors import AuditError
from rowdelta.kernels import transfer
from rowdelta.log.format import digests
from rowdelta.log.format.records import Digest, Digests, digests_after
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.model.view import ModelView
from rowdelta.replica.sync.served_model import ServedModel
from rowdelta.types import dtype_name, dtype_named


def differing_names(
    log: Log, served: ServedModel, ranks: Ranks, on_progress: Callable[[], None]
) -> list[str]:
    """Return the tables and dense tensors that differ on any rank. Nothing may write meanwhile."""
    view, logged = ranks.on_all_ranks(lambda: _view_and_digests(log, served))
    ranks.run(lambda: _check_auditable(view, logged))
    view.flush_caches()
    differing, shares = set(), {}
    for fqn, share in table_digests(view.tables.values(), on_progress).items():
        if view.tables[fqn].sharded:
            shares[fqn] = share
        elif share.hash != logged.tables[fqn].hash:
            differing.add(fqn)
    dense = {name: getter().detach() for name, getter in view.dense.items()}
    for name, tensor in transfer.run(fetch_tensors(dense)).items():
        if not _matches(tensor, logged.dense[name]):
            differing.add(name)

    by_rank = ranks.gather((differing, Digests(shares, {})))
    differing = differing.union(*(theirs for theirs, _ in by_rank))
    for fqn, whole in digests.combine(shares for _, shares in by_rank).tables.items():
        if whole.hash != logged.tables[fqn].hash:
            differing.add(fqn)
    return sorted(differing)


def _view_and_digests(log: Log, served: ServedModel) -> tuple[ModelView, Digests]:
    """Return a view of the target, and the log's digests of its state under the target's names."""
    position = served.target.position
    if position is None or served.target.is_torn:
        raise AuditError("the target cannot be audited before a commit is applied")
    commit, logged = served.record_at(position)
    commit = commit or log.record(position.seq)
    if commit.position != position:
        raise AuditError(f"the target cannot be audited: the log does not hold {position}")
    if logged is None and commit.digests is not None:  # a delta has only those that it changes
        logged = digests_after(Planner(log, log.listing()).way_to(position.seq))
    if logged is None:
        raise AuditError(
            f"the target cannot be audited: seq {position.seq} is in log format 1, which has "
            "no digests. Upgrade the trainer."
        )
    view, projection = bind(log, commit, served.target)
    return view, projection.digests(logged)


def _check_auditable(view: ModelView, logged: Digests) -> None:
    missing = view.tables.keys() - logged.tables.keys()
    missing |= view.dense.keys() - logged.dense.keys()
    if missing:
        raise AuditError(f"the target cannot be audited: the log has no digest of {min(missing)!r}")
    for fqn, table in view.tables.items():
        if table.is_quantized:
            raise AuditError(f"the target cannot be audited: table {fqn!r} is quantized")
        if table.shards:
            _check_precision(f"table {fqn!r}", table.dtype, logged.tables[fqn])
    for name, getter in view.dense.items():
        _check_precision(f"tensor {name!r}", getter().dtype, logged.dense[name])


def _check_precision(what: str, dtype: torch.dtype, logged: Digest) -> None:
    if not digests.can_hold(dtype, logged):
        raise AuditError(
            f"the target cannot be audited: {what} is {dtype_name(dtype)}, which has too low a "
            f"precision for the log's {logged.dtype}"
        )


def _matches(tensor: Tensor, logged: Digest) -> bool:
    as_logged = tensor.to(dtype_named(logged.dtype))
    if as_logged.dtype != tensor.dtype:
        survives_the_cast = (as_logged.to(tensor.dtype) == tensor) | tensor.isnan()
        if not survives_the_cast.all():
            return False
    return digests.dense_digest(as_logged).hash == logged.hash
