"""What a rebuilt program keeps: every setting, and its tracker in each copy."""

import copy
import dataclasses
import enum
import functools
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection
from torchrec.modules import embedding_configs
from torchrec.modules.regroup import KTRegroupAsDict

import rowdelta
from rowdelta.ir.serializers import table_settings
from tests.support.models import collisions
from tests.support.models.batches import DIM, ROWS, one
from tests.support.models.recommenders import Small, bag, collection, sequence
from tests.support.oracles import read


def rebuilt(model, example=None, **options):
    example = one([1]) if example is None else example
    return rowdelta.load(rowdelta.export(model, (example,)), rebuild=True, **options)


def rebuilt_config(config):
    (result,) = rebuilt(EmbeddingBagCollection([config])).embedding_bag_configs()
    return result


def settings(config):
    return {name: value for name, value in vars(config).items() if name != "init_fn"}


def test_every_field_of_a_config_is_kept():
    policy = embedding_configs.FeatureScoreBasedEvictionPolicy(
        decay_rate=0.5, feature_score_mapping={"user": math.inf}, training_id_keep_count=7
    )
    policy.init_metaheader_config(embedding_configs.DataType.FP32, DIM)
    policy.max_inference_id_num_per_rank = 0  # its constructor would not leave this
    config = bag("t", ["user"], virtual_table_eviction_policy=policy, weight_init_max=0.5)
    for field in dataclasses.fields(config):
        if field.default is False:
            setattr(config, field.name, True)
        elif getattr(config, field.name) is None:
            setattr(config, field.name, -4 if field.name == "weight_init_min" else 4)
    result = rebuilt_config(config)
    assert type(result) is EmbeddingBagConfig and settings(result) == settings(config)
    assert result.init_fn.keywords == config.init_fn.keywords


def test_a_config_at_its_defaults_is_stored_as_the_first_release_reads_it():
    assert {"more", "class"}.isdisjoint(table_settings.dump(bag("t", ["user"])))


def test_an_initializer_is_kept_if_it_is_torchs_own():
    constant = functools.partial(nn.init.constant_, val=3.0)
    assert rebuilt_config(bag("t", ["user"], init_fn=constant)).init_fn(torch.ones(1)) == 3
    custom = bag("t", ["user"], init_fn=lambda weight: weight.data.fill_(3), weight_init_max=0.5)
    assert rebuilt_config(custom).init_fn(torch.ones(99)).max() <= 0.5


class Tier(enum.Enum):
    HOT = 1


@dataclasses.dataclass
class Tiered(EmbeddingBagConfig):
    tiers: object = ()


def test_a_subclass_of_a_config_is_kept_or_refused():
    config = Tiered(ROWS, DIM, "user", tiers=(Tier.HOT, {1: [None]}))
    result = rebuilt_config(config)
    assert type(result) is Tiered and settings(result) == settings(config)

    stored = table_settings.dump(Tiered(ROWS, DIM, "user")) | {"class": "elsewhere.Tiered"}
    with pytest.raises(rowdelta.ExportError, match=r"elsewhere.Tiered, with \['tiers'\]"):
        table_settings.load(stored)
    assert type(table_settings.load(stored | {"more": {}})) is EmbeddingBagConfig
    with pytest.raises(rowdelta.ExportError, match="'tiers' in the config of its table 'user'"):
        rebuilt_config(Tiered(ROWS, DIM, "user", tiers=print))


class Settings(nn.Module):
    def __init__(self):
        super().__init__()
        self.ec = EmbeddingCollection([sequence("t", ["user"])], use_gather_select=True)
        self.ec.embeddings["t"].sparse = True
        self.ebc = collection()
        self.regroup = KTRegroupAsDict([["user"]], ["who"], multi_device=True)
        self.mch = collisions.Managed(collisions.mch(output_segments=[0, 32, 64]))
        self.hashed = collisions.Managed(collisions.hashed(name="n", tb_logging_frequency=10**6))

    def forward(self, features):
        return self.ec(features)["user"].values(), self.regroup([self.ebc(features)])


def test_the_other_modules_keep_their_settings():
    program = rebuilt(Settings())
    assert program.ec._use_gather_select and program.ec.embeddings["t"].sparse
    assert program.regroup._permute_pooled_embs_impl._multi_device
    segments = program.get_submodule(f"mch.{collisions.MAP}")._init_output_segments_tensor
    assert segments[:4].tolist() == [0, 32, 64, -1]
    assert program.get_submodule(f"hashed.{collisions.MAP}")._tb_logging_frequency == 10**6


def saved_and_loaded(program):
    torch.save(program, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copies(program):
    pickled = pickle.loads(pickle.dumps(program))
    return [copy.deepcopy(program), pickled, copy.deepcopy(pickled), saved_and_loaded(pickled)]


@pytest.mark.parametrize("make", [collection, Small])
def test_each_copy_has_a_tracker_of_its_own(make):
    rowdelta.track(model := make(), skip=["item"])
    program = rebuilt(model, mode="embedding", consumers=["a"])
    program.tracker.add_consumer("b")
    (table,) = read(program.tracker, "a")
    program(one([9]))
    for clone in copies(program):
        outputs = [form(one([3], [4])) for form in (clone, model)]
        assert torch.equal(*(output if make is Small else output.values() for output in outputs))
        assert type(clone) is type(program) and clone.tracker.mode == "embedding"
        for consumer in "ab":
            assert 3 in read(clone.tracker, consumer)[table] and len(read(clone.tracker, "a")) == 1
    for tracker in (copy.deepcopy(program.tracker), program.tracker):
        assert read(tracker, "a") == {table: [9]}


def test_a_copy_of_a_root_that_was_detached_is_not_tracked():
    root = rebuilt(collection())
    assert copy.copy(root).tracker is root.tracker
    root.tracker.detach()
    assert rowdelta.tracker_of(copy.deepcopy(root)) is None


@pytest.mark.parametrize(
    "make", [collisions.mch, functools.partial(collisions.hashed, evicts=True)]
)
def test_a_program_with_managed_collision_can_be_copied(make):
    if make is not collisions.mch and torch.__version__ < "2.13":
        pytest.skip("torch 2.11 cannot trace TorchRec 1.6's HashZch")
    program = rebuilt(collisions.Managed(make()).eval(), collisions.features([1, 2]))
    request = collisions.features([5, 6, 7])
    for clone in copies(program):
        assert torch.equal(clone(request), program(request))
        assert read(clone.tracker) == read(program.tracker) != {collisions.TABLE: []}
        clone.load_state_dict(program.state_dict())
