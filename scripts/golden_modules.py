"""One golden pickle for each kind of module whose pickle names more of rowdelta's code.

Each takes the same request, and is built from the public API alone.
"""

import copy
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import rowdelta

KEYS, VALUES, LENGTHS = ["user", "item"], [1, 4, 7, 2, 2], [1, 1, 1, 2]
Pair = tuple[nn.Module, nn.Module]  # the module to pickle, and an eager model that equals it


def features() -> KeyedJaggedTensor:
    return KeyedJaggedTensor(KEYS, torch.tensor(VALUES), lengths=torch.tensor(LENGTHS))


def tables() -> list[EmbeddingBagConfig]:
    return [EmbeddingBagConfig(8, 4, key, feature_names=[key]) for key in KEYS]


def managed_collection() -> nn.Module:
    policy = mc_modules.LFU_EvictionPolicy()
    id_map = mc_modules.MCHManagedCollisionModule(8, torch.device("cpu"), policy, 1)
    configs = [EmbeddingBagConfig(8, 4, "item", feature_names=KEYS)]
    maps = mc_modules.ManagedCollisionCollection({"item": id_map}, configs)
    model = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs), maps)
    model(features())  # admits the raw ids
    return model.eval()


class Doubled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ebc = EmbeddingBagCollection(tables())

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.ebc(features).values() * 2


class PlainBags(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.EmbeddingBag(8, 4, include_last_offset=True)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.bags(features.values(), features.offsets())


class Deduplicated(Doubled):
    """Makes inverse indices in ``forward``."""

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        batch = KeyedJaggedTensor(
            KEYS,
            features.values(),
            lengths=features.lengths(),
            stride_per_key_per_rank=[[2], [2]],
            inverse_indices=(KEYS, features.lengths().view(2, 2) - 1),
        )
        return super().forward(batch)


def saved_and_loaded(program: torch.export.ExportedProgram, rebuild: bool = False) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        rowdelta.save(program, Path(folder, "model.pt2"))
        return rowdelta.load(Path(folder, "model.pt2"), rebuild=rebuild)


def loaded(model: nn.Module, rebuild: bool = False, **options: object) -> nn.Module:
    return saved_and_loaded(rowdelta.export(model, (features(),), **options), rebuild)


def wrapped() -> Pair:
    model = EmbeddingBagCollection(tables())
    twin = copy.deepcopy(model)
    rowdelta.track(model)
    return checkpoint_wrapper(model), twin


def program_of(model: nn.Module, rebuild: bool = False, **options: object) -> Pair:
    return loaded(model, rebuild, **options), model


def weightless() -> Pair:
    shell = EmbeddingBagCollection(tables(), device=torch.device("meta"))
    return loaded(shell), EmbeddingBagCollection(tables())


MODULES: dict[str, Callable[[], Pair]] = {
    "wrapped": wrapped,
    "offsets": lambda: program_of(PlainBags()),
    "inverse_indices": lambda: program_of(Deduplicated(), dynamic_shapes={}),
    "rebuilt_inside": lambda: program_of(Doubled(), rebuild=True),
    "rebuilt_whole": lambda: program_of(EmbeddingBagCollection(tables()), rebuild=True),
    "rebuilt_managed": lambda: program_of(managed_collection(), rebuild=True),
    "weightless": weightless,
}


def pooled(output: object) -> torch.Tensor:
    """The embeddings in what one of the modules returns."""
    first = output[0] if isinstance(output, tuple) else output
    return first.values() if isinstance(first, KeyedTensor) else first


def write(folder: Path, names: Iterable[str] = tuple(MODULES)) -> None:
    folder.mkdir()
    expected = {}
    for name in names:
        torch.manual_seed(0)
        module, eager = MODULES[name]()
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(module))
        state = {key: tensor.tolist() for key, tensor in eager.state_dict().items()}
        expected[name] = {"output": pooled(eager(features())).tolist(), "state": state}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
