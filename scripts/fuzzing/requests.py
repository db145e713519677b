"""Malformed requests, to programs and to the ops."""

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.inference.modules import quantize_embeddings

import rowdelta
from fuzzing import Case
from fuzzing.damage import damage_list

ROWS, DIM, KEYS = 20, 8, ("a", "b")
MISSHAPEN = (
    ("values", lambda tensor: tensor[None]),
    ("values", lambda tensor: tensor.sum()),
    ("values", lambda tensor: torch.ones(len(tensor) or 9)),
    ("weights", lambda tensor: tensor[None]),
    ("weights", lambda tensor: tensor.sum()),
)


def pooled_tables(weighted: bool = False) -> EmbeddingBagCollection:
    second = PoolingType.SUM if weighted else PoolingType.MEAN
    tables = [
        EmbeddingBagConfig(ROWS, DIM, "a"),
        EmbeddingBagConfig(ROWS, DIM, "b", pooling=second),
    ]
    return EmbeddingBagCollection(tables, is_weighted=weighted)


class Ranker(nn.Module):
    """Looks features up in each way that a collection can."""

    def __init__(self) -> None:
        super().__init__()
        self.pooled, self.weighted = pooled_tables(), pooled_tables(weighted=True)
        self.sequence = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "b")])

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        history = self.sequence(features)["b"]
        rows, lengths = history.values(), history.lengths().long()
        owners = torch.repeat_interleave(lengths, output_size=rows.shape[0])
        summed = rows.new_zeros(lengths.shape[0], DIM).index_add(0, owners, rows)
        pooled = self.pooled(features).values(), self.weighted(features).values()
        return torch.cat([summed, *pooled], dim=1)


class Pooler(nn.Module):
    """The lookups that inverse indices apply to."""

    def __init__(self) -> None:
        super().__init__()
        self.pooled, self.weighted = pooled_tables(), pooled_tables(weighted=True)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return torch.cat([self.pooled(features).values(), self.weighted(features).values()], dim=1)


class Bags(nn.Module):
    """nn.EmbeddingBag in each mode, with and without a last offset."""

    def __init__(self) -> None:
        super().__init__()
        self.closed = nn.EmbeddingBag(ROWS, DIM, mode="max", include_last_offset=True)
        self.mean, self.sum = nn.EmbeddingBag(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM, mode="sum")

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        starts = offsets[:-1]
        return self.mean(ids, starts) + self.sum(ids, starts) + self.closed(ids, offsets)


@dataclass
class Request:
    """A KeyedJaggedTensor as plain lists, which say whether it is valid without torch's help."""

    keys: list[str]
    values: list[int]
    weights: list[float]
    lengths: list[int] | None
    offsets: list[int] | None
    caches: dict[str, Any] = field(default_factory=dict)
    narrow: bool = False  # int32, where the numbers fit
    misshapen: tuple[str, Callable[[Tensor], Tensor]] | None = None

    @staticmethod
    def draw(rng: random.Random, keys: Sequence[str] | None = None) -> "Request":
        if keys is None:
            keys = [*KEYS, *rng.sample(["x", "y"], rng.randint(0, 2))]
            rng.shuffle(keys)
        batch = rng.choice([1, 1, 2, 5])
        lengths = [rng.choice([0, 1, 1, 3]) for _ in range(len(keys) * batch)]
        values = [rng.randrange(ROWS) for _ in range(sum(lengths))]
        offsets = [0, *itertools.accumulate(lengths)]
        request = Request(list(keys), values, [rng.random() for _ in values], lengths, offsets)
        request.narrow = rng.random() < 0.5
        if rng.random() < 0.3:
            request.caches = request.true_caches()
        if dropped := rng.choice(["lengths", "offsets", None]):
            setattr(request, dropped, None)
        return request

    def damage(self, rng: random.Random) -> None:
        lists = [self.values, self.weights, self.lengths, self.offsets, *self.caches.values()]
        lists = [items for items in lists if isinstance(items, list)]
        kind = rng.choice(["list"] * 6 + ["key", "stride", "shape"])
        if kind == "list":
            damage_list(rng.choice(lists), rng)
        elif kind == "key":
            at = rng.randrange(len(self.keys) + 1)
            self.keys[at : at + rng.randint(0, 1)] = rng.sample(["a", "b", "z"], rng.randint(0, 1))
        elif kind == "stride":
            self.caches["stride"] = rng.choice([0, 1, 2, 5, -1, 10**7])
        else:
            self.misshapen = rng.choice(MISSHAPEN)

    def bag_lengths(self) -> list[int]:
        if self.lengths is not None:
            return self.lengths
        return [end - start for start, end in itertools.pairwise(self.offsets or [])]

    def true_caches(self) -> dict[str, Any]:
        lengths = self.bag_lengths()
        stride = len(lengths) // len(self.keys)
        sizes = [sum(lengths[key * stride : (key + 1) * stride]) for key in range(len(self.keys))]
        starts = [0, *itertools.accumulate(sizes)]
        return {"stride": stride, "length_per_key": sizes, "offset_per_key": starts}

    def is_sound(self) -> bool:
        """Whether it is valid, however its keys share the bags."""
        lengths = self.bag_lengths()
        return (
            self.misshapen is None
            and set(KEYS) <= set(self.keys)
            and len(set(self.keys)) == len(self.keys)
            and min(lengths, default=0) >= 0
            and sum(lengths) == len(self.values) == len(self.weights)
            and self.offsets in (None, [0, *itertools.accumulate(lengths)])
        )

    def is_valid(self) -> bool:
        return (
            self.is_sound()
            and len(self.bag_lengths()) % len(self.keys) == 0
            and all(self.true_caches()[name] == value for name, value in self.caches.items())
        )

    def tensor(self, numbers: list[int] | None) -> Tensor | None:
        if numbers is None:
            return None
        fits = self.narrow and all(-(2**31) <= number < 2**31 for number in numbers)
        return torch.tensor(numbers, dtype=torch.int32 if fits else torch.int64)

    def features(self) -> KeyedJaggedTensor:
        tensors = {
            name: self.tensor(getattr(self, name)) for name in ("values", "lengths", "offsets")
        }
        tensors["weights"] = torch.tensor(self.weights, dtype=torch.float32)
        if self.misshapen is not None:
            name, change = self.misshapen
            tensors[name] = change(tensors[name])
        return KeyedJaggedTensor(list(self.keys), **tensors, **copy.deepcopy(self.caches))

    def plain_features(self) -> KeyedJaggedTensor:
        """The same batch in the simplest form, for the eager model."""
        return Request(self.keys, self.values, self.weights, self.bag_lengths(), None).features()


@dataclass
class VariedRequest:
    """A Request whose keys have their own batch sizes, again as plain lists."""

    batch: Request
    strides: list[int]
    inverse: dict[str, list[int]] | None

    @staticmethod
    def draw(rng: random.Random) -> "VariedRequest":
        batch, examples = Request.draw(rng), rng.choice([1, 2, 5])
        batch.caches = {}
        bags, keys = len(batch.bag_lengths()), batch.keys
        cuts = [0, *sorted(rng.sample(range(1, bags), len(keys) - 1)), bags]
        strides = [end - start for start, end in itertools.pairwise(cuts)]
        rows = [
            (key, [rng.randrange(stride) for _ in range(examples)])
            for key, stride in zip(keys, strides, strict=True)
        ]
        rng.shuffle(rows)
        return VariedRequest(batch, strides, dict(rows) if rng.random() < 0.9 else None)

    def damage(self, rng: random.Random) -> None:
        kind = rng.choice(["batch", "strides", "index", "examples", "row"])
        if kind == "batch":
            self.batch.damage(rng)
            self.batch.caches = {}
        elif kind == "strides" or not self.inverse:
            damage_list(self.strides, rng)
        elif kind == "row":
            del self.inverse[rng.choice(list(self.inverse))]
        elif kind == "examples":
            examples = rng.choice([0, 1, 7])
            self.inverse = {key: (row * 7)[:examples] for key, row in self.inverse.items()}
        elif row := rng.choice(list(self.inverse.values())):
            row[rng.randrange(len(row))] = rng.choice([-1, 1, 3, 2**31, 2**63 - 1, -(2**63)])

    def is_valid(self) -> bool:
        keys, bags = self.batch.keys, len(self.batch.bag_lengths())
        if not self.batch.is_sound() or len(self.strides) != len(keys):
            return False
        if min(self.strides) < 0 or sum(self.strides) != bags:
            return False
        stride = dict(zip(keys, self.strides, strict=True))
        if self.inverse is None:
            return len({stride[key] for key in KEYS}) == 1
        rows = [(self.inverse.get(key), stride[key]) for key in KEYS]
        return all(
            row is not None and bool(row) == bool(size) and all(0 <= bag < size for bag in row)
            for row, size in rows
        )

    def features(self, plain: bool = False) -> KeyedJaggedTensor:
        """If ``plain``, in the simplest form, for the eager model."""
        batch = self.batch.plain_features() if plain else self.batch.features()
        inverse = None
        if self.inverse is not None:
            inverse = (
                list(self.inverse),
                torch.tensor(list(self.inverse.values()), dtype=torch.int64),
            )
        return KeyedJaggedTensor(
            batch.keys(),
            batch.values(),
            batch.weights(),
            batch.lengths_or_none(),
            batch.offsets_or_none(),
            stride_per_key_per_rank=torch.tensor(self.strides, dtype=torch.int64).unsqueeze(1),
            inverse_indices=inverse,
        )


def judge(
    served: Callable[[], Tensor],
    eager: Callable[[], Tensor],
    is_valid: bool,
    ids: Iterable[int],
    tolerance: float = 1e-5,
) -> str:
    """Compare one call with the eager model, which only ever sees valid requests."""
    try:
        with torch.no_grad():
            answer = served()
    except rowdelta.ArgumentError:
        if is_valid and all(abs(row) < 2**31 for row in ids):
            raise
        return "refused"
    except (RuntimeError, IndexError):
        if not is_valid or all(0 <= row < ROWS for row in ids):
            raise
        return "id out of range"
    assert is_valid, "a malformed request was answered"
    if not all(0 <= row < ROWS for row in ids):
        return "id out of range"  # of a feature that is not read, or of a quantized table
    torch.testing.assert_close(answer, eager().detach(), atol=tolerance, rtol=tolerance)
    return "right"


def example() -> KeyedJaggedTensor:
    return Request(list(KEYS), [1, 2, 3, 4, 5], [0.5] * 5, [1, 2, 1, 1], None).features()


def damaged_request(rng: random.Random, keys: Sequence[str] | None = None) -> Request:
    """One in four is left whole. Eager TorchRec cannot judge a batch of no examples."""
    while True:
        request = Request.draw(rng, keys)
        for _ in range(rng.choice([0, 1, 1, 2])):
            request.damage(rng)
        if request.bag_lengths() or request.values:
            return request


def features_case(model: nn.Module, program: nn.Module, tolerance: float = 1e-5) -> Case:
    def case(rng: random.Random) -> str:
        request = damaged_request(rng)
        return judge(
            lambda: program(request.features()),
            lambda: model(request.plain_features()),
            request.is_valid(),
            request.values,
            tolerance,
        )

    return case


def varied_example() -> KeyedJaggedTensor:
    batch = Request(list(KEYS), [1, 2, 3, 4, 5], [0.5] * 5, [1, 2, 2], None)
    return VariedRequest(batch, [2, 1], {"a": [1, 0, 1], "b": [0, 0, 0]}).features()


def varied_case(model: nn.Module, program: nn.Module, tolerance: float = 1e-5) -> Case:
    def case(rng: random.Random) -> str:
        request = VariedRequest.draw(rng)
        for _ in range(rng.choice([0, 1, 1, 2])):
            request.damage(rng)
        return judge(
            lambda: program(request.features()),
            lambda: model(request.features(plain=True)),
            request.is_valid(),
            request.batch.values,
            tolerance,
        )

    return case


def offsets_case(model: Bags, program: nn.Module) -> Case:
    def case(rng: random.Random) -> str:
        request = Request.draw(rng, KEYS)
        ids, offsets = request.values, [0, *itertools.accumulate(request.bag_lengths())]
        for _ in range(rng.choice([0, 1, 1, 2])):
            damage_list(rng.choice([ids, offsets]), rng)
        if len(offsets) < 2 and not ids:
            return "skipped"  # a batch of no examples
        is_valid = offsets[:1] == [0] and offsets[-1] == len(ids) and offsets == sorted(offsets)
        args = [torch.tensor(numbers, dtype=torch.int64) for numbers in (ids, offsets)]
        # The model hides the last offset from the tables that run first, and they check their ids.
        in_range = all(0 <= row < ROWS for row in ids)
        if not is_valid and not in_range:
            return "skipped"
        try:
            return judge(lambda: program(*args), lambda: model(*args), is_valid, ids)
        except RuntimeError as error:
            if offsets or "negative dimension" not in str(error):
                raise
            return "empty input sliced"

    return case


def one_of(cases: Sequence[Case]) -> Case:
    return lambda rng: rng.choice(cases)(rng)


def bags_example() -> tuple[Tensor, Tensor]:
    return torch.arange(6), torch.tensor([0, 1, 3, 4, 6])


def requests(folder: Path) -> Case:
    """Loaded, rebuilt and quantized programs."""
    model, bags, path = Ranker().eval(), Bags(), folder / "ranker.pt2"
    rowdelta.save(rowdelta.export(model, (example(),)), path)
    rebuilt = rowdelta.load(path, rebuild=True)
    quantized = quantize_embeddings(copy.deepcopy(model), torch.qint8, inplace=True)
    exported_bags = rowdelta.export(bags, bags_example())
    pooler = Pooler()
    varied = rowdelta.export(pooler, (varied_example(),))
    varied_rebuilt = rowdelta.load(varied, rebuild=True)
    return one_of(
        [
            varied_case(pooler, rowdelta.load(varied)),
            varied_case(pooler, varied_rebuilt),
            varied_case(pooler, quantize_embeddings(varied_rebuilt, torch.qint8, False), 0.02),
            features_case(model, rowdelta.load(path)),
            features_case(model, rebuilt),
            features_case(model, quantize_embeddings(rebuilt, torch.qint8, inplace=False), 0.02),
            features_case(model, rowdelta.load(rowdelta.export(quantized, (example(),))), 0.02),
            offsets_case(bags, rowdelta.load(exported_bags)),
            offsets_case(bags, rowdelta.load(exported_bags.run_decompositions())),
        ]
    )


def ops(folder: Path) -> Case:
    """The lookup op and its backward, called directly."""
    model = pooled_tables(weighted=True)
    tables = [model.embedding_bags[key].weight.detach() for key in KEYS]

    def case(rng: random.Random) -> str:
        request = damaged_request(rng, KEYS)
        lengths = [(length + 2**63) % 2**64 - 2**63 for length in request.bag_lengths()]
        request.keys, request.lengths, request.offsets = list(KEYS), lengths, None
        request.caches = {}
        features = request.features()
        batch = features.values(), features.lengths(), features.weights()
        args = tables, *batch, [0, 0, 0, 1, 1, 0], len(KEYS)
        grad = torch.ones(len(lengths) // len(KEYS), 2 * DIM)

        def eager() -> Tensor:
            return model(request.plain_features()).values()

        def eager_grad() -> Tensor:
            return torch.autograd.grad(eager().sum(), model.embedding_bags["b"].weight)[0]

        facts = request.is_valid(), request.values
        judge(lambda: torch.ops.rowdelta.pooled_lookup_backward(grad, *args)[1], eager_grad, *facts)
        return judge(lambda: torch.ops.rowdelta.pooled_lookup(*args), eager, *facts)

    return case


def compiled_requests(folder: Path) -> Case:
    """Compiled programs, in both lowerings. It takes four compiles to start."""

    def compiled(model: nn.Module, args: Sequence[Any], lowering: Any) -> nn.Module:
        path = folder / f"{type(model).__name__}-{lowering}.pt2"
        rowdelta.aot_compile(model, args, path, lowering=lowering, entry_points=False)
        return rowdelta.aot_load(path)

    model, pooler, bags = Ranker().eval(), Pooler(), Bags()
    return one_of(
        [
            features_case(model, compiled(model, (example(),), "aten")),
            features_case(model, compiled(model, (example(),), "ops")),
            varied_case(pooler, compiled(pooler, (varied_example(),), "aten")),
            offsets_case(bags, compiled(bags, bags_example(), "aten")),
        ]
    )
