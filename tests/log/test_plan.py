"""The planner's invariants, on logs of records alone, against a search of every way through."""

import random
import uuid

import pytest

import rowdelta
from rowdelta.log.format.records import Commit, DataFile, encode_record, new_run_id, record_name
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.types import Position
from tests.support.stores import intercept


def new_log():
    return Log.at(f"memory://{uuid.uuid4().hex}")


def put(log, kind, run, seq, folder="commits", size=None, resumes=None):
    size = size or {"snapshot": 1_000_000, "delta": 10}[kind]
    file = DataFile(f"{seq:020d}-a.safetensors", size, "", 1)
    commit = Commit(kind, run, seq, "model", [file], resumes=resumes)
    log.store.write(record_name(folder, seq), encode_record(commit))
    return commit


def written(story):
    """A capital begins a run with a snapshot, a small letter is its delta, and + a checkpoint."""
    log, seq, run = new_log(), 0, None
    for letter in story:
        if letter == "+":
            put(log, "snapshot", run, seq, "checkpoints")
            continue
        seq, run = seq + 1, letter.lower()
        if letter == "?":
            log.store.write(record_name("commits", seq), b"damaged")
        elif letter != ".":  # a dot is a missing record
            put(log, "snapshot" if letter.isupper() else "delta", run, seq)
    return log


def steps(plan):
    return " ".join(f"{commit.kind[0]}{commit.seq}" for commit in plan.commits)


@pytest.mark.parametrize(
    ("story", "start", "expected", "obstacle"),
    [
        ("Aaa", None, "s1 d2 d3", None),
        ("Aaa+a", None, "s3 d4", None),
        ("Aaa+a", ("a", 1), "d2 d3 d4", None),  # a follower needs no checkpoint
        ("Aaa", ("a", 3), "", None),
        ("Aaa", ("a", 5), "", None),
        ("AaBb", ("a", 1), "s3 d4", None),
        ("Bb", ("a", 7), "s1 d2", None),  # the log was started anew
        ("A?a+a", ("a", 1), "s3 d4", None),
        ("...a+a", ("a", 1), "s4 d5", None),  # it fell behind retention
        ("Aa?a", None, "s1 d2", "3.json' is damaged"),
        ("Aa.a", ("a", 1), "d2", "3.json' is missing"),
        ("Aa?b", ("a", 2), "", "3.json' is damaged"),
        ("Aa.?b", ("a", 1), "d2", "4.json' is damaged"),
        ("?b", ("a", 7), "", "1.json' is damaged"),
        (".aa", None, "", "no snapshot that leads up to seq 3"),
        ("Aab", None, "s1 d2", "neither a delta that follows"),
    ],
)
def test_plans(story, start, expected, obstacle):
    log = written(story)
    listing = log.listing()
    plan = Planner(log, listing).plan(listing.head, start and Position(*start))
    assert steps(plan) == expected
    assert plan.obstacle is None if obstacle is None else obstacle in str(plan.obstacle)


def test_rejected_commits_are_avoided_and_the_first_reason_is_kept():
    log = written("Aaa+a")
    planner, first = Planner(log, log.listing()), rowdelta.DeltaError("first")
    planner.reject(log.record(3, "checkpoints"), first)
    assert steps(planner.plan(4)) == "s1 d2 d3 d4" and planner.plan(4).obstacle is None
    planner.reject(log.record(3), rowdelta.DeltaError("second"))
    assert steps(planner.plan(4)) == "s1 d2" and planner.plan(4).obstacle is first


def test_it_reads_only_the_records_that_it_needs_and_each_once(monkeypatch):
    log, reads = written("Aaaa+aaaa+aa"), []
    intercept(monkeypatch, log.url, ["read"], lambda read, name, _: reads.append(name) or read())
    planner = Planner(log, log.listing())
    for _ in range(2):
        assert steps(planner.plan(10, Position("a", 8))) == "d9 d10"
    assert sorted(reads) == [record_name("commits", 9), record_name("commits", 10)]


@pytest.mark.parametrize(
    ("start", "expected"), [(1, "s5 d6"), (2, "s5 d6"), (3, "d4 d5 d6"), (4, "d5 d6")]
)
def test_a_reader_that_is_behind_takes_the_way_with_fewer_bytes(start, expected):
    log = written("A")
    for seq in range(2, 7):
        put(log, "delta", "a", seq, size=400_000)
    put(log, "snapshot", "a", 5, "checkpoints")
    assert steps(Planner(log, log.listing()).plan(6, Position("a", start))) == expected


def test_a_resumed_run_goes_on_from_the_position_that_it_names_and_from_no_other():
    log, first = new_log(), new_run_id()
    lost, second = new_run_id(first), new_run_id(first)
    put(log, "snapshot", first, 1)
    put(log, "delta", second, 2, resumes=first)
    put(log, "delta", second, 3)
    planner = Planner(log, log.listing())
    assert steps(planner.plan(3, Position(first, 1))) == "d2 d3"
    assert steps(planner.plan(3, Position(lost, 2))) == "s1 d2 d3"


def random_log(rng):
    """A log, its intact records, and every position that was ever published."""
    log, intact, positions = new_log(), [], []
    for seq in range(1, rng.randint(2, 12)):
        begins_run = seq == 1 or rng.random() < 0.2
        run = f"run{seq}" if begins_run else positions[-1].run_id
        positions.append(Position(run, seq))
        records = [("snapshot" if begins_run else "delta", "commits")]
        if not begins_run and rng.random() < 0.25:
            records.append(("snapshot", "checkpoints"))
        for kind, folder in records:
            fate = rng.random()
            if fate < 0.1:
                log.store.write(record_name(folder, seq), b"damaged")
            elif fate > 0.2:
                intact.append(put(log, kind, run, seq, folder))
    return log, intact, positions


def reachable(commits, start):
    """Every position that some order of these commits leads to."""
    found = {commit.position for commit in commits if commit.kind == "snapshot"} | {start}
    for commit in sorted(commits, key=lambda commit: commit.seq):
        if (commit.run_id, commit.seq - 1) in found:
            found.add(commit.position)
    return found - {None}


@pytest.mark.parametrize("seed", range(4))
def test_the_invariants_hold_on_random_logs(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(150):
        log, intact, positions = random_log(rng)
        goal = rng.choice(positions)
        start = rng.choice([None, *positions[: goal.seq]])
        planner = Planner(log, log.listing())
        usable = [commit for commit in intact if commit.seq <= goal.seq and rng.random() < 0.9]
        for commit in intact:
            if commit not in usable:
                planner.reject(commit, rowdelta.DeltaError("rejected"))
        plan = planner.plan(goal.seq, start)

        position = start
        for index, commit in enumerate(plan.commits):
            assert commit in usable
            if commit.kind == "snapshot":
                assert index == 0
            else:
                assert position == (commit.run_id, commit.seq - 1)
            position = commit.position
        assert (plan.obstacle is None) == (position == goal) == (goal in reachable(usable, start))
        deltas = [commit for commit in usable if commit.kind == "delta"]
        if goal in reachable(deltas, start):
            assert all(commit in deltas for commit in plan.commits)
        if start is None or start.run_id == goal.run_id:  # it gets as far as anything could
            furthest = max((other.seq for other in reachable(usable, start)), default=0)
            assert (position.seq if position else 0) == furthest
        outcomes.add((plan.obstacle is None, steps(plan)[:1]))
        for seq, folder in log.listing().records():
            log.store.remove(record_name(folder, seq))
    assert len(outcomes) == 6  # with and without an obstacle: a snapshot, a delta, or nothing first
