"""Runs the compiled code of a package on a Program's state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta._compat.torch_export import pytree
from rowdelta.errors import ArgumentError, ExportError
from rowdelta.ir.aoti.package import CompiledSpec
from rowdelta.ir.aoti.runner_pool import RunnerPool
from rowdelta.ir.aoti.unfilled_constants import UnfilledConstants
from rowdelta.ir.inputs import jagged
from rowdelta.ir.inputs.fast_path import FastPath
from rowdelta.ir.inputs.guards import Guards
from rowdelta.ir.inputs.signature import Signature, Slot

_HOST = torch.device("cpu")


def with_constants(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> list[Any]:
    """One value for each slot: the next of ``tensors``, or the slot's constant."""
    remaining = iter(tensors)
    return [next(remaining) if slot.dtype else slot.constant for slot in slots]


class CompiledRunner:
    """Compiled code that is bound to the addresses of one program's tensors."""

    def __init__(
        self, runners: RunnerPool, spec: CompiledSpec, blanks: UnfilledConstants | None
    ) -> None:
        in_spec = pytree.treespec_loads(spec.in_spec)
        out_spec = pytree.treespec_loads(spec.out_spec)
        self.signature = Signature(spec.names, in_spec, out_spec, spec.inputs, Guards(spec.guards))
        self.fast_path = FastPath(self.signature)
        self.can_pause = spec.lowering == "ops"
        self._runners = runners
        self._input_devices = spec.input_devices
        self.output_slots = spec.outputs
        self._blanks = blanks
        named = zip(self.signature.input_names(), spec.inputs, strict=True)
        self._tensor_names = [name for name, slot in named if slot.dtype is not None]

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
        if self._blanks is not None:
            self._blanks.check()
        tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]
        for position, tensor in enumerate(tensors):
            self._check_memory(tensor, position)
        try:
            outputs = self._runners.run([tensor.contiguous() for tensor in tensors])
        except RuntimeError as error:
            original = _original(error)
            if original is None:
                raise
            raise original from error
        return with_constants(outputs, self.output_slots)

    def _check_memory(self, tensor: Tensor, position: int) -> None:
        """The code reads an input's address, whatever is there."""
        name = self._tensor_names[position]
        jagged.require_dense(tensor, name)
        expected = self._runners.code.device
        if self._input_devices:
            is_on_host = self._input_devices[position] == "cpu"
        else:  # version 1 recorded only the device of the first input
            is_on_host = position > 0 and tensor.is_cpu
        if is_on_host:
            expected = _HOST
        if tensor.device != expected:
            raise ArgumentError(f"{name} is on {tensor.device}, not on {expected}")

    def release(self) -> None:
        """Let go of the program's memory. It must never be called again."""
        self._runners.code.release()

    def on(self, device: torch.device) -> "CompiledRunner":
        raise ExportError(f"a compiled program cannot move to {device}; see aot_load's device")

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledRunner":
        raise ExportError("a compiled program cannot be copied; call aot_load again")


def _original(error: RuntimeError) -> BaseException | None:
    """The refusal or interrupt behind ``error``. Only an exception's text crosses compiled code."""
    kind, _, message = str(error).partition("\n")[0].partition(": ")
    classes: list[type[BaseException]] = [ArgumentError, KeyboardInterrupt]
    for cls in classes + KeyboardInterrupt.__subclasses__():
        if kind == cls.__name__:
            return cls(message)
    return None
