"""Restoring on gloo ranks: with the same plan, with another, and on another number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import optim as keyed
from torchrec.optim.optimizers import in_backward_optimizer_filter

import rowdelta
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import LocalStore
from tests.support.models import collisions
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import Small
from tests.support.models.restarts import (
    Position,
    Run,
    check_goes_on_alike,
    check_restores,
    plain,
)
from tests.support.processes import run_ranks
from tests.support.sharding import everyone, gathered, shard


def sharded_run(layout, fused=keyed.RowWiseAdagrad, kernel="fused", model=None, batch=None):
    model = model or Small()
    tables = [p for name, p in model.named_parameters() if "embedding_bags" in name]
    if kernel == "fused":
        _apply_optimizer_in_backward(fused, tables, {"lr": 0.1})
    model = shard(model, layout, kernel)
    rest = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizers = [model.fused_optimizer]
    if rest:
        optimizers.append(keyed.KeyedOptimizerWrapper(rest, lambda ps: optim.Adagrad(ps, 0.05)))
    optimizer = keyed.CombinedOptimizer(optimizers)
    return Run(model, optimizer, batch, decay=optim.lr_scheduler.StepLR(optimizer, 2, 0.7))


def same_plan(rank, folder):
    cases = [
        ("row_wise", keyed.RowWiseAdagrad, "fused"),
        ("column_wise_4", keyed.RowWiseAdagrad, "fused"),
        ("column_wise", optim.Adagrad, "fused"),
        ({"user": "data_parallel", "item": "table_wise"}, optim.Adagrad, "fused"),
        ({"user": "row_wise", "item": "column_wise"}, None, "dense"),
    ]
    for number, case in enumerate(cases):
        url = folder / str(number)
        _, second = check_restores(lambda case=case: sharded_run(*case), url, snapshot_every=3)
        assert second.loader.next == 1000 * rank + 7
        (third := sharded_run(*case)).restore(url)
        assert third.publish_steps(url, 0).bytes_published == 0

    def managed():
        def batch(number):
            return collisions.features([raw % 2**40 for raw in collisions.traffic(number)])

        run = sharded_run("row_wise", optim.Adagrad, model=collisions.Managed(), batch=batch)
        run.objects["rng"] = torch.default_generator  # it initializes the rows of evicted ids
        return run

    torch.manual_seed(rank)
    (first := managed()).publish_steps(folder / "managed", 9, snapshot_every=4)
    first.train(6)
    (second := managed()).restore(folder / "managed")
    second.train(6)
    assert plain(second.outputs) == plain(first.outputs[-6:])
    assert second.local_state() == first.local_state()


def test_with_the_same_plan(tmp_path):
    run_ranks(same_plan, tmp_path, tmp_path)


def global_state(run):
    """The whole weights and fused state, put together by way of TorchRec's own state_dicts."""
    states = run.model.fused_optimizer.state_dict()["state"].values()
    ours = {key: value for state in states for key, value in state.items()}
    pieces = [
        (key, value.size(), s.metadata.shard_offsets, s.tensor.clone())
        for key, value in ours.items()
        for s in value.local_shards()
    ]
    whole = gathered(run.model)
    for key, size, offsets, tensor in (piece for some in everyone(pieces) for piece in some):
        where = tuple(slice(o, o + n) for o, n in zip(offsets, tensor.shape, strict=True))
        whole.setdefault(key, torch.zeros(size))[where] = tensor
    rates = {group["lr"] for group in run.optimizer.param_groups}
    return plain(whole), set().union(*everyone(rates))


def save(rank, folder):
    for name, layout, fused in [
        ("row-wise", "row_wise", keyed.RowWiseAdagrad),
        ("pointwise", "column_wise", optim.Adagrad),
    ]:
        (run := sharded_run(layout, fused)).publish_steps(folder / name, 5, snapshot_every=4)
        state = global_state(run)
        if rank == 0:
            torch.save(state, folder / f"{name}.pt")
    run = sharded_run(
        "row_wise", model=collisions.Managed(), batch=lambda n: collisions.features([n])
    )
    run.publish_steps(folder / "managed", 1)


def reshard(rank, folder):
    skip = [] if dist.get_world_size() == 2 else ["loader"]
    for name, layout, fused in [
        ("row-wise", {"user": "table_wise", "item": "row_wise"}, keyed.RowWiseAdagrad),
        ("pointwise", {"user": "row_wise", "item": "column_wise_local"}, optim.Adagrad),
    ]:
        run = sharded_run(layout, fused)
        if skip:
            with pytest.raises(rowdelta.DeltaError, match=r"differs between the 2 ranks.*'loader'"):
                run.restore(folder / name, seq=6)
        run.restore(folder / name, skip=skip, seq=6)
        assert global_state(run) == torch.load(folder / f"{name}.pt", weights_only=False)
        publisher = run.publish_steps(folder / name, 0)
        commit = Log.at(folder / name).record(publisher.metrics().position.seq)
        assert commit.kind == "delta" and not any(file.rows for file in commit.all_files)
        run.train(2)  # the scheduler has a rate for each of this plan's groups

    before = (run := sharded_run("column_wise")).local_state()
    with pytest.raises(rowdelta.DeltaError, match="no meaning with other column shards"):
        run.restore(folder / "row-wise", skip=["loader"])
    assert run.local_state() == before
    if skip:
        run = sharded_run("row_wise", model=collisions.Managed())
        with pytest.raises(rowdelta.DeltaError, match="split its raw ids over 2 ranks"):
            run.restore(folder / "managed", skip=skip)


def test_with_another_plan_and_other_ranks(tmp_path):
    run_ranks(save, tmp_path, tmp_path)
    for ranks in (2, 3, 1):
        run_ranks(reshard, tmp_path, tmp_path, ranks=ranks)
    assert not rowdelta.verify(tmp_path / "pointwise").problems


def own_rows(rank, folder):
    def make():
        return sharded_run(
            "row_wise",
            optim.Adagrad,
            model=Small(rows=4000),
            batch=lambda number: kjt(random_bags(number, rows=4000)),
        )

    make().publish_steps(folder, 2)
    sizes = []
    for call in ("read", "read_large", "read_at"):

        def counted(*args, real=getattr(LocalStore, call)):  # noqa: B008
            data = real(*args)
            sizes.append(len(data) if args[1].startswith("data/") else 0)
            return data

        setattr(LocalStore, call, counted)
    make().restore(folder)
    whole = sum(path.stat().st_size for path in (folder / "data").iterdir())
    assert 0.45 * whole < sum(sizes) < 0.55 * whole


def test_each_rank_fetches_its_own_rows(tmp_path):
    run_ranks(own_rows, tmp_path, tmp_path / "log")


def data_parallel(rank, folder):
    def make():
        model = nn.parallel.DistributedDataParallel(Small())
        return Run(model, optim.Adagrad(model.parameters(), 0.1))

    first, second, group = make(), make(), dist.group.WORLD
    with pytest.raises(rowdelta.ArgumentError, match=r"'loader'\] may differ.*process_group"):
        first.publisher(folder)
    first.publish_steps(folder, 4, process_group=group, snapshot_every=3)
    second.restore(folder, process_group=group)
    assert second.loader.next == 1000 * rank + 4
    check_goes_on_alike(first, second)
    snapshot = rowdelta.inspect(folder, seq=1)["commits"][0]
    assert [part["rows"] for part in snapshot["training_state"]["tables"].values()] == [50, 50]

    third = make()
    third.objects["loader"] = third.loader = Position() if rank == 0 else Unloadable()
    with pytest.raises(rowdelta.DeltaError, match="'loader' does not fit"):
        third.restore(folder, process_group=group)
    assert third.loader.next == 0


class Unloadable(Position):
    def load_state_dict(self, saved):
        assert saved["next"] == 0


def test_data_parallel_ranks_keep_their_own_state(tmp_path):
    run_ranks(data_parallel, tmp_path, tmp_path / "log")
