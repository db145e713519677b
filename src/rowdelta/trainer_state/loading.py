"""Loads a commit's training state into a trainer's objects, in steps that begin with all checks."""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import DeltaError, FormatError, RowDeltaError
from rowdelta.log.format.digests import dense_digest
from rowdelta.log.format.records import Commit
from rowdelta.log.read.downloads import newest_dense
from rowdelta.log.read.training_state import state_commits, state_of, table_histories
from rowdelta.log.storage.log import Log
from rowdelta.model.storage.tables import Table
from rowdelta.trainer_state.adapters.base import (
    PendingLoad,
    RowState,
    as_matrix,
    path,
    table_of,
    whole_table,
)
from rowdelta.trainer_state.filling import check_tables, fill_tables
from rowdelta.trainer_state.format import documents, values
from rowdelta.trainer_state.format.documents import Document
from rowdelta.trainer_state.state import MODEL, NamedAdapter, StatefulObjects
from rowdelta.types import dtype_named

EXTRA_STATE = ""  # the name under which the model's own extra state is loaded


class TrainingStateLoader:
    """Loads the training state at the last of ``commits``. Every call is collective.

    Making one downloads all but the rows, checks it against the objects, and changes nothing. Run
    its ``opaque_loads`` next, then restore the model, and then call ``load_optimizers``.

    Args:
        skip: The names of the objects to leave alone, whether the log has them or not.

    Raises:
        DeltaError: The state does not fit the objects.
    """

    def __init__(
        self,
        log: Log,
        commits: Sequence[Commit],
        state: StatefulObjects,
        skip: Set[str],
        ranks: Ranks,
    ) -> None:
        self._log = log
        self._commits = commits
        self._view = state.view
        self._ranks = ranks
        self._saved = state_of(commits[-1])
        _check_names(set(state.names) - skip, set(self._saved.names) - skip)
        adapters = state.adapters()
        self._adapters = [named for named in adapters if named.name not in skip]
        skips_some_of_model = any(n.name in skip and n.prefix.startswith(MODEL) for n in adapters)
        if any(ranks.gather(skips_some_of_model)):
            skip = {*skip, MODEL}
        self._prefixes = tuple(f"{path(n)}/" for n in (*state.names, MODEL) if n not in skip)
        self._documents = self._read_documents()
        own = ranks.rank if ranks.size == self._saved.num_ranks else None

        sources = ranks.on_all_ranks(lambda: self._sources(own))
        self._check_all_used(sources.keys(), {name for d in self._documents for name in d})
        self._entries = ranks.on_all_ranks(lambda: self._read_entries(sources))
        self._loads = ranks.on_all_ranks(lambda: list(map(self._prepare, self._adapters)))
        self._tables = ranks.on_all_ranks(self._tables_to_fill)
        in_entries = {
            documents.tensor_name(name, rank, index)
            for rank, document in enumerate(self._documents)
            for name, entry in document.items()
            for index in range(len(entry.tensors))
        }
        self._check_all_used(self._tables.keys(), self._saved.tables.keys() - in_entries)

    def opaque_loads(self) -> list[tuple[NamedAdapter, PendingLoad]]:
        """Return the loads of the objects that load themselves, for ``load_all_or_none``."""
        pairs = zip(self._adapters, self._loads, strict=True)
        return [(named, load) for named, load in pairs if named.adapter.is_opaque]

    def load_optimizers(self) -> None:
        """Load the rest, with its rows."""
        self._ranks.run(lambda: self._fill(self._tables))
        check_tables(self._tables, self._saved.digests, self._commits[-1].seq, self._ranks)

        def finish_all() -> None:
            for named, load in zip(self._adapters, self._loads, strict=True):
                if not named.adapter.is_opaque:
                    load.finish()
            for table in self._tables.values():
                for shard in table.shards:  # so that a Publisher which is open sees the write
                    torch.autograd.graph.increment_version(shard.weight())

        self._ranks.run(torch.no_grad()(finish_all))

    def _read_documents(self) -> list[Document]:
        """Return the document of each rank that saved. The ranks share the downloads."""
        saved_ranks = range(self._saved.num_ranks)
        ours = {
            documents.document_name(r) for r in saved_ranks[self._ranks.rank :: self._ranks.size]
        }

        def read() -> dict[str, Document]:
            return {name: documents.decode_document(t) for name, t in self._read_dense(ours)}

        by_name = dict(collections.ChainMap(*self._ranks.run(read)))
        return [by_name[documents.document_name(rank)] for rank in saved_ranks]

    def _read_dense(self, names: Set[str]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in newest_dense(self._log, state_commits(self._commits), names):
            if dense_digest(tensor) != self._saved.digests.dense.get(name):
                raise FormatError(f"the training state {name!r} does not match its digest")
            yield name, tensor

    def _sources(self, own: int | None) -> dict[str, int]:
        """Return the rank to take each entry from that this rank needs."""
        sources = {}
        for name, prefix, adapter in self._adapters:
            with _blamed_on(name):
                for key in adapter.entry_names():
                    sources[prefix + key] = documents.rank_to_read(
                        prefix + key, self._documents, own
                    )
        return sources

    def _check_all_used(self, ours: Set[str], saved: Set[str]) -> None:
        """Raise if an object has saved an entry or a table that no rank has a place for."""
        unused = {name for name in saved if name.startswith(self._prefixes)}
        unused.difference_update(*self._ranks.gather(set(ours)))
        if unused:
            raise DeltaError(
                f"the log has the training state {min(unused)!r}, and this trainer has no place "
                "for it. Give the optimizers the parameters and groups that they had then."
            )

    def _read_entries(self, sources: Mapping[str, int]) -> dict[str, Any]:
        """Download and decode entries, into memory of their own."""
        tensors: dict[str, Tensor] = {}
        tables: dict[str, Table] = {}
        dense = {}
        for key, rank in sources.items():
            for index, stored in enumerate(self._documents[rank][key].tensors):
                name = documents.tensor_name(key, rank, index)
                if stored.place == "inline":
                    tensors[name] = documents.from_bytes(documents.as_tensor(stored.data), stored)
                elif stored.place == "dense":
                    dense[name] = stored
                else:
                    dtype = dtype_named(stored.dtype)
                    tensors[name] = torch.empty(stored.shape, dtype=dtype, device="cpu")
                    matrix = as_matrix(tensors[name])
                    assert matrix is not None
                    tables[name] = whole_table(name, matrix)
        for name, data in self._read_dense(dense.keys()):
            tensors[name] = documents.from_bytes(data, dense[name])
        self._fill(tables)
        check_tables(tables, self._saved.digests, self._commits[-1].seq, Ranks())
        return {key: self._decode(key, rank, tensors) for key, rank in sources.items()}

    def _decode(self, key: str, rank: int, tensors: Mapping[str, Tensor]) -> Any:
        entry, placed = self._documents[rank][key], []
        for index, stored in enumerate(entry.tensors):
            tensor = tensors[documents.tensor_name(key, rank, index)]
            placed.append(tensor.to(self._device) if stored.is_on_device else tensor)
        return values.decode(entry.value, placed)

    @functools.cached_property
    def _device(self) -> torch.device:
        """The model's accelerator, or else the CPU."""
        devices = [getter().device for getter in self._view.dense.values()]
        devices += [table.device for table in self._view.tables.values()]
        return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))

    def _prepare(self, named: NamedAdapter) -> PendingLoad:
        name, prefix, adapter = named
        with _blamed_on(name):
            return adapter.prepare_load(
                {k: self._entries[prefix + k] for k in adapter.entry_names()}
            )

    def _tables_to_fill(self) -> dict[str, Table]:
        parts: dict[str, list[RowState]] = collections.defaultdict(list)
        for (name, prefix, _), load in zip(self._adapters, self._loads, strict=True):
            with _blamed_on(name):
                for part in load.rows:
                    self._check_saved(prefix, part)
                    parts[prefix + part.name].append(part)
        return {name: table_of(name, its_parts) for name, its_parts in parts.items()}

    def _check_saved(self, prefix: str, part: RowState) -> None:
        """Raise unless the log has the table that ``part`` belongs to, in the same shape."""
        spec = table_of(part.name, [part]).spec
        if self._saved.tables.get(prefix + part.name) == (spec.rows, spec.dim):
            return
        what = f"the {part.key!r} of {part.table.fqn!r}"
        if prefix + part.name in self._saved.tables:
            raise DeltaError(f"{what} has another shape than it had")
        whole = prefix + path(part.table.fqn, part.key)
        if any(name == whole or name.startswith(f"{whole}/") for name in self._saved.tables):
            raise DeltaError(
                f"{what} has one value for each row of each column shard, so it has no meaning "
                "with other column shards than it was saved with"
            )
        raise DeltaError(f"the log lacks {what}")

    def _fill(self, tables: Mapping[str, Table]) -> None:
        for history in table_histories(self._commits):
            fill_tables(self._log, history, self._view, tables, self._ranks)


def load_all_or_none(loads: Sequence[tuple[NamedAdapter, PendingLoad]], ranks: Ranks) -> None:
    """Run loads that may refuse. If one does, on any rank, put all objects back. Collective."""
    undo: list[PendingLoad] = []

    def keep_earlier() -> None:
        for (name, _, adapter), _ in reversed(loads):  # generators first, before anything draws
            with _blamed_on(name):
                undo.insert(0, adapter.prepare_load(copy.deepcopy(adapter.save()[0])))

    def load_all() -> None:
        for (name, _, adapter), load in loads:
            with _blamed_on(name):
                load.finish()
                adapter.save()  # a lazy loader now makes its iterator, which draws a seed

    try:
        ranks.run(keep_earlier)
        ranks.run(load_all)
    except RowDeltaError:
        for load in undo:
            with contextlib.suppress(Exception):  # the others must still get theirs
                load.finish()
        raise


def _check_names(ours: Set[str], saved: Set[str]) -> None:
    if missing := sorted(ours - saved):
        raise DeltaError(
            f"the log has no training state {missing[0]!r}; it has {sorted(saved)}. To leave "
            f"objects as they are, pass skip={missing}."
        )
    if unused := sorted(saved - ours):
        raise DeltaError(
            f"the log has the training state {unused[0]!r}, and training_state has not. To do "
            f"without it, pass skip={unused}."
        )


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    """Turn an error of one object, or of its own code, into a DeltaError that names it."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, DeltaError) else f"{type(error).__name__}: {error}"
        if name == EXTRA_STATE:
            raise DeltaError(f"the model's extra state does not fit: {reason}") from error
        raise DeltaError(
            f"the training state {name!r} does not fit: {reason}. To leave it as it is, pass "
            f"skip={[name]}."
        ) from error
