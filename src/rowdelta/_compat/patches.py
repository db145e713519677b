"""Every process-wide patch of torch or TorchRec, each with its reason and its lifetime.

There are two kinds:

- A *lasting* patch is made once and stays. It changes the result only for objects that rowdelta
  has marked, or that torch would get wrong or refuse.
- A *tracing* patch is in place while any thread exports. It acts only on the threads that asked for
  it, and passes the calls of all others straight on.

rowdelta also registers global hooks through torch's public API, which are no patches: for optimizer
steps (``tracking.writes.optimizers``) and for new wrappers of a model (``tracking.hooks``).

This module is used without TorchRec too, so callers pass TorchRec's classes in.
"""

import contextlib
import copyreg
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportGraphSignature
from torch.fx import _pytree as fx_pytree

from rowdelta._compat import assign, is_from_a_library, messages, require
from rowdelta._compat.torch_export import pytree
from rowdelta._utils.locks import Mutex, complete
from rowdelta.errors import ExportError

# Lasting patches


def copy_modules_with(shallow_copy: Callable[[nn.Module], nn.Module]) -> None:
    """Make ``copy.copy`` of any module call ``shallow_copy``.

    Reason: tracking patches methods on the instance, and a default copy would leave them bound to
    the original. ``copy.copy`` looks for ``__copy__`` on the class only.
    Lifetime: from ``import rowdelta``. An untracked module is copied as before.
    """
    nn.Module.__copy__ = shallow_copy  # type: ignore[attr-defined]


def add_unflatten_pass(edit: Callable[[fx.Graph], None]) -> None:
    """Make ``torch.export.unflatten`` call ``edit`` on its copy of a graph, before splitting it.

    Reason: ``unflatten`` raises on a tracked module that is called twice, and has no hook.
    Lifetime: from ``import rowdelta``. The pass leaves the graph of an untracked model alone.
    """
    module = importlib.import_module("torch.export.unflatten")  # the function hides its name
    name = "_inplace_buffer_and_input_mutations"  # the first pass over that copy
    first_pass = require(module, name)

    @functools.wraps(first_pass)
    def both(graph: fx.Graph, signature: ExportGraphSignature) -> None:
        first_pass(graph, signature)
        edit(graph)

    assign(module, name, both)


def keep_key_dim(keyed_tensor: type) -> None:
    """Make flattening a KeyedTensor keep its ``key_dim``, as a third item of the pytree context.

    Reason: TorchRec drops it, so a program would split such an output along the wrong dimension.
    Lifetime: from ``import rowdelta``. With the default ``key_dim`` of 1, nothing changes.
    """
    original = pytree.SUPPORTED_NODES[keyed_tensor]
    original_flatten_spec = fx_pytree.SUPPORTED_NODES[keyed_tensor]

    def flatten(keyed: Any) -> tuple[list[Tensor], Any]:
        values, context = original.flatten_fn(keyed)
        return values, context if keyed.key_dim() == 1 else (*context, keyed.key_dim())

    def unflatten(values: Any, context: Any) -> Any:
        return keyed_tensor(context[0], context[1], values[0], key_dim_in(context))

    def flatten_spec(keyed: Any, spec: pytree.TreeSpec) -> list[Tensor]:
        if key_dim_in(spec.context) == 1:
            return original_flatten_spec(keyed, spec)
        return [torch.cat([keyed[key] for key in spec.context[0]], key_dim_in(spec.context))]

    patched = original._replace(flatten_fn=flatten, unflatten_fn=unflatten)
    pytree.SUPPORTED_NODES[keyed_tensor] = patched
    fx_pytree.SUPPORTED_NODES[keyed_tensor] = flatten_spec


def key_dim_in(context: Any) -> int:
    """Return the ``key_dim`` in the pytree context of a KeyedTensor."""
    return context[2] if len(context) > 2 else 1


@functools.cache
def name_return_types() -> None:
    """Give serialized names to the types that ``topk``, ``max`` and the like return.

    Reason: torch gives them none, so a program that returns one could not be saved.
    Lifetime: from the first save or load. A type that has a name keeps it.
    """
    for cls in torch.return_types.all_return_types:
        known = pytree.SUPPORTED_SERIALIZED_TYPES[cls]
        if known.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
            name = f"torch.return_types.{cls.__name__}"
            pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = cls  # first, as a named type is skipped
            pytree.SUPPORTED_SERIALIZED_TYPES[cls] = known._replace(serialized_type_name=name)


def skip_fx_tracing_notice() -> None:
    """Use up the notice that torch logs at the first call of ``is_fx_tracing``.

    Reason: torch makes that call itself for each KeyedJaggedTensor, so every process would log it.
    Lifetime: from ``import rowdelta``.
    """
    with messages.hidden(messages.FX_TRACING):
        fx.ProxyableClassMeta("Probe", (), {})()  # the metaclass of KeyedJaggedTensor


def share_leaf_specs() -> None:
    """Make a copy or a pickle of a pytree's leaf give torch's one shared leaf.

    Reason: a new leaf raises a FutureWarning, so copying or compiling any program would warn.
    Lifetime: from ``import rowdelta``. All leaves are equal, and cannot be changed.
    """
    leaf_class = type(pytree.tree_structure(0))
    if leaf_class is not pytree.TreeSpec:  # torch means to drop the subclass
        copyreg.pickle(leaf_class, lambda leaf: (pytree.tree_structure, (0,)))


# Tracing patches

SizeListener = Callable[[sympy.Basic, FrameType], None]

# For each method of a size: the relation that holds if it returns True, and if it returns False.
_COMPARISONS = {
    "__eq__": (sympy.Eq, sympy.Ne),
    "__ne__": (sympy.Ne, sympy.Eq),
    "__lt__": (sympy.Lt, sympy.Ge),
    "__le__": (sympy.Le, sympy.Gt),
    "__gt__": (sympy.Gt, sympy.Le),
    "__ge__": (sympy.Ge, sympy.Lt),
}


class AttributeListener(Protocol):
    """Is told of each read and assignment on the objects whose ids are in ``watched``."""

    @property
    def watched(self) -> Container[int]: ...

    def on_read(self, owner: object, name: str, frame: FrameType) -> None: ...

    def on_assignment(self, owner: object, name: str) -> None: ...


@contextlib.contextmanager
def reporting_size_tests(listener: SizeListener) -> Iterator[None]:
    """Tell ``listener`` what held in each test of a traced size on this thread, and in which frame.

    Reason: the tracer records no guard for a test whose answer it has assumed, as in ``size > 0``.
    Nor does it record that ``is_contiguous()`` can depend on whether a size is 1.
    Lifetime: the block.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(_on_this_thread("sizes", listener))
        undo.enter_context(_patched(torch.SymBool, "__bool__", _reporting_test))
        for method in _COMPARISONS:
            make = functools.partial(_reporting_comparison, method)
            undo.enter_context(_patched(torch.SymInt, method, make))
        undo.enter_context(_patched(FakeTensor, "is_contiguous", _TestingForOnes))
        yield


def _reporting_test(to_bool: Callable[[torch.SymBool], bool]) -> property:
    """Wrap ``__bool__`` in a property, whose frame is gone when the tracer looks for the caller."""

    def report(test: torch.SymBool) -> Callable[[], bool]:
        listener, node = _this_thread.sizes, test.node
        if listener is not None and node.hint is not None and node.expr.free_symbols:
            listener(node.expr if node.hint else sympy.Not(node.expr), sys._getframe(1))
        return functools.partial(to_bool, test)

    return property(report)


def _reporting_comparison(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def compare(size: torch.SymInt, other: Any) -> Any:
        result, listener = original(size, other), _this_thread.sizes
        if listener is not None and isinstance(other, int | torch.SymInt):
            answer = _expression_of(result)
            if answer in (True, False):  # any other is reported when its truth is tested
                relation = _COMPARISONS[method][0 if answer else 1]
                condition = relation(_expression_of(size), _expression_of(other), evaluate=False)
                listener(condition, sys._getframe(1))
        return result

    return compare


class _TestingForOnes:
    """Wraps a tensor method, so that the model's call also tests whether each size is 1.

    It acts as the method is looked up, so its frame is gone when the tracer looks for the caller.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, tensor: Any, cls: type) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "torch")
        if tensor is not None and _this_thread.sizes is not None and not is_from_a_library(caller):
            for size in tensor.shape:
                if isinstance(size, torch.SymInt) and size.node.hint not in (None, 1):
                    bool(size == 1)  # records a guard, and tells the listener
        return self._method.__get__(tensor, cls)


def _expression_of(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymBool) else value


@contextlib.contextmanager
def reporting_attributes(cls: type, listener: AttributeListener) -> Iterator[None]:
    """Tell ``listener`` of this thread's reads and assignments on instances of ``cls``.

    Reason: a trace builds in each Python value that it reads, and torch does not say which.
    Lifetime: the block.
    """
    with (
        _on_this_thread("attributes", listener),
        _patched(cls, "__getattribute__", _reporting_read),
        _patched(cls, "__setattr__", _reporting_assignment),
    ):
        yield


def _reporting_read(original: Callable[..., Any]) -> Callable[..., Any]:
    def read(owner: object, name: str) -> Any:
        listener = _this_thread.attributes
        if listener is not None and id(owner) in listener.watched and not name.startswith("__"):
            listener.on_read(owner, name, sys._getframe(1))
        return original(owner, name)

    return read


def _reporting_assignment(original: Callable[..., None]) -> Callable[..., None]:
    def assign_attribute(owner: object, name: str, value: object) -> None:
        listener = _this_thread.attributes
        if listener is not None and id(owner) in listener.watched:
            listener.on_assignment(owner, name)
        original(owner, name, value)

    return assign_attribute


@contextlib.contextmanager
def accepting_traced_strides(keyed_jagged_tensor: type) -> Iterator[None]:
    """Let this thread pass traced sizes as a KeyedJaggedTensor's ``stride_per_key_per_rank``.

    Reason: TorchRec makes one batch from another's strides, and its constructor would ask for the
    values of the traced numbers.
    Lifetime: the block.
    """
    with (
        _on_this_thread("accepts_traced_strides", True),
        _patched(keyed_jagged_tensor, "__init__", _converting_strides),
    ):
        yield


def _converting_strides(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> None:
        strides = kwargs.get("stride_per_key_per_rank")
        if _this_thread.accepts_traced_strides and _has_traced_size(strides):
            traced = torch.tensor(strides, dtype=torch.int32, device="cpu")
            kwargs["stride_per_key_per_rank"] = traced
        original(*args, **kwargs)

    return construct


def _has_traced_size(strides: object) -> bool:
    sizes = pytree.tree_leaves(strides) if isinstance(strides, list) else []
    return any(isinstance(size, torch.SymInt) for size in sizes)


@contextlib.contextmanager
def permuting_empty_batches(jagged_tensor: Any) -> Iterator[list[object]]:
    """Keep this thread's ``KeyedJaggedTensor.permute`` from asserting that the batch has an id.

    ``jagged_tensor`` is TorchRec's module of that name. The list gets an entry for each permute.

    Reason: TorchRec asserts that only under export, so a program would refuse what the model takes.
    Lifetime: the block.
    """
    permutes: list[object] = []
    with (
        _on_this_thread("permutes", permutes),
        _patched(jagged_tensor, "is_non_strict_exporting", _false_in_permute),
    ):
        yield permutes


def _false_in_permute(is_exporting: Callable[[], bool]) -> Callable[[], bool]:
    def is_exporting_elsewhere() -> bool:
        if not is_exporting():
            return False
        permutes, caller = _this_thread.permutes, sys._getframe(1).f_code
        if permutes is None or caller.co_name != "permute":
            return True
        permutes.append(caller)
        return False

    return is_exporting_elsewhere


@contextlib.contextmanager
def hiding_partial_graphs() -> Iterator[None]:
    """Keep this thread's failed traces from printing their graph so far.

    Reason: torch prints it straight to stderr, though a second attempt may then succeed.
    Lifetime: the block.
    """
    with (
        _on_this_thread("hides_partial_graphs", True),
        _patched(fx.Tracer, "trace", _dropping_partial_graph),
    ):
        yield


def _dropping_partial_graph(original: Callable[..., fx.Graph]) -> Callable[..., fx.Graph]:
    @functools.wraps(original)
    def trace(*args: Any, **kwargs: Any) -> fx.Graph:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if _this_thread.hides_partial_graphs:
                vars(error).pop("partial_fx_graph", None)
            raise

    return trace


class _ThreadState(threading.local):
    """What the tracing patches do on one thread."""

    sizes: SizeListener | None = None
    attributes: AttributeListener | None = None
    accepts_traced_strides = False
    hides_partial_graphs = False
    permutes: list[object] | None = None


_this_thread = _ThreadState()


@contextlib.contextmanager
def _on_this_thread(name: str, value: object) -> Iterator[None]:
    before = getattr(_this_thread, name)
    try:
        setattr(_this_thread, name, value)
        yield
    finally:
        setattr(_this_thread, name, before)


@dataclass
class _Patch:
    """A patched method: what its class had before, and the blocks that need the patch."""

    original: Any  # None if the class inherited the method
    users: set[object]


_patches: dict[tuple[type, str], _Patch] = {}
_PATCHING = Mutex("the patches of torch", ExportError)


@contextlib.contextmanager
def _patched(cls: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Keep ``cls.name`` wrapped until the last block that needs it, on any thread, has ended."""
    user = object()

    def enter() -> None:
        if (cls, name) not in _patches:
            _patches[cls, name] = _Patch(vars(cls).get(name), {user})
            setattr(cls, name, wrap(getattr(cls, name)))
        _patches[cls, name].users.add(user)

    def leave() -> None:
        patch = _patches.get((cls, name))
        if patch is None:
            return
        patch.users.discard(user)
        if patch.users:
            return
        if patch.original is not None:
            setattr(cls, name, patch.original)
        elif name in vars(cls):
            delattr(cls, name)
        del _patches[cls, name]

    try:
        _PATCHING.run(enter)
        yield
    finally:
        _PATCHING.run(complete, leave)  # a stale entry would keep the next block from patching
