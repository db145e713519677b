"""Lets threads take turns on the runners of a compiled package.

Compiled code that finds no free runner waits for one while it holds the GIL, which a request in a
Python op needs in order to finish. So requests wait here instead, and never there.
"""

import threading
from collections.abc import Callable

from torch import Tensor

from rowdelta._utils import forks
from rowdelta._utils.locks import Mutex
from rowdelta.errors import RowDeltaError
from rowdelta.ir.aoti.native import NativeCode

# A runner that is busy at a fork stays busy in the child, which uses a spare one in its place.
_LOADED_PER_RUNNER = 2


class RunnerPool:
    """A package that runs at most ``num_runners`` requests at once.

    Args:
        load: Loads the package with a number of runners.
        num_runners: How many requests may run at once.
    """

    def __init__(self, load: Callable[[int], NativeCode], num_runners: int) -> None:
        self._working = num_runners * _LOADED_PER_RUNNER
        self.code = load(self._working)
        self._turns = [Mutex("the compiled program", RowDeltaError) for _ in range(num_runners)]
        # The turn that each thread holds or waits for. The locks alone keep requests apart: an
        # entry that an interrupt leaves behind only makes its turn look busier than it is.
        self._wanted: dict[int, Mutex] = {}
        forks.watch(self)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        if not self._turns:
            raise RowDeltaError(
                "the compiled program lost its runners to forks during requests; "
                "call aot_load again in this process"
            )
        thread = threading.get_ident()
        self._wanted.pop(thread, None)
        turn = min(self._turns, key=list(self._wanted.values()).count)
        try:
            self._wanted[thread] = turn
            return turn.run(self.code.run, inputs)
        finally:
            self._wanted.pop(thread, None)

    def after_fork(self) -> None:
        self._working -= len(set(self._wanted.values()))
        self._wanted.clear()
        del self._turns[self._working :]
