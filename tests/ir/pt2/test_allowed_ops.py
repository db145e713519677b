"""Unless told otherwise, a stored graph calls only ops that touch nothing but their tensors."""

import json
import zipfile

import pytest
import torch

import rowdelta
from rowdelta.ir.pt2 import allowed_ops
from tests.support.commands import output
from tests.support.models.rankers import Ranker, ids, opened, publish
from tests.support.rollouts import Custom, batch, program_of

pytestmark = pytest.mark.host_only("it reads a file's JSON")

OP = "rowdelta_tests::doubled"


def test_a_custom_op_has_to_be_allowed(tmp_path, capsys, monkeypatch):
    model, path, log = Custom(), tmp_path / "model.pt2", tmp_path / "log"
    with pytest.warns(rowdelta.RowDeltaWarning, match=f"allow_ops=.'{OP}"):
        rowdelta.save(rowdelta.export(model, (batch(),)), path)
    with pytest.warns(rowdelta.RowDeltaWarning, match=f"allow_ops=.'{OP}"):
        publish(model, log, program=program_of(Custom))
    for options in ({}, {"allow_ops": ["aten::from_file"]}):
        with pytest.raises(rowdelta.FormatError, match=f"calls .'{OP}.*allow_ops"):
            rowdelta.load(path, **options)
        with pytest.raises(rowdelta.FormatError, match=f"calls .'{OP}.*allow_ops"):
            opened(log, **options)
    with pytest.raises(rowdelta.ArgumentError, match="allow_ops must be a list"):
        rowdelta.load(path, allow_ops=OP)
    for served in (
        rowdelta.load(path, allow_ops=[OP]),
        rowdelta.load(path, allow_pickle=True),
        opened(log, allow_ops=[OP]),
        opened(log, allow_native=True),
    ):
        torch.testing.assert_close(served(batch()), model(batch()))
    monkeypatch.setattr("rowdelta.cli.serving.set_up_process", lambda _: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert "--allow-op" in output(capsys, "follow", log, "--shared", tmp_path / "shared", code=2)


@pytest.mark.parametrize(
    "target",
    [
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.from_file",
        "torch.ops.aten._print.default",
        "torch.ops.aten.save.default",
        "torch.ops.aten.manual_seed.default",
        "torch.ops.aten.set_.source_Storage",
        "torch.ops.aten._unsafe_index.Tensor",
        "torch.ops.aten.add.Tensor.__class__",
        "torch.ops.debugprims.load_tensor.default",
        "torch.ops.higher_order.print",
        "torch.ops.higher_order.cond.__class__",
        "torch.ops.unknown.op.default",
        "torch.load",
        "torch.os.system",
        "_operator.attrgetter",
    ],
)
def test_what_is_not_allowed(target):
    assert len(allowed_ops.custom_among([target, "torch.ops.aten.add.Tensor"])) == 1


def test_all_of_core_aten_is_allowed():
    ops = (getattr(torch.ops.aten, name) for name in dir(torch.ops.aten))
    packets = [op for op in ops if hasattr(op, "overloads")]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    core = [f"torch.ops.{op}" for op in overloads if torch.Tag.core in op.tags]
    refused = allowed_ops.custom_among(core)
    assert len(core) > 150 and [name for name in refused if "backward" not in name] == []


def call_directly(graph):
    graph["nodes"][-1]["target"] = "torch.ops.aten.from_file.default"


def pass_to_a_wrapper(graph):
    op = {"as_operator": "torch.ops.aten.from_file.out"}
    graph["nodes"][-1]["inputs"].append({"name": "", "arg": op})


def call_in_a_subgraph(graph):
    inner = {"nodes": [{"target": "torch.ops.aten.from_file.default", "inputs": []}]}
    graph["nodes"][-1]["inputs"].append({"name": "", "arg": {"as_graph": {"graph": inner}}})


def name_with_code(graph):
    graph["inputs"][-1]["as_tensor"]["name"] = "ids=print('ran')"


@pytest.mark.parametrize(
    "edit", [call_directly, pass_to_a_wrapper, call_in_a_subgraph, name_with_code]
)
def test_torch_never_reads_such_a_graph(edit, tmp_path, monkeypatch):
    rowdelta.save(rowdelta.export(Ranker(), (ids(),)), tmp_path / "model.pt2")
    with (
        zipfile.ZipFile(tmp_path / "model.pt2") as old,
        zipfile.ZipFile(tmp_path / "edited.pt2", "w") as new,
    ):
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("models/model.json"):
                model = json.loads(data)
                edit(model["graph_module"]["graph"])
                data = json.dumps(model)
            new.writestr(name, data)
    monkeypatch.setattr("rowdelta._compat.torch_export.read_program", pytest.fail)
    with pytest.raises(rowdelta.FormatError, match=r"aten::from_file|not an identifier"):
        rowdelta.load(tmp_path / "edited.pt2")
