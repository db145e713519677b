"""A large tensor that is no table ships whole, with a warning. Dense layers get none."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.keyed_jagged_tensor_pool import KeyedJaggedTensorPoolSharder
from torchrec.distributed.tensor_pool import TensorPoolSharder
from torchrec.distributed.types import ObjectPoolShardingPlan, ObjectPoolShardingType, ShardingEnv
from torchrec.modules import crossnet
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool
from torchrec.modules.mlp import MLP
from torchrec.modules.tensor_pool import TensorPool

import rowdelta
from tests.support.models.batches import kjt, one
from tests.support.models.recommenders import USER, Small
from tests.support.oracles import read
from tests.support.processes import run_ranks
from tests.support.sharding import CPU

ROWS = 20_000


class Own(nn.Module):
    def __init__(self, *shape, buffer=False, persistent=True):
        super().__init__()
        if buffer:
            self.register_buffer("rows", torch.empty(shape), persistent)
        else:
            self.rows = nn.Parameter(torch.empty(shape))


class OwnLinear(nn.Linear):
    pass


def ours(caught):
    return [str(each.message) for each in caught if each.category is rowdelta.RowDeltaWarning]


def with_part(make):
    model = Small()
    with torch.device("meta"):
        model.part = make()
    return model


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("part._pool", lambda: TensorPool(1024, 256, torch.float32)),
        ("part.values", lambda: KeyedJaggedTensorPool(ROWS, {"clicks": 8})),
        ("part.rows", lambda: Own(ROWS, 16)),
        ("part.rows", lambda: Own(300_000, buffer=True)),
        ("part.rows", lambda: Own(2048, 4096)),
        ("part.0", lambda: nn.ParameterList([torch.empty(ROWS, 16)])),
    ],
)
def test_the_warning_names_the_tensor_and_the_cure(name, make):
    with pytest.warns(rowdelta.RowDeltaWarning, match=rf"'{name}'.*MiB.*nn.Embedding") as caught:
        rowdelta.track(with_part(make))
    assert len(ours(caught)) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: TensorPool(1023, 256, torch.float32),
        lambda: Own(ROWS, 8),
        lambda: Own(2048, 2048),
        lambda: Own(ROWS, 16, buffer=True, persistent=False),
        lambda: OwnLinear(512, ROWS),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(512, ROWS)),
        lambda: nn.Conv1d(64, ROWS, 3),
        lambda: nn.TransformerEncoderLayer(4096, 4, ROWS),
        lambda: nn.GRU(64, 4096),
        lambda: nn.LayerNorm([ROWS, 16]),
        lambda: MLP(512, [ROWS]),
        lambda: crossnet.CrossNet(ROWS, 1),
        lambda: crossnet.LowRankMixtureCrossNet(ROWS, 1, 2, 64),
    ],
)
def test_small_tensors_and_dense_layers_get_none(make, recwarn):
    rowdelta.track(with_part(make))
    assert ours(recwarn) == []


def test_nor_do_the_layers_of_a_program(recwarn):
    model = Small()
    model.head = nn.Linear(24, ROWS)
    exported = rowdelta.export(model, (one([1]),))
    rowdelta.load(exported)
    rowdelta.track(exported.module())
    rowdelta.track(torch.export.unflatten(exported))
    assert ours(recwarn) == []


class Pools(nn.Module):
    def __init__(self, rows=ROWS):
        super().__init__()
        self.items = nn.Embedding(9, 16)
        self.vectors = TensorPool(rows, 16, torch.float32, CPU)
        self.clicks = KeyedJaggedTensorPool(rows, {"clicks": 8}, device=CPU)

    def forward(self, users):
        return self.items(self.clicks.lookup(users).values()).sum(0) + self.vectors.pool[users]

    def fill(self, users, clicks):
        self.vectors.update(users, torch.ones(len(users), 16))
        self.clicks.update(users, kjt({"clicks": clicks}))


def shard_pools(model):
    plan = ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE)
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    model.vectors = TensorPoolSharder().shard(model.vectors, plan, env, CPU)
    model.clicks = KeyedJaggedTensorPoolSharder().shard(model.clicks, plan, env, CPU)


@pytest.mark.host_only("FBGEMM's jagged ops are for the CPU")
@pytest.mark.parametrize("form", ["eager", "restored", "sharded"])
def test_a_replica_has_what_the_pools_were_given(form, one_rank):
    model, users = Pools(), torch.tensor([4, 2])
    if form == "restored":  # the jagged pool then leaves its own buffers behind
        model.load_state_dict(Pools().state_dict())
    elif form == "sharded":
        shard_pools(model)
    with pytest.warns(rowdelta.RowDeltaWarning, match="every delta carries") as caught:
        tracker = rowdelta.track(model)
    assert len(ours(caught)) == 2
    model.fill(users, [[1], [2, 3, 5]])
    tracker.mark("items")
    delta, targets = tracker.get_delta(), [Pools()]
    if form == "eager":
        other = Pools()
        other.fill(users, [[7, 7], [8, 8]])
        targets.append(rowdelta.load(rowdelta.export(other, (users,))))
    for target in targets:
        rowdelta.apply_delta(target, delta)
        expected = model.items.weight[[1, 2, 3, 5]].sum(0) + torch.ones(2, 16)
        torch.testing.assert_close(target(users), expected)


def split_pools(rank, url):
    model = Small()
    model.pools = Pools(rows=10)
    shard_pools(model.pools)
    with pytest.warns(rowdelta.RowDeltaWarning, match="split over ranks") as caught:
        tracker = rowdelta.track(model)
    assert "'pools.vectors._pool'" in ours(caught)[0]
    model(one([3]))
    for ship in (tracker.get_delta, lambda: rowdelta.Publisher(tracker, url)):
        with pytest.raises(rowdelta.TrackingError, match=r"'pools.vectors._pool' is split"):
            ship()
    assert read(tracker)[USER] == [3]


@pytest.mark.slow
def test_a_pool_that_is_split_over_ranks_cannot_ship(tmp_path):
    run_ranks(split_pools, tmp_path, tmp_path / "log")
