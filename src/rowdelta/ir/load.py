"""``rowdelta.load``."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_export, torch_nn
from rowdelta._utils import urls
from rowdelta._utils.arguments import check_flag, check_path
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments
from rowdelta.ir.analysis import reach
from rowdelta.ir.inputs.signature import Signature
from rowdelta.ir.passes.rebuilt_calls import call_modules
from rowdelta.ir.pt2 import archive, constants, copies, input_types, manifest
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import memory, unfilled
from rowdelta.ir.runtime.graph import GraphRunner, editable_graph, traced_device
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state, container
from rowdelta.ir.serializers.rebuild import rebuild_modules
from rowdelta.ir.serializers.rebuilt_root import as_program
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.tracking.tracker import DEFAULT_CONSUMER
from rowdelta.types import PathLike


def load(
    source: PathLike | ExportedProgram,
    device: torch.device | str | None = None,
    rebuild: bool = False,
    *,
    mode: ModeName = "id_only",
    consumers: Sequence[str] = (DEFAULT_CONSUMER,),
    allow_pickle: bool = False,
    allow_ops: Sequence[str] = (),
    storage_options: StorageOptions = None,
) -> Program:
    """Load a program that keeps recording, with nothing pending. It needs none of the model's code.

    A program that was exported on the meta device refuses requests, and takes no memory, until a
    ``Replica`` or ``load_state_dict`` fills it.

    Args:
        source: The path or fsspec URL of a ``.pt2``, or an ExportedProgram, whose weights the
            result then shares.
        device: Where to put the weights and the marks. By default, where they were at export.
        rebuild: Make the collections real TorchRec modules again, to quantize or shard them.
        mode: The tracking mode of ``program.tracker``.
        consumers: The consumers of ``program.tracker``.
        allow_pickle: Accept a file that makes torch run code of the file's choosing.
        allow_ops: Ops that the file may call besides the built-in ones that touch only their
            tensors, by name, such as ``"mylib::hash"``.
        storage_options: Passed to fsspec.
    """
    check_flag("rebuild", rebuild)
    permissions = LoadPermissions.of(allow_pickle, allow_ops)
    if device is not None:
        device = arguments.usable_device(device)
    options = TrackingOptions(mode=mode, consumers=consumers)
    if isinstance(source, ExportedProgram):
        described = manifest.of_program(source)
        constants.rebind_aliases(source)
        if device not in (None, traced_device(source)):
            constants.check_no_views(source)
        return _assemble(source, described, device, rebuild, options)
    check_path("source", source, "a path or an ExportedProgram")
    file = urls.File(source, storage_options)
    exported, described = read(file, device, permissions)
    with archive.blamed_on(file):
        program = _assemble(exported, described, device, rebuild, options)
    memory.move_to_huge_pages(program.parameters())
    return program


def _assemble(
    exported: ExportedProgram,
    described: Manifest,
    device: torch.device | None,
    rebuild: bool,
    options: TrackingOptions,
) -> Program:
    constants.check_supplied(exported)
    state = build_state(exported.state_dict, constants.tensor_constants(exported), described)
    graph, traced_on = editable_graph(exported), traced_device(exported)
    if device is not None:
        move(state, device)
    elif traced_on.type == "meta":
        device = torch.device("cpu")

    modules: dict[str, nn.Module] = {}
    if rebuild:
        options["skip"] = described.skipped_tables()
        modules = rebuild_modules(state, described)
    if "" in modules:  # the model itself has a serializer, and no graph is left to run
        program = as_program(modules[""], options)
    else:
        if rebuild:
            call_modules(graph, described)
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            torch_nn.children(container(state, parent))[name] = module
        runner = GraphRunner(exported.graph_module, graph, Signature.of(exported, described.guards))
        if device is not None and device != traced_on:
            runner = runner.on(device)
        program = Program(runner, state, options)
    unfilled.expect(program, device or traced_on)
    manifest.remember(program, reach.completed(described, exported))
    return program


def move(state: nn.Module, device: torch.device) -> None:
    """As ``to``, which would fail on a tensor that has no values yet."""
    convert = getattr(state, torch_nn.CONVERT)
    convert(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def read(
    file: urls.File, device: torch.device | None, permissions: LoadPermissions
) -> tuple[ExportedProgram, Manifest]:
    """Check a file, and have torch read it. Its tensors may be on the CPU, not on ``device``."""
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(file.fetched())
        with archive.open_archive(local) as opened:
            described = opened.manifest()
            _check_loadable(opened, permissions)
            described = replace(described, frozen_copy=copies.first_in(opened))
            saved_on = opened.accelerators()
            if device is None:
                _check_present(saved_on, opened.source)
            elif saved_on - {str(device)}:  # those may be absent here, full, or someone else's
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), archive.FILE_NAME)
                opened.copy_for_cpu(copy)
                local = urls.File(copy)
        try:
            with local.open() as stream:
                return torch_export.read_program(stream), described
        except Exception as error:
            raise FormatError(f"torch {torch.__version__} cannot load {file}: {error}") from error


def _check_present(devices: set[str], source: str) -> None:
    for name in sorted(devices):
        try:
            arguments.usable_device(name)
        except ArgumentError as error:
            raise ArgumentError(
                f"{source} was exported on a GPU, {name!r}, that cannot be used here; "
                "pass device='cpu', or another GPU"
            ) from error


def _check_loadable(file: archive.Archive, permissions: LoadPermissions) -> None:
    if archive.COMPILED in file.entries:
        raise FormatError(f"{file.source} is a compiled package; open it with rowdelta.aot_load")
    file.verify()
    code = None if permissions.pickles else file.code_to_run()
    if code is not None:
        raise FormatError(
            f"{file.source} holds {code}, and loading it could run arbitrary code. Write it "
            "with rowdelta.save, or pass allow_pickle=True if you trust it."
        )
    if refused := permissions.refused(file.custom_ops()):
        raise FormatError(
            f"{file.source} calls {refused}, which may touch more than their tensors, such as "
            "files. If you trust those ops, name them in allow_ops."
        )
    unknown = input_types.register_known(file.container_types())
    if unknown:
        raise FormatError(
            f"{file.source} takes or returns {unknown}, which this process has not registered; "
            "see torch.export.register_dataclass"
        )
