"""``rowdelta.save``."""

import contextlib
import io
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rowdelta import specs
from rowdelta._compat import patches, torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path, check_type
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ExportError, RowDeltaWarning
from rowdelta.ir.analysis import reach
from rowdelta.ir.inputs.signature import Signature
from rowdelta.ir.passes import training_ops
from rowdelta.ir.pt2 import archive, constants, manifest, names, payloads, storages
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime.graph import GraphRunner, editable_graph
from rowdelta.ir.runtime.program import build_state
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.ops import calls
from rowdelta.types import PathLike


def save(
    program: ExportedProgram, path: PathLike, *, storage_options: StorageOptions = None
) -> None:
    """Write a tracked program: no example inputs, no stack traces, and nothing pending.

    The file appears whole or not at all, and only if ``load`` can open it.

    Args:
        program: From ``rowdelta.export``, or from ``torch.export.export`` of a tracked model.
        path: A path or an fsspec URL.
        storage_options: Passed to fsspec.
    """
    check_type("program", program, ExportedProgram, "the result of rowdelta.export")
    check_path("path", path)
    file = urls.File(path, storage_options)
    constants.rebind_aliases(program)
    constants.check_supplied(program)
    described = reach.completed(manifest.of_program(program), program)
    described = replace(described, has_weights=constants.has_weights(program))
    constants.check_no_views(program)
    training_ops.check_intended(program, described)
    program = torch_export.with_parts(
        program,
        state_dict=storages.trimmed(program.state_dict),
        constants=storages.trimmed(_without_unread(program, described)),
    )
    skeleton = checked_skeleton(program, described, str(file))
    if (needs := skeleton.permission_needed()) is not None:
        message = f"{file} {needs.reason}, so load will open it only with {needs.argument}"
        warnings.warn(message, RowDeltaWarning, stacklevel=2)
    with file.written() as out:
        payloads.fill(skeleton, program.state_dict, program.constants, out)


def checked_skeleton(program: ExportedProgram, described: Manifest, name: str) -> archive.Archive:
    """What ``payloads.fill`` completes. Raises unless ``load`` could then open it."""
    patches.name_return_types()
    try:
        data = _skeleton(program, described)
    except Exception as error:
        raise ExportError(f"cannot save {name}: {error}") from error
    skeleton = archive.Archive(zipfile.ZipFile(io.BytesIO(data)), name)
    _check_loads(data, skeleton, program)
    return skeleton


def _without_unread(program: ExportedProgram, described: Manifest) -> dict[str, Any]:
    """The constants, with no values for those that neither the graph nor a rebuilt module reads.

    A buffer outside the ``state_dict`` may hold anything, such as the last batch.
    """
    read, kept = constants.constants_read(program), dict(program.constants)
    for name, tensor in constants.tensor_constants(program).items():
        is_rebuilt = any(specs.is_within(name, path) for path in described.modules)
        if name not in read and not is_rebuilt and not is_scratch(name):
            kept[name] = constants.empty_like(tensor, "meta")
    return kept


def _skeleton(program: ExportedProgram, described: Manifest) -> bytes:
    """The archive, without the bytes of its tensors."""
    renames = names.safe_names(program.graph)
    text = specs.encode(replace(described, calls=names.in_calls(described.calls, renames)))
    outline = torch_export.with_parts(
        program,
        state_dict=payloads.twins(program.state_dict),
        constants=payloads.twins(program.constants),
        graph_signature=names.in_signature(program.graph_signature, renames),
        module_call_graph=names.in_call_graph(program.module_call_graph, renames),
    )
    outline.example_inputs = None
    out = io.BytesIO()
    with _as_saved(program.graph_module, text):
        torch.export.save(outline, out, extra_files={archive.MANIFEST: text})
    return out.getvalue()


@contextlib.contextmanager
def _as_saved(module: fx.GraphModule, manifest_text: str) -> Iterator[None]:
    """Give the graphs their saved form until the block ends. A copy would have other names."""
    graphs = [part.graph for part in calls.graph_modules(module)]
    before = {node: (node.name, node.meta) for graph in graphs for node in graph.nodes}
    own_meta = module.meta
    try:
        for graph in graphs:
            renames = names.safe_names(graph)
            for node in graph.nodes:
                node.name = renames.get(node.name, node.name)
                node.meta = names.escaped(node.meta)
                node.meta.pop("stack_trace", None)
        custom = own_meta.get("custom", {})
        if manifest.META_KEY in custom:
            module.meta = own_meta | {"custom": custom | {manifest.META_KEY: manifest_text}}
        yield
    finally:
        module.meta = own_meta
        for node, (name, meta) in before.items():
            node.name, node.meta = name, meta


def _check_loads(data: bytes, skeleton: archive.Archive, original: ExportedProgram) -> None:
    """Take ``load``'s steps. torch writes some graphs that it cannot read."""
    try:
        program, described = torch_export.read_program(io.BytesIO(data)), skeleton.manifest()
        build_state(program.state_dict, constants.tensor_constants(program), described)
        signature = Signature.of(program, described.guards)
        GraphRunner(program.graph_module, editable_graph(program), signature)
        for before, after in zip(original.call_spec, program.call_spec, strict=True):
            _check_keys(before, after)
    except Exception as error:
        raise ExportError(
            f"{skeleton.source} was not written, as it could not be loaded again: {error}"
        ) from error


def _check_keys(before: pytree.TreeSpec, after: pytree.TreeSpec) -> None:
    if before.type in (dict, OrderedDict) and before.context != after.context:
        raise ExportError(f"the keys {before.context} of a dict are not strings or numbers")
    for children in zip(before.children(), after.children(), strict=True):
        _check_keys(*children)
