"""``save``, ``load`` and ``accessed_features``."""

import copy
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from rowdelta import specs
from rowdelta.errors import ArgumentError, ExportError, FormatError
from rowdelta.ir import archive, input_types, manifest
from rowdelta.ir.archive import PathLike
from rowdelta.ir.exporter import blank_marks, rebind_aliases
from rowdelta.ir.graph import GraphRunner, editable_graph
from rowdelta.ir.manifest import Manifest
from rowdelta.ir.program import Program, build_state, container
from rowdelta.ir.rebuild import call_modules, rebuild_modules
from rowdelta.ir.signature import Signature
from rowdelta.specs import AccessedFeatures, join
from rowdelta.tracking.layout import Layout
from rowdelta.tracking.tracker import DEFAULT_CONSUMER, track


def save(program: ExportedProgram, path: PathLike) -> None:
    """Write a tracked program, without its example inputs and with nothing pending.

    The file appears whole or not at all.
    """
    if not isinstance(program, ExportedProgram):
        raise ArgumentError(
            f"save takes the result of rowdelta.export, not {type(program).__name__}"
        )
    extra_files = {archive.MANIFEST: specs.encode(manifest.of_program(program))}
    rebind_aliases(program)
    blank = copy.copy(program)
    blank._example_inputs = None
    blank._constants = {**program.constants, **blank_marks(program)}
    with archive.replacing(path) as temporary:
        try:
            torch.export.save(blank, temporary, extra_files=extra_files)
        except (RuntimeError, NotImplementedError) as error:
            raise ExportError(f"cannot save {os.fspath(path)!r}: {error}") from error


def load(
    source: PathLike | ExportedProgram,
    device: torch.device | str | None = None,
    rebuild: bool = False,
    *,
    mode: Any = "id_only",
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
    if isinstance(source, ExportedProgram):
        exported, described = source, manifest.of_program(source)
        rebind_aliases(exported)
    else:
        exported, described = _read(source, device, allow_pickle)
    constants = {k: v for k, v in exported.constants.items() if isinstance(v, Tensor)}
    state = build_state(exported.state_dict, constants, described)
    graph, saved_on = editable_graph(exported), next(state.buffers()).device
    if device is not None:
        state.to(device)
    options: dict[str, Any] = {"mode": mode, "consumers": consumers}

    if rebuild:
        options["skip"] = [
            join(path, table.key)
            for path, spec in described.collections.items()
            for table in spec.tables
            if not table.tracked
        ]
        modules: dict[str, Any] = rebuild_modules(state, described)
        if "" in modules:  # the model itself has a serializer, and no graph is left to run
            modules[""].tracker = track(modules[""], **options)
            return modules[""]
        call_modules(graph, described)
        for path, module in modules.items():
            parent, _, name = path.rpartition(".")
            container(state, parent)._modules[name] = module

    runner = GraphRunner(exported.graph_module, graph, Signature.of(exported, described.guards))
    if device is not None and (target := torch.empty(0, device=device).device) != saved_on:
        runner = runner.on(target)
    program = Program(runner, state, options)
    _ = program.tracker
    return program


def _read(path: PathLike, device: Any, allow_pickle: bool) -> tuple[ExportedProgram, Manifest]:
    with tempfile.TemporaryDirectory() as folder:
        with archive.open_archive(path) as file:
            described, source = file.manifest(), file.source
            if archive.COMPILED in file.entries:
                raise FormatError(f"{source} is a compiled package; open it with rowdelta.aot_load")
            file.verify()
            if not allow_pickle and (code := file.code_to_run()):
                raise FormatError(
                    f"{source} holds {code}, and loading it could run arbitrary code. Write it "
                    "with rowdelta.save, or pass allow_pickle=True if you trust it."
                )
            if unknown := input_types.register_known(file.container_types()):
                raise FormatError(
                    f"{source} takes or returns {unknown}, which this process has not registered; "
                    "see torch.export.register_dataclass"
                )
            if not torch.cuda.is_available() and file.needs_cuda():
                if device is None:
                    raise ArgumentError(f"{source} was exported on a GPU; pass device='cpu'")
                path = Path(folder, "model.pt2")
                file.copy_for_cpu(path)
        try:
            with open(path, "rb") as stream, torch.inference_mode(False):
                return torch.export.load(stream), described
        except Exception as error:
            raise FormatError(f"torch {torch.__version__} cannot load {source}: {error}") from error


def accessed_features(
    source: nn.Module | ExportedProgram | PathLike,
) -> dict[str, list[AccessedFeatures]]:
    """Every feature that a model reads, by the fqn of the table or module that reads it."""
    if isinstance(source, ExportedProgram):
        return manifest.of_program(source).accessed_features()
    if isinstance(source, str | os.PathLike):
        return archive.read_manifest(source).accessed_features()
    layout = Layout(source)
    collections = {path: collection.spec for path, collection in layout.collections.items()}
    return Manifest(collections, layout.declared_features()).accessed_features()
