"""Lets objects repair themselves in a forked child, which has none of its parent's threads."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    """Has state that belongs to a thread, or to the process."""

    def after_fork(self) -> None:
        """Called in the child, before the fork returns. It must not wait, or start a thread."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch(owner: ForkAware) -> None:
    """Call ``owner.after_fork`` in each child, for as long as it lives."""
    _watched.add(owner)


def _after_fork() -> None:
    for owner in list(_watched):
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
