"""``delta`` and ``patch``, and packages without weights. One compile serves all of these."""

import copy
import ctypes
import mmap
import zipfile

import pytest
import torch

import rowdelta
from rowdelta.ir.aoti import constant_map, entry_points, groups
from rowdelta.ir.pt2 import manifest
from rowdelta.ir.runtime.program import build_state
from tests.support import packages
from tests.support.models import collisions
from tests.support.oracles import read
from tests.support.packages import MANAGED, RAW_IDS, Host, exported_state, mixed, mixed_request
from tests.support.processes import in_a_fork
from tests.support.weightless import builder, weightless_program

pytestmark = pytest.mark.host_only("it compiles for the CPU")


@pytest.fixture(scope="module")
def path(made_once):
    def compile_package(path):
        torch.set_num_threads(1)
        inputs = mixed_request(model := mixed(0), 0)[0]
        rowdelta.aot_compile(model, inputs, path, lowering="ops", weights=False)

    return made_once("mixed.pt2", compile_package)


def test_a_delta_of_one_host_patches_another(path):
    model, other = mixed(1), mixed(2)
    other.head.load_state_dict(model.head.state_dict())
    other.managed.get_submodule(collisions.MAP)._mch_sorted_raw_ids[: len(RAW_IDS)] -= 1
    packages.check_deltas_between_hosts(path, model, other)


def test_a_bad_patch_writes_nothing(path):
    packages.check_bad_patches(path, mixed(1), knows_the_text=torch.__version__ >= "2.13")


def test_the_metadata_describes_the_rows(path):
    model = mixed(1)
    host = Host(path, exported_state(model))
    assert set(host.names) == {*model.features, "ebc.embedding_bags.skipped"}
    host.model.run(mixed_request(model, 1)[1])
    delta = host.take()
    for number, (tables, ids, rows, *raw_ids) in enumerate(delta):
        assert rows.dtype == getattr(torch, host.fact("groups", number, "dtype"))
        assert rows.shape == (len(ids), int(host.fact("groups", number, "columns")))
        for table, row, values in zip(tables.tolist(), ids.tolist(), rows, strict=True):
            weight = model.state_dict()[f"{host.names[table]}.weight"]
            assert host.group_of(host.names[table]) == number
            assert int(host.fact("tables", table, "rows")) == len(weight)
            assert torch.equal(values, weight[row])
        expected = [[RAW_IDS[i] for i in ids]] if number == host.group_of(MANAGED) else []
        assert [tensor.tolist() for tensor in raw_ids] == expected


def protect(tensor, protection):
    """All of its pages but the first and the last."""
    start = tensor.data_ptr() + mmap.PAGESIZE
    size = (tensor.nbytes // mmap.PAGESIZE - 2) * mmap.PAGESIZE
    assert size > 0
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), protection) == 0
    )


def test_no_table_is_copied_and_no_other_mark_is_written(path):
    """Either would end the process. A mark that is written back could undo a request's capture."""

    def allocate(size, dtype, device):
        return torch.frombuffer(mmap.mmap(-1, (size + 1) * dtype.itemsize), dtype=dtype)[:size]

    def check():
        model = mixed(1)
        host = Host(path, exported_state(model), allocate)
        features = packages.kjt({"user": [[1]], "item": [[]]})
        flat = mixed_request(model, 1, batch=1)[1]
        host.model.run([features.values(), features.lengths(), *flat[2:]])
        host.constants["ebc._rowdelta.marks"][512:].zero_()  # leaves the first table's row 1
        protect(host.constants["ebc._rowdelta.marks"], mmap.PROT_READ)
        for name in ("ebc.embedding_bags.wide.weight", "packed._packed_0"):
            protect(host.tensors[name], 0)
        delta = host.take()
        assert host.ids_in(delta)["packed.embedding_bags.a"] == [1]
        for group in delta:
            group[2].fill_(3)
        host.apply(delta)
        assert host.tensors["ebc.embedding_bags.wide.weight"][1].tolist() == [3] * 12
        assert host.tensors["packed._packed_0"][16:32].tolist() == [3] * 16

    in_a_fork(check)()


def test_no_weight_is_stored(path):
    with zipfile.ZipFile(path) as file:
        contents = b"".join(file.read(name) for name in file.namelist())
    model = mixed(0)
    for weight in (model.ebc.embedding_bags["user"].weight, model.head.weight, model.unused.weight):
        assert weight.detach().numpy().tobytes()[:32] not in contents
    facts = rowdelta.inspect(path)["compiled"]
    assert facts["entry_points"] == ["model", "delta", "patch"] and not facts["weights"]


def test_it_serves_only_once_all_of_it_is_loaded(path):
    model, program = mixed(1), rowdelta.aot_load(path)
    weights, (arguments, _, ids) = exported_state(model), mixed_request(model, 1)

    def refuses(name):
        with pytest.raises(rowdelta.RowDeltaError, match=rf"without weights, and '{name}"):
            program(*arguments)

    refuses("")
    late = {name: weights.pop(name) for name in ("head.bias", "ebc.embedding_bags.user.weight")}
    program.load_state_dict(weights, strict=False)
    refuses("head.bias")
    program.head.bias.copy_(late["head.bias"].detach())
    table = program.get_buffer("ebc.embedding_bags.user.weight")
    table[:-1] = late["ebc.embedding_bags.user.weight"][:-1].detach()
    refuses("ebc.embedding_bags.user")
    program.load_state_dict(late, strict=False)
    read(program.tracker)
    torch.testing.assert_close(program(*arguments), model(*arguments))
    tied = dict.fromkeys(["words", "twin"], sorted({*ids["words"], *ids["twin"]}))
    assert read(program.tracker) == ids | tied | {"unused": ids["words"]}

    program = rowdelta.aot_load(path)
    program.load_state_dict(copy.deepcopy(weights | late), assign=True)  # the code never sees these
    refuses("")


def test_a_snapshot_fills_it_and_a_delta_does_not(path, tmp_path):
    trainer = mixed(1)
    served = copy.deepcopy(trainer)
    trainer.packed = packages.unquantized_tables()
    served.packed = packages.quantized_tables(trainer.packed)
    rowdelta.tracker_of(trainer).detach()
    tracker, arguments = rowdelta.track(trainer), mixed_request(served, 1)[0]

    program = rowdelta.aot_load(path)
    trainer(*arguments)
    rowdelta.apply_delta(program, tracker.get_delta())
    with pytest.raises(rowdelta.RowDeltaError, match="without weights"):
        program(*arguments)

    with rowdelta.Publisher(tracker, tmp_path / "log") as publisher:
        publisher.publish()
    data = weightless_program(path, trainer).data
    with pytest.raises(rowdelta.FormatError, match="allow_native=True"):
        builder(data, allow_pickle=True)
    for program in (rowdelta.aot_load(path), builder(data, allow_native=True).build()):
        replica = rowdelta.Replica(program, tmp_path / "log")
        replica.sync()
        torch.testing.assert_close(replica(*arguments), served(*arguments))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot trace HashZch")
def test_a_hashed_id_map_travels_with_its_rows():
    """Traced code and this are the same aten, which spares a compile."""
    model = collisions.Managed(collisions.hashed()).eval()
    exported = rowdelta.export(model, (collisions.features([1]),))
    described = manifest.of_program(exported)
    state = build_state(exported.state_dict, {}, described)
    held = constant_map.arrange(state, described)
    layout = groups.lay_out(state, described, held, held.constants)
    marks, table, identities = tensors = [held.constants[name] for name in layout.state]

    ids, raw_ids = torch.tensor([9, 2]), torch.tensor([2**60, -5])
    entry_points.PatchEntryPoint(layout)(*tensors, ids * 0, ids, torch.ones(2, 8), raw_ids)
    assert identities[ids, 0].tolist() == [2**60, -5] and table[ids].eq(1).all()
    marks[ids] = 1
    assert entry_points.DeltaEntryPoint(layout)(*tensors)[3].tolist() == [-5, 2**60]
