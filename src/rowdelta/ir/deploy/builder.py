"""Makes programs from a blueprint's bytes: it parses them once, and then builds quickly."""

import copy
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import aot_load, arguments, load
from rowdelta.ir.analysis import reach
from rowdelta.ir.aoti import package
from rowdelta.ir.aoti.native import NativeCode
from rowdelta.ir.aoti.runner import CompiledRunner
from rowdelta.ir.aoti.runner_pool import RunnerPool
from rowdelta.ir.deploy import placement, stripping
from rowdelta.ir.deploy.placement import Memory, Outline
from rowdelta.ir.inputs.signature import Signature
from rowdelta.ir.pt2 import archive, constants, layouts, manifest
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.runtime import unfilled
from rowdelta.ir.runtime.graph import GraphRunner, editable_graph, traced_device
from rowdelta.ir.runtime.program import Program, TrackingOptions, build_state
from rowdelta.model.storage.scratch import is_scratch
from rowdelta.tracking.pending.modes import ModeName
from rowdelta.types import dtype_named


class Builder:
    """Takes the checks of ``load`` or ``aot_load``, and all their slow steps, as it is made.

    Args:
        data: A blueprint's.
        source: What errors call it.
        device: Where programs run. None means the CPU.
        permissions: What the program may do. A compiled package needs ``native``.
        mode: The tracking mode of each program.
        consumers: The consumers of each program's tracker.
        num_runners: As for ``aot_load``.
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
    ) -> None:
        aot_load.check_num_runners(num_runners)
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
        self._recipe: _Graph | _Package
        with archive.blamed_on(self._file):
            if is_compiled:
                self._recipe = _Package(self._file, device, int(num_runners))
            else:
                self._recipe = _Graph(self._file, device, permissions)

    def outline(self) -> Outline:
        """What ``build`` needs of a ``memory``."""
        return self._recipe.outline()

    def build(self, memory: Memory | None = None) -> Program:
        """A new program, which has its memory and refuses requests until it has been filled.

        It lacks the state that its graph never reads. Nothing here touches a table's memory.

        Args:
            memory: Where its tensors are, on the CPU. If that holds a state, it serves at once.
        """
        with archive.blamed_on(self._file), torch.inference_mode(False):
            if memory is None:
                program = self._recipe.build(self._options)
            else:
                program = self._recipe.build_in(memory, self._options)
                if memory.is_blank:
                    unfilled.expect_all(program, torch.device("cpu"))
        manifest.remember(program, self._recipe.manifest)
        return program.eval()


class _Graph:
    """A program that is not compiled. All that are built from it share its runner."""

    def __init__(
        self, file: archive.InMemory, device: torch.device, permissions: LoadPermissions
    ) -> None:
        exported, described = load.read(file, device, permissions)
        constants.check_supplied(exported)
        signature = Signature.of(exported, described.guards)
        runner = GraphRunner(exported.graph_module, editable_graph(exported), signature)
        if described.training is None:  # once, and not in the eval() of each program
            runner = runner.in_eval_mode()
        self._runner = runner if device == traced_device(exported) else runner.on(device)
        self._device = device
        if device.type == "cpu":
            self._runner.warm_up()

        self.manifest = reach.completed(described, exported)
        weights = exported.state_dict.items()
        self._state = {name: constants.empty_like(tensor, "meta") for name, tensor in weights}
        read = constants.tensor_constants(exported).items()
        self._constants = {name: t.detach() for name, t in read if not is_scratch(name)}

    def build(self, options: TrackingOptions) -> Program:
        program = self._around(self._state, options)
        unfilled.expect(program, self._device)
        unfilled.allocate(program)
        return program

    def outline(self) -> Outline:
        weights = {name: t for name, t in self._state.items() if name not in self.manifest.tied}
        return Outline(weights, placement.scratch_of(build_state(self._state, {}, self.manifest)))

    def build_in(self, memory: Memory, options: TrackingOptions) -> Program:
        weights = {}
        for name, outline in self._state.items():
            weights[name] = memory.tensors[self.manifest.tied.get(name, name)]
            if isinstance(outline, nn.Parameter):
                weights[name] = nn.Parameter(weights[name], outline.requires_grad)
        program = self._around(weights, options)
        if memory.is_blank:
            placement.empty_id_maps(program)
        scratch = {name: memory.tensors[name] for name in placement.scratch_of(program)}
        placement.use_scratch(program, scratch)
        return program

    def _around(self, weights: dict[str, Tensor], options: TrackingOptions) -> Program:
        own_constants = copy.deepcopy(self._constants)  # a graph may write to them
        state = build_state(weights, own_constants, self.manifest)
        load.move(state, self._device)
        return Program(self._runner, state, options)


class _Package:
    """A compiled program. Code is bound to its tensors, so each build loads a copy of it."""

    def __init__(self, file: archive.InMemory, device: torch.device, num_runners: int) -> None:
        with archive.open_archive(file) as opened:
            self._device = aot_load.device_for(package.read_spec(opened), device, opened.source)
            self._contents = package.read(opened).without_unread()
        self.manifest = self._contents.manifest
        self._file = file
        self._num_runners = num_runners

    def build(self, options: TrackingOptions) -> Program:
        with archive.open_archive(self._file) as opened, archive.blamed_on(self._file):
            runners, state = aot_load.start(
                opened, self._contents, self._device, self._num_runners, blank_out=False
            )
        # Looking for blanks would have the first request read every row.
        program = Program(CompiledRunner(runners, self._contents.spec, None), state, options)
        unfilled.expect_all(program, self._device)
        return program

    def outline(self) -> Outline:
        if self._contents.spec.format_version == 1:
            raise ArgumentError(
                f"{self._file} is a package of version 1, which cannot be shared; compile it again"
            )
        outline = Outline({}, {})
        for name, constant in self._contents.spec.constants.items():
            tensors = outline.scratch if constant.source == "zeros" else outline.weights
            tensors[name] = torch.empty_strided(
                constant.shape, constant.strides, dtype=dtype_named(constant.dtype), device="meta"
            )
        return outline

    def build_in(self, memory: Memory, options: TrackingOptions) -> Program:
        spec, held = self._contents.spec, memory.tensors
        with archive.open_archive(self._file) as opened:
            load = functools.partial(NativeCode, opened, self._device)
            runners = RunnerPool(load, self._num_runners)
            aot_load.check_described(runners.code, spec, opened.source)
        from_code = runners.code.take_constants(
            spec.constants_from("code") if memory.is_blank else ()
        )
        if memory.is_blank:
            for name, values in (from_code | self._contents.stored).items():
                layouts.overwrite(held[name], values)
        runners.code.bind(held)
        state = aot_load.state_in(self._contents, held)
        program = Program(CompiledRunner(runners, spec, None), state, options)
        places = {name: spec.places.get(name) for name in placement.scratch_of(program)}
        scratch = {name: held[place.constant] for name, place in places.items() if place}
        placement.use_scratch(program, scratch)
        return program
