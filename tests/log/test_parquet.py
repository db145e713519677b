import pytest

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import ITEM, USER
from tests.support.models.trainer import Trainer


def test_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    trainer = Trainer(tmp_path / "log")
    trainer.publish()
    trainer.tracker.clear()
    trainer.publish()
    bags = random_bags(2)
    trainer.model(kjt(bags))
    expected = [
        (fqn, row, None, trainer.states[2][f"{fqn}.weight"][row].tolist())
        for fqn, names in ((USER, ["user"]), (ITEM, ["item", "history"]))
        for row in sorted({i for name in names for ids in bags[name] for i in ids})
    ]
    for source in (tmp_path / "log", trainer.tracker.get_delta()):
        assert rowdelta.to_parquet(source, tmp_path / "rows.parquet") == len(expected)
        rows = parquet.read_table(tmp_path / "rows.parquet").to_pylist()
        assert [(r["table"], r["row_id"], r["raw_id"], r["embedding"]) for r in rows] == expected
