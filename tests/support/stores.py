"""A whole store as a dict, and faults to inject into any kind of store."""

from rowdelta.log.format.records import CHANNELS, FOLDERS, PROGRAMS
from rowdelta.log.storage.store import open_store
from tests.support.processes import on_this_device

CALLS = ("list", "read", "read_large", "read_at", "stamp", "write", "create", "remove")


def contents(store):
    folders = (*FOLDERS, PROGRAMS, CHANNELS)
    names = [f"{folder}/{name}" for folder in folders for name in store.list(folder)]
    return {name: store.read(name, 1 << 30) for name in names}


def restore(store, files):
    """Make the store hold exactly ``files``."""
    now = contents(store)
    for name in now.keys() - files.keys():
        store.remove(name)
    for name, data in files.items():
        if now.get(name) != data:
            store.write(name, data)


def treat_as_long(monkeypatch):
    """Writers and readers go without listings from the first commit on, as in a long log."""
    monkeypatch.setattr("rowdelta.log.storage.log.SHORT_LOG_SEQS", 0)
    monkeypatch.setattr("rowdelta.log.read.poller.SHORT_LOG_SEQS", 0)


def refuse(*_):
    raise OSError("no room")


def intercept(monkeypatch, url, calls, wrapper):
    """Send these calls of every store like ``url``'s through ``wrapper(call, name, *args)``."""
    cls, wrapper = type(open_store(url)), on_this_device(wrapper)
    for call in calls:

        def intercepted(store, *args, real=getattr(cls, call)):  # noqa: B008
            return wrapper(lambda: real(store, *args), *args)

        monkeypatch.setattr(cls, call, intercepted)


def leave_failures_in_doubt(monkeypatch, url):
    """After a ``create`` has failed, so does the read that would tell whether it has landed."""
    in_doubt = set()

    def create(call, name, _):
        try:
            call()
        except OSError as error:
            if not isinstance(error, FileExistsError):
                in_doubt.add(name)
            raise

    def read(call, name, _):
        if name in in_doubt:
            in_doubt.remove(name)
            raise ConnectionResetError("no answer")
        return call()

    intercept(monkeypatch, url, ["create"], create)
    intercept(monkeypatch, url, ["read"], read)
