"""Write the files that later releases must open, into a new folder such as ir/golden/v2.

It uses the public API alone.
"""

import argparse
import copy
import functools
import json
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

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
    (folder / "model.pt2.xz").write_bytes(lzma.compress(package.read_bytes()))
    package.unlink()
    expected = {**REQUEST, "output": model(*inputs).tolist(), "torch": torch.__version__}

    retrained = Golden()
    expected |= {"other_state": as_lists(retrained), "other_output": retrained(*inputs).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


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
    write_pickles(folder / "pickles")
    golden_modules.write(folder / "modules")
    write_package(folder / "package")
    write_inspections(folder)
    (folder / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    main()
