"""Runs the compiled code of a package on a Program's state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, ExportError
from rowdelta.ir import jagged
from rowdelta.ir.guards import Guards
from rowdelta.ir.package import CompiledSpec, named_tensors
from rowdelta.ir.runners import RunnerPool
from rowdelta.ir.signature import Signature, Slot
from rowdelta.private.torch_export import pytree


def with_constants(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> list[Any]:
    """One value for each slot: the next of ``tensors``, or the slot's constant."""
    remaining = iter(tensors)
    return [next(remaining) if slot.dtype else slot.constant for slot in slots]


class CompiledRunner:
    """Compiled code that is bound to the addresses of one program's tensors."""

    def __init__(self, runners: RunnerPool, spec: CompiledSpec, state: nn.Module) -> None:
        in_spec = pytree.treespec_loads(spec.in_spec)
        out_spec = pytree.treespec_loads(spec.out_spec)
        self.signature = Signature(spec.names, in_spec, out_spec, spec.inputs, Guards(spec.guards))
        self.can_pause = spec.lowering == "ops"
        self._runners = runners
        self._device_type = torch.device(spec.device).type
        self._outputs = spec.outputs
        package, named = runners.package, named_tensors(state)
        bound = {name: named[name] for name in package.get_constant_fqns() if name in named}
        package.load_constants(bound, False, False, True)  # user-managed: shared, not copied
        self._bound = [tensor.detach() for tensor in bound.values()]  # keeps the memory alive

    def __call__(self, root: nn.Module, inputs: list[Any]) -> Sequence[Any]:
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
        return with_constants(outputs, self._outputs)

    def _check_memory(self, tensor: Tensor, position: int) -> None:
        """The code reads an input's address, whatever is there."""
        name = f"tensor {position} of the request"
        jagged.require_dense(tensor, name)
        may_be_on_host = position > 0  # a package records only the device of its first input
        if tensor.device.type != self._device_type and not (may_be_on_host and tensor.is_cpu):
            raise ArgumentError(f"{name} is on {tensor.device}, not on {self._device_type}")

    def on(self, device: torch.device) -> "CompiledRunner":
        raise ExportError(f"a compiled program cannot move; compile it on {device}")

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
