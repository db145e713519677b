"""``rowdelta serve`` and ``rowdelta follow``: the commands that run until they are stopped."""

import argparse
import logging
import signal
import sys
import warnings
from typing import NoReturn

from rowdelta import _install
from rowdelta.arguments import check_seconds
from rowdelta.cli.text import printable
from rowdelta.stream.subscription import Subscription

logger = logging.getLogger(__name__)


def serve(args: argparse.Namespace) -> int:
    _install.require_extra("serve", "starlette", "uvicorn", "prometheus_client")
    from rowdelta.serve import launch
    from rowdelta.serve.limits import Limits
    from rowdelta.serve.settings import Settings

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
    set_up_logging()
    launch.serve(settings, set_up_logging)
    return 0


def follow(args: argparse.Namespace) -> NoReturn:
    subscription = _subscription(args, device=None)
    set_up_logging()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logger.info("opening %r", subscription.url)
    with subscription.open().follow(subscription.interval) as replica:
        position = replica.position
        print(f"following from seq {position and position.seq}", flush=True)
        while True:
            signal.pause()


def set_up_logging() -> None:
    """rowdelta's own lines go to standard error. torch's remarks on its deprecations do not."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("rowdelta")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
    warnings.simplefilter("ignore", FutureWarning)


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
    )
