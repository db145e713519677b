"""Runs decoded requests on a replica, whose program may change between any two calls."""

import contextlib
import logging
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from rowdelta.errors import ExportError, RetryRequestError
from rowdelta.ir.runtime.program import Program
from rowdelta.model.walk import view_of
from rowdelta.replica.replica import MAX_ATTEMPTS, Replica
from rowdelta.serve.errors import UnavailableError
from rowdelta.serve.merging.merger import RequestMerger
from rowdelta.serve.signature.outputs import Outputs
from rowdelta.serve.signature.program_call import ProgramCall
from rowdelta.serve.signature.signature import Batch, ServingSignature
from rowdelta.types import Position

logger = logging.getLogger(__name__)


class ServedProgram(NamedTuple):
    """What the server knows about one program."""

    signature: ServingSignature
    merger: RequestMerger


class ServedProgramCache:
    """Keeps a ``ServedProgram`` for each program, for as long as that lives.

    Attributes:
        current: That of the program that was last found in service.
    """

    def __init__(self) -> None:
        self.current: ServedProgram | None = None
        self._known: weakref.WeakKeyDictionary[nn.Module, ServedProgram]
        self._known = weakref.WeakKeyDictionary()

    def of(self, program: nn.Module) -> ServedProgram:
        """Return a program's entry. Raises ExportError if the protocol cannot express it."""
        served = self._known.get(program)
        if served is None:
            assert isinstance(program, Program)
            new = ServedProgram(ServingSignature(program), RequestMerger())
            served = self._known.setdefault(program, new)
        return served

    def in_service(self, program: nn.Module) -> ServedProgram:
        """Return a program's entry, and make it the current one."""
        served = self.of(program)
        if served is not self.current:
            if self.current is not None:
                served.signature.note_predecessor(self.current.signature)
            self.current = served
        return served


class InferenceModel:
    """A replica that takes batches, and returns named arrays. Its methods block.

    Args:
        trusts_ids: On a GPU, skip the check that keeps an out-of-range id from the device.

    Attributes:
        served: The program that was last found in service.
        is_broken: The device has failed, and only a new process can use it again.
        program_error: Why the program in service cannot be served. A replica refuses such a
            program, but another process may put one into a shared directory.
    """

    def __init__(
        self, replica: Replica, trusts_ids: bool, programs: ServedProgramCache | None = None
    ) -> None:
        self.replica = replica
        self.is_broken = False
        self.program_error: str | None = None
        self._programs = programs or ServedProgramCache()
        program = replica.target
        self.served = self._programs.in_service(program)
        self._device = next(iter(view_of(program).tables.values())).device
        self._checks_ids = self._device.type != "cpu" and not trusts_ids

    def current_signature(self) -> ServingSignature:
        """Return the signature of the program that is being served now."""
        return self._look_at(self.replica.target).signature

    def run(
        self, batches: Sequence[Batch], wait: bool = True
    ) -> tuple[Sequence[Outputs | None], Position]:
        """Run batches of one signature as one call. Return their outputs, and the position.

        Of several batches, those with None for their outputs have to be run by themselves.

        Raises:
            RequestError: The only batch does not fit the program.
            UnavailableError: The batches were read for another program.
            RowDeltaError: The replica cannot serve now.
            BlockingIOError: The call would have to wait, and ``wait`` is False.
        """
        for _ in range(MAX_ATTEMPTS - 1):
            with contextlib.suppress(RetryRequestError):
                return self._run_once(batches, wait)
        return self._run_once(batches, wait)

    def _run_once(
        self, batches: Sequence[Batch], wait: bool
    ) -> tuple[Sequence[Outputs | None], Position]:
        answers: Sequence[Outputs | None] | None = None
        try:
            with self.replica.pinned(wait) as program, torch.inference_mode():
                signature, merger = self._look_at(program)
                position = self.replica.position
                assert isinstance(program, Program) and position is not None
                call = ProgramCall(program, self._device, self._checks_ids)
                if batches[0].signature is signature:
                    is_alone = len(batches) == 1
                    answers = (
                        [call.run(batches[0])] if is_alone else merger.run(call, batches, position)
                    )
        except torch.AcceleratorError:
            self.is_broken = True
            raise
        if answers is None:  # outside the block, where it would count as a failed request
            raise UnavailableError("the program has just been replaced")
        return answers, position

    def _look_at(self, program: nn.Module) -> ServedProgram:
        try:
            served = self._programs.in_service(program)
        except ExportError as error:
            if self.program_error != str(error):
                logger.error("the program cannot be served: %s", error)
            self.program_error = str(error)
            raise
        self.served, self.program_error = served, None
        return served
