"""``rowdelta follow --row-store``: fills a store from a log, keeps it fresh, and repairs it.

All that a follower knows, it reads from the store in each round. So it can be killed at any time,
and needs no lock: a write that another follower has made needless is refused by the markers.
"""

import collections
import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from time import monotonic

import numpy as np

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.format.records import Commit
from rowdelta.log.read.downloads import BadFileError
from rowdelta.log.read.plan import Plan, Planner
from rowdelta.log.read.poller import LogPoller, PollResult
from rowdelta.log.read.quarantine import Quarantine
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Url, WatchedStore, address_of, open_store
from rowdelta.model.storage.packing import Quantize
from rowdelta.row_store import layout, writing
from rowdelta.row_store.cleanup import GenerationCleaner
from rowdelta.row_store.client import StoreClient
from rowdelta.row_store.directory import StoreDirectory
from rowdelta.row_store.layout import Source, StoreGeneration
from rowdelta.row_store.partitions import Marker, OvertakenError, Partitions
from rowdelta.specs import Position, Schema

logger = logging.getLogger(__name__)

_STORE_TIMEOUT = 30.0
_BLOCKS_PER_PARTITION = 16384  # at most: a partition is what a cluster moves, and resets at once
_BLOCKS_CHECKED_PER_ROUND = 1024
_LARGE_DELTA_BYTES = 256 << 20
_LARGE_DELTA_SHARE = 0.25  # of all rows. Filling a new generation is then quicker.


class StoreFollower:
    """Keeps one store at the head of a log, or at a channel. One thread at a time may use it.

    Args:
        delay: The seconds by which the store stays behind. Replicas then get each commit first,
            and requests rarely have to wait for them to catch up.
    """

    def __init__(
        self,
        url: Url,
        row_store: str,
        channel: str | None = None,
        quantize: Quantize | None = None,
        timeout: float = 300.0,
        delay: float = 1.0,
    ) -> None:
        self.log = Log(WatchedStore(open_store(url, None), lambda: None, timeout))
        self.position: Position | None = None  # where the last round has left a filled store
        self._client = StoreClient(row_store, min(timeout, _STORE_TIMEOUT))
        self._source = Source(address_of(url), channel, quantize)
        self._delay = delay
        self._directory = StoreDirectory(self._client)
        self._cleaner = GenerationCleaner(self._client, self._directory, self._source)
        self._poller = LogPoller(self.log, channel)
        self._quarantine = Quarantine(self.log)
        self._generation: StoreGeneration | None = None
        self._next_number = 1  # as of the last look, so that two followers start only one
        self._schema: Schema | None = None
        self._must_list = True
        self._next_checked = 0  # the block at which the search for missing ones goes on
        self._goals: collections.deque[tuple[float, int]] = collections.deque()  # and when seen

    def connect(self) -> None:
        """Raise unless the store can be used."""
        self._directory.read()

    def sync(self) -> None:
        """Run one round: repair what the store has lost, and write the commits that it lacks.

        Raises:
            StreamError: The log or the store is out of reach.
            FormatError: The log has no commit, or a damaged one. The next round tries another way.
        """
        with contextlib.suppress(OvertakenError):  # the next round goes on from there
            if not self._catch_up():
                self._start_generation()
                self._catch_up()

    def _catch_up(self) -> bool:
        """Bring the newest generation up to date. Return False if it takes a new one."""
        generation, announced = self._newest_generation()
        if generation is None:
            return False
        partitions = Partitions(self._client, generation)
        markers = partitions.markers()  # before the log, so that the store cannot seem to be ahead
        positions = [each for marker in markers if marker.position for each in marker if each]
        if not positions:
            return False
        start, level = min(positions, key=_seq_of), max(positions, key=_seq_of)

        must_list, self._must_list = self._must_list, True
        found = (None if must_list else self._poller.poll(start)) or self._list_log()
        planner = Planner(self.log, found.listing, found.records)
        plan = self._plan(planner, found.goal, start)
        if plan.obstacle is not None and not must_list:
            return self._catch_up()  # a full listing may show another way
        if not all(_goes_into(generation, commit) for commit in plan.commits):
            return False
        is_reachable = set(positions) <= {start, *(commit.position for commit in plan.commits)}
        if not is_reachable or start.seq > found.goal:
            if plan.obstacle is not None:
                raise plan.obstacle
            return False

        self._cleaner.run(generation.id)
        self._write(partitions, markers, [c for c in plan.commits if c.seq <= level.seq])
        if not self._repair(partitions, markers, level, is_filled=announced is not None):
            return False
        self._announce(generation, level, announced)
        due = self._due_seq(found.goal)
        for commit in itertools.takewhile(lambda commit: commit.seq <= due, plan.commits):
            if commit.seq > level.seq:
                self._write(partitions, [Marker(commit.base, None)] * len(markers), [commit])
                self._announce(generation, commit.position, None)
        if plan.obstacle is not None:
            raise plan.obstacle
        self._must_list = False
        return True

    def _newest_generation(self) -> tuple[StoreGeneration | None, Position | None]:
        """Return this source's newest generation, and its position if it has been filled."""
        listing = self._directory.read()
        own = [each for each in listing.generations.values() if each.source == self._source]
        known = [*own, *filter(None, [self._generation])]
        newest = max(known, key=lambda each: layout.number_in(each.id), default=None)
        if newest is not None and newest.id not in listing.ids:
            markers = Partitions(self._client, newest).markers()
            if any(marker.position for marker in markers):  # only the directory has been lost
                self._directory.register(newest)
        self._generation = newest
        ids = [each for each in listing.ids if each.startswith(self._source.key)]
        ids += [each.id for each in known]
        self._next_number = 1 + max(map(layout.number_in, ids), default=0)
        return newest, None if newest is None else listing.positions.get(newest.id)

    def _start_generation(self) -> None:
        """Describe an empty generation, at the furthest state that the log leads to."""
        found = self._list_log()
        plan = self._plan(Planner(self.log, found.listing), found.goal, None)
        if not plan.commits:
            raise plan.obstacle or FormatError(f"{self.log.url!r} has no snapshot")
        self._cleaner.make_room(None if self._generation is None else self._generation.id)
        tables = layout.stored_tables(plan.commits, self._source.quantize)
        num_blocks = sum(len(table.blocks) for table in tables.values())
        tags = self._client.spread_tags(1 + num_blocks // _BLOCKS_PER_PARTITION)
        commit = plan.commits[-1]
        generation = layout.new_generation(self._source, self._next_number, commit, tables, tags)
        partitions = Partitions(self._client, generation)
        partitions.reset(range(len(tags)), commit.position)  # first, or it would seem to be flushed
        if self._directory.register(generation):
            logger.info(
                "generation %s of %s starts at seq %d", generation.id, self._client, commit.seq
            )

    def _list_log(self) -> PollResult:
        found = self._poller.list_all()
        if not found.goal:
            raise FormatError(found.channel_error or f"{self.log.url!r} has no commit yet")
        return found

    def _plan(self, planner: Planner, goal: int, start: Position | None) -> Plan:
        """Plan without the commits that are in quarantine, and by deltas wherever they suffice."""
        while True:
            plan = planner.plan(goal, start, takes_shortcuts=False)
            for commit in plan.commits:
                try:
                    self._quarantine.check(commit)
                except (FormatError, DeltaError) as error:
                    planner.reject(commit, error)
                    break
            else:
                return plan

    def _write(
        self, partitions: Partitions, markers: list[Marker], deltas: Sequence[Commit]
    ) -> None:
        """Write each delta into the partitions whose markers do not have it yet."""
        for commit in deltas:
            if self._schema is None or self._schema.fingerprint != commit.fingerprint:
                self._schema = Planner(self.log, self.log.listing()).schema_for(commit)
            behind = [
                partition
                for partition, (position, _) in enumerate(markers)
                if position is not None and position.seq < commit.seq
            ]
            with self._quarantining([commit]):
                writing.write_delta(partitions, behind, self.log, commit, self._schema)

    def _repair(
        self, partitions: Partitions, markers: list[Marker], position: Position, is_filled: bool
    ) -> bool:
        """Write the missing blocks. Return False if the log no longer leads to ``position``.

        The directory lists them meanwhile, so that other followers do not move on either.
        """
        generation = partitions.generation
        lost = [partition for partition, marker in enumerate(markers) if marker.position is None]
        partitions.reset(lost, position)
        total, reported = len(generation.block_sizes), self._directory.missing(generation)
        count = _BLOCKS_CHECKED_PER_ROUND if is_filled and not lost and not reported else total
        checked = (self._next_checked + np.arange(min(count, total))) % max(total, 1)
        self._next_checked += len(checked)
        missing = partitions.missing_among(checked)
        if missing and len(checked) < total:
            missing = partitions.missing_among(np.arange(total))
        if missing:
            plan = self._plan(Planner(self.log, self.log.listing()), position.seq, None)
            if not plan.commits or plan.commits[-1].position != position:
                return False
            if is_filled:
                logger.warning(
                    "%s has lost %d blocks, which are written again", self._client, len(missing)
                )
                self._directory.add_missing(generation, missing[:1])
            with self._quarantining(plan.commits):
                writing.fill_blocks(partitions, missing, self.log, plan.commits)
            logger.info(
                "wrote %d blocks to %s, as of seq %d", len(missing), self._client, position.seq
            )
        if reported or missing:
            self._directory.remove_missing(generation, [*reported, *missing[:1]])
        return True

    @contextlib.contextmanager
    def _quarantining(self, commits: Sequence[Commit]) -> Iterator[None]:
        """Keep the commit that a block finds unusable out of the next plans."""
        try:
            yield
        except (FormatError, DeltaError) as error:
            file = error.file if isinstance(error, BadFileError) else None
            self._quarantine.add(next((c for c in commits if file in c.files), commits[-1]), error)
            raise

    def _announce(
        self, generation: StoreGeneration, position: Position, announced: Position | None
    ) -> None:
        if position != announced:
            self._directory.announce(generation, position)
        self.position = position

    def _due_seq(self, goal: int) -> int:
        """Return the seq that the log had reached ``delay`` seconds ago, as far as is known."""
        now, goals = monotonic(), self._goals
        goals.append((now + self._delay, goal))
        while len(goals) > 1 and goals[1][0] <= now:
            goals.popleft()
        due_at, seq = goals[0]
        return seq if due_at <= now else 0


def _seq_of(position: Position) -> int:
    return position.seq


def _goes_into(generation: StoreGeneration, commit: Commit) -> bool:
    total = sum(table.rows for table in generation.tables.values())
    is_large = commit.size > _LARGE_DELTA_BYTES and commit.rows > _LARGE_DELTA_SHARE * total
    return generation.can_take(commit) and not is_large
