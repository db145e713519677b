"""Raises at each line of a call in turn, as Ctrl-C might, but repeatably."""

import collections
import contextlib
import itertools
import math
import os
import queue
import sys
import threading
from concurrent import futures

import rowdelta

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
        *("arguments", "specs", "types", "log/codec", "log/records"),
        *("model/access", "model/tables", "model/view", "model/walk"),
        *("ops/backend", "ops/geometry", "ops/nonzero", "ops/rows"),
        *("stream/finite", "tracking/arguments", "tracking/selection"),
    ]
    if os.environ.get("ROWDELTA_TEST_VISITS") != "inf"
)


def is_traced(frame):
    file = frame.f_code.co_filename
    return file.startswith(_TRACED) and file not in _STATELESS


class Interrupt(KeyboardInterrupt):
    pass


def interrupted(call, line, visits=math.inf):
    """Run ``call``, and raise at the ``line``-th line that this thread reaches.

    Returns the Interrupt, whose traceback still holds its frames, and None; or, if the call had
    fewer lines, None and its result. A line counts for its first ``visits`` visits.
    """
    reached, raised = itertools.count(), []
    seen = collections.Counter()

    def trace(frame, event, _):
        if not is_traced(frame):
            return None
        if event != "line":
            return trace
        seen[frame.f_code, frame.f_lineno] += 1
        if seen[frame.f_code, frame.f_lineno] <= visits and next(reached) == line:
            raised.append(Interrupt(f"{frame.f_code.co_filename}:{frame.f_lineno}"))
            raise raised[0]
        return trace

    before, report = sys.gettrace(), sys.unraisablehook
    sys.unraisablehook = lambda _: None  # Python drops what is raised inside a finalizer
    sys.settrace(trace)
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
