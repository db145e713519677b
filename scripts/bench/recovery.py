"""Saving and restoring a trainer through the log, against torch.distributed.checkpoint."""

import ctypes
import gc
import hashlib
import re
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, ms, shard, zipf
from rowdelta.log.storage.store import WatchedStore

_ROWS_OF_2_GB = 300_500  # in each of 26 tables of dim 64
_DIM = 64
_CHANGED = 0.01  # of the rows, between two saves
_SAVES_PER_FULL_STATE = 96  # so that the worst restore reads just under twice the model's bytes


class _Trainer:
    """26 tables on the fused kernel, with row-wise Adagrad."""

    def __init__(self, rows: int, device: torch.device) -> None:
        tables = collection(rows, _DIM, "meta")
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
        self.model = shard(Holder(tables), "tables", device)
        self.state = {"fused": self.model.fused_optimizer}
        self._rows, self._device, self._steps = rows, device, 0

    def step(self) -> None:
        """Train the first Zipf ids that make up ``_CHANGED`` of each table's rows."""
        count, parts = max(1, round(_CHANGED * self._rows)), []
        for _ in range(TABLES):
            self._steps += 1
            drawn = zipf(self._rows, 20 * count, self._steps).tolist()
            parts.append(torch.tensor(list(dict.fromkeys(drawn))[:count]))
        lengths = torch.tensor([len(part) for part in parts])
        keys = [f"f{i}" for i in range(TABLES)]
        batch = KeyedJaggedTensor(keys, torch.cat(parts), lengths=lengths).to(self._device)
        self.model(batch).values().sum().backward()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "fused": self.state["fused"].state_dict()}

    def tensors(self) -> list[torch.Tensor]:
        states = self.state_dict()
        sharded = [*states["model"].values()]
        sharded += [
            value for state in states["fused"]["state"].values() for value in state.values()
        ]
        return [part.tensor.detach() for value in sharded for part in value.local_shards()]

    def fingerprint(self) -> str:
        digest = hashlib.blake2b()
        for tensor in self.tensors():
            digest.update(tensor.cpu().numpy().data)
        return digest.hexdigest()

    def wipe(self) -> None:
        for tensor in self.tensors():
            tensor.data.zero_()


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def _peak_memory(figures: dict[str, float], name: str) -> Iterator[None]:
    """Note by how much the process's resident memory has grown, at its highest."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    yield
    figures[name] = max(figures.get(name, 0), _status("VmHWM") - before)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _save_to_log(
    context: Context, trainer: _Trainer, log: Path, saves: int, **options: Any
) -> tuple[list[float], str]:
    """Publish a snapshot, and ``saves`` deltas of which the last gets a checkpoint.

    Returns:
        The stall of each delta, and the fingerprint of the state before the last.
    """
    tracker, stalls = rowdelta.track(trainer.model), []
    options = {"snapshot_every": saves, "keep_snapshots": None, **options}
    with rowdelta.Publisher(tracker, log, training_state=trainer.state, **options) as publisher:
        publisher.publish(metadata={})
        for number in range(saves):
            publisher.flush()
            if number == saves - 1:
                before_last = trainer.fingerprint()
            trainer.step()
            stalls.append(context.seconds(lambda: publisher.publish(metadata={})))
    tracker.detach()
    return stalls, before_last


def _bytes_read(action: Callable[[], object]) -> int:
    sizes, real = [], WatchedStore._call

    def counted(store: WatchedStore, method: Callable[..., Any], *args: object) -> Any:
        result = real(store, method, *args)
        sizes.append(len(result) if isinstance(result, bytes | memoryview) else 0)
        return result

    with mock.patch.object(WatchedStore, "_call", counted):
        action()
    return sum(sizes)


def recovery(context: Context) -> list[Result]:
    context.require_fbgemm()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    with tempfile.TemporaryDirectory() as folder:  # compiles the kernels, whose memory is no buffer
        _save_to_log(context, small := _Trainer(1000, context.device), Path(folder), 2)
        rowdelta.restore(small.model, folder, training_state=small.state)

    rows, saves = context.scaled(_ROWS_OF_2_GB), context.scaled(_SAVES_PER_FULL_STATE)
    trainer = _Trainer(rows, context.device)
    trainer.step()
    table_bytes = TABLES * rows * _DIM * 4
    model_bytes = sum(tensor.nbytes for tensor in trainer.tensors())
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        log, full = Path(folder, "log"), Path(folder, "full")
        with _peak_memory(figures, "without_checkpoints_memory"):
            _save_to_log(context, trainer, log, saves, snapshot_every=None, file_bytes=8 << 20)
        shutil.rmtree(log)
        with _peak_memory(figures, "saving_memory"):
            stalls, expected = _save_to_log(context, trainer, log, saves)
        first = rowdelta.inspect(log, seq=1)["commits"][0]
        figures["bytes"] = (_size(log) - first["bytes"] - first["training_state"]["bytes"]) / saves

        def restore() -> None:  # at the worst moment: just before the next full state
            rowdelta.restore(trainer.model, log, training_state=trainer.state, seq=saves)

        figures["restore_bytes"] = _bytes_read(restore)

        def save() -> float:
            writer = dcp.FileSystemWriter(full)
            return context.seconds(lambda: dcp.save(trainer.state_dict(), storage_writer=writer))

        def async_save(state_dict: dict[str, Any]) -> float:
            with _peak_memory(figures, "async_save_memory"):
                started, writer = time.perf_counter(), dcp.FileSystemWriter(Path(folder, "async"))
                done: Any = dcp.async_save(state_dict, storage_writer=writer)
                stall = time.perf_counter() - started
                done.result()
            return stall

        def load() -> None:
            dcp.load(states := trainer.state_dict(), checkpoint_id=full)
            trainer.model.load_state_dict(states["model"])
            trainer.state["fused"].load_state_dict(states["fused"])

        def timed(action: Callable[[], None]) -> float:
            trainer.wipe()
            with _peak_memory(figures, f"{action.__name__}_memory"):
                seconds = context.seconds(action)
            if trainer.fingerprint() != expected:
                raise SystemExit(f"{action.__name__} has not given back the trainer's state")
            return seconds

        # For each ShardedTensor, async_save copies the kernel's whole buffer. It is far quicker
        # with the same memory as plain tensors, which are the yardstick.
        figures["async_save_sharded"] = async_save(trainer.state_dict())
        plain = {str(number): tensor for number, tensor in enumerate(trainer.tensors())}
        figures |= context.medians({"save": save, "async_save": lambda: async_save(plain)})
        figures["full_bytes"] = _size(full)
        figures |= context.medians({"restore": lambda: timed(restore), "load": lambda: timed(load)})

    figures |= {"stall": statistics.mean(stalls), "longest_stall": max(stalls)}
    f, work = figures, f"Recovery of {table_bytes / 1e9:.1f} GB"

    def share(name: str) -> str:
        return f"{f[f'{name}_memory'] / table_bytes:.1%}"

    texts = {
        f"bytes for each save, with a full state every {saves}": (
            f"{f['bytes'] / 1e6:.1f} MB, **{f['full_bytes'] / f['bytes']:.1f}x fewer**"
        ),
        "the trainer's stall": (
            f"mean {ms(f['stall'])}, **{f['async_save'] / f['stall']:.0f}x shorter** than "
            f"`async_save`'s {ms(f['async_save'])}; longest {ms(f['longest_stall'])}; of "
            f"ShardedTensors `async_save` takes {ms(f['async_save_sharded'])}, and `save` "
            f"{ms(f['save'])}"
        ),
        "the slowest restore": (
            f"{ms(f['restore'])}, **{f['restore'] / f['load']:.2f}x** `load`'s {ms(f['load'])}; it "
            f"reads {f['restore_bytes'] / model_bytes:.2f}x the model's bytes"
        ),
        "memory beyond the model": (
            f"saving **{share('saving')}** of the tables, or {share('without_checkpoints')} in "
            f"8 MiB files and without checkpoints; restoring **{share('restore')}**; "
            f"`async_save` {share('async_save')}, `load` {share('load')}"
        ),
    }
    return [Result(f"{work}: {name}", text, figures) for name, text in texts.items()]


CASES = [recovery]
