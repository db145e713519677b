"""``rowdelta serve`` and ``rowdelta follow``: the commands that run until they are stopped."""

import argparse
import contextlib
import functools
import logging
import os
import signal
import sys
import time
from typing import NoReturn

from rowdelta._utils import install
from rowdelta._utils.arguments import check_seconds
from rowdelta.cli.text import printable
from rowdelta.errors import StreamError
from rowdelta.ir.pt2 import input_types
from rowdelta.log.read import channels
from rowdelta.replica.config import ReplicaConfig, needs_reopening
from rowdelta.replica.sync.follower import Follower


def serve(args: argparse.Namespace) -> NoReturn:
    install.require_server()
    if args.grpc_port is not None:
        install.require_extra("grpc", "grpc", "google.protobuf", "tritonclient")
    from rowdelta.serve import launch
    from rowdelta.serve.settings import RequestLimits, ServerSettings

    check_seconds("--client-timeout", args.client_timeout)
    limits = RequestLimits(
        max_body=args.max_body,
        max_batch=args.max_batch,
        max_ids=args.max_ids,
        max_pending=args.max_pending,
        max_buffered=args.max_buffered,
        max_connections=args.max_connections,
        client_timeout=args.client_timeout,
    )
    settings = ServerSettings(
        replica=_replica_config(args, args.device),
        name=args.name,
        host=args.host,
        port=args.port,
        grpc_port=args.grpc_port,
        workers=args.workers,
        threads=args.threads,
        batch=args.batch,
        grace=args.grace,
        trusts_ids=args.trust_ids,
        limits=limits,
    )
    set_up_process(args.log_level)
    launch.serve(settings, functools.partial(set_up_process, args.log_level))


def follow(args: argparse.Namespace) -> NoReturn:
    config = _replica_config(args, device=None)
    set_up_process(args.log_level)
    if config.row_store is not None:
        _follow_into_store(config, config.row_store)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        with config.open_with_retries(num_runners=1) as replica:
            position = replica.follow(config.interval).position
            print(f"following from seq {position and position.seq}", flush=True)
            while not needs_reopening(replica):
                time.sleep(1)


def _follow_into_store(config: ReplicaConfig, row_store: str) -> NoReturn:
    install.require_extra("redis", "redis", "hiredis")
    from rowdelta.row_store.follower import StoreFollower

    if config.channel is not None:
        channels.check_name(config.channel)
    follower = StoreFollower(config.url, row_store, config.channel, config.quantize, config.timeout)
    with contextlib.suppress(StreamError):  # it may be starting too; a bad URL raises
        follower.connect()
    # A normal exit aborts if the thread is inside torch, and a follower may stop at any point.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    Follower(follower.sync, config.interval, follower.log.url, None, lambda: None)
    while follower.position is None:
        time.sleep(0.05)
    print(f"following from seq {follower.position.seq}", flush=True)
    while True:
        time.sleep(1)


def set_up_process(log_level: str) -> None:
    """Set up logging, and let the process load programs without the model's code."""
    input_types.accept_unknown_types()
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("rowdelta")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(log_level.upper())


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
        args.quantize,
        args.row_store,
        getattr(args, "cache_bytes", None),
    )
