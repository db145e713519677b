"""Every kind of optimizer and scheduler goes on bit for bit, and ships only what has changed."""

import warnings

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import lr_scheduler
from torchrec import optim as keyed
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.semi_sync import SemisyncOptimizer

import rowdelta
from tests.support.models.batches import DIM, ROWS
from tests.support.models.recommenders import ITEM, USER, Small, bag
from tests.support.models.restarts import (
    Run,
    adagrad_run,
    check_goes_on_alike,
    check_restores,
    plain,
    state_rows,
)
from tests.support.models.trainer import treat_as_large

ALL_OF_TORCH = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
]
OPTIONS = {
    optim.SGD: {"momentum": 0.9},
    optim.RMSprop: {"momentum": 0.5, "centered": True},
    optim.Adam: {"amsgrad": True},
    optim.Adagrad: {"lr_decay": 0.1},
    optim.LBFGS: {"max_iter": 2},
}


def id_batch(number):
    generator = torch.Generator().manual_seed(number)
    ids = torch.randint(ROWS, (4, 2), generator=generator, device="cpu")
    return ids.to(torch.get_default_device())


def table_run(cls, sparse=False, **options):
    model = nn.Sequential(nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=sparse))
    if not sparse:
        model.append(nn.Linear(DIM, 2, bias=False))
    return Run(model, cls(model.parameters(), lr=0.05, **options), id_batch)


@pytest.mark.parametrize("cls", [*ALL_OF_TORCH, keyed.RowWiseAdagrad], ids=lambda c: c.__name__)
def test_an_optimizer_that_has_not_stepped_is_restored(cls, tmp_path, monkeypatch):
    treat_as_large(monkeypatch)  # or each publish would compare all rows anyway

    def make():
        return table_run(cls, sparse=cls is optim.SparseAdam, **OPTIONS.get(cls, {}))

    first, second = check_restores(make, tmp_path, snapshot_every=3)
    assert plain(first.optimizer.state_dict()) == plain(second.optimizer.state_dict())


@pytest.mark.host_only("the simulated device lacks these sparse ops")
@pytest.mark.parametrize(("cls", "options"), [(optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {})])
def test_with_sparse_gradients(cls, options, tmp_path):
    check_restores(lambda: table_run(cls, sparse=True, **options), tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_in_another_dtype(dtype, tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, 1)).to(dtype)
        return Run(model, optim.Adam(model.parameters(), 0.05), id_batch)

    check_restores(make, tmp_path, snapshot_every=3)


@pytest.mark.parametrize("cls", [optim.Adagrad, optim.RMSprop, optim.Adadelta, optim.Adam])
def test_a_commit_holds_exactly_the_rows_of_state_that_changed(cls, tmp_path, monkeypatch):
    treat_as_large(monkeypatch)
    (run := table_run(cls)).train()
    weight = run.model[0].weight
    with warnings.catch_warnings(), run.publisher(tmp_path) as publisher:
        warnings.simplefilter("ignore", rowdelta.RowDeltaWarning)
        publisher.publish()
        for _ in range(3):
            before = {key: t.clone() for key, t in run.optimizer.state[weight].items() if t.dim()}
            weights = weight.detach().clone()
            run.train()
            seq = publisher.publish()
            publisher.flush()
            changed = {
                f"optimizer/0/{key}": int((run.optimizer.state[weight][key] != old).any(1).sum())
                for key, old in before.items()
            }
            assert state_rows(tmp_path, seq) == changed and 0 < max(changed.values()) < ROWS
    if cls in (optim.RMSprop, optim.Adadelta):  # their state decays where no weight moves
        assert min(changed.values()) > (weights != weight).any(1).sum()


def edit_in_place(optimizer, weight):
    optimizer.state[weight]["sum"][41] = 7


def replace_tensor(optimizer, weight):
    changed = optimizer.state[weight]["sum"].clone()
    changed[41] = 7
    optimizer.state[weight]["sum"] = changed


def edit_all_unseen(optimizer, weight):
    optimizer.state[weight]["sum"].data.add_(1)


@pytest.mark.parametrize("write", [edit_in_place, replace_tensor, edit_all_unseen])
@pytest.mark.parametrize("steps_after", [0, 1])
def test_a_write_to_the_state_outside_a_step_is_saved(write, steps_after, tmp_path, monkeypatch):
    treat_as_large(monkeypatch)
    first = table_run(optim.Adagrad)
    with first.publisher(tmp_path) as publisher:
        for _ in range(2):
            first.train()
            publisher.publish(metadata={})
        write(first.optimizer, first.model[0].weight)
        first.train(steps_after)
        publisher.publish(metadata={})
    (second := table_run(optim.Adagrad)).restore(tmp_path)
    assert plain(first.optimizer.state_dict()) == plain(second.optimizer.state_dict())


def keyed_by(model, names, cls, **options):
    parameters = {name: p for name, p in model.named_parameters() if name.startswith(names)}
    return keyed.KeyedOptimizerWrapper(parameters, lambda ps: cls(ps, lr=0.1, **options))


def warm(optimizer):
    stages = [keyed.WarmupStage(max_iters=3, value=0.1), keyed.WarmupStage(max_iters=20, value=0.5)]
    return keyed.WarmupOptimizer(optimizer, stages, lr=0.1)


def tables_and_head(model):
    return [keyed_by(model, "ebc", keyed.RowWiseAdagrad), keyed_by(model, "head", optim.Adam)]


WRAPPERS = {
    "keyed": lambda model: keyed_by(model, "", optim.Adam),
    "combined": lambda model: keyed.CombinedOptimizer(tables_and_head(model)),
    "warm-up": lambda model: warm(keyed_by(model, "", optim.Adam)),
    "warm-up around combined": lambda model: warm(keyed.CombinedOptimizer(tables_and_head(model))),
    "warm-ups inside clipping": lambda model: keyed.GradientClippingOptimizer(
        keyed.CombinedOptimizer(
            [(str(i), warm(inner)) for i, inner in enumerate(tables_and_head(model))]
        ),
        keyed.GradientClipping.NORM,
    ),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_torchrecs_wrappers(kind, tmp_path):
    check_restores(lambda: Run(model := Small(), WRAPPERS[kind](model)), tmp_path)


SCHEDULERS = {
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 5]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [lambda s: 0.9**s, lambda s: 1 / (s + 1)]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.2], total_steps=12),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 9)], [5]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_groups_and_schedulers(kind, tmp_path):
    def make():
        model = Small()
        groups = [
            {"params": model.ebc.parameters(), "lr": 0.2},
            {"params": model.head.parameters()},
        ]
        optimizer = optim.SGD(groups, 0.05, momentum=0.5)
        return Run(model, optimizer, scheduler=SCHEDULERS[kind](optimizer))

    first, second = check_restores(make, tmp_path)
    assert plain(first.extras["scheduler"].state_dict()) == plain(
        second.extras["scheduler"].state_dict()
    )


def test_a_group_that_is_added_later_and_a_parameter_outside_the_model(tmp_path):
    def make():
        model, scale = Small(), nn.Parameter(torch.rand(()))
        model.register_forward_hook(lambda _, __, output: output * scale)
        return Run(model, optim.Adam([*model.head.parameters(), scale], 0.1))

    def unfreeze(run):
        run.optimizer.add_param_group({"params": run.model.ebc.parameters(), "lr": 0.3})

    first, second = make(), make()
    with warnings.catch_warnings(), first.publisher(tmp_path) as publisher:
        warnings.simplefilter("ignore", rowdelta.RowDeltaWarning)
        for step in range(4):
            if step == 2:
                unfreeze(first)
            first.train()
            publisher.publish()
    assert [c["kind"] for c in rowdelta.inspect(tmp_path)["commits"]].count("snapshot") == 1
    with pytest.raises(rowdelta.DeltaError, match=f"has the training state .*{ITEM}"):
        second.restore(tmp_path)
    unfreeze(second)
    second.restore(tmp_path)
    check_goes_on_alike(first, second)


def test_an_earlier_commit_takes_state_away_from_an_optimizer_that_has_stepped(tmp_path):
    torch.manual_seed(0)
    (trained := table_run(optim.Adam)).publish_steps(tmp_path, 3)
    torch.manual_seed(0)
    untrained = table_run(optim.Adam)
    assert trained.restore(tmp_path, seq=1).position.seq == 1 and not trained.optimizer.state
    check_goes_on_alike(untrained, trained)


def test_optimizers_that_run_in_backward_are_found_in_the_model(tmp_path):
    def make():
        model = Small()
        _apply_optimizer_in_backward(keyed.RowWiseAdagrad, model.ebc.parameters(), {"lr": 0.1})
        return Run(model, optim.SGD(model.head.parameters(), 0.1))

    check_restores(make, tmp_path)


@pytest.mark.host_only("FBGEMM's training kernels are for the CPU")
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad, keyed.RowWiseAdagrad])
@pytest.mark.parametrize("is_passed", [True, False])
def test_a_fused_optimizer_is_saved_whether_it_is_passed_or_not(cls, is_passed, tmp_path):
    def make():
        tables = [bag("user", ["user"]), bag("item", ["item", "history"])]
        model = Small()
        model.ebc = FusedEmbeddingBagCollection(tables, cls, {"lr": 0.1})
        fused = model.ebc.fused_optimizer()
        decay = lr_scheduler.ExponentialLR(fused, 0.8)
        run = Run(model, optim.SGD(model.head.parameters(), 0.1), fused=fused, decay=decay)
        if not next(passes):
            del run.objects["fused"]
        return run

    passes = iter([is_passed, not is_passed])
    check_restores(make, tmp_path)
    expected = set() if cls is optim.SGD else {f"(model)/{fqn}/momentum1" for fqn in (USER, ITEM)}
    assert state_rows(tmp_path, 1).keys() == expected


class Counting(optim.Adagrad):
    """It keeps something of its own, which only its ``state_dict`` shows."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        super().step()

    def state_dict(self):
        return {"count": self.count, "inner": super().state_dict()}

    def load_state_dict(self, saved):
        self.count = saved["count"]
        super().load_state_dict(saved["inner"])


class KeyedWithNote(keyed.KeyedOptimizerWrapper):
    def state_dict(self):
        return {**super().state_dict(), "note": 1}


def hooked(model):
    optimizer = optim.Adam(model.parameters(), 0.1)
    optimizer.count = 0

    def count_step(optimizer, *_):
        optimizer.count += 1
        optimizer.param_groups[0]["lr"] = 0.1 / optimizer.count

    optimizer.register_step_post_hook(count_step)
    optimizer.register_state_dict_post_hook(lambda o, saved: {**saved, "count": o.count})
    optimizer.register_load_state_dict_pre_hook(
        lambda o, saved: setattr(o, "count", saved["count"])
    )
    return optimizer


class Outer(optim.SGD):
    def global_step(self, *_):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["exp_avg"] = state.get("exp_avg", parameter.data).lerp(parameter.data, 0.5)
            parameter.data.copy_(state["exp_avg"])


def semi_synchronous(model):
    local, outer = keyed_by(model, "", optim.Adam), keyed_by(model, "", Outer)
    return SemisyncOptimizer(list(model.parameters()), local, outer, num_local_steps=3)


OWN_STATE = {
    "hooks": hooked,
    "keyed": lambda m: KeyedWithNote(dict(m.named_parameters()), lambda ps: optim.Adam(ps, 0.1)),
    "inside keyed": lambda model: keyed_by(model, "", Counting),
    "semi-synchronous": semi_synchronous,
}


@pytest.mark.host_only("a keyed optimizer that loads itself places its own state")
@pytest.mark.parametrize("kind", OWN_STATE)
def test_optimizers_that_keep_state_in_their_own_way(kind, tmp_path):
    def make():
        optimizer = OWN_STATE[kind](model := Small())
        return Run(model, optimizer, decay=lr_scheduler.ExponentialLR(optimizer, 0.9))

    check_restores(make, tmp_path)


@pytest.mark.host_only("the simulated device has no fused optimizers")
def test_state_keeps_its_memory_format(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Unflatten(2, (2, 4)), nn.Conv2d(2, 5, 2))
        model[2].to(memory_format=torch.channels_last)
        return Run(model, optim.Adam(model.parameters(), 0.1, fused=True), id_batch)

    check_restores(make, tmp_path)


def test_another_scheduler_inside_the_same_one_is_refused(tmp_path):
    def make(cls):
        optimizer = (run := adagrad_run()).optimizer
        inner = [lr_scheduler.LinearLR(optimizer), cls(optimizer, 3)]
        run.objects["scheduler"] = lr_scheduler.SequentialLR(optimizer, inner, [2])
        return run

    make(lr_scheduler.StepLR).publish_steps(tmp_path, 0)
    with pytest.raises(rowdelta.DeltaError, match=r"was a SequentialLR\(LinearLR, StepLR\)"):
        make(lr_scheduler.CosineAnnealingLR).restore(tmp_path)


def test_an_optimizer_with_a_state_dict_of_its_own_is_shipped_by_row_too(tmp_path):
    check_restores(lambda: table_run(Counting), tmp_path)
    (rows,) = state_rows(tmp_path, 3).values()
    assert 0 < rows <= id_batch(0).numel()
