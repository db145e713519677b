import pytest

import rowdelta
from rowdelta.log.admin import maintenance
from rowdelta.log.storage.log import Log
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer
from tests.support.oracles import same_state
from tests.support.stores import intercept


def test_retention_late_joiners_and_stragglers(url):
    trainer = Trainer(url, snapshot_every=3, keep_snapshots=2)
    straggler, follower = rowdelta.Replica(Small(), url), rowdelta.Replica(Small(), url)
    trainer.publish(2)
    straggler.sync()
    for _ in range(9):
        assert trainer.publish() == follower.sync() and trainer.is_served_by(follower)
    assert Log.at(url).listing() == ([7, 8, 9, 10, 11], [7, 10])
    for replica in (straggler, rowdelta.Replica(Small(), url)):
        assert replica.sync() == 11 and trainer.is_served_by(replica)
    report = rowdelta.verify(url)
    assert not report.problems and not report.strays


def test_compact_and_rollback(url):
    trainer, replica = Trainer(url, file_bytes=500), rowdelta.Replica(Small(), url)
    trainer.publish(4)
    assert rowdelta.compact(url) == 4 and Log.at(url).listing() == ([4], [4])
    assert replica.sync() == 4 and trainer.is_served_by(replica)
    assert trainer.publish(3) == replica.sync() == 7 and trainer.is_served_by(replica)

    assert rowdelta.rollback(url, 5) == replica.sync() == 8
    assert same_state(replica.target, trainer.states[5])
    with pytest.raises(rowdelta.FencedError):
        trainer.publish()
    with pytest.raises(rowdelta.ArgumentError, match="holds 4 to 8"):
        rowdelta.rollback(url, 2)
    assert not rowdelta.verify(url).problems


def test_retention_spares_a_rollback_that_raced_a_live_trainer(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish(3)
    fold = maintenance._fold
    monkeypatch.setattr(maintenance, "_fold", lambda *args: (fold(*args), trainer.publish(2))[0])
    assert rowdelta.rollback(tmp_path, 2) == rowdelta.compact(tmp_path) == 6
    replica = rowdelta.Replica(Small(), tmp_path)
    assert replica.sync() == 6 and same_state(replica.target, trainer.states[2])


def test_promote_lists_the_log_once_before_and_once_after(tmp_path, monkeypatch):
    Trainer(tmp_path).publish(3)
    rowdelta.promote(tmp_path, 2)
    listed = []
    intercept(monkeypatch, tmp_path, ["list"], lambda call, name: listed.append(name) or call())
    assert rowdelta.promote(tmp_path, 3) == 3 and listed.count("commits") == 2
