"""``rowdelta.load``: checks a file, has torch read it, and builds a Program from its graph."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_export, torch_nn
from rowdelta._utils import urls
from rowdelta._utils.arguments import check_flag, check_path
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments
from rowdelta.ir.analysis import input_usage
from rowdelta.ir.passes import in_place, rebuilt_calls
from rowdelta.ir.pt2 import archive, constants, frozen_copies, input_types, manifest, wrapper_names
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ir.runtime import memory, unfilled
from rowdelta.ir.runtime.graph import GraphRunner, traced_device
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state, container
from rowdelta.ir.serializers.rebuild import as_program, rebuild_modules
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
        ArgumentError: ``device``, or the GPU that the file was exported on, cannot be used here.
        ExportError: With ``rebuild``, a module cannot be rebuilt.
    """
    check_flag("rebuild", rebuild)
    permissions = LoadPermissions.of(allow_pickle, allow_ops)
    if device is not None:
        device = arguments.usable_device(device)
    options = TrackingOptions(mode=mode, consumers=consumers)
    if isinstance(source, ExportedProgram):
        source = wrapper_names.removed(source)
        described = manifest.of_program(source)
        constants.rebind_aliases(source)
        if device not in (None, traced_device(source)):
            constants.check_no_views(source)
        return GraphRecipe(source, described, device).build(options, rebuild=rebuild)

    check_path("source", source, "a path or an ExportedProgram")
    file = urls.File(source, storage_options)
    exported, described = read(file, device, permissions)
    with archive.blamed_on(file):
        program = GraphRecipe(exported, described, device).build(options, rebuild=rebuild)
    memory.move_to_huge_pages(program.parameters())
    return program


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
    code = None if permissions.pickles else file.code_to_run
    if code is not None:
        raise FormatError(
            f"{file.source} holds {code}, and loading it could run arbitrary code. Write it "
            "with rowdelta.save, or pass allow_pickle=True if you trust it."
        )
    allows_all_ops = permissions.pickles or permissions.native  # either can run any code
    if not allows_all_ops and (refused := sorted(set(file.custom_ops) - permissions.ops)):
        raise FormatError(
            f"{file.source} calls {refused}, which may touch more than their tensors, such as "
            "files. If you trust those ops, name them in allow_ops."
        )
    if unknown := input_types.register_known(file.container_types()):
        raise FormatError(
            f"{file.source} takes or returns {unknown}, which this process has not registered; "
            "see torch.export.register_dataclass"
        )


class GraphRecipe:
    """Builds programs of one graph, for ``device`` or else where it was exported."""

    def __init__(
        self, exported: ExportedProgram, described: Manifest, device: torch.device | None
    ) -> None:
        constants.check_supplied(exported)
        self.manifest = input_usage.with_inputs(described, exported)
        self._exported = exported
        self._moves_state = device is not None
        self._traced_on = traced_device(exported)
        default = torch.device("cpu") if self._traced_on.type == "meta" else self._traced_on
        self._device = device or default

    @functools.cached_property
    def runner(self) -> GraphRunner:
        """The runner that all programs share, except the rebuilt ones."""
        return self._new_runner()

    def build(
        self, options: TrackingOptions, state: nn.Module | None = None, *, rebuild: bool = False
    ) -> Program:
        """Build a program on a result of ``build_state``, or else on the exported tensors."""
        if state is None:
            others = constants.tensor_constants(self._exported)
            state = build_state(self._exported.state_dict, others, self.manifest)
        if self._moves_state:  # not with ``to``, which fails on a tensor that has no values yet
            convert = getattr(state, torch_nn.CONVERT)
            convert(lambda tensor: tensor if tensor.is_meta else tensor.to(self._device))
        program = self._rebuild(state, options) if rebuild else Program(self.runner, state, options)
        unfilled.expect(program, self._device)
        manifest.remember(program, self.manifest)
        return program

    def _rebuild(self, state: nn.Module, options: TrackingOptions) -> Program:
        """Build a program whose recorded modules are real ones again, which its graph calls."""
        graph = in_place.editable_graph(self._exported)
        options = options | {"skip": self.manifest.skipped_tables()}
        modules = rebuild_modules(state, self.manifest)
        if "" in modules:  # the model itself has a serializer, and no graph is left to run
            return as_program(modules[""], options)
        rebuilt_calls.call_modules(graph, self.manifest)
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            torch_nn.children(container(state, parent))[name] = module
        return Program(self._new_runner(graph), state, options)

    def _new_runner(self, graph: fx.Graph | None = None) -> GraphRunner:
        runner = GraphRunner(self._exported, self.manifest, graph)
        return runner if self._device == self._traced_on else runner.on(self._device)
