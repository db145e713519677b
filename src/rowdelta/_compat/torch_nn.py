"""The private parts of torch's modules, wrappers, optimizers and autograd nodes."""

import copy
import operator
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from rowdelta._compat import require

# A module's own dicts. The public iterators skip None and repeated entries, are overridden by
# TorchRec's modules, and cannot be written to. The public setters refuse a name such as "training".


def children(module: nn.Module) -> MutableMapping[str, nn.Module | None]:
    return _as_dict(module._modules)


def parameters(module: nn.Module) -> MutableMapping[str, nn.Parameter | None]:
    return _as_dict(module._parameters)


def buffers(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    return _as_dict(module._buffers)


def _as_dict(store: Any) -> MutableMapping[str, Any]:
    """Return a module's dict itself, or a copy of what a TorchScript module has in its place."""
    return store if isinstance(store, dict) else dict(store.items())


def tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a new dict of the module's own parameters and buffers."""
    return {**module._parameters, **module._buffers}


def transient_buffers(module: nn.Module) -> set[str]:
    """Return the names of the buffers that ``state_dict`` leaves out."""
    return module._non_persistent_buffers_set


def default_copy(module: nn.Module) -> nn.Module:
    """Copy a module as ``copy.copy`` would if its class had no ``__copy__``."""
    return require(copy, "_reconstruct")(module, None, *module.__reduce_ex__(4))


def own_children(module: nn.Module) -> None:
    """Give a shallow copy a dict of children that it does not share with its original."""
    module._modules = copy.copy(module._modules)


def fetch(root: nn.Module, path: Sequence[str]) -> Tensor | nn.Module:
    """Return the tensor or module at ``path``."""
    module: Any = root
    for name in path[:-1]:
        module = module._modules[name]
    return _store_of(module, path[-1])[path[-1]]


class Fetcher:
    """Fetches the same paths on every request, with no loop in Python.

    It keeps the modules' dicts, not the tensors, so it sees a tensor that has been replaced.
    """

    def __init__(self, root: nn.Module, paths: Sequence[tuple[str, ...]]) -> None:
        self.paths = paths
        self._top = root._modules
        inner = dict.fromkeys(path[:end] for path in paths for end in range(1, len(path)))
        modules: dict[tuple[str, ...], Any] = {(): root}
        for path in inner:  # each comes after its parent
            modules[path] = modules[path[:-1]]._modules[path[-1]]
        parents = dict.fromkeys(path[:-1] for path in inner)
        self._children = [modules[path]._modules for path in parents]
        self._known_children = [children.copy() for children in self._children]
        self._stores = [_store_of(modules[path[:-1]], path[-1]) for path in paths]
        self._names = [path[-1] for path in paths]

    def __call__(self, root: nn.Module) -> list[Tensor | nn.Module] | None:
        """Return what is at each path, or None if ``root`` or a module near a path is a new one."""
        if root._modules is not self._top or self._children != self._known_children:
            return None
        try:
            return list(map(operator.getitem, self._stores, self._names))
        except KeyError:
            return None


def _store_of(module: nn.Module, name: str) -> Mapping[str, Any]:
    if name in module._parameters:
        return module._parameters
    return module._buffers if name in module._buffers else module._modules


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target in one native call, which no signal handler can split."""
    if targets:
        require(torch, "_foreach_copy_")(targets, sources)


def add_all(tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """Return each tensor plus its number. On a GPU, many tensors share one launch."""
    return list(require(torch, "_foreach_add")(tensors, numbers)) if tensors else []


def version(tensor: Tensor) -> int | None:
    """Count the in-place ops on a tensor and its views. Returns None for an inference tensor."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def storage_address(tensor: Tensor) -> int:
    """Identify a tensor's storage while it lives, without making a Python object for it."""
    return require(torch._C, "_storage_address")(tensor)


def make_copy_on_write(tensor: Tensor) -> None:
    """Make ``is_copy_on_write`` true until anything asks for a writable pointer to the memory.

    The clone is dropped at once, so nothing is ever copied.
    """
    require(torch, "_lazy_clone")(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    return require(torch._C, "_is_cow_tensor")(tensor)


_EMBEDDING = require(require(torch._C, "_functions"), "EmbeddingBackward0")
_EMBEDDING_BAG = require(require(torch._C, "_functions"), "EmbeddingBagBackward0")
_MAX_POOLING = 2


def is_lookup(node: object) -> bool:
    """Whether an autograd node is that of ``F.embedding`` or ``F.embedding_bag``."""
    return type(node) in (_EMBEDDING, _EMBEDDING_BAG)


def weight_of_lookup(node: Node) -> Tensor | None:
    """Return the leaf tensor that a lookup's node makes a dense gradient for, if there is one."""
    if require(node, "_saved_sparse"):
        return None
    return getattr(node.next_functions[0][0], "variable", None)  # only a leaf's node has it


def ids_of_running_lookup() -> Tensor | None:
    """In a hook of a lookup's node, return the ids that its backward has used, if they are at hand.

    Max pooling uses rows that its forward chose. An unpack hook, as in activation checkpointing,
    may give other ids each time that it is called. A subclass, such as a nested tensor, has a
    backward of its own, and no memory from which to read the ids.
    """
    node = require(torch._C, "_current_autograd_node")()
    if not is_lookup(node) or require(node, "_raw_saved_indices").unpack_hook is not None:
        return None
    if type(node) is _EMBEDDING_BAG and require(node, "_saved_mode") == _MAX_POOLING:
        return None
    ids = require(node, "_saved_indices")
    return ids if type(ids) is Tensor else None


def hook_if_first(node: Node, hook: Callable[..., None]) -> None:
    """Call ``hook`` with the node's results, unless another hook would get them before it."""
    handle = node.register_hook(hook)
    if len(require(handle, "hooks_dict_ref")()) > 1:
        handle.remove()


def class_forward(module: nn.Module) -> object:
    """Return ``type(module).forward``, which a TorchScript module's class refuses to give."""
    return None if isinstance(module, torch.jit.ScriptModule) else type(module).forward


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after the module's ``forward``."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


ForwardHooks = list[tuple[Callable[..., Any], bool]]  # each with its ``with_kwargs``


def forward_hooks_by_kind(module: nn.Module) -> tuple[ForwardHooks, ForwardHooks]:
    """Return the hooks that run before the module's ``forward``, and those that run after it."""
    with_kwargs = {*module._forward_pre_hooks_with_kwargs, *module._forward_hooks_with_kwargs}
    before = [(hook, key in with_kwargs) for key, hook in module._forward_pre_hooks.items()]
    after = [(hook, key in with_kwargs) for key, hook in module._forward_hooks.items()]
    return before, after


_COMPILED, _CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
WRAPPER_NAMES = (_COMPILED, _CHECKPOINTED)  # a child called "module" may also be the user's own


def wrapped_child(module: nn.Module) -> str | None:
    """Return the name of the module inside torch's data-parallel, compile or checkpoint wrapper."""
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    if isinstance(module, torch._dynamo.OptimizedModule):
        return _COMPILED
    if isinstance(module, ActivationWrapper):
        return _CHECKPOINTED
    return None


def is_wrapper(module: nn.Module) -> bool:
    return wrapped_child(module) is not None


def is_hook_of_wrapper(hook: object) -> bool:
    """Return whether a forward hook is that of a wrapper that works in place, as ``replicate``."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed._composable.")


def is_from_torch(definition: type | Callable[..., Any]) -> bool:
    """Return whether torch itself defines a class or a function."""
    return str(definition.__module__).partition(".")[0] == "torch"


# Calls a function with its arguments. Inside ``checkpoint`` or ``cond``, Dynamo otherwise takes the
# turning on and off of a mode for a side effect, and refuses it.
call_allowing_modes: Callable[..., Any] = require(
    torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer"
)
function_modes: Callable[[], list[TorchFunctionMode]] = require(
    torch.overrides, "_get_current_function_mode_stack"
)
without_last_function_mode: Callable[[], AbstractContextManager[object]] = require(
    torch.overrides, "_pop_mode_temporarily"
)


EXTRA_STATE_KEY = "_extra_state"  # in a state_dict, after the path of its module
# The attributes that torch itself puts in a module's ``__dict__``.
MODULE_INTERNALS = frozenset([*vars(nn.Module()), "_compiled_call_impl"])

CONVERT = "_apply"  # the method behind ``to``, ``half``, ``share_memory`` and the like
require(nn.Module, CONVERT)

CALL = "_call_impl"  # the method behind a module's ``__call__``
require(nn.Module, CALL)


class ConvertingModule(nn.Module):
    """A module that overrides ``_convert`` to see ``to``, ``half``, ``to_empty`` and the like."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(fn, recurse)
        return self

    def _convert(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        super()._apply(convert, recurse)


require(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """Whether an export is tracing. torch 2.11's public test is also true in ``torch.compile``."""
    return torch.compiler._is_exporting_flag


def is_inside_export() -> bool:
    """Whether an export is under way, even between the tracing stages of a strict one."""
    from torch.export import _trace  # slow to import

    return require(_trace, "_EXPORT_FLAGS") is not None


def sparse_indices(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's indices without coalescing it first."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the values that go with ``sparse_indices``."""
    return tensor._values()


# DistributedDataParallel reads this attribute of the module that it is about to wrap.
_DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """Return the names of the tensors that DistributedDataParallel will not synchronize."""
    return list(getattr(model, _DDP_IGNORED, ()))  # most models set no such list


def set_ignored_by_ddp(model: nn.Module, names: list[str]) -> None:
    # torch's own setter also flags the tensors, which would outlast a detach.
    require(DistributedDataParallel, "_set_params_and_buffers_to_ignore_for_model")
    if names:
        setattr(model, _DDP_IGNORED, names)
    else:
        vars(model).pop(_DDP_IGNORED, None)


def stop_broadcasting(wrapper: DistributedDataParallel, buffer_names: Iterable[str]) -> None:
    wrapper.parameters_to_ignore.update(buffer_names)
    wrapper._assign_modules_buffers()


def running_ddp() -> DistributedDataParallel | None:
    """Return the DistributedDataParallel whose forward is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def parameters_to_broadcast(wrapper: DistributedDataParallel, module: nn.Module) -> list[Tensor]:
    """Return the parameters of ``module`` that the wrapper's constructor will broadcast."""
    ignored = wrapper.parameters_to_ignore
    return [tensor for name, tensor in module.named_parameters() if name not in ignored]


def call_after_broadcast(wrapper: DistributedDataParallel, hook: Callable[[], None]) -> None:
    """Make the wrapper's running constructor call ``hook`` after it has broadcast weights."""
    if require(wrapper, "_delay_all_reduce_params"):  # the constructor may then return early
        return
    next_stage = require(wrapper, "_ddp_init_helper")

    def once(*args: Any, **kwargs: Any) -> Any:
        vars(wrapper).pop("_ddp_init_helper", None)
        hook()
        return next_stage(*args, **kwargs)

    vars(wrapper)["_ddp_init_helper"] = once


_OUR_HOOK = -1  # a key that torch never gives to a hook


def call_after_pre_hooks(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Run ``hook`` after the step's other pre-hooks. Call it from a global pre-hook."""
    hooks = require(optimizer, "_optimizer_step_pre_hooks")
    hooks[_OUR_HOOK] = hook
    hooks.move_to_end(_OUR_HOOK)


def call_before_post_hooks(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Run ``hook`` before the step's other post-hooks. Call it from a global pre-hook."""
    hooks = require(optimizer, "_optimizer_step_post_hooks")
    hooks[_OUR_HOOK] = hook
    hooks.move_to_end(_OUR_HOOK, last=False)


def forget_step_calls(optimizer: Optimizer) -> None:
    """Remove the hooks that the two functions above added. Call it from a global post-hook."""
    optimizer._optimizer_step_pre_hooks.pop(_OUR_HOOK, None)
    optimizer._optimizer_step_post_hooks.pop(_OUR_HOOK, None)


def apply_optimizer_in_backward(
    cls: type[Optimizer], tables: Iterable[nn.Parameter], settings: Mapping[str, Any]
) -> None:
    """Have TorchRec fuse this optimizer into the kernels that it shards ``tables`` onto."""
    from torch.distributed.optim import _apply_optimizer_in_backward  # slow to import

    _apply_optimizer_in_backward(cls, tables, dict(settings))


def without_hooks(module: nn.Module, keep: Container[object]) -> dict[str, object]:
    """Return replacements for the module's hook dicts that hold only the hooks in ``keep``."""
    attributes: dict[str, object] = {}
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = require(module, name)
        attributes[name] = type(hooks)((key, hook) for key, hook in hooks.items() if hook in keep)
    return attributes
