"""A model of ir/row-store.md, of which every reachable state is visited. It needs no server.

One partition has two blocks of one row each. Its writer dies, or is replaced, between any two
steps. The node returns to an earlier moment, and loses keys. The log has a fork, as after a restart
that lost its last commit. The replica's side is the product's own rule.
"""

import itertools
from typing import NamedTuple

import pytest

from rowdelta import Position
from rowdelta.row_store.pinned import PinnedRows

ROWS = (0, 1)
A1, A2, A3, B3 = Position("a", 1), Position("a", 2), Position("a", 3), Position("b", 3)
BASE = {A2: A1, A3: A2, B3: A2}
CHANGED = {A1: (0, 1), A2: (0,), A3: (0, 1), B3: (1,)}


def history(position):
    return (*history(BASE[position]), position) if position in BASE else (position,)


def value(row, position):
    """A row's value is the commit that last changed it."""
    return [each for each in history(position) if row in CHANGED[each]][-1]


class Node(NamedTuple):
    position: Position | None = None
    next: Position | None = None
    chunks: int = 0  # of the present writer
    records: tuple = (None, None)  # a stamp and a value, for each row

    def with_record(self, row, record):
        return self._replace(records=(*self.records[:row], record, *self.records[row + 1 :]))


class State(NamedTuple):
    node: Node
    saved: Node  # what a failover returns to
    writing: Position | None = None  # the delta that the writer is in the middle of
    sent: int = 0


def steps(state, flaw):
    node, saved, writing, sent = state
    yield state._replace(saved=node)
    yield state._replace(node=saved)
    yield state._replace(node=node._replace(position=None, next=None, chunks=0))
    for row in ROWS:
        yield state._replace(node=node.with_record(row, None))
        if node.position and (not node.next or flaw == "fills during a delta"):
            record = node.position.seq, value(row, node.position)
            yield state._replace(node=node.with_record(row, record))
    for position in CHANGED:
        if node.position is None:
            kept = node.records if flaw == "keeps blocks at a reset" else (None, None)
            yield state._replace(node=Node(position, records=kept))
        if position in BASE:  # a new writer, whose chunks nobody has counted
            yield State(node._replace(chunks=0), saved._replace(chunks=0), position, 0)

    if writing is None or (node.position != BASE[writing] and flaw != "ignores the base"):
        return
    if node.next not in (None, writing) and flaw != "ignores next":
        return
    if node.position is None or (node.chunks < sent and flaw != "counts no chunks"):
        return
    row = CHANGED[writing][sent]
    if node.records[row] is not None:
        node = node.with_record(row, (writing.seq, writing))
    if sent + 1 < len(CHANGED[writing]):
        yield State(node._replace(next=writing, chunks=sent + 1), saved, writing, sent + 1)
    else:
        yield State(Node(writing, records=node.records), saved)


def reachable_nodes(flaw):
    """Yield each state of the node once, the nearest first."""
    seen, nodes = {State(Node(), Node())}, set()
    for state in (queue := list(seen)):
        if state.node not in nodes:
            nodes.add(state.node)
            yield state.node
        new = set(steps(state, flaw)) - seen
        seen |= new
        queue += new


def reads(node, flaw):
    """Yield whether each read that the rule accepts is right, for every replica and floor."""
    for own, row in itertools.product(CHANGED, ROWS):
        for first in range(len(history(own))):
            positions = history(own)[first:]
            if node.records[row] is None or any(row in CHANGED[each] for each in positions[1:]):
                continue
            stamp, held = node.records[row]
            limit = PinnedRows(positions).newest_stamp(node.position)
            if flaw == "ignores the marker" or (flaw == "ignores the stamp" and limit):
                limit = 9 if limit else own.seq
            if limit is not None and stamp <= limit:
                yield held == value(row, own)


def test_every_read_that_the_rule_accepts_is_right():
    verdicts = [each for node in reachable_nodes(None) for each in reads(node, None)]
    assert len(verdicts) > 50 and all(verdicts)


@pytest.mark.parametrize(
    "flaw",
    [
        "fills during a delta",
        "keeps blocks at a reset",
        "ignores the base",
        "ignores next",
        "counts no chunks",
        "ignores the marker",
        "ignores the stamp",
    ],
)
def test_each_condition_is_needed(flaw):
    assert not all(each for node in reachable_nodes(flaw) for each in reads(node, flaw))
