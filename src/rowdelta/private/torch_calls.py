"""The private parts of how torch calls a module."""

from collections.abc import Container

from torch import nn

from rowdelta.private import require


def without_hooks(module: nn.Module, keep: Container[object]) -> dict[str, object]:
    """The attributes that make a call of the module run no forward hook but those in ``keep``."""
    attributes: dict[str, object] = {}
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = require(module, name)
        attributes[name] = type(hooks)((key, hook) for key, hook in hooks.items() if hook in keep)
    return attributes
