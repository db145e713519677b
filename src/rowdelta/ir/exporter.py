"""``rowdelta.export``."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.fx.experimental._config
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.regroup import KTRegroupAsDict

from rowdelta import specs
from rowdelta.errors import ArgumentError, ExportError, RowDeltaError
from rowdelta.ir import boundaries, input_types, quantized, registry, serializers  # noqa: F401  (registers them)
from rowdelta.ir.manifest import META_KEY, Manifest, ModuleRecord
from rowdelta.ir.signature import refuse_variable_batches
from rowdelta.tracking import attach, fused
from rowdelta.tracking.layout import Layout
from rowdelta.tracking.marks import is_scratch
from rowdelta.tracking.torchrec_internals import READ_ONLY, attribute


def export(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Export ``model`` with its capture ops, and with the metadata that ``load`` needs.

    Batch size and id count are dynamic unless ``dynamic_shapes`` is given. An untracked model is
    tracked for the export only. The model is left as it was, but must not be used meanwhile. The
    program shares the model's weights, and has marks of its own.
    """
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    layout = Layout(model)
    _check_exportable(layout)
    inputs, shapes = _prepare_example(tuple(args), dict(kwargs or {}), dynamic_shapes is None)
    with _ready_for_export(layout) as collections:
        records = _describe_modules(layout)
        try:
            program = torch.export.export(
                layout.root,
                *inputs,
                dynamic_shapes=shapes if dynamic_shapes is None else dynamic_shapes,
                strict=False,
                preserve_module_call_signature=tuple(_replaceable(records)),
            )
        except RowDeltaError:
            raise
        except Exception as error:
            raise ExportError(
                f"torch.export could not trace {type(layout.root).__name__}: {error}"
            ) from error
    rebind_aliases(program)
    calls, digest = boundaries.extract(program), boundaries.graph_digest(program.graph)
    guards = list(program._guards_code)
    manifest = Manifest(collections, layout.declared_features(), records, calls, digest, guards)
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), META_KEY: specs.encode(manifest)}
    program.constants.update(blank_marks(program))
    return program


def blank_marks(program: ExportedProgram) -> dict[str, Tensor]:
    """Zeros to stand in for each of the program's capture buffers."""
    with torch.inference_mode(False):
        return {
            name: torch.zeros_like(buffer)
            for name, buffer in program.constants.items()
            if is_scratch(name)
        }


def rebind_aliases(program: ExportedProgram) -> None:
    """Make the graph read state where it reads a constant that is only another name for it.

    A module that also keeps its parameters in a plain dict, as PositionWeightedModuleCollection
    does, gets them lifted twice. Once saved, the constant would no longer follow the parameter.
    """

    def identity(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.dtype

    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = list(zip(placeholders, program.graph_signature.input_specs, strict=True))
    state = {
        identity(program.state_dict[spec.target]): node
        for node, spec in inputs
        if spec.target in program.state_dict
    }
    for node, spec in inputs:
        if spec.kind == InputKind.CONSTANT_TENSOR and node.users:
            constant: Any = program.constants[spec.target]
            if (original := state.get(identity(constant))) is not None:
                node.replace_all_uses_with(original)
                program.graph_module.recompile()


def size_oblivious() -> Any:
    """Keeps sizes 0 and 1 inside the range of a dynamic dimension."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def _check_exportable(layout: Layout) -> None:
    if not layout.tables:
        raise ExportError(f"{type(layout.root).__name__} has no embedding table to track")
    for path, collection in layout.collections.items():
        if collection.group is not None or collection.kernels:
            raise ExportError(
                f"{path or 'the model'!r} is sharded or runs a training kernel, and cannot be "
                "exported. Publish it, fill an unsharded model with Replica(model, url).sync(), "
                "and export that."
            )
    if on_meta := [fqn for fqn, table in layout.tables.items() if table.device.type == "meta"]:
        raise ExportError(
            f"table {on_meta[0]!r} is on the meta device and has no weights to export"
        )


def _prepare_example(
    args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool
) -> tuple[tuple[Any, Any], Any]:
    """Copies of the inputs, without the sizes that a KeyedJaggedTensor has cached."""
    shapes = ShapesCollection()
    leaves = pytree.tree_leaves((args, kwargs))
    input_types.register_known(specs.qualname(type(leaf)) for leaf in leaves)

    def copy(tensor: Tensor | None, dim: Any) -> Tensor | None:
        if tensor is None or not dynamic:
            return tensor
        tensor = tensor.detach().clone()
        # A later dimension of size 1 in a float tensor is there to be broadcast.
        fixed = 1 if tensor.is_floating_point() else None
        shapes[tensor] = {i: dim for i, size in enumerate(tensor.shape) if i == 0 or size != fixed}
        return tensor

    def prepare(value: Any) -> Any:
        if isinstance(value, Tensor):
            return copy(value, Dim.AUTO)
        if not isinstance(value, KeyedJaggedTensor):
            return value
        refuse_variable_batches(value, ExportError)
        lengths, offsets = value.lengths_or_none(), value.offsets_or_none()
        if dynamic:
            lengths, offsets = offsets.diff() if lengths is None else lengths, None
        tensors = (value.values(), value.weights_or_none(), lengths, offsets)
        return KeyedJaggedTensor(list(value.keys()), *(copy(t, Dim.DYNAMIC) for t in tensors))

    return pytree.tree_map(prepare, (args, kwargs), is_leaf=_is_kjt), shapes


def _is_kjt(value: Any) -> bool:
    return isinstance(value, KeyedJaggedTensor)


@contextlib.contextmanager
def _ready_for_export(layout: Layout) -> Iterator[dict[str, specs.CollectionSpec]]:
    """Put the model in the state that traces best, and yield its collections' descriptions."""
    with contextlib.ExitStack() as undo:
        for module in attach.capturing_modules(layout):
            if attach.holder(module) is None:
                undo.callback(attach.detach, module)
        collections = {}
        for path, site, marks in attach.attach(layout, skipped=None):
            collections[path] = replace(marks.spec, path=path, declared={})
            if site.patch is not None:
                _set(undo, marks, "fuse_lookups", fused.can_fuse(site.module, marks.spec))
                undo.enter_context(quantized.named_buffers(site.module, marks.spec))
        for module in layout.modules.values():
            if type(module).forward is KTRegroupAsDict.forward:
                _set(undo, module, "forward", _Regroup(module))
        for table in layout.tables.values():
            if table.id_map is not None:  # a program looks ids up, and never admits new ones
                for name, value in READ_ONLY.items():
                    _set(undo, table.id_map.module, name, value)
                undo.enter_context(torch.no_grad())
        undo.enter_context(size_oblivious())
        yield collections


def _set(undo: contextlib.ExitStack, module: nn.Module, name: str, value: Any) -> None:
    """Shadow an attribute, method or child until ``undo`` closes."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


class _Regroup:
    """KTRegroupAsDict in plain aten. Its own forward would cache traced tensors in the model."""

    def __init__(self, module: nn.Module) -> None:
        self._groups = dict(
            zip(attribute(module, "keys"), attribute(module, "groups"), strict=True)
        )
        dtype = attribute(module, "emb_dtype")
        self._dtype = dtype and data_type_to_dtype(dtype)

    def __call__(self, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
        blocks = {key: block for kt in keyed_tensors for key, block in kt.to_dict().items()}
        dim = keyed_tensors[0].key_dim()
        groups = {
            k: torch.cat([blocks[n] for n in names], dim) for k, names in self._groups.items()
        }
        return {key: t.to(self._dtype) if self._dtype else t for key, t in groups.items()}


def _describe_modules(layout: Layout) -> dict[str, ModuleRecord]:
    records: dict[str, ModuleRecord] = {}
    first_paths: dict[nn.Module, str] = {}
    for path, module in layout.modules.items():
        serializer = registry.nearest(type(module))
        if serializer is None:
            continue
        record = ModuleRecord(specs.qualname(type(module)), training=module.training)
        if (first := first_paths.setdefault(module, path)) != path:
            records[path] = replace(record, same_as=first)
            continue
        try:
            if any(m._forward_hooks or m._forward_pre_hooks for m in module.modules()):
                raise ExportError("it has forward hooks, which a file cannot hold")
            settings = serializer.serialize(module)
        except ExportError as problem:  # the program still runs, and only rebuilding fails
            records[path] = replace(record, problem=str(problem))
            continue
        try:
            records[path] = replace(record, settings=json.loads(json.dumps(settings)))
        except (TypeError, ValueError) as error:
            raise ExportError(
                f"the serializer of {record.qualname} returned data that is not JSON: {error}"
            ) from error
    return records


def outermost(paths: Sequence[str]) -> list[str]:
    """Those of ``paths``, given in the order of a walk, that lie inside none of the others."""
    found: list[str] = []
    for path in paths:
        if not found or not (found[-1] == "" or path.startswith(f"{found[-1]}.")):
            found.append(path)
    return found


def _replaceable(records: Mapping[str, ModuleRecord]) -> list[str]:
    """The modules whose calls a rebuild replaces."""
    return [path for path in outermost(list(records)) if path]
