"""Warns of dense tensors that look like tables, since every delta carries them whole."""

from collections.abc import Iterator, Mapping

from torch import fx, nn
from torch.export.unflatten import InterpreterModule, UnflattenedModule
from torch.nn.utils.parametrize import ParametrizationList
from torchrec.modules.mc_modules import ManagedCollisionModule
from torchrec.modules.object_pool import ObjectPool

from rowdelta._compat import torch_fsdp
from rowdelta.model import adapters
from rowdelta.model.view import ModelView, paths_to
from rowdelta.specs import qualname

_MIB = 1 << 20
_MIN_BYTES = _MIB  # nothing smaller is worth a warning
_MIN_ROWS = 10_000  # a hand-written layer, a mask or a positional encoding has fewer
_BYTES_OF_ANY_SHAPE = 32 * _MIB  # from this size on, a tensor with few rows gets a warning too

_CONTAINERS = (
    nn.Module,
    nn.ModuleDict,
    nn.ModuleList,
    nn.ParameterDict,
    nn.ParameterList,
    nn.Sequential,
    ParametrizationList,
)
_DENSE_LAYER_PACKAGES = ("torch.nn.modules.", "torch.ao.nn.", "torchrec.modules.crossnet")


def caveats(view: ModelView) -> Iterator[str]:
    """Yield a warning for each large dense tensor whose module may read only a few of its rows."""
    for name, getter in view.dense.items():
        tensor = getter()
        if nn.parameter.is_lazy(tensor) or torch_fsdp.is_split_over_ranks(tensor):
            continue
        nbytes = tensor.numel() * tensor.element_size()
        if nbytes < _MIN_BYTES or name in view.absent:
            continue
        owner = _owner(view.modules, name)
        is_large = tensor.shape[0] >= _MIN_ROWS or nbytes >= _BYTES_OF_ANY_SHAPE
        if isinstance(owner, ObjectPool) or (is_large and _may_be_indexed(owner)):
            yield (
                f"{name!r} ({nbytes / _MIB:.1f} MiB, in {qualname(type(owner))}) is no table that "
                "rowdelta knows, so every delta carries all of it. If only a few of its rows "
                "change at a time, keep them in an nn.Embedding, and call tracker.mark for rows "
                "that you write yourself. If it never changes, make it a buffer with "
                "persistent=False."
            )


def _owner(modules: Mapping[str, nn.Module], name: str) -> nn.Module:
    """Return the innermost module around a tensor that is no mere container, or else the model."""
    around = [modules[path] for path in reversed(paths_to(name)[:-1]) if path in modules]
    return next((module for module in around if type(module) not in _CONTAINERS), modules[""])


def _may_be_indexed(module: nn.Module) -> bool:
    is_graph = isinstance(module, fx.GraphModule | InterpreterModule | UnflattenedModule)
    if is_graph or hasattr(module, "traced_module"):  # a program does not say what its layers were
        return False
    if isinstance(module, ManagedCollisionModule) or adapters.why_untracked(module):
        return False  # these have warnings of their own
    layers = [cls for cls in type(module).__mro__ if issubclass(cls, nn.Module)]
    packages = [cls.__module__ for cls in layers if cls not in _CONTAINERS]
    return not any(package.startswith(_DENSE_LAYER_PACKAGES) for package in packages)
