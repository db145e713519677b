"""Builds a replica's programs from a weightless program, which it parses only once."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import arguments, load
from rowdelta.ir.aot_load import PackageRecipe, check_num_runners, state_in
from rowdelta.ir.aoti import layouts
from rowdelta.ir.deploy import external_memory, stripping
from rowdelta.ir.deploy.external_memory import ExternalTensors, RequiredTensors
from rowdelta.ir.pt2 import archive, constants
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state
from rowdelta.ir.tables import conversion
from rowdelta.ir.tables.conversion import TableOptions
from rowdelta.model.storage.remote import RemoteTable
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.tracking.pending.modes import ModeName

_TOO_LARGE = "pass quantize=, or shared= with a directory on a disk, or row_store="


class ProgramBuilder:
    """Builds programs quickly, having run the checks and slow steps of loading up front.

    Args:
        data: The bytes of a ``WeightlessProgram``.
        source: What error messages call it.
        device: Where programs run. None means the CPU.
        permissions: What the program may do. A compiled package needs ``native``.
        mode, consumers, num_runners: As for ``aot_load``.
        tables: How programs hold their tables.

    Attributes:
        remote_tables: The tables for which each program needs a ``RowSource``.
    """

    def __init__(
        self,
        data: bytes,
        source: str,
        *,
        device: torch.device | str | None,
        permissions: LoadPermissions,
        mode: ModeName,
        consumers: Sequence[str],
        num_runners: int = 1,
        tables: TableOptions = TableOptions(),  # noqa: B008
    ) -> None:
        check_num_runners(num_runners)
        device = arguments.usable_device("cpu" if device is None else device)
        self.data = data
        self._file = archive.InMemory(data, source)
        self._options = TrackingOptions(mode=mode, consumers=consumers)
        with archive.open_archive(self._file) as opened:
            is_compiled = opened.is_compiled
            size = sum(info.file_size for info in opened.file.infolist())
        if size > stripping.MAX_BYTES:
            raise FormatError(
                f"{source} unpacks to {size:,} bytes, and the limit is {stripping.MAX_BYTES:,}"
            )
        if is_compiled and not permissions.native:
            raise FormatError(
                f"{source} is a compiled package, and loading it runs its native code. "
                "Pass allow_native=True if you trust all who can write to the log."
            )
        if is_compiled and tables.names:
            raise ArgumentError(
                f"{source} is a compiled package, whose lookups cannot be changed. For "
                f"{tables.names}, publish the exported program."
            )
        self.remote_tables: list[RemoteTable] = []
        self._builder: _GraphBuilder | _PackageBuilder
        with archive.blamed_on(self._file):
            if is_compiled:
                self._builder = _PackageBuilder(self._file, device, num_runners)
            else:
                self._builder = _GraphBuilder(self._file, device, permissions, tables)
                self.remote_tables = self._builder.conversion.remote_tables

    def required_tensors(self) -> RequiredTensors:
        """List the tensors that ``build`` needs in its ``memory``."""
        return self._builder.required_tensors()

    def build(self, memory: ExternalTensors | None = None) -> Program:
        """Build a program that has its memory, and refuses requests until it has been filled.

        It lacks the state that its graph never reads. Nothing here touches a table's memory.

        Args:
            memory: The tensors to use, on the CPU. If they hold a state, it serves at once.
        """
        with archive.blamed_on(self._file), torch.inference_mode(False):
            if memory is None:
                program = self._builder.build(self._options)
            else:
                program = self._builder.build_in(memory, self._options)
                if memory.is_new:
                    unfilled.expect_all(program, torch.device("cpu"))
        return program.eval()


class _GraphBuilder:
    """Supplies a ``GraphRecipe`` with new tensors for each program."""

    def __init__(
        self,
        file: archive.InMemory,
        device: torch.device,
        permissions: LoadPermissions,
        tables: TableOptions,
    ) -> None:
        exported, described = load.read(file, device, permissions)
        recipe = self._recipe = load.GraphRecipe(exported, described, device)
        if described.training is None:  # once, and not in the eval() of each program
            recipe.runner = recipe.runner.in_eval_mode()
        runner = recipe.runner
        self.conversion = runner.conversion = conversion.plan(
            tables, described, runner.module, runner.state_names, str(file)
        )
        recipe.manifest = self.conversion.manifest(recipe.manifest)
        weights = {name: constants.empty_like(t, "meta") for name, t in exported.state_dict.items()}
        self._weights = self.conversion.weights(weights)
        read = constants.tensor_constants(exported).items()
        self._constants = {name: t.detach() for name, t in read if not is_scratch(name)}
        if device.type == "cpu":
            recipe.runner.warm_up(self._constants)

    def required_tensors(self) -> RequiredTensors:
        described = self._recipe.manifest
        weights = {name: t for name, t in self._weights.items() if name not in described.tied}
        state = build_state(self._weights, {}, described)
        return RequiredTensors(weights, external_memory.scratch_of(state))

    def build(self, options: TrackingOptions) -> Program:
        program = self._build_with(self._weights, options)
        unfilled.allocate(program, _TOO_LARGE)
        return program

    def build_in(self, memory: ExternalTensors, options: TrackingOptions) -> Program:
        weights = {}
        for name, meta in self._weights.items():
            weights[name] = memory.tensors[self._recipe.manifest.tied.get(name, name)]
            if isinstance(meta, nn.Parameter):
                weights[name] = nn.Parameter(weights[name], meta.requires_grad)
        program = self._build_with(weights, options)
        if memory.is_new:
            external_memory.empty_id_maps(program)
        scratch = {name: memory.tensors[name] for name in external_memory.scratch_of(program)}
        external_memory.use_scratch(program, scratch)
        return program

    def _build_with(self, weights: dict[str, Tensor], options: TrackingOptions) -> Program:
        own_constants = copy.deepcopy(self._constants)  # a graph may write to them
        state = build_state(weights, own_constants, self._recipe.manifest)
        return self._recipe.build(options, state)


class _PackageBuilder:
    """Supplies a ``PackageRecipe`` with new tensors for each program."""

    def __init__(self, file: archive.InMemory, device: torch.device, num_runners: int) -> None:
        with archive.open_archive(file) as opened:
            self._recipe = PackageRecipe(opened, device, num_runners)
            self._recipe.data = self._recipe.data.without_unread()
        self._file = file

    def required_tensors(self) -> RequiredTensors:
        if self._recipe.data.spec.format_version == 1:
            raise ArgumentError(
                f"{self._file} is a package of version 1, which cannot be shared; compile it again"
            )
        required = RequiredTensors({}, {})
        for name, constant in self._recipe.data.spec.constants.items():
            tensors = required.scratch if constant.source == "zeros" else required.weights
            tensors[name] = constant.empty(torch.device("meta"))
        return required

    def build(self, options: TrackingOptions) -> Program:
        with archive.open_archive(self._file) as opened, archive.blamed_on(self._file):
            # No poison: scanning for it would have the first request read every row.
            program = self._recipe.build(opened, options, poison=False)
        unfilled.expect_all(program, self._recipe.device)
        return program

    def build_in(self, memory: ExternalTensors, options: TrackingOptions) -> Program:
        data, tensors = self._recipe.data, memory.tensors
        with archive.open_archive(self._file) as opened:
            runners = self._recipe.load_code(opened)
        in_code = data.spec.constants_from("code") if memory.is_new else ()
        from_code = runners.code.take_constants(in_code)
        if memory.is_new:
            for name, values in (from_code | data.stored).items():
                layouts.overwrite(tensors[name], values)
        runners.code.bind(tensors)
        program = self._recipe.assemble(runners, state_in(data, tensors), options)
        places = {name: data.spec.places.get(name) for name in external_memory.scratch_of(program)}
        scratch = {name: tensors[place.constant] for name, place in places.items() if place}
        external_memory.use_scratch(program, scratch)
        return program
