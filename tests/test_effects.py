"""The sweeps of interrupts leave out lines on the word of ``Effects``, so it must miss no write."""

import contextlib
import itertools
import sys
import threading

import torch

from tests.support.effects import Effects


class Sample:
    def __init__(self):
        self.number, self.items, self.tensor = 0, [], torch.zeros(2)
        self.event = threading.Event()

    def state(self):
        return self.number, list(self.items), self.tensor.tolist(), self.event.is_set()

    def look(self):
        size = len(self.items)
        total = self.tensor.numel() + size
        return max(total, self.number)

    def receive(self):
        self.number = yield
        yield

    def write(self):
        self.number = self.look()
        self.items.append(
            self.look(),
        )
        items, tensor = self.items, self.tensor
        items += [1]
        items[0] = 7
        del items[0]
        tensor.add_(1)
        torch.arange(2.0, out=tensor)
        self.event.set()
        task = self.receive()
        next(task)
        task.send(9)
        return self.look()

    def guard(self):
        with contextlib.nullcontext():
            size = len(self.items)
        return size


def traced(sample, call):
    """At each line: the state, and whether a change has been reported since the line before."""
    effects, lines = Effects(), []

    def trace(frame, event, _):
        if frame.f_code.co_filename != __file__:
            return None
        effects.see(frame, event)
        if event == "line":
            lines.append((sample.state(), effects.has_changed))
            effects.has_changed = False
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call(sample)
    finally:
        sys.settrace(before)
    return lines


def test_each_write_is_reported_at_the_next_line():
    lines = traced(Sample(), Sample.write)
    after_writes = [now[1] for before, now in itertools.pairwise(lines) if now[0] != before[0]]
    assert after_writes == [True] * 9


def test_lines_that_only_read_are_not_reported():
    assert [has_changed for _, has_changed in traced(Sample(), Sample.look)] == [True, False, False]


def test_each_line_in_and_after_a_handler_is_reported():
    assert all(has_changed for _, has_changed in traced(Sample(), Sample.guard))
