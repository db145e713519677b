"""``rowdelta serve`` and ``rowdelta follow``: the commands that run until they are stopped."""

import argparse
import logging
import signal
import sys
import time
import warnings
from typing import NoReturn

from rowdelta._utils import install
from rowdelta._utils.arguments import check_seconds
from rowdelta.cli.text import printable
from rowdelta.ir.pt2 import input_types
from rowdelta.replica.subscription import Subscription, needs_reopening


def serve(args: argparse.Namespace) -> NoReturn:
    install.require_server()
    from rowdelta.serve import launch
    from rowdelta.serve.core.limits import Limits
    from rowdelta.serve.core.settings import Settings

    settings = Settings(
        _subscription(args, args.device),
        args.name,
        args.host,
        args.port,
        args.workers,
        args.threads,
        args.grace,
        args.trust_ids,
        Limits(args.max_body, args.max_batch, args.max_ids, args.max_pending),
    )
    set_up_process()
    launch.serve(settings, set_up_process)
    launch.exit_now(0)


def follow(args: argparse.Namespace) -> NoReturn:
    subscription = _subscription(args, device=None)
    set_up_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        with subscription.open(num_runners=1, on_failure=lambda _: None) as replica:
            position = replica.follow(subscription.interval).position
            print(f"following from seq {position and position.seq}", flush=True)
            while not needs_reopening(replica):
                time.sleep(1)


def set_up_process() -> None:
    """For a process that has none of the model's code, and logs rowdelta's lines."""
    input_types.use_stand_ins()
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("rowdelta")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
    warnings.simplefilter("ignore", FutureWarning)  # torch's, of its own code


class _Printable(logging.Formatter):
    """A message may quote a log, or a request."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _subscription(args: argparse.Namespace, device: str | None) -> Subscription:
    check_seconds("--interval", args.interval)
    check_seconds("--timeout", args.timeout)
    return Subscription(
        args.log,
        args.program,
        device,
        args.shared,
        args.channel,
        args.timeout,
        args.allow_native,
        args.allow_pickle,
        args.interval,
        tuple(args.allow_op or ()),
    )
