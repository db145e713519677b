"""The targets of fuzz.py."""

import random
from collections.abc import Callable

# Runs one case and returns a word for how it ended. It raises if that was not acceptable.
Case = Callable[[random.Random], str]
