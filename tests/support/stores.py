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


def refuse(*_):
    raise OSError("no room")


def intercept(monkeypatch, url, calls, wrapper):
    """Send these calls of every store like ``url``'s through ``wrapper(call, name, *args)``."""
    cls, wrapper = type(open_store(url)), on_this_device(wrapper)
    for call in calls:

        def intercepted(store, *args, real=getattr(cls, call)):  # noqa: B008
            return wrapper(lambda: real(store, *args), *args)

        monkeypatch.setattr(cls, call, intercepted)
