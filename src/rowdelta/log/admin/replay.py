"""Works out the digests of each state in a log from its data files, in 8 bytes for each row."""

import torch

from rowdelta.log.format.digests import RowHashes, dense_digest, row_hashes
from rowdelta.log.format.records import Commit, Digest, Digests, digests_after
from rowdelta.log.read.fold import check_digests, check_room
from rowdelta.log.read.staging import checked_contents, same_rows
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import Position


class Replay:
    """Checks commits in the order of the log, as far as what came before them allows."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._position: Position | None = None  # that the hashes are known for
        self._tables: dict[str, RowHashes] = {}
        self._dense: dict[str, Digest] = {}
        self._recorded: Digests | None = None

    def check(self, commit: Commit, schema: Schema) -> None:
        """Raise unless the commit is intact, fits ``schema``, and leads to its digests."""
        is_known = commit.kind == "snapshot" or commit.follows(self._position)
        self._position = None
        if not is_known:
            for _ in checked_contents(self._log, commit, schema):
                pass
            return
        if commit.kind == "snapshot":
            self._begin(commit, schema)
        self._apply(commit, schema)
        tables = {fqn: hashes.digest for fqn, hashes in self._tables.items()}
        self._recorded = digests_after([commit], self._recorded)
        check_digests(commit.seq, self._recorded, Digests(tables, self._dense))
        self._position = commit.position

    def _begin(self, snapshot: Commit, schema: Schema) -> None:
        self._tables, self._dense = {}, {}
        check_room(snapshot, schema)
        for fqn, (rows, _) in schema.tables.items():
            self._tables[fqn] = RowHashes(rows, torch.float32)

    def _apply(self, commit: Commit, schema: Schema) -> None:
        begun: set[tuple[str, str]] = set()  # the chunks of which a column shard has come
        for contents in checked_contents(self._log, commit, schema):
            self._dense.update((name, dense_digest(t)) for name, t in contents.dense.items())
            for fqn, rows in contents.tables.items():
                table, ids, hashes = self._tables[fqn], rows.ids.numpy(), row_hashes(rows)
                if rows.columns is not None:
                    chunk = same_rows(fqn, rows)
                    if chunk in begun:
                        hashes += table.hashes[ids]
                    begun.add(chunk)
                table.update(ids, hashes)
