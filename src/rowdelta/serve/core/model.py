"""A replica, as the model of an inference server. Its methods block, so threads run them."""

import logging
import weakref
from http import HTTPStatus
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, ExportError, RowDeltaError
from rowdelta.ir.runtime.program import Program
from rowdelta.model.walk import view_of
from rowdelta.replica.replica import Replica
from rowdelta.serve.core.interface import Interface
from rowdelta.serve.core.limits import Refusal
from rowdelta.serve.http import protocol
from rowdelta.serve.http.protocol import Header, Reply

logger = logging.getLogger(__name__)

# What torch raises for inputs that a graph cannot take.
_BAD_INPUT = (RuntimeError, IndexError, AssertionError, ValueError)


class Model:
    """The program may change between two requests, and its interface with it.

    Args:
        trusts_ids: On a GPU, leave out the check that keeps an id out of range from the device,
            which would not recover. On the CPU, the program is run first.

    Attributes:
        interface: That of the last request.
        is_broken: The device has failed, and only a new process can use it again.
        misfit: Why the protocol cannot present the program, if the last request has found so.
    """

    def __init__(self, name: str, replica: Replica, trusts_ids: bool) -> None:
        self.name = name
        self.replica = replica
        self.is_broken = False
        self.misfit: str | None = None
        self._interfaces: weakref.WeakKeyDictionary[nn.Module, Interface]
        self._interfaces = weakref.WeakKeyDictionary()
        program = replica.target
        self.interface = self._interface_of(program)
        self._device = next(iter(view_of(program).tables.values())).device
        self._checks_ids = self._device.type != "cpu" and not trusts_ids

    def metadata(self) -> dict[str, Any]:
        with self.replica.pinned() as program:
            interface = self._interface_of(program)
        about = {"name": self.name, "versions": [protocol.MODEL_VERSION], "platform": "rowdelta"}
        return about | interface.metadata

    def infer(self, header: Header, binary: bytes) -> Reply:
        tensors = protocol.read_tensors(header, binary)
        try:
            with self.replica.pinned() as program:
                outputs, position = self._run(program, header, tensors), self.replica.position
        except ArgumentError as error:
            raise Refusal(str(error)) from error
        assert position is not None
        return protocol.write_reply(self.name, header, outputs, position)

    @torch.inference_mode()
    def _run(
        self, program: nn.Module, header: Header, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        interface = self._interface_of(program)
        interface.check_outputs([output.name for output in header.outputs or ()])
        arguments = interface.inputs.call(tensors, self._device)
        if self._checks_ids:
            interface.check_ids(tensors)
        try:
            outputs = interface.outputs.tensors(program(**arguments))
        except ArgumentError as error:  # it speaks of the program's arguments
            raise Refusal(f"{error}; the inputs are {_shapes(tensors)}") from error
        except RowDeltaError:
            raise
        except torch.OutOfMemoryError as error:
            raise Refusal(f"out of memory: {error}", HTTPStatus.SERVICE_UNAVAILABLE) from error
        except torch.AcceleratorError:
            self.is_broken = True
            raise
        except _BAD_INPUT as error:
            interface.check_ids(tensors)
            cause = str(error).partition("\n")[0]
            raise Refusal(f"the model fails: {cause}; the inputs are {_shapes(tensors)}") from error
        assert isinstance(program, Program)
        interface.check_quantized_ids(tensors, program)
        return outputs

    def _interface_of(self, program: nn.Module) -> Interface:
        interface = self._interfaces.get(program)
        if interface is None:
            assert isinstance(program, Program)
            try:
                interface = self._interfaces[program] = Interface(program)
            except ExportError as error:
                if self.misfit != str(error):
                    logger.error("the program cannot be served: %s", error)
                self.misfit = str(error)
                raise
        self.interface, self.misfit = interface, None
        return interface


def _shapes(tensors: dict[str, Tensor]) -> str:
    return ", ".join(f"{name!r} {list(tensor.shape)}" for name, tensor in tensors.items())
