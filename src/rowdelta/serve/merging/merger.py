"""Runs several requests as one call, for as long as a program gives no reason to distrust that.

No merged answer is sent before the graph has been read for ops that mix examples, and the program
has passed a ``MergeTrial``. New weights or rare inputs could still make examples depend on each
other, so some merged calls are also compared with a separate one. A failure is final.
"""

import logging
from collections.abc import Sequence

from rowdelta.ir.analysis.example_mixing import find_example_mixing
from rowdelta.serve.errors import RequestError
from rowdelta.serve.merging import answers
from rowdelta.serve.merging.answers import CannotMergeError, InconclusiveTrialError
from rowdelta.serve.merging.length_rule import LengthRule
from rowdelta.serve.merging.trial import MergeTrial
from rowdelta.serve.signature.outputs import Outputs
from rowdelta.serve.signature.program_call import ProgramCall
from rowdelta.serve.signature.signature import Batch
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_COMPARE_EVERY = 256  # merged calls, and also the first at each position
_TRIAL_EVERY = 4096  # merged calls
_LOGGED_ATTEMPT = 16  # the number of attempts after which a trial without a result is logged
_MAX_RULES = 4


class RequestMerger:
    """Merges the requests of one program.

    Attributes:
        refusal: Why this program's requests are never merged, once that is known.
    """

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._rules: list[LengthRule] = []  # of the trials that have passed; any one may allow
        self._attempts = 0  # the calls with a request that no rule allowed
        self._calls = 0
        self._compared_at: Position | None = None
        self._has_logged_no_size = False

    @property
    def has_passed(self) -> bool:
        return self.refusal is None and bool(self._rules)

    def run(
        self, call: ProgramCall, batches: Sequence[Batch], position: Position
    ) -> list[Outputs | None]:
        """Return the outputs of each batch, or None for one that has to be run by itself.

        If the merged call fails, that is all of them, so that only the bad one gets the error.
        """
        results: dict[Batch, Outputs] = {}
        try:
            fitting = self._choose(call, batches) if self.refusal is None else []
            if len(fitting) > 1:
                results = dict(zip(fitting, self._run(call, fitting, position), strict=True))
        except RequestError:
            pass
        except CannotMergeError as error:
            self.refusal = str(error)
            logger.warning("this program's requests are not merged: %s", error)
        return list(map(results.get, batches))

    def note_request_without_size(self) -> None:
        if not self._has_logged_no_size:
            self._has_logged_no_size = True
            logger.info("requests are not merged if their inputs have no batch size in common")

    def _choose(self, call: ProgramCall, batches: Sequence[Batch]) -> list[Batch]:
        """Return the batches that may be merged. Run a trial first, if one is due.

        A request that no rule allows may lead to a wider rule. That is tried ever more rarely.
        """
        batches = [batch for batch in batches if batch.signature.takes_sizes(batch)]
        allowed = list(filter(self._is_allowed, batches))
        if len(allowed) < len(batches):
            self._attempts += 1
            if self._attempts == 1 and (mixing := find_example_mixing(call.program)):
                raise CannotMergeError(mixing)
            period = _TRIAL_EVERY if self._rules else _COMPARE_EVERY
            if self._attempts.bit_count() == 1 or self._attempts % period == 0:
                self._run_trial(call, [batch for batch in batches if batch not in allowed])
                return list(filter(self._is_allowed, batches))
        if allowed and self._calls % _TRIAL_EVERY == _TRIAL_EVERY - 1:
            self._calls += 1
            self._run_trial(call, allowed)
            return list(filter(self._is_allowed, batches))
        return allowed

    def _is_allowed(self, batch: Batch) -> bool:
        return any(rule.allows(batch) for rule in self._rules)

    def _run(self, call: ProgramCall, batches: list[Batch], position: Position) -> list[Outputs]:
        results = answers.run_merged(call.run, batches)
        self._calls += 1
        if position != self._compared_at or self._calls % _COMPARE_EVERY == 0:
            answers.check_same_answer(call.run_for_test(batches[-1]), results[-1])
            self._compared_at = position
        return results

    def _run_trial(self, call: ProgramCall, requests: list[Batch]) -> None:
        trial = MergeTrial(call.run_for_test, tries_extremes=call.device.type == "cpu")
        try:
            rule = trial.run(min(requests, key=lambda batch: batch.largest))
        except InconclusiveTrialError as error:
            if not self._rules and self._attempts == _LOGGED_ATTEMPT:
                logger.warning(
                    "requests are not merged yet, as no test has had a result: %s", error
                )
            return
        if not self._rules:
            logger.info("this program has passed its test, and its requests are merged")
        # One trial may miss that an empty bag reaches its neighbours, so what any has found holds.
        not_empty = rule.not_empty.union(*[each.not_empty for each in self._rules])
        earlier = [
            each for each in self._rules if (each.fixed, each.tied) != (rule.fixed, rule.tied)
        ]
        rules = [rule, *earlier][:_MAX_RULES]
        self._rules = [each._replace(not_empty=not_empty) for each in rules]
