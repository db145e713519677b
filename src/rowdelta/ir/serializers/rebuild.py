"""Records the settings of a model's modules at export, and rebuilds real modules from them.

Importing ``builtin`` registers the serializers of TorchRec's own modules.
"""

import functools
import itertools
import json
from collections.abc import Container, MutableMapping
from dataclasses import replace
from typing import Any, cast

from torch import nn
from torchrec import EmbeddingBagCollection

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ExportError, RowDeltaError
from rowdelta.ir.inputs.batch_sizes import fit_batch_sizes
from rowdelta.ir.pt2 import constants
from rowdelta.ir.pt2.manifest import Manifest, ModuleRecord, outermost
from rowdelta.ir.runtime.program import Program, TrackingOptions, container
from rowdelta.ir.serializers import builtin, registry, request_hooks  # noqa: F401
from rowdelta.model.view import ModelView
from rowdelta.specs import is_within, join, qualname
from rowdelta.tracking.tracker import track, tracker_of


def record_modules(view: ModelView, ignored_hooks: Container) -> dict[str, ModuleRecord]:
    """Return a record for each module that has a serializer, by path.

    A module whose settings cannot be stored gets a record with a ``problem``. It still runs in the
    program, and only a rebuild fails. Any forward hook outside ``ignored_hooks`` is such a problem.
    """
    records: dict[str, ModuleRecord] = {}
    first_paths: dict[nn.Module, str] = {}
    # Nothing in these can be rebuilt, and the paths inside them are those of the float model.
    quantized = [path for path, collection in view.collections.items() if collection.is_quantized]
    for path, module in view.modules.items():
        serializer = registry.nearest(type(module))
        if serializer is None or any(is_within(path, outer) for outer in quantized):
            continue
        record = ModuleRecord(qualname(type(module)), training=module.training)
        hooks = (hook for inner in module.modules() for hook in torch_nn.forward_hooks(inner))
        if first_paths.setdefault(module, path) != path:
            records[path] = replace(record, same_as=first_paths[module])
        elif any(hook not in ignored_hooks for hook in hooks):
            problem = "it has forward hooks, which a file cannot hold"
            records[path] = replace(record, problem=problem)
        else:
            records[path] = _with_settings(record, module, serializer)
    return records


def _with_settings(
    record: ModuleRecord, module: nn.Module, serializer: registry.Serializer
) -> ModuleRecord:
    try:
        settings = serializer.serialize(module)
    except ExportError as problem:
        return replace(record, problem=str(problem))
    try:
        return replace(record, settings=json.loads(json.dumps(settings)))
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"the serializer of {record.qualname} returned data that is not JSON: {error}"
        ) from error


def rebuild_modules(state: nn.Module, manifest: Manifest) -> dict[str, nn.Module]:
    """Rebuild the outermost recorded modules, by path. They share the tensors of ``state``."""
    if not manifest.modules and not manifest.graph_digest:
        raise ExportError(
            "the program cannot be rebuilt: only rowdelta.export records its modules, and earlier "
            "releases left that record out of a log. Save or publish a new result of "
            "rowdelta.export, or load with rebuild=False."
        )
    roots = outermost(manifest.modules)
    for path, spec in manifest.collections.items():
        if spec.keyed and not any(is_within(path, root) for root in roots):
            raise ExportError(
                f"{path or 'the model'!r} ({spec.qualname}) cannot be rebuilt: only "
                "rowdelta.export of a float eager model's forward records its modules. "
                "Load with rebuild=False."
            )
    built: dict[str, nn.Module] = {}
    modules = {path: _build(path, state, manifest, built) for path in roots}
    for path, module in modules.items():
        _add_request_hooks(path, module, manifest)
    return modules


def _add_request_hooks(path: str, module: nn.Module, manifest: Manifest) -> None:
    """Add hooks for the checks that are lost with the traced body, or with the whole graph."""
    if not path:
        module.register_forward_pre_hook(request_hooks.check_jagged, with_kwargs=True)
    for inner_path, inner in module.named_modules(prefix=path):
        if isinstance(inner, nn.EmbeddingBag) and inner_path in manifest.collections:
            inner.register_forward_pre_hook(request_hooks.check_offsets, with_kwargs=True)
        has_hook = fit_batch_sizes in torch_nn.forward_hooks(inner)  # a shared module comes twice
        if isinstance(inner, EmbeddingBagCollection) and not has_hook:
            inner.register_forward_pre_hook(fit_batch_sizes, with_kwargs=True)


def _build(
    path: str, state: nn.Module, manifest: Manifest, built: dict[str, nn.Module]
) -> nn.Module:
    record = manifest.modules[path]
    if record.same_as is not None:
        return built[record.same_as]
    serializer = registry.resolve(record.qualname)
    name = f"{path or 'the model'!r} ({record.qualname})"
    if record.problem is not None:
        raise ExportError(
            f"{name} cannot be rebuilt: {record.problem}. Export it with a serializer of your "
            "own (rowdelta.register_serializer), or load with rebuild=False."
        )
    below = [other for other in manifest.modules if other != path and is_within(other, path)]
    children = {
        other.removeprefix(f"{path}."): _build(other, state, manifest, built)
        for other in outermost(below)
    }
    try:
        module = serializer.deserialize(serializer.cls, record.settings, children)
    except RowDeltaError:
        raise
    except Exception as error:
        raise ExportError(
            f"{name} cannot be rebuilt: {error!r}. Each module inside it needs a serializer "
            f"(rowdelta.register_serializer) or must be made by its deserializer, which "
            f"was given {list(children)}."
        ) from error
    training = {inner: inner.training for child in children.values() for inner in child.modules()}
    for inner_path, inner in module.named_modules(remove_duplicate=False):
        where = join(path, inner_path)
        _fill(inner, container(state, where), where, manifest.has_weights)
        inner.training = training.get(inner, record.training)
    device = next(itertools.chain(state.parameters(), state.buffers())).device
    for inner in module.modules():
        torchrec_modules.refresh_after_fill(inner, device)
    if lost := sorted(container(state, path).state_dict().keys() - module.state_dict().keys()):
        raise ExportError(f"{name} was rebuilt without {lost}; check its serializer")
    built[path] = module
    return module


def _fill(module: nn.Module, saved: nn.Module, path: str, has_weights: bool) -> None:
    """Put the tensors of ``saved`` in place of those that the module was constructed with.

    A log's program lacks the tensors that its graph never reads. Like its other weights, those are
    on the meta device until the log supplies them.
    """
    tensors = torch_nn.tensors(saved)
    stores: list[MutableMapping[str, Any]] = [torch_nn.parameters(module), torch_nn.buffers(module)]
    for store in stores:
        for name, own in store.items():
            tensor = tensors.get(name)
            transient = name in torch_nn.transient_buffers(module)
            if own is None or (transient and tensor is None):
                continue
            if tensor is None and not has_weights:
                tensor = constants.empty_like(own, "meta")
            if tensor is None or (not transient and tensor.shape != own.shape):
                raise ExportError(
                    f"the file has no {join(path, name)!r} of shape {tuple(own.shape)}, "
                    "which the rebuilt module needs"
                )
            store[name] = tensor


def as_program(root: nn.Module, options: TrackingOptions) -> Program:
    """Give a model that was rebuilt whole, and each copy of it, a ``tracker`` like a Program's.

    The model keeps its own class, so the methods for copying and pickling are set on the instance.
    """
    tracker = tracker_of(root)  # a shallow copy shares its original's
    if tracker is None or tracker.is_stale:
        tracker = track(root, **options)
    vars(root).update(tracker=tracker, __reduce_ex__=functools.partial(_reduce, root, options))
    return cast(Program, root)


def _reduce(root: nn.Module, options: TrackingOptions, protocol: int) -> tuple[Any, ...]:
    state = dict(root.__getstate__())
    del state["__reduce_ex__"]
    tracker = state.pop("tracker")
    if not tracker.is_stale and tracker_of(root) is not tracker:  # it was detached
        return _new_root, (type(root), None), state
    return _new_root, (type(root), options | {"consumers": tracker.consumers}), state


def _new_root(cls: type[nn.Module], options: TrackingOptions | None) -> nn.Module:
    """Make an empty model for unpickling. Its state refers to it, and so is set afterwards."""
    root = cls.__new__(cls)
    if options is not None:
        vars(root)["__setstate__"] = functools.partial(_restore, root, options)
    return root


def _restore(root: nn.Module, options: TrackingOptions, state: dict[str, Any]) -> None:
    del vars(root)["__setstate__"]
    root.__setstate__(state)
    as_program(root, options)
