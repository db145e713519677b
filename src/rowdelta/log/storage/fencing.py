"""Makes sure that a store can fence: that it lets only one writer create a given file."""

import contextlib
import uuid

from rowdelta.errors import ArgumentError
from rowdelta.log.format.records import COMMITS
from rowdelta.log.storage.store import Store


def check_client(store: Store) -> None:
    """Raise ArgumentError unless the client asks for exclusive creation. No server is called."""
    if not store.creates_exclusively:
        raise _unfenced(store, "cannot create a file exclusively")


def check_server(store: Store) -> None:
    """Create a file twice, and raise ArgumentError if the server allows that, as some do.

    Raises:
        OSError: The store cannot be written to.
    """
    name = f"{COMMITS}/{'9' * 20}-{uuid.uuid4().hex}.probe"  # under a seq that retention spares
    try:
        store.create(name, b"probe")
        store.create(name, b"probe")
    except FileExistsError:
        return
    finally:
        with contextlib.suppress(OSError):
            store.remove(name)
    raise _unfenced(store, "has a server that ignores conditional writes")


def _unfenced(store: Store, why: str) -> ArgumentError:
    return ArgumentError(
        f"{store.url!r} {why}, so two writers could overwrite each other's commits, or a trainer "
        "a rollback. Use a local disk, S3, GCS or Azure; or, if only one writer ever runs at a "
        "time, pass allow_unfenced=True."
    )
