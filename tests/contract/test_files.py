"""ir/ is what rowdelta writes, and what it wrote before still opens."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import jsonschema
import pytest
import safetensors
import torch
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
