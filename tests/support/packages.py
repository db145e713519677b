"""A model with every kind of table, and hosts for packages that follow ir/package.md alone."""

import json
import random
import subprocess
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, PoolingType

import rowdelta
from tests.support.models import collisions
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import bag, quantized
from tests.support.oracles import looked_up

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
ODD = 'a"b\\n é'
BIG = 20_000  # rows, whose marks take several pages
MANAGED = "managed.mc._embedding_module.embeddings.t"
RAW_IDS = [-(2**62), 5, 77, 2**40]  # they own its first rows


def unquantized_tables():
    return EmbeddingBagCollection([bag("a", ["user"], BIG), bag("b", ["item"], 50)])


def quantized_tables(collection):
    return quantized(nn.Sequential(collection), torch.qint8)[0]


class Mixed(nn.Module):
    """Several collections, widths and dtypes; tied, skipped and unused tables.

    With ``fbgemm`` it also has quantized tables, and one with managed collision.
    """

    def __init__(self, fbgemm=True):
        super().__init__()
        self.ebc = EmbeddingBagCollection(
            [
                bag("wide", ["item", "user"], BIG, 12, pooling=PoolingType.MEAN),
                bag("skipped", ["item"]),
                bag("user", ["user"], BIG),
            ]
        )
        self.plain = nn.ModuleDict({ODD: nn.Embedding(600, 3).bfloat16()})
        self.unused = nn.Embedding(20, 5)
        self.words, self.twin = nn.Embedding(20, 8), nn.EmbeddingBag(20, 8)
        self.twin.weight = self.words.weight
        self.head = nn.Linear(8, 1)
        self.register_buffer("scale", torch.linspace(1, 2, 8), persistent=False)
        self.features = {
            "ebc.embedding_bags.wide": ["item", "user"],
            "ebc.embedding_bags.user": ["user"],
            f"plain.{ODD}": ["words"],
            "words": ["words"],
            "twin": ["halves"],
        }
        self.packed = self.managed = None
        if fbgemm:
            self.packed = quantized_tables(unquantized_tables())
            self.managed = collisions.Managed(pooled=False)
            self.features |= {
                "packed.embedding_bags.a": ["user"],
                "packed.embedding_bags.b": ["item"],
                MANAGED: ["rows"],
            }

    def forward(self, features, words, raw=None):
        self.unused(words)
        outputs = [
            self.ebc(features).values(),
            self.plain[ODD](words).float(),
            self.head(self.words(words) * self.scale),
            self.twin(words[:, None] // 2),
        ]
        if self.packed is not None:
            outputs += [self.packed(features).values(), self.managed(raw)]
        return tuple(outputs)


def mixed(seed, device="cpu", fbgemm=True):
    torch.manual_seed(seed)
    model = Mixed(fbgemm).eval().to(device)
    if fbgemm:
        id_map = model.managed.get_submodule(collisions.MAP)
        id_map._mch_sorted_raw_ids[: len(RAW_IDS)] = torch.tensor(RAW_IDS)
    rowdelta.track(model, skip=["ebc.embedding_bags.skipped"])
    return model


def mixed_request(model, seed, batch=3, most=3):
    """The arguments, the same as flat tensors, and the ids of each table that they look up."""
    rng, device = random.Random(seed), model.scale.device
    bags = random_bags(seed, batch, most, features=["user", "item"])
    bags["user"] = [[(BIG - 1 - 397 * i) for i in ids] for ids in bags["user"]]
    words = [rng.randrange(20) for _ in range(batch)]
    rows = [rng.randrange(len(RAW_IDS)) for _ in range(batch)]
    features = kjt(bags).to(device)
    arguments = [features, torch.tensor(words, device=device)]
    flat = [features.values(), features.lengths(), arguments[1]]
    if model.managed is not None:
        arguments.append(collisions.features([RAW_IDS[row] for row in rows]))
        flat += [arguments[2].values(), arguments[2].lengths()]
    bags |= {"words": [words], "halves": [[word // 2 for word in words]], "rows": [rows]}
    return tuple(arguments), flat, looked_up(model.features, bags)


def exported_state(model):
    """The ``state_dict`` of its program, which names a quantized collection's bytes."""
    return rowdelta.export(model, mixed_request(model, 0)[0]).state_dict


class Host:
    """Runs a package without weights, on tensors of its own, and with nothing but torch."""

    def __init__(self, path, weights, allocate=torch.empty):
        self.model, self.delta, self.patch = (
            torch._C._aoti.AOTIModelPackageLoader(str(path), name, False, 1, -1)
            for name in ("model", "delta", "patch")
        )
        self.metadata = self.model.get_metadata()
        with zipfile.ZipFile(path) as file:
            spec = json.loads(file.read("model/extra/rowdelta-compiled.json"))
            stored = safetensors.torch.load(file.read("model/data/rowdelta/state.safetensors"))
        self.constants = {}
        for name, about in spec["constants"].items():
            size, dtype = torch.Size(about["shape"]).numel(), getattr(torch, about["dtype"])
            memory = allocate(size, dtype=dtype, device=about["device"]).zero_()
            self.constants[name] = memory.as_strided(about["shape"], about["strides"])
            if about["source"] == "file":
                self.constants[name].copy_(stored[name])
        self.tensors = {}
        for name in spec["persistent"]:
            place = spec["places"][name]
            constant = self.constants[place["constant"]]
            self.tensors[name] = constant[slice(*place["rows"])] if place["rows"] else constant
            self.tensors[name].copy_(weights[name].detach())
        used = {name: self.constants[name] for name in self.model.get_constant_fqns()}
        self.model.load_constants(used, False, True, True)
        self.state = [self.constants[self.fact("state", n)] for n in self.each("state")]
        self.names = [self.fact("tables", n, "name") for n in self.each("tables")]

    def fact(self, *key):
        return self.metadata[".".join(["rowdelta", *map(str, key)])]

    def each(self, key):
        return range(int(self.fact(key)))

    def take(self):
        """The delta, as a list of tensors for each group."""
        flat = iter(self.delta.run(self.state))
        sizes = [int(self.fact("groups", group, "tensors")) for group in self.each("groups")]
        return [[next(flat) for _ in range(size)] for size in sizes]

    def apply(self, groups):
        return self.patch.run(self.state + [tensor for group in groups for tensor in group])[0]

    def ids_in(self, groups):
        ids = {}
        for tables, its_ids, *_ in groups:
            for table, row in zip(tables.tolist(), its_ids.tolist(), strict=True):
                ids.setdefault(self.names[table], []).append(row)
        return ids

    def group_of(self, name):
        return int(self.fact("tables", self.names.index(name), "group"))


def check_deltas_between_hosts(path, model, other):
    """``model`` and ``other`` differ in their tables alone."""
    source, target = Host(path, exported_state(model)), Host(path, exported_state(other))
    for seed, shape in enumerate([(3, 3), (1, 1), (1, 0), (40, 5)]):
        arguments, flat, ids = mixed_request(model, seed, *shape)
        expected = list(model(*arguments))
        torch.testing.assert_close(source.model.run(flat), expected)
        delta = source.take()
        assert source.ids_in(delta) == {name: rows for name, rows in ids.items() if rows}
        assert source.ids_in(source.take()) == {}

        if seed == 0:
            assert not any(map(torch.equal, target.model.run(flat), expected))
        skipped = "ebc.embedding_bags.skipped.weight"
        target.tensors[skipped].copy_(source.tensors[skipped])
        assert target.apply(delta) == sum(map(len, ids.values()))
        torch.testing.assert_close(target.model.run(flat), expected)

    before = {name: tensor.clone() for name, tensor in target.constants.items()}
    assert target.apply(source.take()) == 0
    assert all(torch.equal(before[name], target.constants[name]) for name in before)


def check_bad_patches(path, model, knows_the_text):
    """The fault is in a late group, so a patch that wrote as it went would be caught."""
    host = Host(path, exported_state(model))
    host.model.run(mixed_request(model, 1, batch=30)[1])
    good, last = host.take(), host.group_of(f"plain.{ODD}")
    for group in good:
        group[2].fill_(3)
    tables, ids, rows = good[last]
    before = {name: tensor.clone() for name, tensor in host.constants.items()}

    def ending(tensor, value):
        return torch.cat([tensor[:-1], tensor.new_tensor([value])])

    for fault, bad in [
        *[("out of range", [tables, ending(ids, i), rows]) for i in (-1, 600, 2**63 - 1)],
        *[("table number", [ending(tables, t), ids, rows]) for t in (-1, 0, 2**40)],
        ("twice", [tables, ending(ids, ids[0].item()), rows]),
        ("length", [tables, ids, rows[:-1]]),
        ("length", [tables[:0], ids, rows]),
        ("length", [tables, ids[:1], rows]),
    ]:
        with pytest.raises(RuntimeError, match=fault if knows_the_text else None):
            host.apply([*good[:last], bad, *good[last + 1 :]])
        assert all(torch.equal(before[name], host.constants[name]) for name in before)

    one_row = [[tensor[:0] for tensor in group] for group in good]
    one_row[last] = [tables[:1], ids.new_tensor([599]), rows[:1]]
    assert host.apply(one_row) == 1
    expected = model.plain[ODD].weight.detach().clone()
    expected[599] = 3
    assert torch.equal(host.tensors[f"plain.{ODD}.weight"], expected)


def check_cpp_host(path, model, tables, requests, folder):
    """``requests`` holds the model's arguments, the same as flat tensors, and their bags."""
    host = folder / "host"
    subprocess.run([EXAMPLE / "build.sh", Path(torch.__file__).parent, host], check=True)
    libraries = subprocess.run(["ldd", host], check=True, capture_output=True, text=True).stdout
    assert "libtorch_cpu" in libraries and "libpython" not in libraries

    lines = [
        [str(tensor.dtype).removeprefix("torch."), tensor.dim(), *tensor.shape, *values]
        for _, flat, _ in requests
        for tensor in flat
        for values in [tensor.flatten().tolist()]
    ]
    text = "".join(" ".join(map(str, line)) + "\n" for line in lines)
    done = subprocess.run([host, path], input=text, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    printed = {}
    for line in done.stdout.splitlines():
        label, _, numbers = line.partition(":")
        printed.setdefault(label, []).extend(map(float, numbers.split()))
    printed = {label: torch.tensor(numbers) for label, numbers in printed.items()}

    answers = torch.cat([model(*arguments).flatten().cpu() for arguments, _, _ in requests])
    ids = looked_up(tables, *[bags for _, _, bags in requests])
    rows = {
        f"{name} {row}": model.get_submodule(name).weight[row].cpu()
        for name in ids
        for row in ids[name]
    }
    assert not torch.allclose(printed.pop("blank"), answers)
    count = torch.tensor([float(len(rows))])
    expected = {"first": answers, **rows, "patched rows": count, "second": answers}
    torch.testing.assert_close(printed, expected)
