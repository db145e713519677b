"""Raises at each line of a call in turn, as Ctrl-C might, but repeatably."""

import contextlib
import itertools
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


class Interrupt(KeyboardInterrupt):
    pass


def interrupted(call, line):
    """Run ``call``, and raise at the ``line``-th line that this thread reaches.

    Returns the Interrupt, whose traceback still holds its frames, and None; or, if the call had
    fewer lines, None and its result.
    """
    reached, raised = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_TRACED):
            return None
        if event == "line" and next(reached) == line:
            raised.append(Interrupt(f"{frame.f_code.co_filename}:{frame.f_lineno}"))
            raise raised[0]
        return trace

    before, report = sys.gettrace(), sys.unraisablehook
    sys.unraisablehook = lambda _: None  # Python drops what is raised inside a finalizer
    sys.settrace(trace)
    try:
        result = call()
    except Interrupt as interrupt:
        return interrupt, None
    finally:
        sys.settrace(before)
        sys.unraisablehook = report
    return (raised[0] if raised else None), result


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
