"""Finds the training state of a commit among the commits that lead to it.

Unlike a model's, its tables and dense tensors come and go: an optimizer makes its state at its
first step. So each table has a history of its own, from the last commit that holds all of its rows.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from rowdelta.errors import FormatError
from rowdelta.log.format.records import Commit, TrainingState
from rowdelta.log.read.plan import Planner
from rowdelta.specs import Schema


def state_commits(commits: Sequence[Commit]) -> list[Commit]:
    """Return the last commits that all have training state, with its files in place of theirs."""
    found = []
    for commit in reversed(commits):
        if commit.training_state is None:
            break
        found.append(replace(commit, files=commit.training_state.files))
    return found[::-1]


def table_histories(commits: Sequence[Commit]) -> list[list[Commit]]:
    """Return the state's tables at the last commit as a few logs: each a snapshot and its deltas.

    Tables that begin at the same commit share a history, whose snapshot has them as its model. Its
    files hold other tables too, so read it with a ``TableSubset``.
    """
    commits = state_commits(commits)
    if not commits:
        return []
    remaining = set(state_of(commits[-1]).tables)
    histories = []
    for start in reversed(range(len(commits))):
        if names := remaining.intersection(state_of(commits[start]).whole_tables):
            histories.append(_history_of(names, commits[start:]))
            remaining -= names
    if remaining:
        raise FormatError(
            f"no commit up to seq {commits[-1].seq} holds all rows of the training state "
            f"{min(remaining)!r}"
        )
    return histories


def state_of(commit: Commit) -> TrainingState:
    assert commit.training_state is not None
    return commit.training_state


def restart_seq(planner: Planner) -> int:
    """Return the seq that a trainer restarts from, which is the head unless ``close`` wrote that.

    Such a commit has later steps than its metadata says, so the trainer would repeat them.
    """
    head = planner.newest_commit()
    if head is not None and head.seq == planner.listing.head and head.training_state is not None:
        position = head.training_state.restart_at
        earlier = position and planner.record(position.seq)
        if isinstance(earlier, Commit) and earlier.position == position:
            return earlier.seq
    return planner.listing.head


def _history_of(names: Set[str], commits: Sequence[Commit]) -> list[Commit]:
    shapes = state_of(commits[-1]).tables
    schema = Schema({name: shape for name, shape in shapes.items() if name in names}, {})
    history = []
    for commit in commits:
        digests = state_of(commit).digests.of_tables(names)
        history.append(
            replace(commit, kind="delta", fingerprint=schema.fingerprint, digests=digests)
        )
    return [replace(history[0], kind="snapshot", model=schema), *history[1:]]
