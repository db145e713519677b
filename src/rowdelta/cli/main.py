"""Runs a command line. The exit code is 0 for success, 1 for a failed check, and 2 for an error.

Each command imports what it needs when it runs, since torch and TorchRec take seconds to import.
"""

import argparse
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import rowdelta
from rowdelta._utils import install
from rowdelta._utils.redaction import redacted
from rowdelta.cli.text import printable, with_flags
from rowdelta.errors import RowDeltaError

Command = Callable[[argparse.Namespace], int | None]  # returns the exit code, unless that is 0


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


class _RedactingParser(argparse.ArgumentParser):
    """An argument parser that masks the secrets of any URL that its errors quote."""

    def error(self, message: str) -> NoReturn:
        super().error(" ".join(map(redacted, message.split(" "))))


def _parser() -> argparse.ArgumentParser:
    parser = _RedactingParser("rowdelta", description=rowdelta.__doc__)
    parser.add_argument("--version", action="version", version=rowdelta.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Command, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    demo = command("demo", _demo, "train a recommender, and keep a serving process identical to it")
    demo.add_argument("--ratings", metavar="FILE", help="user, item, rating and time on each line")
    demo.add_argument("--encoding", default="utf-8-sig", help="of that file; default: UTF-8")
    demo.add_argument("--events", type=positive, help="use only the first EVENTS ratings")
    demo.add_argument("--batch-size", type=positive, default=256, help="default: 256")
    demo.add_argument(
        "--publish-every", type=positive, default=4, metavar="STEPS", help="default: 4"
    )
    demo.add_argument(
        "--managed-collision",
        type=positive,
        nargs="?",
        const=1024,
        metavar="ROWS",
        help="map raw item ids into a table of ROWS rows (default: 1024), evicting as it fills",
    )
    demo.add_argument("--output", metavar="DIR", help="keep model.pt2 and the log in DIR")
    demo.add_argument(
        "--serve", action="store_true", help="serve over HTTP, and send requests during training"
    )

    serve = command("serve", _serve, "serve a log's program over the Open Inference Protocol")
    _add_replica_arguments(serve, needs_place=False)
    _add_server_arguments(serve)
    follow = command("follow", _follow, "keep a row store or a shared directory fresh")
    _add_replica_arguments(follow, needs_place=True)

    inspect = command("inspect", _inspect, "describe a .pt2, a log, or one of a log's files")
    inspect.add_argument("path")
    inspect.add_argument("--seq", type=positive, help="of a log, show this commit in full")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    verify = command("verify", _verify, "check a log's chain, checksums and digests")
    compact = command("compact", _compact, "fold a log into one snapshot, and delete older history")
    rollback = command("rollback", _rollback, "publish an earlier state again")
    promote = command("promote", _promote, "point a channel, and so its replicas, at a commit")
    parquet = command("parquet", _parquet, "write the rows of one commit as Parquet")
    for subparser in (verify, compact, rollback, promote, parquet):
        subparser.add_argument("log", help="a directory or an fsspec URL")
    compact.add_argument(
        "--keep-snapshots", type=positive, default=1, metavar="N", help="default: 1"
    )
    compact.add_argument(
        "--keep-seconds", type=float, metavar="S", help="also keep the states of the last S seconds"
    )
    rollback.add_argument("--to", type=positive, required=True, metavar="SEQ")
    rollback.add_argument(
        "--allow-unfenced", action="store_true", help="accept a store that cannot fence the trainer"
    )
    action = promote.add_mutually_exclusive_group(required=True)
    action.add_argument("seq", type=positive, nargs="?", metavar="SEQ", help="the commit")
    action.add_argument("--to", "--seq", type=positive, metavar="SEQ", help="the same")
    action.add_argument("--back", action="store_true", help="undo the channel's last promotion")
    action.add_argument("--drop", action="store_true", help="delete the channel instead")
    promote.add_argument("--channel", default="stable", help="default: stable")
    promote.add_argument(
        "--force", action="store_true", help="the replicas are ready for another kind of program"
    )
    parquet.add_argument("output")
    parquet.add_argument("--seq", type=positive, help="default: the newest")
    parquet.add_argument(
        "--evictions", action="store_true", help="add a null embedding for each evicted raw id"
    )
    return parser


def _add_replica_arguments(parser: argparse.ArgumentParser, needs_place: bool) -> None:
    parser.add_argument("log", help="a directory or an fsspec URL")
    place = parser.add_mutually_exclusive_group(required=needs_place)
    place.add_argument(
        "--shared",
        metavar="DIR",
        help="keep the host's one copy of the tables in DIR, where it outlasts a restart",
    )
    place.add_argument(
        "--row-store", metavar="URL", help="keep the tables in Valkey or Redis: redis://host:6379"
    )
    parser.add_argument(
        "--quantize", choices=["int8", "int4", "fp16"], help="hold the tables in this form"
    )
    parser.add_argument("--channel", help="follow this channel, and not the head")
    parser.add_argument("--program", help="its name, if the log has several")
    parser.add_argument(
        "--interval", type=float, default=0.2, metavar="S", help="between polls; default: 0.2"
    )
    parser.add_argument(
        "--timeout", type=float, default=300, metavar="S", help="for a lock or a file; default: 300"
    )
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="default: info; debug has a line for each delta",
    )
    risk = "whoever can write to the log then runs code here"
    parser.add_argument("--allow-native", action="store_true", help=f"load compiled code: {risk}")
    parser.add_argument("--allow-pickle", action="store_true", help=f"load pickles: {risk}")
    parser.add_argument(
        "--allow-op",
        action="append",
        metavar="OP",
        help="let the program call this op too, such as mylib::hash; may be repeated",
    )


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1. There is no authentication."
    )
    parser.add_argument("--port", type=port, default=8000, help="default: 8000; 0 picks a free one")
    parser.add_argument("--grpc-port", type=port, metavar="PORT", help="serve gRPC too, here")
    parser.add_argument(
        "--batch",
        type=positive,
        metavar="N",
        help="merge concurrent requests into calls of at most N examples",
    )
    parser.add_argument(
        "--client-timeout",
        type=float,
        default=30,
        metavar="S",
        help="to send a request, and to read its reply; default: 30",
    )
    parser.add_argument(
        "--cache-bytes",
        type=positive,
        metavar="N",
        help="of the row store's rows, for all workers together; default: 1073741824",
    )
    parser.add_argument("--name", default="model", help="of the model, in URLs; default: model")
    parser.add_argument("--device", help="default: cpu. A GPU takes one worker.")
    parser.add_argument(
        "--trust-ids", action="store_true", help="on a GPU, if the model maps its ids itself"
    )
    for flag, default, meaning in [
        ("--workers", 1, "processes, which share one copy of the tables"),
        ("--threads", 1, "calls that a worker runs at once"),
        ("--grace", 25, "seconds that requests get to finish after SIGTERM"),
        ("--max-body", 16 << 20, "bytes in a request"),
        ("--max-batch", 8192, "examples in a request"),
        ("--max-ids", 1_000_000, "ids in a request"),
        ("--max-pending", 128, "requests that a worker holds, before it answers 503"),
        ("--max-buffered", 256 << 20, "bytes of those requests and their replies"),
        ("--max-connections", 1024, "idle connections that a worker keeps open"),
    ]:
        text = f"{meaning}; default: {default}"
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=text)


def _with_torchrec(name: str) -> Command:
    """Return a command that imports all of rowdelta when it runs, as ``import rowdelta`` does."""

    def run(args: argparse.Namespace) -> int | None:
        importlib.import_module("rowdelta._api")
        install.require("torchrec")
        return pkgutil.resolve_name(name)(args)

    return run


_demo = _with_torchrec("rowdelta.cli.demo.run:run")
_serve = _with_torchrec("rowdelta.cli.serving:serve")
_follow = _with_torchrec("rowdelta.cli.serving:follow")


def _inspect(args: argparse.Namespace) -> None:
    from rowdelta.cli.render import render
    from rowdelta.inspection import inspect

    facts = inspect(args.path, seq=args.seq)
    print(json.dumps(facts, indent=2) if args.json else render(facts))


def _verify(args: argparse.Namespace) -> int:
    from rowdelta.log.admin.verify import verify

    report = verify(args.log)
    for problem in report.problems:
        print(f"damaged: {printable(problem)}")
    verdict = f"{len(report.problems)} problems" if report.problems else "intact"
    print(f"{verdict}: {report.files_checked} files up to seq {report.head}")
    if report.strays:
        print(f"{len(report.strays)} files belong to no commit, and do no harm")
    return 1 if report.problems else 0


def _compact(args: argparse.Namespace) -> None:
    from rowdelta.log.admin.maintenance import compact

    seq = compact(args.log, args.keep_snapshots, keep_seconds=args.keep_seconds)
    print(f"compacted up to seq {seq}")


def _rollback(args: argparse.Namespace) -> None:
    from rowdelta.log.admin.maintenance import rollback

    seq = rollback(args.log, args.to, allow_unfenced=args.allow_unfenced)
    print(f"seq {seq} holds the state of seq {args.to}")


def _promote(args: argparse.Namespace) -> None:
    from rowdelta.log.admin.promotion import move_channel
    from rowdelta.log.read.channels import drop_channel
    from rowdelta.log.storage.log import Log

    if args.drop:
        drop_channel(args.log, args.channel)
        print(f"channel {args.channel!r} is deleted")
    else:
        promotion = move_channel(Log.at(args.log), args.channel, args.seq or args.to, args.force)
        print(promotion.describe(args.channel))


def _parquet(args: argparse.Namespace) -> None:
    from rowdelta.log.admin.parquet import to_parquet

    count = to_parquet(args.log, args.output, args.seq, evictions=args.evictions)
    print(f"wrote {count:,} rows")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except RowDeltaError as error:
        print(f"rowdelta: {printable(with_flags(str(error)))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`. Python would flush to it once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
