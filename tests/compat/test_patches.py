"""The patches that an export makes leave other threads alone, and end with it."""

import contextlib
import functools
import itertools
import threading

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

import rowdelta
from rowdelta._compat import patches
from tests.support.interrupts import in_another_thread, interrupted

PATCHED = (nn.Module, torch.SymInt, torch.SymBool, KeyedJaggedTensor)


class Listener:
    def __init__(self, watched):
        self.watched, self.seen = {id(watched)}, []

    def on_read(self, owner, name, frame):
        self.seen.append(name)

    def on_assignment(self, owner, name):
        self.seen.append(f"{name}=")


def methods():
    return [dict(vars(cls)) for cls in PATCHED]


def test_a_listener_hears_only_its_own_thread():
    module = nn.Identity()
    listener = Listener(module)
    with patches.reporting_attributes(nn.Module, listener):
        in_another_thread(lambda: setattr(module, "theirs", module.training))
        assert listener.seen == []
        module.ours = module.theirs
    assert listener.seen[:2] == ["theirs", "ours="]


def test_blocks_that_overlap_on_two_threads_keep_their_patch_and_leave_none():
    before, module = methods(), nn.Identity()
    entered, first_left, second = threading.Event(), threading.Event(), Listener(module)

    def outlast():
        with patches.reporting_attributes(nn.Module, second):
            entered.set()
            first_left.wait()
            assert module.training

    thread = threading.Thread(target=outlast)
    with patches.reporting_attributes(nn.Module, Listener(module)):
        thread.start()
        entered.wait()
    first_left.set()
    thread.join()
    assert second.seen == ["training"] and methods() == before


@pytest.mark.parametrize("fails", [False, True])
def test_an_export_takes_its_patches_away(fails):
    during = []

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 2)

        def forward(self, ids):
            during.append(methods())
            return self.table(ids) + (None if fails else 1)

    rowdelta.export(nn.Embedding(4, 2), (torch.tensor([1, 2]),))  # torch sets itself up
    before = methods()
    with pytest.raises(rowdelta.ExportError) if fails else contextlib.nullcontext():
        rowdelta.export(Outer(), (torch.tensor([1, 2]),))
    assert all(patched != own for patched, own in zip(during[0], before, strict=True))
    assert methods() == before


def test_an_interrupt_while_a_patch_is_undone_does_not_disable_the_next():
    class Config:
        size = 1

    config = Config()
    for line in itertools.count():
        block = patches.reporting_attributes(Config, Listener(config))
        block.__enter__()
        interrupt, _ = interrupted(functools.partial(block.__exit__, None, None, None), line)
        with patches.reporting_attributes(Config, listener := Listener(config)):
            config.other = config.size
        assert listener.seen == ["size", "other="], interrupt
        if interrupt is None:
            break
    assert line > 8
