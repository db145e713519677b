"""Runs requests of named tensors on a replica."""

import logging
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, ExportError, RowDeltaError
from rowdelta.ir.runtime.program import Program
from rowdelta.model.walk import view_of
from rowdelta.replica.replica import Replica
from rowdelta.serve.core.errors import RequestError, UnavailableError
from rowdelta.serve.core.signature import ServingSignature
from rowdelta.types import Position

logger = logging.getLogger(__name__)

# What torch raises for inputs that a graph cannot take.
_BAD_INPUT = (RuntimeError, IndexError, AssertionError, ValueError)


class InferenceModel:
    """A replica that takes and returns named tensors. Its methods block, so call them on threads.

    The program may change between two requests, and its signature with it.

    Args:
        trusts_ids: On a GPU, skip the check that keeps an out-of-range id from the device, which
            would not recover from one. On the CPU, ids are checked only after the program fails.

    Attributes:
        signature: The signature as of the last request.
        is_broken: The device has failed, and only a new process can use it again.
        signature_error: Why the program has no signature, if the last request found none.
    """

    def __init__(self, replica: Replica, trusts_ids: bool) -> None:
        self.replica = replica
        self.is_broken = False
        self.signature_error: str | None = None
        self._signatures: weakref.WeakKeyDictionary[nn.Module, ServingSignature]
        self._signatures = weakref.WeakKeyDictionary()
        program = replica.target
        self.signature = self._signature_of(program)
        self._device = next(iter(view_of(program).tables.values())).device
        self._checks_ids = self._device.type != "cpu" and not trusts_ids

    def current_signature(self) -> ServingSignature:
        """Return the signature of the program that is being served now."""
        with self.replica.pinned() as program:
            return self._signature_of(program)

    def infer(
        self, tensors: dict[str, Tensor], wanted: Sequence[str] = ()
    ) -> tuple[dict[str, Tensor], Position]:
        """Run one request. Return all outputs, on the host, and the position that gave them.

        Raises:
            RequestError: The inputs do not fit the program, or it lacks an output in ``wanted``.
            RowDeltaError: The replica cannot serve now.
        """
        try:
            with self.replica.pinned() as program:
                outputs, position = self._run(program, tensors, wanted), self.replica.position
        except ArgumentError as error:
            raise RequestError(str(error)) from error
        assert position is not None
        return outputs, position

    @torch.inference_mode()
    def _run(
        self, program: nn.Module, tensors: dict[str, Tensor], wanted: Sequence[str]
    ) -> dict[str, Tensor]:
        signature = self._signature_of(program)
        signature.check_outputs(wanted)
        arguments = signature.inputs.to_arguments(tensors, self._device)
        if self._checks_ids:
            signature.check_ids(tensors)
        try:
            outputs = signature.outputs.to_tensors(program(**arguments))
        except ArgumentError as error:  # its message names arguments, not inputs
            raise RequestError(f"{error}; the inputs are {_shapes(tensors)}") from error
        except RowDeltaError:
            raise
        except torch.OutOfMemoryError as error:
            raise UnavailableError(f"out of memory: {error}") from error
        except torch.AcceleratorError:
            self.is_broken = True
            raise
        except _BAD_INPUT as error:
            signature.check_ids(tensors)
            cause = str(error).partition("\n")[0]
            message = f"the model fails: {cause}; the inputs are {_shapes(tensors)}"
            raise RequestError(message) from error
        assert isinstance(program, Program)
        signature.check_quantized_ids(tensors, program)
        return outputs

    def _signature_of(self, program: nn.Module) -> ServingSignature:
        signature = self._signatures.get(program)
        if signature is None:
            assert isinstance(program, Program)
            try:
                signature = self._signatures[program] = ServingSignature(program)
            except ExportError as error:
                if self.signature_error != str(error):
                    logger.error("the program cannot be served: %s", error)
                self.signature_error = str(error)
                raise
        self.signature, self.signature_error = signature, None
        return signature


def _shapes(tensors: dict[str, Tensor]) -> str:
    return ", ".join(f"{name!r} {list(tensor.shape)}" for name, tensor in tensors.items())
