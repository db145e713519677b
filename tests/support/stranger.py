"""A reader of the log, written from ir/log.md alone. It imports nothing from rowdelta."""

import base64
import json
import re
import struct
import urllib.parse

import safetensors.torch
import torch
import xxhash

GOLDEN, MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def key(n):
    x = (n + 1) * GOLDEN & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return (x ^ x >> 31) | 1


def word(value):
    single = struct.pack("<f", value)
    (bits32,), (rounded,) = struct.unpack("<i", single), struct.unpack("<f", single)
    exact, inexact = struct.unpack("<qq", struct.pack("<dd", value, rounded))
    return bits32 + GOLDEN * (exact - inexact)


def table_hash(values, raw_ids):
    total = 0
    for row, (cells, raw_id) in enumerate(zip(values.tolist(), raw_ids.tolist(), strict=True)):
        columns = sum(key(2 * column + 3) * word(value) for column, value in enumerate(cells))
        total += key(2 * row) * (key(1) * raw_id + columns)
    return f"{total & MASK:016x}"


def bytes_of(tensor):
    return bytes(tensor.reshape(-1).view(torch.uint8).tolist())


def fingerprint(model):
    parts = [sorted(model["tables"].items()), sorted(model["dense"].items())]
    text = json.dumps([*parts, sorted(model["id_maps"])], ensure_ascii=False, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


class Reader:
    """Holds the state at ``position``. Tables are float64, which has room for every dtype."""

    def __init__(self, folder):
        self.folder = folder
        self.position = self.commit = self.digests = None
        self.tables, self.raw_ids, self.dense = {}, {}, {}
        self.state_tables, self.state_dense = {}, {}

    def seqs(self, kind):
        names = [path.name for path in self.folder.glob(f"{kind}/*")]
        return [int(name[:20]) for name in names if re.fullmatch(r"\d{20}\.json", name)]

    def record(self, kind, seq):
        """None if it is missing or damaged."""
        path = self.folder / kind / f"{seq:020d}.json"
        data = path.read_bytes() if path.exists() else b""
        sealed = re.fullmatch(rb'\{"checksum":"(\w{32})","commit":(.*)\}\n', data)
        if sealed is None or xxhash.xxh3_128_hexdigest(sealed[2]) != sealed[1].decode():
            return None
        commit = json.loads(sealed[2])
        assert commit["format_version"] <= 3
        return commit if commit["seq"] == seq else None

    def channel(self, name):
        file = f"{urllib.parse.quote(name, safe='')}.json"
        pointer = json.loads((self.folder / "channels" / file).read_bytes())
        text = f"{pointer['run_id']}/{pointer['seq']}"
        assert xxhash.xxh3_128_hexdigest(text.encode()) == pointer["checksum"]
        return pointer["seq"]

    def program(self, name):
        file = self.commit["programs"][name]
        data = (self.folder / "programs" / f"{file['checksum']}.pt2").read_bytes()
        assert (len(data), xxhash.xxh3_128_hexdigest(data)) == (file["size"], file["checksum"])
        return data

    def deltas(self, position, goal):
        """None unless they lead from ``position`` to the goal."""
        chain = []
        while position is not None and position[1] < goal:
            commit = self.record("commits", position[1] + 1)
            if commit is None or commit["kind"] != "delta":
                return None
            if (commit.get("resumes") or commit["run_id"]) != position[0]:
                return None
            chain.append(commit)
            position = commit["run_id"], commit["seq"]
        last = self.record("commits", goal) or self.record("checkpoints", goal)
        return chain if last and position == (last["run_id"], goal) else None

    def way(self, goal):
        chain = self.deltas(self.position, goal)
        if chain is not None:
            return chain
        for seq in sorted({*self.seqs("commits"), *self.seqs("checkpoints")}, reverse=True):
            for kind in ("checkpoints", "commits"):
                commit = self.record(kind, seq)
                if commit is not None and commit["kind"] == "snapshot":
                    chain = self.deltas((commit["run_id"], seq), goal)
                    if chain is not None:
                        return [commit, *chain]
        raise LookupError(f"nothing leads to seq {goal}")

    def sync(self, goal=None):
        """Returns the kinds of the commits that it has applied."""
        commits = self.way(goal or max(self.seqs("commits") + self.seqs("checkpoints")))
        for commit in commits:
            self.apply(commit)
            self.check()
        return [commit["kind"] for commit in commits]

    def apply(self, commit):
        if commit["kind"] == "snapshot":
            self.model = commit["model"]
            shapes = self.model["tables"].items()
            self.tables = {fqn: torch.full(shape, torch.nan).double() for fqn, shape in shapes}
            self.raw_ids = {fqn: torch.zeros(rows, dtype=torch.int64) for fqn, (rows, _) in shapes}
            self.dense = {}
        assert commit["fingerprint"] == fingerprint(self.model)
        for file in commit["files"]:
            self.apply_file(file, self.tables, self.dense)
        if state := commit.get("training_state"):
            for name in state["whole_tables"]:
                self.state_tables[name] = torch.full(state["tables"][name], torch.nan).double()
            for file in state["files"]:
                self.apply_file(file, self.state_tables, self.state_dense)
        digests = commit.get("digests")
        if digests and commit["kind"] == "delta" and not commit.get("resumes"):
            digests = {part: self.digests[part] | digests[part] for part in ("tables", "dense")}
        self.position, self.commit = (commit["run_id"], commit["seq"]), commit
        self.digests = digests

    def apply_file(self, file, tables, dense):
        data = (self.folder / "data" / file["name"]).read_bytes()
        assert (len(data), xxhash.xxh3_128_hexdigest(data)) == (file["size"], file["checksum"])
        head = data[: 8 + int.from_bytes(data[:8], "little")]
        header = json.loads(json.loads(head[8:])["__metadata__"]["rowdelta"])
        tensors = safetensors.torch.load(data)
        if index := file.get("index"):
            assert len(head) == index["head_size"]
            assert xxhash.xxh3_128_hexdigest(head) == index["head_checksum"]
            found = {name: xxhash.xxh3_64_hexdigest(bytes_of(t)) for name, t in tensors.items()}
            assert found == header["checksums"]
        for i, name in enumerate(header["dense"]):
            dense[name] = tensors[f"dense.{i}"]
        for i, fqn in enumerate(header["tables"]):
            values = tensors[f"table.{i}.values"]
            if f"table.{i}.first_id" in tensors:
                ids = tensors[f"table.{i}.first_id"] + torch.arange(len(values))
            else:
                ids = tensors[f"table.{i}.ids"].long()
            if (pairs := tensors.get(f"table.{i}.scale_bias")) is not None:
                values = values.float() * pairs[:, :1] + pairs[:, 1:]
            if header.get("dtypes"):
                values = values.to(getattr(torch, header["dtypes"][i]))
            columns = tensors.get(f"table.{i}.columns", torch.arange(values.shape[1]))
            tables[fqn][ids[:, None], columns] = values.double()
            if f"table.{i}.raw_ids" in tensors:
                self.raw_ids[fqn][ids] = tensors[f"table.{i}.raw_ids"]

    def check(self):
        if self.digests is None:
            return
        assert self.digests["tables"].keys() == self.tables.keys()
        assert self.digests["dense"].keys() == self.dense.keys()
        for fqn, digest in self.digests["tables"].items():
            assert table_hash(self.tables[fqn], self.raw_ids[fqn]) == digest["hash"], fqn
        for name, digest in self.digests["dense"].items():
            tensor = self.dense[name].to(getattr(torch, digest["dtype"]))
            assert xxhash.xxh3_64_hexdigest(bytes_of(tensor)) == digest["hash"], name
        if state := self.commit.get("training_state"):
            for name, digest in state["digests"]["tables"].items():
                values = self.state_tables[name]
                assert table_hash(values, torch.zeros(len(values)).long()) == digest["hash"], name
            for name, digest in state["digests"]["dense"].items():
                assert xxhash.xxh3_64_hexdigest(bytes_of(self.state_dense[name])) == digest["hash"]

    def entry(self, name):
        """One of rank 0's entries of training state, if it has only dicts, lists and tensors."""
        entry = json.loads(bytes_of(self.state_dense["rank 0"]))[name]

        def decoded(value):
            if isinstance(value, list):
                return [decoded(item) for item in value]
            if not isinstance(value, dict):
                return value
            if "dict" in value:
                return dict(decoded(value["dict"]))
            stored = entry["tensors"][value["tensor"]]
            if stored["place"] == "inline":
                data = torch.tensor(list(base64.b64decode(stored["data"])), dtype=torch.uint8)
            else:
                data = self.state_dense[f"{name}/0.{value['tensor']}"]
            return data.view(getattr(torch, stored["dtype"])).view(stored["shape"]).tolist()

        return decoded(entry["value"])

    def state_dict(self):
        tables = {f"{fqn}.weight".lstrip("."): values for fqn, values in self.tables.items()}
        return {name: tensor.tolist() for name, tensor in (tables | self.dense).items()}
