"""Runs several requests as one call, for as long as a program gives no reason to distrust that.

No merged answer is sent before the graph has been read for ops that mix examples, and the program
has passed a ``MergeTrial``. New weights or rare inputs could still make examples depend on each
other, so some merged calls are also compared with a separate one. A failure is final.
"""

import logging
from collections.abc import Sequence

from rowdelta.ir.analysis.example_mixing import find_example_mixing
from rowdelta.serve.core import merge_trial
from rowdelta.serve.core.merge_trial import (
    CannotMergeError,
    FixedLengths,
    InconclusiveError,
    MergeTrial,
    Outputs,
)
from rowdelta.serve.core.program_call import ProgramCall
from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature.signature import Batch
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_COMPARE_EVERY = 256  # merged calls, and also the first at each position
_TRIAL_EVERY = 4096  # merged calls
_LOGGED_ATTEMPT = 16  # the number of attempts after which a trial without a result is logged


class Merger:
    """Merges the requests of one program.

    Attributes:
        refusal: Why this program's requests are never merged, once that is known.
    """

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._fixed_lengths: FixedLengths | None = None  # set by the first trial that passes
        self._attempts = 0  # the merged calls that were wanted before then
        self._calls = 0
        self._compared_at: Position | None = None

    @property
    def has_passed(self) -> bool:
        return self.refusal is None and self._fixed_lengths is not None

    def run(
        self, call: ProgramCall, batches: Sequence[Batch], position: Position
    ) -> list[Outputs | None]:
        """Return the outputs of each batch, or None for one that has to be run by itself.

        If the merged call fails, that is all of them, so that only the bad one gets the error.
        """
        answers: dict[Batch, Outputs] = {}
        try:
            if self.refusal is None and self._passes_trial(call, batches):
                fitting = list(filter(self._fits, batches))
                if len(fitting) > 1:
                    answers = dict(zip(fitting, self._run(call, fitting, position), strict=True))
        except RequestError:
            pass
        except CannotMergeError as error:
            self.refusal = str(error)
            logger.warning("this program's requests are not merged: %s", error)
        return list(map(answers.get, batches))

    def _fits(self, batch: Batch) -> bool:
        """Return whether the program would take the batch's sizes if it came alone."""
        if self._fixed_lengths and not merge_trial.has_fixed_lengths(batch, self._fixed_lengths):
            return False
        return batch.signature.takes_sizes(batch)

    def _run(self, call: ProgramCall, batches: list[Batch], position: Position) -> list[Outputs]:
        signature = batches[0].signature
        outputs = call.run(signature.merge(batches))
        answers = merge_trial.split(outputs, [batch.largest for batch in batches])
        self._calls += 1
        if position != self._compared_at or self._calls % _COMPARE_EVERY == 0:
            merge_trial.check_same_answer(call.run_for_test(batches[-1]), answers[-1])
            self._compared_at = position
        return answers

    def _passes_trial(self, call: ProgramCall, batches: Sequence[Batch]) -> bool:
        """Run a trial if one is due. One without a result is repeated ever more rarely."""
        if self._fixed_lengths is None:
            self._attempts += 1
            if self._attempts == 1 and (mixing := find_example_mixing(call.program)):
                raise CannotMergeError(mixing)
            is_due = self._attempts.bit_count() == 1 or self._attempts % _COMPARE_EVERY == 0
        else:
            is_due = self._calls % _TRIAL_EVERY == _TRIAL_EVERY - 1
        if is_due:
            self._run_trial(call, min(batches, key=lambda batch: batch.largest))
        return self._fixed_lengths is not None

    def _run_trial(self, call: ProgramCall, request: Batch) -> None:
        try:
            fixed = MergeTrial(call.run_for_test, request, call.device.type == "cpu").run()
        except InconclusiveError as error:
            if self._fixed_lengths is None and self._attempts == _LOGGED_ATTEMPT:
                logger.warning(
                    "requests are not merged yet, as no test has had a result: %s", error
                )
            return
        if self._fixed_lengths is None:
            logger.info("this program has passed its test, and its requests are merged")
        self._fixed_lengths = fixed | (self._fixed_lengths or {})
