"""``rowdelta.load``, and the checks that a file must pass before torch reads it."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.export import ExportedProgram

from rowdelta._compat import torch_export
from rowdelta._utils import urls
from rowdelta._utils.arguments import check_flag, check_path
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments
from rowdelta.ir.graph_recipe import GraphRecipe
from rowdelta.ir.pt2 import archive, constants, frozen_copies, input_types, manifest
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import memory
from rowdelta.ir.runtime.graph import traced_device
from rowdelta.ir.runtime.program import Program, TrackingOptions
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
    """Load an exported model as a Program, which tracks the ids that it looks up.

    It needs none of the model's code, and starts with nothing pending. A program that was exported
    on the meta device refuses requests, and takes no memory, until a ``Replica`` or
    ``load_state_dict`` fills it.

    Args:
        source: The path or fsspec URL of a ``.pt2``, or an ExportedProgram, whose weights the
            result then shares.
        device: Where to put the weights and the marks. By default, where they were at export.
        rebuild: Make the collections real TorchRec modules again, to quantize or shard them.
        mode: The tracking mode of ``program.tracker``.
        consumers: The consumers of ``program.tracker``.
        allow_pickle: Accept a file that holds pickles or other code, which loading it runs.
        allow_ops: The names of further ops that the file may call, such as ``"mylib::hash"``.
            Built-in ops that touch only their tensors are always allowed.
        storage_options: Passed to fsspec.

    Raises:
        FormatError: The file is unreadable or damaged, or needs ``allow_pickle`` or ``allow_ops``.
        ExportError: With ``rebuild``, a module cannot be rebuilt.
    """
    check_flag("rebuild", rebuild)
    permissions = LoadPermissions.of(allow_pickle, allow_ops)
    if device is not None:
        device = arguments.usable_device(device)
    options = TrackingOptions(mode=mode, consumers=consumers)
    if isinstance(source, ExportedProgram):
        described = _prepare(source, device)
        return _build(GraphRecipe(source, described, device), rebuild, options)

    check_path("source", source, "a path or an ExportedProgram")
    file = urls.File(source, storage_options)
    exported, described = read(file, device, permissions)
    with archive.blamed_on(file):
        program = _build(GraphRecipe(exported, described, device), rebuild, options)
    memory.move_to_huge_pages(program.parameters())
    return program


def _prepare(exported: ExportedProgram, device: torch.device | None) -> Manifest:
    """Check a program that is in memory, as ``save`` would have, and return its manifest."""
    described = manifest.of_program(exported)
    constants.rebind_aliases(exported)
    if device not in (None, traced_device(exported)):
        constants.check_no_views(exported)
    return described


def _build(recipe: GraphRecipe, rebuild: bool, options: TrackingOptions) -> Program:
    exported = recipe.exported
    state = recipe.state(exported.state_dict, constants.tensor_constants(exported))
    return recipe.rebuild(state, options) if rebuild else recipe.build(state, options)


def read(
    file: urls.File, device: torch.device | None, permissions: LoadPermissions
) -> tuple[ExportedProgram, Manifest]:
    """Check a file, and have torch read it. Its tensors may be on the CPU, not on ``device``."""
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(file.fetched())
        with archive.open_archive(local) as opened:
            described = opened.manifest()
            _check_loadable(opened, permissions)
            described = replace(described, frozen_copy=frozen_copies.first_in(opened))
            saved_on = opened.accelerators()
            if device is None:
                _check_present(saved_on, opened.source)
            elif saved_on - {str(device)}:  # those GPUs may be absent, full or in use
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
