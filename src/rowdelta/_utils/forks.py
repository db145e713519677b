"""Lets objects repair themselves in a forked child, which has none of its parent's threads."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    """An object with state that belongs to a thread or a process, which a child must reset."""

    def after_fork(self) -> None:
        """Reset that state in the child, before the fork returns. Don't wait or start a thread."""


class Pausable(Protocol):
    """An object that guards work which a child must not inherit half done."""

    def pause(self) -> None:
        """Wait for such work to end, and let no more begin."""

    def resume(self) -> None:
        """Let the work go on. Both the parent and the child call this."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_paused: weakref.WeakSet[Pausable] = weakref.WeakSet()


def watch(owner: ForkAware) -> None:
    """Call ``owner.after_fork`` in each child, for as long as ``owner`` lives."""
    _watched.add(owner)


def pause_for_forks(owner: Pausable) -> None:
    """Pause ``owner`` during each fork, for as long as it lives."""
    _paused.add(owner)


def _before_fork() -> None:
    for owner in list(_paused):
        owner.pause()


def _after_fork_in_parent() -> None:
    for owner in list(_paused):
        owner.resume()


def _after_fork_in_child() -> None:
    _after_fork_in_parent()
    for owner in list(_watched):
        owner.after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
