"""``rowdelta.save``: writes a program to a ``.pt2`` that ``load`` is known to open."""

import contextlib
import io
import json
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import fx
from torch.export import ExportedProgram

from rowdelta import specs
from rowdelta._compat import messages, patches, torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path, check_type
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ExportError, RowDeltaWarning
from rowdelta.ir.analysis import input_usage
from rowdelta.ir.passes import regions, training_ops
from rowdelta.ir.pt2 import archive, constants, graph_json, manifest, names, payloads, wrapper_names
from rowdelta.ir.pt2.archive import Archive
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime.graph import GraphRunner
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

    Raises:
        ExportError: The program cannot be stored, or could not be loaded again.
        FormatError: The program is not of a tracked model.
    """
    check_type("program", program, ExportedProgram, "the result of rowdelta.export")
    check_path("path", path)
    file = urls.File(path, storage_options)
    program = wrapper_names.removed(program)
    described = replace(check_storable(program), has_weights=constants.has_weights(program))
    program = _without_unused_data(program, described)
    serialized = serialize(program, described, str(file))
    if message := serialized.permission_warning("load"):
        warnings.warn(message, RowDeltaWarning, stacklevel=2)
    with file.written() as out:
        payloads.fill(serialized, program.state_dict, program.constants, out)


def check_storable(program: ExportedProgram) -> Manifest:
    """Check that a stored copy of ``program`` could follow its trainer, and return its manifest.

    This first edits the graph in place, so that it reads no weight through an alias, and so that
    torch can load each of its regions.
    """
    constants.rebind_aliases(program)
    regions.give_results(program.graph_module)
    constants.check_supplied(program)
    described = input_usage.with_inputs(manifest.of_program(program), program)
    constants.check_no_views(program)
    training_ops.check_intended(program, described)
    return described


def _without_unused_data(program: ExportedProgram, described: Manifest) -> ExportedProgram:
    """Trim the storages, and empty the constants that neither the graph nor a rebuild reads.

    A buffer outside the ``state_dict`` may hold anything, such as the last batch.
    """
    read, kept = constants.constants_read(program), dict(program.constants)
    for name, tensor in constants.tensor_constants(program).items():
        is_rebuilt = any(specs.is_within(name, path) for path in described.modules)
        if name not in read and not is_rebuilt and not is_scratch(name):
            kept[name] = constants.empty_like(tensor, "meta")
    return torch_export.with_parts(
        program, state_dict=payloads.trimmed(program.state_dict), constants=payloads.trimmed(kept)
    )


def serialize(program: ExportedProgram, described: Manifest, name: str) -> Archive:
    """Return the program's archive without the data of its tensors, which ``payloads.fill`` adds.

    Raises:
        ExportError: torch cannot write the program, or ``load`` could not open it again.
    """
    patches.name_return_types()
    try:
        data = _write_without_data(program, described)
    except Exception as error:
        raise ExportError(f"cannot save {name}: {error}") from error
    serialized = Archive(zipfile.ZipFile(io.BytesIO(data)), name)
    _check_loads(data, serialized, program)
    return serialized


def _write_without_data(program: ExportedProgram, described: Manifest) -> bytes:
    renames = names.safe_names(program.graph)  # as names.make_loadable will choose them
    text = specs.encode(replace(described, calls=names.in_calls(described.calls, renames)))
    on_meta = torch_export.with_parts(
        program,
        state_dict=payloads.on_meta(program.state_dict),
        constants=payloads.on_meta(program.constants),
        graph_signature=names.in_signature(program.graph_signature, renames),
        module_call_graph=names.in_call_graph(program.module_call_graph, renames),
    )
    on_meta.example_inputs = None
    out = io.BytesIO()
    with _rewritten(program.graph_module, text), messages.hidden(*messages.SAVING):
        torch.export.save(on_meta, out, extra_files={archive.MANIFEST: text})
    return _without_unused_ranges(out)


def _without_unused_ranges(saved: io.BytesIO) -> bytes:
    before = Archive(zipfile.ZipFile(saved), "the program")
    model = before.read_json(archive.MODEL)
    graph_json.drop_unused_ranges(model)
    entries = {name: before.read(name) for name in before.entries}
    return payloads.zipped(entries | {archive.MODEL: json.dumps(model).encode()})


@contextlib.contextmanager
def _rewritten(module: fx.GraphModule, manifest_text: str) -> Iterator[None]:
    """Rewrite the graphs in place until the block ends. A copy would give the nodes other names."""
    graphs = [part.graph for part in calls.graph_modules(module)]
    before = {node: (node.name, node.meta) for graph in graphs for node in graph.nodes}
    own_meta = module.meta
    try:
        for graph in graphs:
            names.make_loadable(graph)
        for node in before:  # a stack trace names the user's files, and quotes their source
            node.meta = {key: value for key, value in node.meta.items() if key != "stack_trace"}
        custom = own_meta.get("custom", {})
        if manifest.META_KEY in custom:
            module.meta = own_meta | {"custom": custom | {manifest.META_KEY: manifest_text}}
        yield
    finally:
        module.meta = own_meta
        for node, (name, meta) in before.items():
            node.name, node.meta = name, meta


def _check_loads(data: bytes, serialized: Archive, original: ExportedProgram) -> None:
    """Run the steps of ``load``, since torch writes some graphs that it cannot read."""
    try:
        program, described = torch_export.read_program(io.BytesIO(data)), serialized.manifest()
        build_state(program.state_dict, constants.tensor_constants(program), described)
        GraphRunner(program, described)
        for before, after in zip(original.call_spec, program.call_spec, strict=True):
            _check_keys(before, after)
    except Exception as error:
        raise ExportError(
            f"{serialized.source} was not written, as it could not be loaded again: {error}"
        ) from error


def _check_keys(before: pytree.TreeSpec, after: pytree.TreeSpec) -> None:
    if before.type in (dict, OrderedDict) and before.context != after.context:
        raise ExportError(f"the keys {before.context} of a dict are not strings or numbers")
    for children in zip(before.children(), after.children(), strict=True):
        _check_keys(*children)
