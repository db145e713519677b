"""The private parts of how torch calls a module."""

from torch import nn

from rowdelta.private import require


def without_hooks(module: nn.Module) -> dict[str, object]:
    """The attributes that make a call of the module run nothing but its ``forward``."""
    names = ("_forward_pre_hooks", "_forward_hooks")
    return {name: type(require(module, name))() for name in names}
