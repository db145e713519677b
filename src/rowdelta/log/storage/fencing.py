"""Makes sure that a store can fence: that it lets only one writer create a given file."""

import contextlib
import uuid

from rowdelta.errors import ArgumentError, StreamError
from rowdelta.log.format.records import COMMITS
from rowdelta.log.storage.failures import MissingBucketError
from rowdelta.log.storage.store import Store


def check_client(store: Store) -> None:
    """Raise ArgumentError unless the client asks for exclusive creation. No server is called."""
    if not store.creates_exclusively:
        raise _unfenced(store, "cannot create a file exclusively")


def check_server(store: Store) -> None:
    """Create a file twice, and raise ArgumentError if the server allows that, as some do.

    Raises:
        StreamError: The bucket does not exist, so trying again is of no use.
        OSError: The store cannot be written to.
    """
    name = f"{COMMITS}/{'9' * 20}-{uuid.uuid4().hex}.probe"  # under a seq that retention spares
    try:
        for _ in range(2):
            _create_probe(store, name)
    except FileExistsError:  # also in the first round, if a request had to be repeated
        return
    except MissingBucketError as error:
        raise StreamError(f"cannot write to {store.url!r}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            store.remove(name)
    raise _unfenced(store, "has a server that ignores conditional writes")


def _create_probe(store: Store, name: str) -> None:
    """Create the file. If the answer is lost, ask once more: only an answer proves anything."""
    try:
        store.create(name, b"probe")
    except (FileExistsError, MissingBucketError, TimeoutError):
        raise
    except OSError:
        store.create(name, b"probe")


def _unfenced(store: Store, why: str) -> ArgumentError:
    return ArgumentError(
        f"{store.url!r} {why}, so two writers could overwrite each other's commits, or a trainer "
        "a rollback. Use a local disk, S3, GCS, Azure, SFTP or SMB; or, if only one writer ever "
        "runs at a time, pass allow_unfenced=True."
    )
