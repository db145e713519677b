"""What a log stores of a program, and the programs that a replica builds from that."""

import io
import mmap
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, PoolingType
from torchrec.models.dlrm import DLRMTrain

import rowdelta
from rowdelta.ir.deploy import stripping
from tests.support import golden
from tests.support.models import collisions
from tests.support.models.batches import one, request
from tests.support.models.recommenders import MODELS, TABLES, Small, bag, quantized
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.processes import run_ranks
from tests.support.sharding import shard
from tests.support.weightless import SOURCE, builder, filled, weightless_program

UNFILLED = "has not been filled"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "m.pt2"
    rowdelta.save(rowdelta.export(Small(), (one([1]),)), path)
    return path


def holds(data, tensor):
    return tensor.detach().cpu().numpy().tobytes()[:32] in data


def follows(program, trainer, log):
    with rowdelta.Publisher(rowdelta.tracker_of(trainer) or rowdelta.track(trainer), log) as out:
        out.publish()
    replica = rowdelta.Replica(program, log)
    replica.sync()
    return replica


def test_each_build_is_a_new_program_that_a_log_fills(tmp_path):
    trainer = MODELS["dlrm"]().eval()
    exported = rowdelta.export(trainer, request(0)[0])
    graph = str(exported.graph)
    stored = weightless_program(exported, trainer)
    assert (stored.is_compiled, stored.prefix) == (False, "") and str(exported.graph) == graph
    assert weightless_program(exported, DLRMTrain(trainer)).prefix == "model."
    assert not any(holds(stored.data, p) for p in trainer.parameters() if p.numel() >= 8)

    recipe = builder(stored.data, consumers=["a", "b"])
    first, second = recipe.build(), recipe.build()
    assert {p.device for p in first.parameters()} == {p.device for p in trainer.parameters()}
    train(trainer, torch.optim.SGD(trainer.parameters(), 0.1), *request(1)[0])
    inputs, bags = request(2, batch=7)
    torch.testing.assert_close(follows(first, trainer, tmp_path)(*inputs), trainer(*inputs))
    assert same_state(first, trainer)
    assert read(first.tracker, "b") == looked_up(TABLES["dlrm"], bags)
    assert rowdelta.accessed_inputs(first) == rowdelta.accessed_inputs(exported)
    assert not any(read(second.tracker, "b").values())
    with pytest.raises(rowdelta.RowDeltaError, match=UNFILLED):
        second(*inputs)


def test_the_bytes_depend_on_neither_weights_nor_history():
    trained, example = MODELS["processed"]().eval(), request(0)[0]
    rowdelta.track(trained)
    train(trained, torch.optim.SGD(trained.parameters(), 0.1), *example)
    exported = rowdelta.export(trained, example)
    data = weightless_program(exported, trained).data
    assert torch.equal(filled(builder(data).build(), trained)(*example), trained(*example))
    # From 2.14 on, torch records other strides for position weights that it traces on meta.
    with torch.device("meta" if torch.__version__ < "2.14" else torch.get_default_device()):
        empty = MODELS["processed"]().eval()
    rowdelta.save(rowdelta.export(empty, example), "memory://empty.pt2")
    assert weightless_program("memory://empty.pt2", trained).data == data


def export_again(rank, data):
    model = Small()
    assert weightless_program(rowdelta.export(model, (one([1]),)), model).data == data


def test_another_process_gets_the_same_bytes(small, tmp_path):
    run_ranks(export_again, tmp_path, weightless_program(small, Small()).data, ranks=1)


def test_a_file_of_format_1():
    path = golden.RELEASES[0] / "model.pt2"
    whole = rowdelta.load(path, torch.get_default_device())
    program = filled(builder(weightless_program(path, whole).data).build(), whole)
    assert same_state(program, whole)
    assert rowdelta.accessed_inputs(program) == rowdelta.accessed_inputs(path)


class Scaled(nn.Module):
    """Ties, and each kind of tensor that no commit carries."""

    def __init__(self):
        super().__init__()
        self.items, self.out = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.out.weight = self.items.weight
        self.register_buffer("alias", self.items.weight.detach(), persistent=False)
        self.register_buffer("scale", torch.arange(4.0), persistent=False)
        self.register_buffer("spare", torch.randn(8), persistent=False)
        self.shift = torch.linspace(1, 2, 8)[2:6]

    def forward(self, ids):
        rows = self.items(ids) * self.scale + self.shift + torch.tensor([1.0, 2, 3, 4])
        return self.out(rows) + self.alias.sum()


def test_ties_and_constants_survive(tmp_path):
    model, trainer, ids = Scaled(), Scaled(), torch.tensor([1, 2])
    exported = rowdelta.export(model, (ids,))
    data = weightless_program(exported, trainer).data
    assert not holds(data, model.items.weight) and not holds(data, model.spare)
    rowdelta.save(exported, tmp_path / "m.pt2")
    assert weightless_program(tmp_path / "m.pt2", trainer).data == data
    program = builder(data).build()
    assert torch.equal(follows(program, trainer, tmp_path / "log")(ids), trainer(ids))
    assert len({parameter.data_ptr() for parameter in program.parameters()}) == 1


def test_a_view_of_a_weight_is_refused():
    model = Scaled()
    model.shift = model.items.weight.detach()[3]
    with pytest.raises(rowdelta.ExportError, match=r"'shift' is a view of"):
        weightless_program(rowdelta.export(model, (torch.tensor([1, 2]),)), model)


def test_managed_collision(tmp_path):
    trainer = collisions.Managed()
    for step in range(4):
        trainer(collisions.features(collisions.traffic(step)))
    batch = collisions.features(collisions.traffic(3))
    data = weightless_program(rowdelta.export(trainer.eval(), (batch,)), trainer).data
    assert not holds(data, trainer.get_submodule(collisions.MAP)._mch_sorted_raw_ids)
    assert len(trainer(batch).unique(dim=0)) > 1
    assert torch.equal(follows(builder(data).build(), trainer, tmp_path)(batch), trainer(batch))


@pytest.mark.host_only("FBGEMM quantizes on the host")
def test_a_quantized_program_fits_a_float_trainer(tmp_path):
    trainer, batch = Small(), one([1], [2, 3])
    data = weightless_program(
        rowdelta.export(quantized(Small(), torch.qint8), (batch,)), trainer
    ).data
    replica = follows(builder(data).build(), trainer, tmp_path)
    assert torch.equal(replica(batch), quantized(trainer, torch.qint8)(batch))


class Towers(nn.Module):
    def __init__(self, item_rows=50):
        super().__init__()
        self.query, self.item = Small(), Small(rows=item_rows)
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, features):
        return self.query(features) * self.item(features) * self.temperature


def test_what_the_graph_never_reads_is_dropped():
    model, batch = Towers(), one([1], [2])
    stored = weightless_program(rowdelta.export(model, (batch,), method="query"), model)
    program = filled(builder(stored.data).build(), model)
    assert set(program.state_dict()) == {f"query.{key}" for key in model.query.state_dict()}
    assert stored.prefix == "" and torch.equal(program(batch), model.query(batch))
    assert read(program.tracker) == {
        "query.ebc.embedding_bags.user": [1],
        "query.ebc.embedding_bags.item": [2],
    }
    grown = Towers(item_rows=70)
    assert weightless_program(rowdelta.export(grown, (batch,), method="query"), model) == stored


def test_the_prefix_is_found_by_fit_or_by_shared_memory(tmp_path):
    model, path = Towers(), tmp_path / "m.pt2"
    exported = rowdelta.export(model.item, (one([1]),))
    rowdelta.save(exported, path)
    assert weightless_program(exported, model).prefix == "item."
    assert weightless_program(path, Towers(item_rows=70)).prefix == "query."
    assert (
        weightless_program(path, nn.ModuleDict({"a": model.item, "b": model.item})).prefix == "a."
    )
    with pytest.raises(rowdelta.ArgumentError, match=r"\['item.', 'query.'\].*program_prefix="):
        weightless_program(path, model)
    for prefix in ("item", "item."):
        assert weightless_program(path, model, prefix=prefix).prefix == "item."
    with pytest.raises(rowdelta.ArgumentError, match=r"no table 'user\.ebc"):
        weightless_program(path, model, prefix="user.")
    with pytest.raises(rowdelta.ArgumentError, match="program_prefix"):
        weightless_program(path, model, prefix=1)


def test_a_model_inside_a_sharded_trainer(small, one_rank):
    trainer = shard(nn.ModuleDict({"model": Small()}), "row_wise")
    assert weightless_program(small, trainer).prefix == "model."


def test_a_program_that_does_not_fit_is_refused(small):
    headless, wider, lacking = Small(), Small(), Small()
    del headless.head
    wider.head = nn.Linear(24, 2)
    lacking.ebc = EmbeddingBagCollection([bag("user", ["user"])])
    for trainer, fault in [
        (nn.Sequential(Small(rows=60)), r"'0\.ebc.*' is \(60, 8\), but \(50, 8\) in the program"),
        (Small(pooling=PoolingType.MEAN), "pooled by"),
        (lacking, r"no table 'ebc\.embedding_bags\.item'"),
        (headless, r"no tensor 'head\."),
        (wider, r"tensor 'head\."),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=f"does not fit.*{fault}"):
            weightless_program(small, trainer)


def test_what_is_no_program(small, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(small.read_bytes()[:-100])
    with pytest.raises(rowdelta.FormatError, match=r"cut\.pt2' is damaged"):
        weightless_program(tmp_path / "cut.pt2", Small())
    with pytest.raises(rowdelta.FormatError, match="cannot read"):
        weightless_program(tmp_path / "absent.pt2", Small())
    with pytest.raises(rowdelta.ArgumentError, match="an ExportedProgram or the path"):
        weightless_program(Small(), Small())
    model = Small()
    with pytest.raises(rowdelta.ArgumentError, match="reads no embedding table"):
        weightless_program(rowdelta.export(model, (torch.ones(2, 24),), method="head"), model)


def test_the_size_limit(small, monkeypatch):
    data = weightless_program(small, Small()).data
    monkeypatch.setattr(stripping, "MAX_BYTES", 1000)
    with pytest.raises(rowdelta.ArgumentError, match="at most 1,000"):
        weightless_program(small, Small())
    with pytest.raises(rowdelta.FormatError, match="the limit is 1,000"):
        builder(data)


def with_entry(data, name, contents):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        entries = {each: old.read(each) for each in old.namelist()} | {f"model/{name}": contents}
        for each, its_contents in entries.items():
            new.writestr(each, its_contents)
    return out.getvalue()


def test_a_builder_takes_the_checks_of_load(small):
    data = weightless_program(small, Small()).data
    pickled = with_entry(data, "data/sample_inputs/model.pt", pickle.dumps(range(3), 2))
    native = with_entry(data, "data/aotinductor/model/model.so", b"")
    for bad, options, fault in [
        (data[:-100], {}, "is damaged"),
        (data.replace(b"aten.linear", b"aten.lineal"), {}, "is damaged"),
        (pickled, {"allow_native": True}, "holds pickled.*allow_pickle=True"),
        (native, {"allow_pickle": True}, "is a compiled package.*allow_native=True"),
    ]:
        with pytest.raises(rowdelta.FormatError, match=f"{SOURCE} {fault}"):
            builder(bad, **options)
    for name, value in [("allow_native", "no"), ("num_runners", 0), ("device", "nowhere")]:
        with pytest.raises(rowdelta.ArgumentError, match=name):
            builder(data, **{name: value})
    assert all(p.is_cpu for p in builder(data, device=None).build().parameters())


def test_the_example_of_a_plain_export_is_left_behind(tmp_path):
    model, batch = Small(), one([1], [2])
    rowdelta.track(model)
    torch.export.save(torch.export.export(model, (batch,)), tmp_path / "m.pt2")
    program = builder(weightless_program(tmp_path / "m.pt2", model).data).build()
    assert torch.equal(filled(program, model)(batch), model(batch))


def test_a_build_writes_to_no_table():
    """Memory that nothing has written to is not resident."""
    tables = EmbeddingBagCollection([bag("t", ["user"], 2**18, 2**10)], device=torch.device("meta"))
    model = nn.Sequential(tables)
    recipe = builder(
        weightless_program(rowdelta.export(model, (one([1]),)), model).data, device="cpu"
    )
    before = resident_bytes()
    program = recipe.build()
    weight = next(program.parameters())
    assert weight.is_cpu and resident_bytes() - before < weight.nbytes // 10


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
