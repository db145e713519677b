"""Write ir/'s JSON Schemas, and the golden files of a format version that has none yet."""

import json
from pathlib import Path

import msgspec
import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)

import rowdelta
from rowdelta.ir.aot import CompiledSpec
from rowdelta.ir.manifest import Manifest
from rowdelta.specs import FORMAT_VERSION, CollectionSpec
from rowdelta.stream.codec import FileHeader
from rowdelta.stream.log import Commit

IR = Path(__file__).resolve().parent.parent / "ir"
DOCUMENTS = {
    "description": CollectionSpec,
    "manifest": Manifest,
    "compiled": CompiledSpec,
    "commit": Commit,
    "data-file": FileHeader,
}


def schemas() -> dict[str, dict]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | msgspec.json.schema(cls) for name, cls in DOCUMENTS.items()}


class Golden(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ebc = EmbeddingBagCollection([EmbeddingBagConfig(6, 4, "user")])
        self.ec = EmbeddingCollection([EmbeddingConfig(8, 4, "item")])
        self.head = nn.Linear(4, 1)

    def get_accessed_features(self) -> list[rowdelta.AccessedFeatures]:
        return [rowdelta.AccessedFeatures("dense", ["age"])]

    def forward(self, age: torch.Tensor, features: KeyedJaggedTensor) -> torch.Tensor:
        items = self.ec(features)["item"].values().sum(dim=0)
        return self.head(self.ebc(features).values() * age + items)


def write_golden(folder: Path) -> None:
    torch.manual_seed(0)
    model, folder = Golden(), folder.resolve()
    request = {"age": [[0.5], [2.0]], "values": [1, 4, 7, 2, 2], "lengths": [1, 1, 1, 2]}
    age, values, lengths = map(torch.tensor, request.values())
    inputs = age, KeyedJaggedTensor(["user", "item"], values, lengths=lengths)
    program = rowdelta.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of this machine
    folder.mkdir(parents=True)
    rowdelta.save(program, folder / "model.pt2")
    expected = {**request, "output": model(*inputs).tolist()}

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with rowdelta.Publisher(rowdelta.track(model), folder / "log", snapshot_every=2) as publisher:
        for _ in range(4):
            model(*inputs).square().mean().backward()
            optimizer.step()
            publisher.publish()
    expected["final_state"] = {name: t.tolist() for name, t in model.state_dict().items()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name, schema in schemas().items():
        (IR / f"{name}.schema.json").write_text(json.dumps(schema, indent=2) + "\n")
    if not (golden := IR / "golden" / f"v{FORMAT_VERSION}").exists():
        write_golden(golden)
