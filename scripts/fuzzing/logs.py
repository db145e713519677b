"""Damaged logs, with bad checksums and with checksums made to fit."""

import contextlib
import copy
import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

import rowdelta
from fuzzing import Case
from fuzzing.damage import EXTREMES, damage_bytes, damage_json
from rowdelta.log.format.records import checksum

TENSOR_DAMAGE: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda tensor: tensor[None],
    lambda tensor: tensor.sum().to(tensor.dtype),
    lambda tensor: tensor[:0],
    lambda tensor: tensor[1:],
    lambda tensor: tensor[..., :0],
    lambda tensor: tensor.flip(0),
    lambda tensor: torch.cat([tensor, tensor]),
    torch.zeros_like,
    Tensor.bool,
    Tensor.double,
    Tensor.int,
    Tensor.cfloat,
    lambda tensor: tensor.to(torch.float8_e4m3fn),
)


def new_model() -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(12, 4), nn.Linear(4, 1))


def reseal(path: Path, body: str) -> None:
    path.write_text(f'{{"checksum":"{checksum(body.encode())}","commit":{body}}}')


def damage_data(data: bytes, rng: random.Random) -> bytes:
    size = int.from_bytes(data[:8], "little")
    metadata, tensors = json.loads(data[8 : 8 + size])["__metadata__"], safetensors.torch.load(data)
    key, way = rng.choice(sorted(tensors)), rng.randrange(8)
    if way == 0:
        return damage_bytes(data, rng)
    if way == 1:
        metadata["rowdelta"] = damage_json(metadata["rowdelta"], rng)
    elif way == 2:
        del tensors[key]
    elif way == 3:
        extra = rng.choice(["columns", "raw_ids", "scale_bias", "ids"])
        count = rng.choice([0, 1, 4, len(tensors[key])])
        tensors[f"table.0.{extra}"] = torch.tensor(rng.choices([0, 3, *EXTREMES], k=count))
    elif way < 6:  # nothing but a digest can show this
        tensors = {name: t + 1 if t.is_floating_point() else t for name, t in tensors.items()}
    else:
        tensors[key] = rng.choice(TENSOR_DAMAGE)(tensors[key]).clone()
    return safetensors.torch.save(tensors, metadata)


def damage_log(log: Path, rng: random.Random) -> bool:
    """Returns whether the checksums still fit."""
    record = rng.choice(sorted([*log.glob("commits/*"), *log.glob("checkpoints/*")]))
    body = json.loads(record.read_text())["commit"]
    way = rng.randrange(3)
    if way == 0:
        victim = rng.choice(sorted(log.glob("*/*")))
        victim.write_bytes(damage_bytes(victim.read_bytes(), rng))
    elif way == 1:
        reseal(record, damage_json(json.dumps(body), rng))
    else:
        file = rng.choice(body["files"])
        path = log / "data" / file["name"]
        path.write_bytes(data := damage_data(path.read_bytes(), rng))
        file.update(size=len(data), checksum=checksum(data))
        reseal(record, json.dumps(body))
    return way != 0


def logs(folder: Path) -> Case:
    """A replica may serve a wrong state only if checksums were forged. Then its audit says so."""
    model, states = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"snapshot_every": 3, "file_bytes": 200, "wire": "int8"}
    options["program"] = rowdelta.export(model, (torch.randint(12, (2, 2)),))
    follower = rowdelta.Replica(new_model(), folder / "good")
    with rowdelta.Publisher(rowdelta.track(model), folder / "good", **options) as publisher:
        for step in range(6):
            model(torch.randint(12, (2, 2))).sum().backward()
            optimizer.step()
            publisher.publish(metadata={"step": step})
            publisher.flush()
            follower.sync()
            states.append(copy.deepcopy(list(follower.target.parameters())))
    rowdelta.promote(folder / "good", 5)

    def case(rng: random.Random) -> str:
        log = folder / "log"
        shutil.rmtree(log, ignore_errors=True)
        shutil.copytree(folder / "good", log)
        if rng.random() < 0.5:  # so that the first commits are needed too
            shutil.rmtree(log / "checkpoints")
        is_forged = damage_log(log, rng)

        replica, outcome = rowdelta.Replica(new_model(), log), "served"
        try:
            replica.sync()
        except rowdelta.RowDeltaError:
            outcome = "refused"
        problems = rowdelta.verify(log).problems
        assert problems or outcome == "served" or is_forged
        if replica.status.ready:
            served = list(replica.target.parameters())
            if not any(all(map(torch.equal, served, state)) for state in states):
                assert is_forged and problems and fails_its_audit(replica)
                outcome = "found by audit"

        for command in (
            replica.audit,
            replica.sync,
            lambda: rowdelta.Replica.open(log, channel="stable", timeout=5),
            lambda: list(rowdelta.read_log(log, rng.randint(0, 6))),
            lambda: rowdelta.promote(log, rng.randint(1, 6)),
            lambda: rowdelta.inspect(log),
            lambda: rowdelta.inspect(rng.choice(sorted(log.glob("*/*")))),
            lambda: rowdelta.to_parquet(log, folder / "rows.parquet", rng.randint(1, 6)),
            lambda: rowdelta.rollback(log, rng.randint(1, 6)),
            lambda: rowdelta.compact(log),
        ):
            with contextlib.suppress(rowdelta.RowDeltaError):
                command()
        return outcome

    return case


def fails_its_audit(replica: rowdelta.Replica) -> bool:
    try:
        return bool(replica.audit())
    except rowdelta.AuditError:
        return True
