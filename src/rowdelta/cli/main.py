"""Arguments and exit codes: 0 for success, 1 for a failed check, 2 for an error."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence

import rowdelta
from rowdelta import _install
from rowdelta.cli.render import render
from rowdelta.cli.text import printable

Command = Callable[[argparse.Namespace], int]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rowdelta", description=rowdelta.__doc__)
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
    action = promote.add_mutually_exclusive_group(required=True)
    action.add_argument("seq", type=positive, nargs="?", metavar="SEQ", help="the commit")
    action.add_argument("--to", "--seq", type=positive, metavar="SEQ", help="the same")
    action.add_argument("--drop", action="store_true", help="delete the channel instead")
    promote.add_argument("--channel", default="stable", help="default: stable")
    parquet.add_argument("output")
    parquet.add_argument("--seq", type=positive, help="default: the newest")
    parquet.add_argument(
        "--evictions", action="store_true", help="add a null embedding for each evicted raw id"
    )
    return parser


def _demo(args: argparse.Namespace) -> int:
    if not _install.is_installed("torchrec"):  # no other command needs it
        raise _install.missing("torchrec")
    from rowdelta.cli.demo.run import run

    return run(args)


def _inspect(args: argparse.Namespace) -> int:
    facts = rowdelta.inspect(args.path, seq=args.seq)
    print(json.dumps(facts, indent=2) if args.json else render(facts))
    return 0


def _verify(args: argparse.Namespace) -> int:
    report = rowdelta.verify(args.log)
    for problem in report.problems:
        print(f"damaged: {printable(problem)}")
    verdict = f"{len(report.problems)} problems" if report.problems else "intact"
    print(f"{verdict}: {report.files_checked} files up to seq {report.head}")
    if report.strays:
        print(f"{len(report.strays)} files belong to no commit, and do no harm")
    return 1 if report.problems else 0


def _compact(args: argparse.Namespace) -> int:
    seq = rowdelta.compact(args.log, args.keep_snapshots, keep_seconds=args.keep_seconds)
    print(f"compacted up to seq {seq}")
    return 0


def _rollback(args: argparse.Namespace) -> int:
    print(f"seq {rowdelta.rollback(args.log, args.to)} holds the state of seq {args.to}")
    return 0


def _promote(args: argparse.Namespace) -> int:
    if args.drop:
        rowdelta.drop_channel(args.log, args.channel)
        print(f"channel {args.channel!r} is deleted")
    else:
        seq = rowdelta.promote(args.log, args.seq or args.to, args.channel)
        print(f"channel {args.channel!r} points at seq {seq}")
    return 0


def _parquet(args: argparse.Namespace) -> int:
    count = rowdelta.to_parquet(args.log, args.output, args.seq, evictions=args.evictions)
    print(f"wrote {count:,} rows")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except rowdelta.RowDeltaError as error:
        print(f"rowdelta: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`. Python would flush to it once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
