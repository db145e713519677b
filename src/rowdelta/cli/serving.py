"""``rowdelta serve`` and ``rowdelta follow``: the commands that run until they are stopped."""

import argparse
import logging
import signal
import sys
import time
from typing import NoReturn

from rowdelta._utils import install
from rowdelta._utils.arguments import check_seconds
from rowdelta.cli.text import printable
from rowdelta.ir.pt2 import input_types
from rowdelta.replica.config import ReplicaConfig, needs_reopening


def serve(args: argparse.Namespace) -> NoReturn:
    install.require_server()
    from rowdelta.serve import launch
    from rowdelta.serve.core.settings import RequestLimits, ServerSettings

    settings = ServerSettings(
        _replica_config(args, args.device),
        args.name,
        args.host,
        args.port,
        args.workers,
        args.threads,
        args.grace,
        args.trust_ids,
        RequestLimits(args.max_body, args.max_batch, args.max_ids, args.max_pending),
    )
    set_up_process()
    launch.serve(settings, set_up_process)


def follow(args: argparse.Namespace) -> NoReturn:
    config = _replica_config(args, device=None)
    set_up_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        with config.open_with_retries(num_runners=1, on_failure=lambda _: None) as replica:
            position = replica.follow(config.interval).position
            print(f"following from seq {position and position.seq}", flush=True)
            while not needs_reopening(replica):
                time.sleep(1)


def set_up_process() -> None:
    """Set up logging, and let the process load programs without the model's code."""
    input_types.accept_unknown_types()
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("rowdelta")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)


class _PrintableFormatter(logging.Formatter):
    """Escapes control characters, since a message may quote a log or a request."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _replica_config(args: argparse.Namespace, device: str | None) -> ReplicaConfig:
    check_seconds("--interval", args.interval)
    check_seconds("--timeout", args.timeout)
    return ReplicaConfig(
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
