"""``save``, ``load`` and ``accessed_features``."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from rowdelta import atomic, specs
from rowdelta.arguments import check_flag, check_path, check_type
from rowdelta.errors import ArgumentError, ExportError, FormatError
from rowdelta.ir import archive, arguments, constants, input_types, manifest, module_stacks
from rowdelta.ir.graph import GraphRunner, editable_graph
from rowdelta.ir.manifest import Manifest
from rowdelta.ir.program import Program, TrackingOptions, build_state, container
from rowdelta.ir.rebuild import as_program, call_modules, rebuild_modules
from rowdelta.ir.signature import Signature
from rowdelta.model.walk import view_of
from rowdelta.private import torch_export, torch_nn
from rowdelta.specs import AccessedFeatures
from rowdelta.tracking.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike


def save(program: ExportedProgram, path: PathLike) -> None:
    """Write a tracked program, without its example inputs and with nothing pending.

    The file appears whole or not at all.
    """
    check_type("program", program, ExportedProgram, "the result of rowdelta.export")
    check_path("path", path)
    extra_files = {archive.MANIFEST: specs.encode(manifest.of_program(program))}
    constants.rebind_aliases(program)
    blank = torch_export.with_constants(program, constants.blank_marks(program))
    blank.example_inputs = None
    with atomic.output_file(path, archive.FILE_NAME) as temporary:
        try:
            with module_stacks.escaped(blank.graph_module):
                torch.export.save(blank, temporary, extra_files=extra_files)
        except (RuntimeError, NotImplementedError) as error:
            raise ExportError(f"cannot save {os.fspath(path)!r}: {error}") from error


def load(
    source: PathLike | ExportedProgram,
    device: torch.device | str | None = None,
    rebuild: bool = False,
    *,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    allow_pickle: bool = False,
) -> Program:
    """Load a program that keeps recording, with nothing pending. It needs none of the model's code.

    Args:
        source: A ``.pt2`` file, or an ExportedProgram, whose weights the result then shares.
        device: Where to put the weights and the marks. By default, where they were at export.
        rebuild: Make the collections real TorchRec modules again, to quantize or shard them.
        mode: The tracking mode of ``program.tracker``.
        consumers: The consumers of ``program.tracker``.
        allow_pickle: Accept a file that makes torch run code of the file's choosing.
    """
    check_flag("rebuild", rebuild)
    check_flag("allow_pickle", allow_pickle)
    if device is not None:
        device = arguments.usable_device(device)
    options = TrackingOptions(mode=mode, consumers=consumers)
    if isinstance(source, ExportedProgram):
        described = manifest.of_program(source)
        constants.rebind_aliases(source)
        return _assemble(source, described, device, rebuild, options)
    check_path("source", source, "a path or an ExportedProgram")
    exported, described = _read(source, device, allow_pickle)
    with archive.blamed_on(source):
        return _assemble(exported, described, device, rebuild, options)


def _assemble(
    exported: ExportedProgram,
    described: Manifest,
    device: torch.device | None,
    rebuild: bool,
    options: TrackingOptions,
) -> Program:
    state = build_state(exported.state_dict, constants.tensor_constants(exported), described)
    graph, saved_on = editable_graph(exported), next(state.buffers()).device
    if device is not None:
        state.to(device)

    if rebuild:
        options["skip"] = described.skipped_tables()
        modules = rebuild_modules(state, described)
        if "" in modules:  # the model itself has a serializer, and no graph is left to run
            return as_program(modules[""], options)
        call_modules(graph, described)
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            torch_nn.children(container(state, parent))[name] = module

    runner = GraphRunner(exported.graph_module, graph, Signature.of(exported, described.guards))
    if device is not None and device != saved_on:
        runner = runner.on(device)
    return Program(runner, state, options)


def _read(
    path: PathLike, device: torch.device | None, allow_pickle: bool
) -> tuple[ExportedProgram, Manifest]:
    with contextlib.ExitStack() as stack:
        with archive.open_archive(path) as file:
            described, source = file.manifest(), file.source
            _check_loadable(file, allow_pickle)
            saved_on = file.accelerators()
            if device is None:
                _check_present(saved_on, source)
            elif saved_on - {str(device)}:  # those may be absent here, full, or someone else's
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), archive.FILE_NAME)
                file.copy_for_cpu(path)
        try:
            # torch stages the weights in tensors that it expects to be on the CPU by default.
            with open(path, "rb") as stream, torch.inference_mode(False), torch.device("cpu"):
                return torch.export.load(stream), described
        except Exception as error:
            raise FormatError(f"torch {torch.__version__} cannot load {source}: {error}") from error


def _check_present(devices: set[str], source: str) -> None:
    for name in sorted(devices):
        try:
            arguments.usable_device(name)
        except ArgumentError as error:
            raise ArgumentError(
                f"{source} was exported on a GPU, {name!r}, that cannot be used here; "
                "pass device='cpu', or another GPU"
            ) from error


def _check_loadable(file: archive.Archive, allow_pickle: bool) -> None:
    if archive.COMPILED in file.entries:
        raise FormatError(f"{file.source} is a compiled package; open it with rowdelta.aot_load")
    file.verify()
    code = None if allow_pickle else file.code_to_run()
    if code is not None:
        raise FormatError(
            f"{file.source} holds {code}, and loading it could run arbitrary code. Write it "
            "with rowdelta.save, or pass allow_pickle=True if you trust it."
        )
    unknown = input_types.register_known(file.container_types())
    if unknown:
        raise FormatError(
            f"{file.source} takes or returns {unknown}, which this process has not registered; "
            "see torch.export.register_dataclass"
        )


def accessed_features(
    source: nn.Module | ExportedProgram | PathLike,
) -> dict[str, list[AccessedFeatures]]:
    """Every feature that a model reads, by the fqn of the table or module that reads it."""
    if isinstance(source, ExportedProgram):
        return manifest.of_program(source).accessed_features()
    if not isinstance(source, nn.Module):
        check_path("source", source, "a model, an ExportedProgram or a path")
        return archive.read_manifest(source).accessed_features()
    view = view_of(source)
    collections = {path: collection.spec for path, collection in view.collections.items()}
    return Manifest(collections, view.declared_features()).accessed_features()
