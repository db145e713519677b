"""ir/ is what rowdelta writes, and what it wrote before still opens."""

import json
import re
import shutil
import struct
import zipfile
from pathlib import Path

import jsonschema
import pytest
import safetensors
import torch
import write_golden
import write_schemas
from torchrec import KeyedJaggedTensor

import rowdelta
from tests.support import stranger
from tests.support.golden import RELEASES
from tests.support.models.batches import request
from tests.support.models.recommenders import MODELS
from tests.support.models.trainer import Trainer
from tests.support.oracles import read
from tests.support.processes import run_python
from tests.support.row_stores import follower_of, generations_in, replica_of

ROOT = Path(__file__).parents[2]


def validate(name, document):
    jsonschema.validate(document, json.loads((ROOT / "ir" / f"{name}.schema.json").read_text()))


def validate_program(path):
    with zipfile.ZipFile(path) as file:
        validate("manifest", json.loads(file.read("model/extra/rowdelta.json")))
    calls = [n for n in torch.export.load(path).graph.nodes if n.target is rowdelta.ops.capture.op]
    assert calls
    for call in calls:
        validate("description", json.loads(call.args[-1]))


def validate_log(folder):
    records = [*folder.glob("commits/*"), *folder.glob("checkpoints/*")]
    data = list(folder.glob("data/*"))
    assert records and data
    for path in folder.glob("channels/*"):
        validate("channel", json.loads(path.read_text()))
    for path in records:
        validate("commit", json.loads(path.read_text())["commit"])
    for path in data:
        with safetensors.safe_open(path, "pt") as file:
            validate("data-file", json.loads(file.metadata()["rowdelta"]))


@pytest.mark.parametrize("name", write_schemas.DOCUMENTS)
def test_the_schemas_are_current(name):
    stored = json.loads((ROOT / "ir" / f"{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(stored)
    current = write_schemas.schema_of(write_schemas.DOCUMENTS[name])
    assert stored == json.loads(json.dumps(current)), "run scripts/write_schemas.py"


def test_a_schema_refuses_a_wrong_type():
    with pytest.raises(jsonschema.ValidationError):
        validate("manifest", {"collections": {"ebc": {"qualname": 3}}})


@pytest.mark.slow
def test_programs_and_logs_have_separate_versions(tmp_path):
    """A newer log format must not make new programs unreadable for old replicas."""
    package = shutil.copytree(Path(rowdelta.__file__).parent, tmp_path / "rowdelta")
    records = package / "log" / "format" / "records.py"
    records.write_text(re.sub(r"LOG_FORMAT = \d+", "LOG_FORMAT = 99", records.read_text()))
    code = """
import rowdelta, torch
model = torch.nn.Embedding(3, 2)
rowdelta.save(rowdelta.export(model, (torch.tensor([1, 2]),)), "model.pt2")
with rowdelta.Publisher(rowdelta.track(model), "log") as publisher:
    publisher.publish()
assert not rowdelta.verify("log").problems
"""
    run_python(code, cwd=tmp_path)
    assert rowdelta.load(tmp_path / "model.pt2")(torch.tensor([1])).shape == (1, 2)
    with pytest.raises(rowdelta.VersionError, match="format version 99"):
        rowdelta.Replica(torch.nn.Embedding(3, 2), tmp_path / "log").sync()


def test_what_is_written_fits_the_schemas(tmp_path):
    for name in ("sequence", "processed"):
        rowdelta.save(rowdelta.export(MODELS[name](), request(0)[0]), tmp_path / "m.pt2")
        validate_program(tmp_path / "m.pt2")
    Trainer(tmp_path / "log", wire="int8", snapshot_every=2).publish(3)
    validate_log(tmp_path / "log")


@pytest.mark.parametrize(
    "op", ["capture", "capture_raw", "pooled_lookup", "pooled_lookup_backward"]
)
def test_op_signatures(op):
    schema = str(getattr(torch.ops.rowdelta, op).default._schema)
    assert schema in (ROOT / "ir" / "ops.md").read_text()


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_golden_files(folder, rebuild):
    expected = json.loads((folder / "expected.json").read_text())
    age, values, lengths, output = (torch.tensor(expected[k]) for k in list(expected)[:4])
    program = rowdelta.load(folder / "model.pt2", rebuild=rebuild)
    features = KeyedJaggedTensor(["user", "item"], values, lengths=lengths)
    torch.testing.assert_close(program(age, features), output)
    assert read(program.tracker) == {
        "ebc.embedding_bags.user": [1, 4],
        "ec.embeddings.item": [2, 7],
    }
    assert rowdelta.accessed_features(program)[""] == [rowdelta.AccessedFeatures("dense", ["age"])]

    replica = rowdelta.Replica(program, folder / "log")
    assert replica.sync() == 4 and not rowdelta.verify(folder / "log").problems
    assert {name: t.tolist() for name, t in program.state_dict().items()} == expected["final_state"]
    validate_program(folder / "model.pt2")
    validate_log(folder / "log")


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_a_golden_deployment(release):
    log = release / "deployment" / "log"
    expected = json.loads((release / "deployment" / "expected.json").read_text())
    age, values, lengths = (torch.tensor(expected[k]) for k in ("age", "values", "lengths"))
    features = KeyedJaggedTensor(["user", "item"], values, lengths=lengths)
    assert rowdelta.Replica.open(log, channel="stable").position.seq == expected["stable"]

    replica, reader = rowdelta.Replica.open(log), stranger.Reader(log)
    for seq, state in expected["seqs"].items():
        assert replica.sync(to=int(seq)) == int(seq) and reader.sync(int(seq))
        torch.testing.assert_close(replica(age, features), torch.tensor(state["output"]))
        assert replica.status.metadata == {"step": state["step"]} and replica.audit() == []
    assert not rowdelta.verify(log).problems
    validate_log(log)


@pytest.mark.parametrize("release", RELEASES[3:], ids=lambda folder: folder.name)
def test_a_golden_trainer_is_restored(release):
    folder, model = release / "training-state", write_golden.Golden()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    state = {"optimizer": optimizer, "scheduler": scheduler, "rng": torch.default_generator}
    assert rowdelta.restore(model, folder / "log", training_state=state).metadata == {"step": 3}
    write_golden.noisy_step(model, optimizer, scheduler)
    for name, values in json.loads((folder / "expected.json").read_text())["next_state"].items():
        torch.testing.assert_close(model.state_dict()[name], torch.tensor(values))
    assert not rowdelta.verify(folder / "log").problems
    validate_log(folder / "log")


@pytest.mark.parametrize("release", RELEASES[3:], ids=lambda folder: folder.name)
def test_a_golden_row_store_is_served_and_continued(release, store):
    keys, (node,) = json.loads((release / "row-store.json").read_text()), store.all
    for key, value in keys.items():
        if isinstance(value, dict):
            node.client.hset(key, mapping=value)
        else:
            node.client.set(key, bytes.fromhex(value))
    write_golden.copy_to_memory(release / "deployment" / "log")
    log, before = write_golden.MEMORY_LOG, generations_in(store)
    expected = json.loads((release / "deployment" / "expected.json").read_text())["seqs"]
    for quantize, tolerance in [("int8", 0.02), (None, 1e-6)]:
        for seq in (3, 4):
            rowdelta.promote(log, seq)
            follower_of(log, store, channel="stable", quantize=quantize).sync()
            replica = replica_of(log, store, channel="stable", quantize=quantize)
            output = torch.tensor(expected[str(seq)]["output"])
            assert torch.allclose(replica(*write_golden.request()), output, atol=tolerance)
            assert replica.audit() == [] and generations_in(store) == before


@pytest.mark.parametrize("release", RELEASES[3:], ids=lambda folder: folder.name)
def test_a_row_store_is_laid_out_as_specified(release):
    """It reads the keys by ir/row-store.md alone."""
    keys = json.loads((release / "row-store.json").read_text())
    replica = rowdelta.Replica.open(release / "deployment" / "log")
    described = list(map(json.loads, keys["rowdelta:{directory}:generations"].values()))
    (generation,) = (each for each in described if each["source"]["quantize"] is None)
    validate("row-store", generation)
    assert replica.sync(to=3) == 3 and len(generation["tables"]) == 2
    for fqn, table in generation["tables"].items():
        for row, weight in enumerate(replica.target.state_dict()[f"{fqn}.weight"]):
            block, place = divmod(row, table["rows_per_block"])
            block, tags = block + table["first_block"], generation["tags"]
            prefix = f"rowdelta:{generation['id']}:{{{tags[block % len(tags)]}}}:"
            records = struct.iter_unpack(
                f"<q{table['dim']}f", bytes.fromhex(keys[f"{prefix}{block}"])
            )
            stamp, *values = list(records)[place]
            assert 1 <= stamp <= 3 and values == weight.tolist()
            assert keys[f"{prefix}marker"] == {"position": f"{replica.position.run_id}/3"}
