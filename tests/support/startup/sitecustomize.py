"""Runs first in each Python that the tests start, since this folder is on their PYTHONPATH.

A third of the time that it takes to import TorchRec and exit goes on looking for garbage.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
