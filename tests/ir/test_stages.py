"""Four models through every PT2 stage, each compared with eager over several calls."""

import copy

import pytest
import torch
from torch.export import Dim, ShapesCollection

import rowdelta
from tests.support.models.batches import request
from tests.support.models.recommenders import MODELS, TABLES
from tests.support.oracles import looked_up, read, same_state, train

# (batch size, most ids in a bag)
ANY_SHAPE = [(4, 3), (1, 3), (7, 5), (3, 0), (1, 0), (2, 1)]
USUAL_SHAPES = [(4, 3), (7, 5), (3, 2)]


def plain_export(model, strict):
    rowdelta.track(model)
    model(*request(0)[0])  # initializes KTRegroupAsDict, and leaves marks that must not leak
    (dense, features), _ = request(0)
    shapes = ShapesCollection()
    for tensor in (dense, features.values(), features.lengths()):
        shapes[tensor] = {0: Dim.DYNAMIC}
    return torch.export.export(model, (dense, features), dynamic_shapes=shapes, strict=strict)


def exported(model):
    return rowdelta.export(model, request(0)[0])


def saved(program, path, **options):
    rowdelta.save(program, path)
    return rowdelta.load(path, **options)


def raw(module):
    return module, rowdelta.track(module)


def torch_round_trip(program, path):
    torch.export.save(program, path)
    with torch.device("cpu"):  # torch cannot load under another default
        return torch.export.load(path)


def torch_saved(model, path):
    torch.export.save(plain_export(model, strict=False), path)
    return rowdelta.load(path, allow_pickle=True)


STAGES = {
    "plain": lambda m, p: raw(plain_export(m, strict=False).module()),
    "plain_strict": lambda m, p: raw(plain_export(m, strict=True).module()),
    "plain_strict_saved": lambda m, p: saved(plain_export(m, strict=True), p),
    "plain_torch_saved": torch_saved,
    "plain_unflattened": lambda m, p: raw(torch.export.unflatten(plain_export(m, strict=False))),
    "plain_decomposed": lambda m, p: saved(plain_export(m, False).run_decompositions(), p),
    "module": lambda m, p: raw(torch_round_trip(exported(m), p).module()),
    "unflattened": lambda m, p: raw(torch.export.unflatten(exported(m))),
    "saved": lambda m, p: saved(exported(m), p),
    "rebuilt": lambda m, p: saved(exported(m), p, rebuild=True),
    "decomposed": lambda m, p: saved(torch_round_trip(exported(m), p).run_decompositions(), p),
    "reexported": lambda m, p: saved(exported(saved(exported(m), p)), p),
    "rebuilt_twice": lambda m, p: saved(
        exported(saved(exported(m), p, rebuild=True)), p, rebuild=True
    ),
    "plain_reexported": lambda m, p: saved(plain_reexport(saved(exported(m), p)), p),
}


def plain_reexport(program):
    (dense, features), _ = request(0)
    shapes = ShapesCollection()
    for tensor in (dense, features.values(), features.lengths()):
        shapes[tensor] = {0: Dim.DYNAMIC}
    return torch.export.export(program, (dense, features), dynamic_shapes=shapes)


def check_against_eager(program, tracker, eager, tables, shapes):
    assert not any(read(tracker).values())
    for seed, shape in enumerate(shapes, start=1):
        inputs, bags = request(seed, *shape)
        torch.testing.assert_close(program(*inputs), eager(*request(seed, *shape)[0]))
        assert read(tracker) == looked_up(tables, bags)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", MODELS)
def test_stage(name, stage, tmp_path):
    eager = MODELS[name]().eval()
    result = STAGES[stage](copy.deepcopy(eager), tmp_path / "model.pt2")
    program, tracker = result if isinstance(result, tuple) else (result, result.tracker)
    check_against_eager(
        program, tracker, eager, TABLES[name], USUAL_SHAPES if "plain" in stage else ANY_SHAPE
    )
    assert rowdelta.accessed_features(program) == rowdelta.accessed_features(eager)
    assert same_state(program, eager)


@pytest.mark.parametrize("name", MODELS)
def test_training_a_loaded_program(name, tmp_path):
    eager = MODELS[name]()
    program = saved(exported(eager), tmp_path / "model.pt2", mode="embedding")
    replica = copy.deepcopy(eager)
    for model in (eager, program):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for seed in range(3):
            train(model, optimizer, *request(seed)[0])
    torch.testing.assert_close(program.state_dict(), eager.state_dict())
    for fqn, rows in program.tracker.get_unique(peek=True).items():
        assert torch.equal(rows.states, replica.state_dict()[f"{fqn}.weight"][rows.ids])
    rowdelta.apply_delta(replica, program.tracker.get_delta())
    assert same_state(replica, program)


@pytest.mark.parametrize("loaded", [False, True], ids=["eager", "loaded"])
@pytest.mark.parametrize("name", MODELS)
def test_compile_without_recompiles(name, loaded):
    torch._dynamo.reset()
    eager = MODELS[name]().eval()
    eager(*request(0)[0])
    model = rowdelta.load(exported(eager)) if loaded else copy.deepcopy(eager)
    tracker = model.tracker if loaded else rowdelta.track(model)
    can_generate_code = torch.get_default_device().type != "sim"
    backend = "inductor" if can_generate_code and loaded and name == "dlrm" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.no_grad():
        compiled(*request(0, 5)[0])
        tracker.clear()
        with torch._dynamo.config.patch(error_on_recompile=True):
            check_against_eager(compiled, tracker, eager, TABLES[name], USUAL_SHAPES)
            if backend == "inductor":
                with tracker.paused():
                    compiled(*request(1)[0])
                assert not any(read(tracker).values())
