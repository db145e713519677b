"""What freshness costs: replay ratings in time order, and plot bytes shipped against replica loss.

One trainer feeds a real log and replica for each policy. Every batch is scored before it is trained
on. Bytes are those of the data files after the first snapshot.
"""

import argparse
import contextlib
import copy
import json
import statistics
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as logistic_loss
from torchrec.optim import RowWiseAdagrad

import rowdelta
from rowdelta.cli.demo import ratings
from rowdelta.cli.demo.recommender import RatingStream, Recommender

MODES = ("embedding", "momentum_last", "momentum_diff", "rowwise_adagrad")
SHARES = {"top 10%": 0.1, "top 1%": 0.01}
NEVER, FULL, EXACT = "never updated", "full copies", "exact deltas"


def policies(mode: str) -> dict[str, dict]:
    """Publisher options by name. A model has one mode, so each mode gets a replay of its own."""
    ranked = {f"{name}, {mode}": {"top_percentage": share} for name, share in SHARES.items()}
    if mode != "embedding":
        return ranked
    lossy = {
        "int8 rows": {"wire": "int8"},
        "top 10%, embedding, int8": {"wire": "int8", "top_percentage": 0.1},
    }
    return {FULL: {}, EXACT: {}, **lossy, **ranked}


def replay(stream: RatingStream, mode: str, seed: int, args: argparse.Namespace) -> dict[str, dict]:
    torch.manual_seed(seed)
    model = Recommender(stream.num_users, stream.num_items)
    served = {NEVER: copy.deepcopy(model)} if mode == "embedding" else {}
    tables = [*model.users.parameters(), *model.items.parameters()]
    optimizers = [RowWiseAdagrad(tables, lr=0.05), torch.optim.Adam(model.head.parameters(), 0.01)]
    tracker, publishers = rowdelta.track(model, mode, consumers=[]), {}

    def publish() -> None:
        for name, publisher in publishers.items():
            publisher.publish(snapshot=name == FULL)
            publisher.flush()
            served[name].sync()

    with contextlib.ExitStack() as stack:
        for name, options in policies(mode).items():
            log = stack.enter_context(tempfile.TemporaryDirectory())
            publisher = rowdelta.Publisher(tracker, log, snapshot_every=None, **options)
            publishers[name] = stack.enter_context(publisher)
            served[name] = rowdelta.Replica(Recommender(stream.num_users, stream.num_items), log)
        publish()
        first = {name: publisher.bytes_published for name, publisher in publishers.items()}
        losses = dict.fromkeys(served, 0.0)
        for step, events in enumerate(stream.slices(args.batch_size), start=1):
            features, labels = stream.batch(events)
            with torch.no_grad():
                for name, replica in served.items():
                    losses[name] += logistic_loss(replica(features), labels, reduction="sum").item()
            model.zero_grad()
            logistic_loss(model(features), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
            if step % args.publish_every == 0:
                publish()
    shipped = {name: p.bytes_published - first[name] for name, p in publishers.items()}
    return {
        n: {"loss": loss / len(stream), "bytes": shipped.get(n, 0)} for n, loss in losses.items()
    }


def plot(results: dict[str, dict], path: Path) -> None:
    _, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    axes.axhline(results[NEVER]["loss"], color="gray", linestyle="--", label=NEVER)
    for mode, marker in zip(MODES, "os^x", strict=True):
        points = [results[f"{name}, {mode}"] for name in SHARES]
        megabytes, losses = [p["bytes"] / 1e6 for p in points], [p["loss"] for p in points]
        axes.plot(megabytes, losses, marker=marker, linewidth=0.8, label=f"top 1% and 10%, {mode}")
    for name in (FULL, EXACT, "int8 rows", "top 10%, embedding, int8"):
        point = results[name]["bytes"] / 1e6, results[name]["loss"]
        axes.errorbar(
            *point, yerr=results[name]["loss_stdev"], fmt="D", color="black", markersize=5
        )
        label = name.replace(" embedding,", "")
        axes.annotate(label, point, xytext=(0, -15), textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel="megabytes shipped", ylabel="replica's log loss on unseen ratings"
    )
    axes.margins(0.1)
    axes.legend(loc="center right", frameon=False)
    plt.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a MovieLens ratings file")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--publish-every", type=int, default=4)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    args = parser.parse_args()
    torch.set_num_threads(1)

    stream, runs = RatingStream(ratings.read(args.ratings)), {}
    for mode in MODES:
        for seed in range(args.seeds):
            for name, outcome in replay(stream, mode, seed, args).items():
                runs.setdefault(name, []).append(outcome)
    results = {
        name: {
            "bytes": statistics.mean(run["bytes"] for run in outcomes),
            "loss": statistics.mean(run["loss"] for run in outcomes),
            "loss_stdev": statistics.pstdev(run["loss"] for run in outcomes),
        }
        for name, outcomes in runs.items()
    }
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "freshness.json").write_text(json.dumps(results, indent=2))
    plot(results, args.output / "freshness.png")

    full, never = results[FULL], results[NEVER]
    print(
        "| Policy | Shipped | Fewer bytes | Log loss | Share of that drop |\n|---|---|---|---|---|"
    )
    for name, r in results.items():
        fewer = f"{full['bytes'] / r['bytes']:.1f}x" if r["bytes"] else ""
        kept = (never["loss"] - r["loss"]) / (never["loss"] - full["loss"])
        loss = f"{r['loss']:.4f} ± {r['loss_stdev']:.4f}"
        print(f"| {name} | {r['bytes'] / 1e6:.2f} MB | {fewer} | {loss} | {kept:.0%} |")


if __name__ == "__main__":
    main()
