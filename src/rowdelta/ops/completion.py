"""Makes a change of several steps all or nothing, when a signal handler can raise between them."""

from collections.abc import Callable


def complete(action: Callable[[], None]) -> None:
    """Call ``action``, and once more if it is cut short. It must be safe to repeat."""
    try:
        action()
    except BaseException:
        action()
        raise
