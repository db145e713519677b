"""Write the files that later releases must open, into a new folder such as ir/golden/v2.

It uses the public API alone, but for the row store's follower, and needs valkey-server.
"""

import argparse
import copy
import functools
import io
import json
import lzma
import pickle
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import fsspec
import golden_modules
import surface
import torch
import torchrec.fx
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.models.dlrm import SparseArch
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import rowdelta
import valkey_nodes

MEMORY_LOG = "memory://golden-log"
REQUEST = {"age": [[0.5], [2.0]], "values": [1, 4, 7, 2, 2], "lengths": [1, 1, 1, 2]}


def request() -> tuple[torch.Tensor, KeyedJaggedTensor]:
    age, values, lengths = map(torch.tensor, REQUEST.values())
    return age, KeyedJaggedTensor(["user", "item"], values, lengths=lengths)


def as_lists(model: nn.Module) -> dict[str, list]:
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


class Golden(nn.Module):
    def __init__(self, items: int = 8) -> None:
        super().__init__()
        self.ebc = EmbeddingBagCollection([EmbeddingBagConfig(6, 4, "user")])
        self.ec = EmbeddingCollection([EmbeddingConfig(items, 4, "item")])
        self.head = nn.Linear(4, 1)

    def get_accessed_features(self) -> list[rowdelta.AccessedFeatures]:
        return [rowdelta.AccessedFeatures("dense", ["age"])]

    def forward(self, age: torch.Tensor, features: KeyedJaggedTensor) -> torch.Tensor:
        items = self.ec(features)["item"].values().sum(dim=0)
        return self.head(self.ebc(features).values() * age + items)


class Counting(nn.Module):
    """Has managed collision, and a buffer that each call changes."""

    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(8, 4, "item", feature_names=["user", "item"])]
        policy = mc_modules.LFU_EvictionPolicy()
        id_map = mc_modules.MCHManagedCollisionModule(8, torch.device("cpu"), policy, 1)
        maps = mc_modules.ManagedCollisionCollection({"item": id_map}, tables)
        self.mc = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(tables), maps)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, age: torch.Tensor, features: KeyedJaggedTensor) -> torch.Tensor:
        self.calls.add_(1)
        return self.mc(features)[0].values() * age


def write_program_and_log(folder: Path) -> None:
    torch.manual_seed(0)
    model, inputs = Golden(), request()
    program = rowdelta.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of this machine
    rowdelta.save(program, folder / "model.pt2")
    expected = {**REQUEST, "output": model(*inputs).tolist()}

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with rowdelta.Publisher(rowdelta.track(model), folder / "log", snapshot_every=2) as publisher:
        for _ in range(4):
            model(*inputs).square().mean().backward()
            optimizer.step()
            publisher.publish()
    expected["final_state"] = as_lists(model)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_deployment(folder: Path) -> None:
    """A log with a resumed run, a second program, a rollback and a channel."""
    torch.manual_seed(0)
    log, inputs, outputs = folder / "log", request(), {}

    def train(model: nn.Module, steps: range) -> None:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"program": rowdelta.export(model, inputs), "keep_snapshots": None}
        with rowdelta.Publisher(rowdelta.track(model), log, resume=True, **options) as publisher:
            for step in steps:
                optimizer.zero_grad()
                model(*inputs).square().mean().backward()
                optimizer.step()
                seq = publisher.publish(metadata={"step": step})
                outputs[seq] = {"step": step, "output": model(*inputs).tolist()}

    first, restored = Golden(), Golden()
    train(first, range(2))
    restored.load_state_dict(first.state_dict())
    train(restored, range(2, 4))
    train(Golden(items=12), range(4, 6))
    outputs[rowdelta.rollback(log, 3)] = outputs[3]
    rowdelta.promote(log, 4)
    expected = {**REQUEST, "seqs": outputs, "stable": 4}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_training_state(folder: Path) -> None:
    """A log of format 3, and where one more step takes the trainer that is restored from it."""
    torch.manual_seed(0)
    model = Golden()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    state = {"optimizer": optimizer, "scheduler": scheduler, "rng": torch.default_generator}
    options = {"training_state": state, "snapshot_every": 2}
    with rowdelta.Publisher(rowdelta.track(model), folder / "log", **options) as publisher:
        for step in range(4):
            noisy_step(model, optimizer, scheduler)
            publisher.publish(metadata={"step": step})
    noisy_step(model, optimizer, scheduler)
    (folder / "expected.json").write_text(json.dumps({"next_state": as_lists(model)}) + "\n")


def noisy_step(model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    optimizer.zero_grad()
    (model(*request()) - torch.rand(2, 1)).square().mean().backward()
    optimizer.step()
    scheduler.step()


def write_row_store(folder: Path) -> None:
    """The keys of a store that is at seq 3 of the deployment's log, in floats and in int8."""
    from rowdelta.row_store.follower import StoreFollower

    copy_to_memory(folder / "deployment" / "log")
    with tempfile.TemporaryDirectory() as scratch, valkey_nodes.Nodes(scratch) as nodes:
        for seq in (1, 3):
            rowdelta.promote(MEMORY_LOG, seq)
            for quantize in (None, "int8"):
                StoreFollower(MEMORY_LOG, nodes.url, "stable", quantize, delay=0).sync()
        client, keys = nodes.all[0].client, {}
        for key in sorted(client.keys("*")):
            if client.type(key) == b"hash":
                keys[key.decode()] = {
                    k.decode(): v.decode() for k, v in client.hgetall(key).items()
                }
            else:
                keys[key.decode()] = client.get(key).hex()
    (folder / "row-store.json").write_text(json.dumps(keys, indent=1) + "\n")


def copy_to_memory(log: Path) -> None:
    """A store names its log's address, which must be the same wherever the files are read."""
    files = fsspec.get_mapper(MEMORY_LOG)
    files.clear()
    files.update(fsspec.get_mapper(str(log)))


def write_pickles(folder: Path) -> None:
    """The models are made of torch's and TorchRec's classes, which any process can unpickle."""
    torch.manual_seed(0)
    tables = [EmbeddingBagConfig(6, 4, "user"), EmbeddingBagConfig(8, 4, "item")]
    trainer = SparseArch(EmbeddingBagCollection(tables))
    trainer.words, trainer.tags = nn.Embedding(5, 2), nn.EmbeddingBag(5, 2)
    trainer.head = nn.Linear(2, 1)
    _, features = request()
    declared = [rowdelta.AccessedFeatures("dense", ["age"])]
    trainer.get_accessed_features = functools.partial(list, declared)
    model = copy.deepcopy(trainer)
    program = golden_modules.saved_and_loaded(rowdelta.export(trainer, (features,)))
    rowdelta.track(model, "embedding")
    tracker, optimizer = rowdelta.track(trainer), torch.optim.SGD(trainer.parameters(), 0.1)

    def next_delta() -> rowdelta.Delta:
        trainer(features).sub(1).square().sum().backward()
        optimizer.step()
        return tracker.get_delta()

    first = next_delta()
    rowdelta.apply_delta(model, first)
    rowdelta.apply_delta(program, first)
    expected = {**REQUEST, "output": trainer(features).tolist()}
    second = next_delta()
    expected["final_state"] = as_lists(trainer)

    traced = nn.Sequential(EmbeddingBagCollection(tables))
    rowdelta.track(traced)
    expected["traced_output"] = traced(features).values().tolist()

    counting = Counting()
    counting(*request())  # admits the raw ids
    fixed_sizes = rowdelta.export(counting.eval(), request(), dynamic_shapes={})
    managed = golden_modules.saved_and_loaded(fixed_sizes.run_decompositions())
    expected["managed_output"] = counting(*request()).tolist()

    folder.mkdir()
    pickles = {
        "model": model,
        "program": program,
        "delta": second,
        "traced": torchrec.fx.symbolic_trace(traced),
        "managed": managed,
    }
    for name, value in pickles.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_package(folder: Path) -> None:
    """A compiled package for any x86-64 CPU. It loads under the torch that compiled it."""
    torch.manual_seed(0)
    model, inputs = Golden(), request()
    portable = {
        "cpp.march": "x86-64",
        "cpp.vec_isa_ok": False,
        "aot_inductor.precompile_headers": False,
    }
    folder.mkdir()
    package = folder / "model.pt2"
    rowdelta.aot_compile(model, inputs, package, inductor_configs=portable)
    (folder / "model.pt2.xz").write_bytes(lzma.compress(without_own_paths(package)))
    package.unlink()
    expected = {**REQUEST, "output": model(*inputs).tolist(), "torch": torch.__version__}

    retrained = Golden()
    expected |= {"other_state": as_lists(retrained), "other_output": retrained(*inputs).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def without_own_paths(package: Path) -> bytes:
    """The compiler's command lines and messages name this machine's folders. Lengths must stay."""
    folders = "|".join(
        map(re.escape, [sys.prefix, sys.base_prefix, f"{tempfile.gettempdir()}/torch"])
    )
    pattern, cleaned = re.compile(rf"({folders})\w*".encode()), io.BytesIO()
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(cleaned, "w") as new:
        for member in old.infolist():
            new.writestr(
                member, pattern.sub(lambda m: b"/".ljust(len(m[0]), b"x"), old.read(member))
            )
    return cleaned.getvalue()


def write_inspections(folder: Path) -> None:
    """What ``rowdelta inspect --json`` prints for each kind of file."""
    paths = [folder / "model.pt2", folder / "log"]
    paths += [max((folder / "log" / name).iterdir()) for name in ("commits", "data")]
    printed = {}
    for path in paths:
        command = [sys.executable, "-m", "rowdelta", "inspect", "--json", str(path)]
        printed[str(path.relative_to(folder))] = json.loads(subprocess.check_output(command))
    (folder / "inspect.json").write_text(json.dumps(printed) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True)  # golden files are never written twice
    write_program_and_log(folder)
    write_deployment(folder / "deployment")
    write_training_state(folder / "training-state")
    write_row_store(folder)
    write_pickles(folder / "pickles")
    golden_modules.write(folder / "modules")
    write_package(folder / "package")
    write_inspections(folder)
    (folder / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    main()
