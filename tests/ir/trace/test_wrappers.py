"""A wrapper at any depth leaves no trace in a program or a log."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import Small
from tests.support.oracles import read, same_state, state, train

pytestmark = pytest.mark.host_only("the wrappers know only CPUs and GPUs")
compiled = functools.partial(torch.compile, backend="eager")


def wrapped_everywhere():
    model = Small()
    name = next(iter(model.ebc.embedding_bags))
    model.ebc.embedding_bags[name] = nn.DataParallel(model.ebc.embedding_bags[name])
    model.ebc = checkpoint_wrapper(checkpoint(model.ebc))
    model.head = compiled(checkpoint_wrapper(model.head))
    return nn.DataParallel(model)


@pytest.mark.parametrize("is_trainer_wrapped", [True, False])
def test_wrapped_and_plain_models_follow_each_other(is_trainer_wrapped, tmp_path):
    wrapped, plain = wrapped_everywhere(), Small()
    trainer, target = (wrapped, plain) if is_trainer_wrapped else (plain, wrapped)
    tracker, names = rowdelta.track(trainer), list(wrapped.state_dict())
    program = rowdelta.export(wrapped, (kjt(random_bags(0)),))
    assert list(wrapped.state_dict()) == names
    assert program.state_dict.keys() == plain.state_dict().keys()
    assert rowdelta.accessed_features(program) == rowdelta.accessed_features(plain)

    with rowdelta.Publisher(tracker, tmp_path, program=program) as publisher:
        publisher.publish()
        train(trainer, torch.optim.SGD(trainer.parameters(), 0.1), kjt(random_bags(1)))
    served, eager = rowdelta.Replica.open(tmp_path), rowdelta.Replica(target, tmp_path)
    eager.sync()
    request = kjt(random_bags(2, batch=1))
    read(tracker)
    expected = trainer(request)
    torch.testing.assert_close(served(request), expected)
    torch.testing.assert_close(eager(request), expected)
    assert read(served.target.tracker) == read(tracker)


def test_hooks_on_a_wrapper_and_its_attribute_work_in_the_trace():
    class Reaching(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.head = nn.Embedding(9, 4), nn.DataParallel(nn.Linear(4, 2))

        def forward(self, ids):
            return self.head(self.items(ids)) * self.head.module.bias

    model, ids = checkpoint_wrapper(Reaching()), torch.tensor([1, 2, 3])
    model.register_forward_pre_hook(lambda _, args: args[0] + 1)
    model.register_forward_pre_hook(lambda _, a, k: ((a[0] * 2,), k), with_kwargs=True)
    model.head.register_forward_hook(lambda wrapper, _, output: output + wrapper.module.bias)
    model.head.module.register_forward_hook(lambda _, args, output: output * 3)
    expected = model(ids)
    torch.testing.assert_close(rowdelta.load(rowdelta.export(model, (ids,)))(ids), expected)
    assert torch.equal(model(ids), expected) and not hasattr(model.head.module, "module")


def test_a_plain_export_loses_the_names_of_its_wrappers(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1)), torch.tensor([1, 2])
    plain = state(model)
    model[0], model[1] = checkpoint_wrapper(model[0]), compiled(nn.DataParallel(model[1]))
    tracker = rowdelta.track(model)
    program = torch.export.export(model.eval(), (ids,))
    rowdelta.save(program, tmp_path / "saved.pt2")
    assert same_state(rowdelta.load(tmp_path / "saved.pt2"), plain)
    assert same_state(rowdelta.load(program), plain)
    assert rowdelta.accessed_inputs(program).tables == {"0": ["input"]}
    with rowdelta.Publisher(tracker, tmp_path / "log", program=program) as publisher:
        train(model, torch.optim.SGD(model.parameters(), 0.1), ids)
        publisher.publish()
    torch.testing.assert_close(rowdelta.Replica.open(tmp_path / "log")(ids), model(ids))

    torch.export.save(program, tmp_path / "torch.pt2")
    with pytest.raises(rowdelta.ArgumentError, match="wrapper's names"):
        rowdelta.Publisher(tracker, tmp_path / "log", program=tmp_path / "torch.pt2")


def test_a_scripted_head_is_dense_state(tmp_path):
    def build():
        return nn.Sequential(nn.Embedding(9, 4), torch.jit.script(nn.Sequential(nn.Linear(4, 1))))

    model, target = build(), build()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        train(model, torch.optim.SGD(model.parameters(), 0.1), torch.tensor([1, 2]))
    rowdelta.Replica(target, tmp_path).sync()
    assert same_state(target, model)


def test_a_log_that_has_the_names_of_data_parallel_still_opens(tmp_path):
    def build(wrap):
        return wrap(nn.ModuleDict({"users": nn.Embedding(9, 4), "head": wrap(nn.Linear(4, 1))}))

    trainer, target = build(lambda inner: nn.ModuleDict({"module": inner})), build(nn.DataParallel)
    replica = rowdelta.Replica(target, tmp_path)
    with rowdelta.Publisher(rowdelta.track(trainer), tmp_path) as publisher:
        for _ in range(2):
            for tensor in trainer.parameters():
                tensor.detach().add_(1)
            publisher.publish()
            publisher.flush()
            replica.sync()
            assert same_state(target, trainer)
    replica.audit()
