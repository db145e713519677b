"""Deltas of a large managed-collision table."""

import contextlib
import statistics
import tempfile
import threading
import time
from collections.abc import Callable

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import rowdelta
from bench.common import Context, Result, ms

RAW_IDS = 2**60


class Managed(nn.Module):
    """One table behind a full MCH map. It admits ids only after ``train()``."""

    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, 4, "t", feature_names=["f"])]
        policy = mc_modules.DistanceLFU_EvictionPolicy()
        id_map = mc_modules.MCHManagedCollisionModule(rows, device, policy, eviction_interval=1)
        maps = mc_modules.ManagedCollisionCollection({"t": id_map}, tables)
        bags = EmbeddingBagCollection(tables, device=device)
        self.tables = ManagedCollisionEmbeddingBagCollection(bags, maps)
        self.entries = id_map._mch_sorted_raw_ids[:-1], id_map._mch_remapped_ids_mapping[:-1]
        raw_ids, its_rows = self.entries
        raw_ids.copy_(torch.arange(rows - 1) * (RAW_IDS // rows))
        its_rows.copy_(torch.randperm(rows - 1))
        for statistic in id_map._mch_metadata.values():  # as in a checkpoint: these move too
            statistic.random_(1, 1000)
        self.eval()

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.tables(features)[0].values()

    def admit(self, count: int) -> torch.Tensor:
        """New highest ids evict the lowest. That is the worst case: every entry moves."""
        raw_ids, rows = self.entries
        new = raw_ids[-1] + 1 + torch.arange(count, device=raw_ids.device)
        raw_ids.copy_(torch.cat([raw_ids[count:], new]))
        rows.copy_(rows.roll(-count))
        return new


def _features(raw_ids: torch.Tensor) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(["f"], raw_ids, lengths=torch.ones_like(raw_ids))


def _slowest_request(request: Callable[[], object], during: Callable[[], object]) -> float:
    done, latencies = threading.Event(), []

    def serve() -> None:
        while not done.wait(0.001) or not latencies:
            started = time.perf_counter()
            request()
            latencies.append(time.perf_counter() - started)

    server = threading.Thread(target=serve, daemon=True)
    server.start()
    during()
    done.set()
    server.join()
    return max(latencies)


def new_raw_ids(context: Context) -> list[Result]:
    rows = context.scaled(10**7) + 200
    model, target = Managed(rows, context.device), Managed(rows, context.device)
    batch = _features(torch.randint(RAW_IDS, (32,)).to(context.device))
    many, figures = rows // 100, {}
    with (
        tempfile.TemporaryDirectory() as log,
        rowdelta.Publisher(rowdelta.track(model), log) as publisher,
        rowdelta.Replica(target, log) as replica,
    ):
        publisher.publish()
        publisher.flush()
        replica.sync()
        for count in (0, 1, many):
            stalls, waits = [], []
            for _ in range(context.repeats):
                latest = _features(model.admit(count)) if count else batch
                expected = model(latest)
                stalls.append(context.seconds(publisher.publish))
                publisher.flush()
                waits.append(_slowest_request(lambda: replica(batch), replica.sync))
                assert torch.equal(replica(latest), expected)
            figures[f"publish_{count}"] = statistics.median(stalls)
            figures[f"wait_{count}"] = max(waits)
    text = (
        f"**{ms(figures['wait_1'])}**; {ms(figures[f'wait_{many}'])} for {many:,} new ids, and "
        f"{ms(figures['wait_0'])} for none. The map is edited by hand, so the `publish()` of that "
        f"one id scans it, and takes {ms(figures['publish_1'])}."
    )
    return [Result("Slowest request while one new raw id enters a 10M-row MCH map", text, figures)]


def admitted_raw_id(context: Context) -> list[Result]:
    """Training admits one raw id before each publish. The two maps take turns."""
    sizes = {"small": context.scaled(10**5) + 200, "large": context.scaled(10**7) + 200}
    models = {name: Managed(rows, context.device).train() for name, rows in sizes.items()}
    stalls: dict[str, list[float]] = {name: [] for name in sizes}
    with contextlib.ExitStack() as stack:
        publishers = {}
        for name, model in models.items():
            log = stack.enter_context(tempfile.TemporaryDirectory())
            publishers[name] = stack.enter_context(rowdelta.Publisher(rowdelta.track(model), log))
            publishers[name].publish()
            publishers[name].flush()
        for _ in range(context.repeats + 1):
            new = torch.randint(RAW_IDS, (1,)).to(context.device)
            for model in models.values():
                model(_features(new))
                assert new in model.entries[0]
            for name, publisher in publishers.items():
                stalls[name].append(context.seconds(publisher.publish))
                publisher.flush()
    figures = {name: statistics.median(seconds[1:]) for name, seconds in stalls.items()}
    text = (
        f"**{figures['large'] / figures['small']:.1f}x** the time with 100,000 rows: "
        f"{ms(figures['large'])} against {ms(figures['small'])}"
    )
    return [Result("`publish()` of one new raw id in a 10M-row MCH map", text, figures)]


def unread_consumer(context: Context) -> list[Result]:
    rows = context.scaled(10**6)
    model = Managed(rows, context.device)
    tracker = rowdelta.track(model)

    def publish(count: int) -> float:
        model(_features(torch.randint(RAW_IDS, (count,)).to(context.device)))
        seconds = context.seconds(publisher.publish)
        publisher.flush()
        return seconds

    def typical() -> float:
        return statistics.median(publish(100) for _ in range(4 * context.repeats))

    with tempfile.TemporaryDirectory() as log, rowdelta.Publisher(tracker, log) as publisher:
        publish(100)
        figures = {"empty": typical()}
        for _ in range(3):
            publish(rows)
        figures["filled"] = typical()
    (unread,) = tracker.get_raw_ids().values()
    assert len(unread.raw_ids) >= 3 * rows
    text = (
        f"**{figures['filled'] / figures['empty']:.2f}x** the time with none: "
        f"{ms(figures['filled'])} against {ms(figures['empty'])}"
    )
    return [Result("`publish()` of a 1M-row MCH table, with 3M raw ids unread", text, figures)]


CASES = [new_raw_ids, admitted_raw_id, unread_consumer]
