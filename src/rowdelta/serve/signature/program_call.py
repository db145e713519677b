"""Calls a program with a decoded batch, and turns its failures into errors for the client."""

import contextlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError, RowDeltaError
from rowdelta.ir.runtime.program import Program
from rowdelta.serve.errors import RequestError, UnavailableError
from rowdelta.serve.signature import datatypes
from rowdelta.serve.signature.dense import ToTensor
from rowdelta.serve.signature.outputs import Outputs
from rowdelta.serve.signature.signature import Batch

# What torch raises for inputs that a graph cannot take.
_BAD_INPUT = (RuntimeError, IndexError, AssertionError, ValueError)


class ProgramCall(NamedTuple):
    """A pinned program, and how to call it.

    Attributes:
        checks_ids: Check ids before the call. A GPU would not recover from one out of range. On the
            CPU, they are checked only after the program fails.
    """

    program: Program
    device: torch.device
    checks_ids: bool

    def run(self, batch: Batch, to_tensor: ToTensor | None = None) -> Outputs:
        """Return all outputs, on the host.

        Raises:
            RequestError: The inputs do not fit the program.
            RowDeltaError: The program cannot serve now.
        """
        signature, values = batch.signature, batch.values
        if self.checks_ids:
            signature.id_ranges.check(values)
        problems = signature.id_ranges.quantized_problems(values)
        try:
            arguments = signature.inputs.to_arguments(values, to_tensor or self._to_tensor)
            outputs = signature.outputs.to_arrays(self.program(**arguments))
        except ArgumentError as error:  # its message names arguments, not inputs
            raise RequestError(f"{error}; the inputs are {_shapes(batch)}") from error
        except (RowDeltaError, torch.AcceleratorError):
            raise
        except torch.OutOfMemoryError as error:
            raise UnavailableError(f"out of memory: {error}") from error
        except _BAD_INPUT as error:
            signature.id_ranges.check(values)
            cause = str(error).partition("\n")[0]
            message = f"the model fails: {cause}; the inputs are {_shapes(batch)}"
            raise RequestError(message) from error
        for fqn, problem in problems:
            if self._has_seen_bad_ids(fqn):  # otherwise the model has mapped the id itself
                raise RequestError(problem)
        return outputs

    def run_for_test(self, batch: Batch) -> Outputs:
        """Run a call that answers no client, and leave it out of the tracker's ids and counts.

        The inputs are copied into torch's own memory, as a kernel may round by their alignment.
        """
        with self.program.tracker.paused() if self.program.can_pause else contextlib.nullcontext():
            return self.run(batch, lambda array: self._to_tensor(array).clone())

    def _has_seen_bad_ids(self, fqn: str) -> bool:
        features = self.program.tracker.feature_stats().get(fqn, {})
        return any(stats.out_of_range for stats in features.values())

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        tensor = datatypes.to_tensor(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)


def _shapes(batch: Batch) -> str:
    return ", ".join(f"{name!r} {list(shape)}" for name, shape in batch.shapes.items())
