"""Every private name of torch and TorchRec that rowdelta relies on. No other package spells one.

A name that a new release has dropped must raise, and never read as None or False. So a name that
must exist is never read with a default, nor assigned to without first being found.
"""

from typing import Any

from rowdelta.errors import InstallError

_LIBRARIES = ("torch", "torchrec", "fbgemm_gpu", "rowdelta")


def is_from_a_library(module_name: str) -> bool:
    """Return whether a Python module belongs to torch, TorchRec, FBGEMM or rowdelta."""
    return module_name.partition(".")[0] in _LIBRARIES


def require(owner: object, name: str) -> Any:
    """Return ``owner.name``, or raise an InstallError that names it."""
    try:
        return getattr(owner, name)
    except AttributeError:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise InstallError(
            f"{label} has no {name!r}, which rowdelta relies on. Use a torch and a TorchRec "
            "that rowdelta supports; docs/guide/install.md lists them."
        ) from None


def assign(owner: object, name: str, value: object) -> None:
    """Replace an attribute that must exist: setting a dropped one would do nothing, silently."""
    require(owner, name)
    setattr(owner, name, value)
