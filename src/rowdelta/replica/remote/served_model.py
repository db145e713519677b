"""The ``ServedModel`` whose large tables lie in a row store, and its view of that store."""

import contextlib
import shlex
import time

from rowdelta import metrics
from rowdelta.delta.apply import Target
from rowdelta.delta.binding import SchemaBinding
from rowdelta.delta.update import Update
from rowdelta.errors import StreamError
from rowdelta.ir.deploy.builder import ProgramBuilder
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import lineage_of
from rowdelta.metrics import RowStoreMetrics
from rowdelta.model.storage import remote
from rowdelta.model.storage.remote import RemoteShard
from rowdelta.replica.sync.served_model import PrivateServedModel
from rowdelta.row_store import directory, layout
from rowdelta.row_store.client import StoreClient
from rowdelta.row_store.directory import StoreDirectory
from rowdelta.row_store.layout import Source, StoreGeneration
from rowdelta.row_store.partitions import Partitions
from rowdelta.row_store.reader import FetchCounters, StoreReader
from rowdelta.types import Position

_MIN_PINNED_BYTES = 256 << 20
_RENEWALS_PER_LEASE = 6
_STALL_SECONDS = 30.0


class RemoteServedModel(PrivateServedModel):
    """A target in this process's own memory, with a ``StoreReader`` for its remote tables.

    Args:
        source: The replica's own log, channel and ``quantize``.

    Attributes:
        offers: The newest filled generation of each source that may suit, with its position.
        max_pinned_bytes: The limit beyond which a commit waits for the store.
    """

    def __init__(
        self, target: Target, timeout: float, client: StoreClient, source: Source, cache_bytes: int
    ) -> None:
        super().__init__(target, timeout)
        self.client = client
        self.source = source
        self.offers: list[tuple[StoreGeneration, Position]] = []
        self.max_pinned_bytes = max(cache_bytes, _MIN_PINNED_BYTES)
        self.fetch_counters = FetchCounters()
        self._cache_bytes = cache_bytes
        self._directory = StoreDirectory(client)
        self._newest_reader: str | None = None  # its generation, which may not be served yet
        self._renew_at = 0.0
        self._sources: set[Source] = set()  # of all generations in the store

    @property
    def reader(self) -> StoreReader | None:
        """That of the target, unless it has never been filled."""
        return reader_of(self.target)

    def look_at_store(self) -> None:
        """Find the generations on offer, and how far the served one has got."""
        listing, newest = self._directory.read(), {}
        for each in sorted(listing.positions, key=layout.number_in):
            generation = listing.generations[each]
            theirs, ours = generation.source, self.source
            if theirs.channel == ours.channel and theirs.quantize in (None, ours.quantize):
                newest[theirs] = generation, listing.positions[each]
        self.offers = list(newest.values())
        self._sources = {each.source for each in listing.generations.values()}
        self.heartbeat()
        if (reader := self.reader) is None:
            return
        try:
            reader.refresh()
        finally:
            if self._is_abandoned(reader):
                self.offers = [offer for offer in self.offers if offer[0] != reader.generation]

    def _is_abandoned(self, reader: StoreReader) -> bool:
        """Return whether another source's generation would serve better than the reader's."""
        has_stalled = time.monotonic() - reader.store_moved_at > _STALL_SECONDS
        lineage, seq = lineage_of(reader.store_position.run_id), reader.store_position.seq
        is_overtaken = any(
            lineage_of(at.run_id) == lineage and at.seq > seq for _, at in self.offers
        )
        return reader.is_store_lost or (has_stalled and is_overtaken)

    def is_whole(self, generation: StoreGeneration) -> bool:
        """Return whether each partition has its marker. The directory may outlast them."""
        return all(marker.position for marker in Partitions(self.client, generation).markers())

    def advice(self) -> str:
        """Say what a replica that waits for its store may need."""
        own = self.source
        same_log = [each for each in self._sources if each.log == own.log]
        suits = any(
            each.channel == own.channel and each.quantize in (None, own.quantize)
            for each in same_log
        )
        question = f"Is rowdelta follow{_flags_of(own.channel, None)} running?"
        if suits or not same_log:
            return question
        others = sorted(f"follow{_flags_of(each.channel, each.quantize)}" for each in same_log)
        return f"{question} The store has this log only from {' and from '.join(others)}."

    def attach_reader(
        self,
        new: Target,
        builder: ProgramBuilder,
        binding: SchemaBinding,
        generation: StoreGeneration,
        position: Position,
    ) -> StoreReader:
        """Have a new target read a generation, which is at ``position``."""
        stored = {}
        for theirs, ours in binding.projection.tables.items():
            for shard in binding.view.tables[ours].shards:
                if isinstance(shard, RemoteShard):
                    stored[shard.number] = generation.tables[theirs]
        tables = [(table, stored[number]) for number, table in enumerate(builder.remote_tables)]
        partitions = Partitions(self.client, generation)
        reader = StoreReader(partitions, tables, position, self._cache_bytes, self.fetch_counters)
        remote.attach(new.module, reader)
        self._newest_reader, self._renew_at = generation.id, 0.0
        self.heartbeat()
        return reader

    def heartbeat(self) -> None:
        """Renew the leases of the served generation, and of the one that is about to be."""
        if time.monotonic() < self._renew_at:
            return
        self._renew_at = time.monotonic() + directory.LEASE_SECONDS / _RENEWALS_PER_LEASE
        reader = self.reader
        ids = {self._newest_reader, None if reader is None else reader.generation.id}
        with contextlib.suppress(StreamError):  # a full store refuses it, and may still serve
            self._directory.renew_leases(filter(None, ids))

    def write(self, update: Update, position: Position, projection: Projection) -> None:
        target, reader = self.target, self.reader
        assert reader is not None

        def write_both() -> None:
            try:
                reader.advance(position)
                target.write(update, position, projection)
            except BaseException:
                if target.position != position:  # the reader may be ahead of the dense state
                    target.set_position(None)
                raise

        self.lock.write(write_both)
        reader.unpin()

    def replace(self, new: Target) -> None:
        old = self.target
        super().replace(new)
        remote.attach(old.module, None)  # frees its cache

    def discard(self, unused: Target) -> None:
        self._newest_reader = None
        if unused is not self.target:
            remote.attach(unused.module, None)
        super().discard(unused)

    @property
    def may_block(self) -> bool:
        return self.fetch_counters.was_slow

    def row_store_metrics(self) -> RowStoreMetrics:
        reader, counters = self.reader, self.fetch_counters
        counts = counters.fetches.read()
        return RowStoreMetrics(
            position=None if reader is None else reader.store_position,
            cache_hits=counters.hits,
            cache_misses=counters.misses,
            fetches=metrics.latency_in(counts),
            fetch_errors=counts[metrics.FAILED_CALLS],
            retries=counters.retries,
            pinned_rows=0 if reader is None else reader.pinned.num_rows,
            pinned_bytes=0 if reader is None else reader.pinned.nbytes,
        )


def _flags_of(channel: str | None, quantize: str | None) -> str:
    flags = {"--channel": channel, "--quantize": quantize}
    given = [f" {flag} {shlex.quote(value)}" for flag, value in flags.items() if value is not None]
    return " --row-store" + "".join(given)


def reader_of(target: Target) -> StoreReader | None:
    source = remote.source_of(target.module)
    return source if isinstance(source, StoreReader) else None
