"""Loads the compiled code of a package into this process, and runs it on a Program's state."""

import shutil
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta._utils import forks
from rowdelta._utils.locks import Mutex
from rowdelta.errors import ArgumentError, ExportError, FormatError, RowDeltaError
from rowdelta.ir.aoti import layouts
from rowdelta.ir.aoti.package import CompiledSpec
from rowdelta.ir.inputs import jagged
from rowdelta.ir.inputs.fast_path import FastPath
from rowdelta.ir.inputs.guards import Guards
from rowdelta.ir.inputs.signature import Signature, Slot
from rowdelta.ir.pt2 import archive

# A runner that is busy at a fork stays busy in the child, which uses a spare one in its place.
_LOADED_PER_RUNNER = 2

_HOST = torch.device("cpu")


def with_constants(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> list[Any]:
    """Return one value for each slot: the next of ``tensors``, or the slot's constant."""
    remaining = iter(tensors)
    return [next(remaining) if slot.dtype else slot.constant for slot in slots]


class CompiledRunner:
    """Runs compiled code, which is bound to the addresses of one program's tensors."""

    def __init__(self, runners: "RunnerPool", spec: CompiledSpec) -> None:
        in_spec = pytree.treespec_loads(spec.in_spec)
        out_spec = pytree.treespec_loads(spec.out_spec)
        self.signature = Signature(
            spec.names, in_spec, out_spec, spec.inputs, Guards(spec.guards), spec.positional
        )
        self.fast_path = FastPath(self.signature)
        self.can_pause = spec.lowering == "ops"
        self._runners = runners
        self._input_devices = spec.input_devices
        self.output_slots = spec.outputs
        self._squeezed = {index: dims for index, dims in enumerate(spec.squeezed) if dims}
        named = zip(self.signature.input_names(), spec.inputs, strict=True)
        self._tensor_names = [name for name, slot in named if slot.dtype is not None]

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]
        for position, tensor in enumerate(tensors):
            self._check_memory(tensor, position)
        try:
            outputs = self._runners.run([tensor.contiguous() for tensor in tensors])
        except RuntimeError as error:
            if original := _original_error(error):
                raise original from error
            if torch_export.FAILED_ASSERTION.match(str(error)):
                raise ArgumentError(
                    "the program was not exported for this request: a number that the model "
                    f"computes from the values of {self._tensor_names} is outside its range"
                ) from error
            raise
        for index, dims in self._squeezed.items():
            outputs[index] = outputs[index].squeeze(dims)
        return with_constants(outputs, self.output_slots)

    def _check_memory(self, tensor: Tensor, position: int) -> None:
        """Raise unless an input is dense and on its device. The code just reads its address."""
        name = self._tensor_names[position]
        jagged.require_dense(tensor, name)
        if self._input_devices:
            is_on_host = self._input_devices[position] == "cpu"
        else:  # version 1 recorded only the device of the first input
            is_on_host = position > 0 and tensor.is_cpu
        expected = _HOST if is_on_host else self._runners.code.device
        if tensor.device != expected:
            raise ArgumentError(f"{name} is on {tensor.device}, not on {expected}")

    def release(self) -> None:
        """Let go of the program's memory. The runner must never be called again."""
        self._runners.code.release()

    def on(self, device: torch.device) -> "CompiledRunner":
        raise ExportError(f"a compiled program cannot move to {device}; see aot_load's device")

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledRunner":
        raise ExportError("a compiled program cannot be copied; call aot_load again")


def _original_error(error: RuntimeError) -> BaseException | None:
    """Recover an ArgumentError or an interrupt from its text, which alone crosses native code."""
    kind, _, message = str(error).partition("\n")[0].partition(": ")
    classes: list[type[BaseException]] = [ArgumentError, KeyboardInterrupt]
    for cls in classes + KeyboardInterrupt.__subclasses__():
        if kind == cls.__name__:
            return cls(message)
    return None


class RunnerPool:
    """A package's code, which runs at most ``num_runners`` requests at once.

    Compiled code that finds no free runner waits for one while it holds the GIL, which a request in
    a Python op needs in order to finish. So requests wait here, on one lock for each runner.
    """

    def __init__(self, file: archive.Archive, device: torch.device, num_runners: int) -> None:
        self._num_usable = num_runners * _LOADED_PER_RUNNER
        self.code = NativeCode(file, device, self._num_usable)
        self._locks = [Mutex("the compiled program", RowDeltaError) for _ in range(num_runners)]
        # The lock that each thread holds or waits for. This only balances the load: an entry that
        # an interrupt leaves behind makes its lock look busier than it is, and does no other harm.
        self._wanted: dict[int, Mutex] = {}
        forks.watch(self)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        if not self._locks:
            raise RowDeltaError(
                "the compiled program lost its runners to forks during requests; "
                "call aot_load again in this process"
            )
        thread = threading.get_ident()
        self._wanted.pop(thread, None)
        lock = min(self._locks, key=list(self._wanted.values()).count)
        try:
            self._wanted[thread] = lock
            return lock.run(self.code.run, inputs)
        finally:
            self._wanted.pop(thread, None)

    def after_fork(self) -> None:
        self._num_usable -= len(set(self._wanted.values()))
        self._wanted.clear()
        del self._locks[self._num_usable :]


class NativeCode:
    """A package's shared library, loaded with room for ``num_runners`` calls at once.

    torch's own package loader is not used, since it cannot give up its copy of the weights.
    """

    def __init__(self, file: archive.Archive, device: torch.device, num_runners: int) -> None:
        self.device = device
        self._folder = tempfile.TemporaryDirectory()  # a GPU's kernels are read at their first use
        library = _unpack(file, Path(self._folder.name))
        with self._on_device():
            self._runner = torch_export.load_code(library, device, num_runners)
        library.unlink()
        if device.type == "cpu":
            self._folder.cleanup()
        self._bound: list[Tensor] = []
        self._addresses: list[int] = []  # of the bound tensors, as the code has them

    def constant_names(self) -> list[str]:
        return list(self._runner.get_constant_names_to_original_fqns().values())

    def take_constants(self, names: Collection[str]) -> dict[str, Tensor]:
        """Copy these constants to the host, and free all of the code's own. ``bind`` comes next."""
        with self._on_device():
            own = self._runner.extract_constants_map(False)
            copies = {
                name: layouts.copy_with_strides(own[name], own[name].stride(), "cpu")
                for name in names
            }
            self._runner.swap_constant_buffer()
            self._runner.free_inactive_constant_buffer()
        return copies

    def bind(self, constants: Mapping[str, Tensor]) -> None:
        """Make the code read and write these tensors. Those that it does not use are ignored."""
        names = self._runner.get_constant_names_to_original_fqns()
        bound = {own: constants[name].detach() for own, name in names.items() if name in constants}
        self._bound += bound.values()  # keeps the memory alive
        self._addresses += map(Tensor.data_ptr, bound.values())
        use_inactive, check_all_given, user_managed = False, False, True
        self._runner.update_constant_buffer(bound, use_inactive, check_all_given, user_managed)

    def release(self) -> None:
        """Let go of the bound memory. The code must never run again.

        torch keeps a reference to each bound tensor for good, so they have to be emptied. A
        finalizer cannot do that: it may run in the middle of an export, which would trace it.
        """
        for tensor in self._bound:
            tensor.data = tensor.new_empty(0)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        if list(map(Tensor.data_ptr, self._bound)) != self._addresses:
            raise ArgumentError(
                "a tensor of the compiled program has lost the storage that its code reads: it was "
                "freed, offloaded or moved; call aot_load again"
            )
        if self.device.type == "cpu":
            return self._runner.run(inputs)
        with self._on_device():  # it takes the current device's stream
            return self._runner.run(inputs)

    def _on_device(self) -> torch.accelerator.device_index:
        return torch.accelerator.device_index(self.device.index)  # None changes nothing


def _unpack(file: archive.Archive, folder: Path) -> Path:
    """Write the code's files into ``folder``, and return the path of its shared library."""
    for name, info in file.entries.items():
        if name.startswith(archive.MODEL_CODE):
            with file.file.open(info) as old, (folder / Path(name).name).open("wb") as new:
                shutil.copyfileobj(old, new, 1 << 20)
    libraries = list(folder.glob("*.so"))
    if len(libraries) != 1:
        raise FormatError(f"{file.source} must hold one compiled model, but has {len(libraries)}")
    return libraries[0]
