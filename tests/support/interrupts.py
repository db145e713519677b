"""Raises at each line of a call in turn, as Ctrl-C might, but repeatably."""

import collections
import contextlib
import functools
import itertools
import math
import os
import queue
import sys
import threading
from concurrent import futures

import rowdelta
from tests.support.effects import Effects

# rowdelta, and the parts of the standard library that an interrupt could leave holding a lock.
_TRACED = (
    os.path.dirname(rowdelta.__file__),
    os.path.dirname(futures.__file__),
    threading.__file__,
    queue.__file__,
    contextlib.__file__,
)
# These only look, compute, or make one call of a kernel. An exception inside them is as one on the
# line that calls them, so only ROWDELTA_TEST_VISITS=inf takes the time to raise there.
_STATELESS = tuple(
    os.path.join(_TRACED[0], f"{name}.py")
    for name in [
        *("_utils/arguments", "specs", "types"),
        *("log/format/codec", "log/format/safetensors_index", "log/format/records"),
        *(
            "log/format/table_subset",
            "log/format/projection",
            "delta/binding",
            "delta/name_mapping",
        ),
        *("model/storage/access", "model/storage/tables", "model/view", "model/walk"),
        *("kernels/backend", "kernels/geometry", "kernels/nonzero", "ops/rows"),
        *("publisher/diff/finite", "tracking/arguments", "tracking/top_k"),
    ]
    if os.environ.get("ROWDELTA_TEST_VISITS") != "inf"
)
# Setting it also brings back the lines that ``distinct`` leaves out.
_TRIES_EVERY_LINE = "ROWDELTA_TEST_VISITS" in os.environ


def step_of_a_variant(is_thorough):
    """A sweep whose lines are mostly those of another sweep tries only some of them."""
    return 1 if is_thorough or _TRIES_EVERY_LINE else 7


def is_traced(frame):
    return _is_traced_file(frame.f_code.co_filename)


@functools.cache
def _is_traced_file(file):
    return file.startswith(_TRACED) and file not in _STATELESS


class Interrupt(KeyboardInterrupt):
    pass


def _tracer(on_line, effects=None):
    """A trace function that calls ``on_line(frame)`` at each line where an interrupt is tried."""

    def trace(frame, event, _):
        if not is_traced(frame):
            return None
        if event == "line":
            on_line(frame)
        return trace

    def trace_with_effects(frame, event, _):
        if event == "call" and not frame.f_code.co_filename.startswith(_TRACED):
            return None
        effects.see(frame, event)
        if event == "line" and is_traced(frame):
            on_line(frame)
        return trace_with_effects

    return trace if effects is None else trace_with_effects


def first_and_last_visits(call):
    """The numbers that ``interrupted`` gives to those visits of each line. Others repeat them.

    Of those where an exception would do the same, as for ``distinct``, only the first is listed.
    """
    effects, visits, changes = Effects(), {}, []

    def note(frame):
        visits.setdefault((frame.f_code, frame.f_lineno), []).append(len(changes))
        changes.append(effects.has_changed or _TRIES_EVERY_LINE)
        effects.has_changed = False

    before = sys.gettrace()
    sys.settrace(_tracer(note, effects))
    try:
        call()
    finally:
        sys.settrace(before)
    numbers = sorted({number for each in visits.values() for number in (each[0], each[-1])})
    pairs = itertools.pairwise([-1, *numbers])
    return [number for earlier, number in pairs if any(changes[earlier + 1 : number + 1])]


def interrupted(call, line, visits=math.inf, distinct=False):
    """Run ``call``, and raise at the ``line``-th line that this thread reaches.

    Returns the Interrupt, whose traceback still holds its frames, and None; or, if the call had
    fewer lines, None and its result. A line counts for its first ``visits`` visits. With
    ``distinct`` it counts only if an exception could do something else than at the last that did.
    """
    reached, raised = itertools.count(), []
    seen = collections.Counter()
    effects = Effects() if distinct and not _TRIES_EVERY_LINE else None

    def count(frame):
        place = id(frame.f_code), frame.f_lineno  # code is slow to hash
        seen[place] += 1
        if seen[place] > visits:
            return
        if effects is not None:
            if not effects.has_changed:
                return
            effects.has_changed = False
        if next(reached) == line:
            raised.append(Interrupt(f"{frame.f_code.co_filename}:{frame.f_lineno}"))
            raise raised[0]

    before, report = sys.gettrace(), sys.unraisablehook
    sys.unraisablehook = lambda _: None  # Python drops what is raised inside a finalizer
    sys.settrace(_tracer(count, effects))
    try:
        # A generator has its own record of the exception being handled, which an exception from a
        # trace function can leave set.
        result = next(call() for _ in range(1))
    except Interrupt:
        result = None
    finally:
        sys.settrace(before)
        sys.unraisablehook = report
    return (raised.pop() if raised else None), result


def in_another_thread(call):
    """The result of ``call``, which fails if this thread has left a lock held."""
    outcome = futures.Future()

    def run():
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(timeout=60)
