"""Deletes the generations of one source that have been replaced, once no replica uses them."""

import itertools
import logging
from collections.abc import Iterable, Set

from rowdelta.row_store import layout
from rowdelta.row_store.client import StoreClient
from rowdelta.row_store.directory import StoreDirectory, StoreListing
from rowdelta.row_store.layout import Source

logger = logging.getLogger(__name__)

_KEYS_AT_ONCE = 256


class GenerationCleaner:
    """Finds old generations in the directory, and among the keys, since a directory can be lost."""

    def __init__(self, client: StoreClient, directory: StoreDirectory, source: Source) -> None:
        self._client = client
        self._directory = directory
        self._source_key = source.key
        self._seen: set[str] = set()  # the ids that may still have keys
        self._has_scanned_for: str | None = None

    def run(self, current: str) -> None:
        """Delete what has no lease, except the newest generation, and the newest filled one."""
        if self._has_scanned_for != current:
            self._scan()
            self._has_scanned_for = current
        listing = self._directory.read()  # after the scan, or a new generation would look lost
        self._delete_all_but(listing, {current, self._newest(listing.ids)})

    def make_room(self, outdated: str | None) -> None:
        """Do as ``run`` does before a new generation starts, which a full store would refuse."""
        self._scan()
        listing = self._directory.read()
        self._delete_all_but(listing, {self._newest(listing.ids)} - {outdated})

    def _scan(self) -> None:
        keys = self._client.keys(f"{layout.PREFIX}{self._source_key}-")
        self._seen |= {key.split(b":")[1].decode(errors="replace") for key in keys}

    def _newest(self, ids: Iterable[str]) -> str | None:
        own = [each for each in ids if each.startswith(self._source_key)]
        return max(own, key=layout.number_in, default=None)

    def _delete_all_but(self, listing: StoreListing, kept: Set[str | None]) -> None:
        self._seen |= {each for each in listing.ids if each.startswith(self._source_key)}
        for each in sorted(self._seen - kept - {self._newest(listing.positions)}):
            if self._directory.retire(each):
                self._delete_keys(each)
                self._seen.remove(each)

    def _delete_keys(self, generation_id: str) -> None:
        keys = self._client.keys(f"{layout.PREFIX}{generation_id}:")
        while batch := list(itertools.islice(keys, _KEYS_AT_ONCE)):
            self._client.delete(batch)
        logger.info("deleted generation %s from %s", generation_id, self._client)
