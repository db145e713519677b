"""A model with every kind of table, and a host for packages that follows ir/package.md alone."""

import json
import zipfile

import safetensors.torch
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

from tests.support import collisions
from tests.support.models import bag, quantized

ODD = 'a"b\\n é'
BIG = 5000  # rows, which take many pages


class Mixed(nn.Module):
    """Several collections, widths and dtypes; tied, skipped and unread tables."""

    def __init__(self, fbgemm=True):
        super().__init__()
        tables = [
            bag("user", ["user"], BIG),
            bag("skipped", ["item"]),
            bag("wide", ["item"], 9, 12),
        ]
        self.ebc = EmbeddingBagCollection(tables)
        self.plain = nn.ModuleDict({ODD: nn.Embedding(600, 3).bfloat16()})
        self.words, self.twin = nn.Embedding(20, 8), nn.EmbeddingBag(20, 8)
        self.twin.weight = self.words.weight
        self.unread = nn.Embedding(7, 5)
        self.head = nn.Linear(8, 1)
        self.register_buffer("scale", torch.rand(8), persistent=False)
        self.packed = self.sorted = self.hashed = None
        if fbgemm:
            packed = EmbeddingBagCollection([bag("a", ["user"], BIG), bag("b", ["item"], 9, 16)])
            self.packed = quantized(nn.Sequential(packed), torch.qint8)[0]
            self.sorted = collisions.Managed(pooled=False)

    def forward(self, features, words, raw):
        outputs = [
            self.ebc(features).values(),
            self.plain[ODD](words).float(),
            self.head(self.words(words) * self.scale),
            self.twin(words[:, None] // 2),
        ]
        self.unread(words % 7)
        if self.packed is not None:
            outputs += [self.packed(features).values(), self.sorted(raw)]
        return tuple(outputs)


class Host:
    """Uses torch, and nothing of rowdelta's. It gives the package tensors of its own."""

    def __init__(self, path, weights):
        load = torch._C._aoti.AOTIModelPackageLoader
        self.code = {
            name: load(str(path), name, False, 1, -1) for name in ("model", "delta", "patch")
        }
        self.facts = self.code["model"].get_metadata()
        with zipfile.ZipFile(path) as file:
            spec = json.loads(file.read("model/extra/rowdelta-compiled.json"))
            stored = safetensors.torch.load(file.read("model/data/rowdelta/state.safetensors"))
        self.constants = {}
        for name, about in spec["constants"].items():
            dtype, device = getattr(torch, about["dtype"]), about["device"]
            tensor = torch.empty_strided(
                about["shape"], about["strides"], dtype=dtype, device=device
            )
            self.constants[name] = tensor.copy_(stored[name]) if name in stored else tensor.zero_()
        self.tensors = {}
        for name in spec["persistent"]:
            place = spec["places"][name]
            constant = self.constants[place["constant"]]
            self.tensors[name] = constant[slice(*place["rows"])] if place["rows"] else constant
            self.tensors[name].copy_(weights[name])
        used = {name: self.constants[name] for name in self.code["model"].get_constant_fqns()}
        self.code["model"].load_constants(used, False, True, True)
        self.state = [self.constants[self.fact("state", n)] for n in self.each("state")]
        self.names = [self.fact("tables", n, "name") for n in self.each("tables")]

    def fact(self, *key):
        return self.facts[".".join(["rowdelta", *map(str, key)])]

    def each(self, key):
        return range(int(self.fact(key)))
