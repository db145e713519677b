import copy
import json

import pytest
import torch

import rowdelta
from tests.support.batches import request
from tests.support.models import MODELS, TABLES
from tests.support.oracles import looked_up, read, same_state, train
from tests.support.processes import run_python


@pytest.mark.parametrize(("name", "lowering"), [("dlrm", "aten"), ("sequence", "ops")])
def test_a_compiled_package_captures_and_is_patched_in_place(name, lowering, tmp_path):
    model, path = MODELS[name]().eval(), tmp_path / "compiled.pt2"
    source = model if lowering == "ops" else rowdelta.load(rowdelta.export(model, request(0)[0]))
    rowdelta.aot_compile(source, request(0)[0], path, lowering=lowering)
    program, frozen = rowdelta.aot_load(path), copy.deepcopy(model)
    assert rowdelta.accessed_features(path) == rowdelta.accessed_features(model)

    replica = rowdelta.Replica(program, tmp_path / "log")
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log") as publisher:
        for seed, shape in enumerate([(4, 3), (1, 3), (9, 5), (2, 0), (1, 0)]):
            inputs, bags = request(seed, *shape)
            torch.testing.assert_close(replica(*inputs), model(*request(seed, *shape)[0]))
            assert read(program.tracker) == looked_up(TABLES[name], bags)
            train(model, torch.optim.SGD(model.parameters(), 0.02), *request(seed + 1)[0])
            publisher.publish()
            publisher.flush()
            replica.sync()
    assert same_state(program, model)
    with pytest.raises(rowdelta.FormatError, match="aot_load"):
        rowdelta.load(path)

    if lowering == "ops":
        with program.tracker.paused():
            program(*request(1)[0])
        assert not any(read(program.tracker).values())
        return

    (dense, features), bags = request(7, 3)
    tensors = [dense.tolist(), features.values().tolist(), features.lengths().tolist()]
    code = """
import json, sys, torch
model = torch._inductor.aoti_load_package(sys.argv[1])
inputs = [torch.tensor(data) for data in json.loads(sys.argv[2])]
(output,) = model(*inputs)
name = next(name for name in model.get_constant_fqns() if name.endswith("_rowdelta.marks"))
marks = torch.zeros(2 * 513 + 1, dtype=torch.uint8)
model.load_constants({name: marks}, check_full_update=False, user_managed=True)
model(*inputs)
assert not {"rowdelta", "torchrec", "fbgemm_gpu"} & set(sys.modules)
marked = [table.nonzero().view(-1).tolist() for table in marks[:1024].split(512)]
print(json.dumps([output.tolist(), marked]))
"""
    output, marked = json.loads(run_python(code, path, json.dumps(tensors)))
    torch.testing.assert_close(torch.tensor(output), frozen(dense, features))
    assert marked == list(looked_up(TABLES[name], bags).values())
