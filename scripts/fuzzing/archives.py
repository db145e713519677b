"""Damaged ``.pt2`` files."""

import random
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import rowdelta
from fuzzing import Case
from fuzzing.damage import damage_bytes, damage_json
from fuzzing.requests import Ranker, example, one_of
from rowdelta._utils import urls
from rowdelta.ir.aot_load import new_constants, state_in
from rowdelta.ir.aoti import package
from rowdelta.ir.pt2 import archive


def damage_entry(source: Path, target: Path, rng: random.Random) -> None:
    """Write a well-formed zip in which one entry is edited or missing."""
    with zipfile.ZipFile(source) as file:
        entries: dict[str, Any] = {name: file.read(name) for name in file.namelist()}
    if rng.random() < 0.85:
        name = rng.choice([name for name in entries if name.endswith(".json")])
        entries[name] = damage_json(entries[name], rng)
    elif rng.random() < 0.5:
        del entries[rng.choice(list(entries))]
    else:
        name = rng.choice(list(entries))
        entries[name] = damage_bytes(entries[name], rng)
    with zipfile.ZipFile(target, "w") as file:
        for name, data in entries.items():
            file.writestr(name, data)


def archive_case(source: Path, read: Callable[[Path, bool], object]) -> Case:
    """``read(path, run)`` opens the file. If ``run``, it returns something to compare."""
    readers = (
        read,
        lambda path, _: rowdelta.inspect(path),
        lambda path, _: rowdelta.accessed_features(path),
    )
    expected = [reader(source, True) for reader in readers]
    damaged = source.with_name("damaged.pt2")

    def case(rng: random.Random) -> str:
        has_right_answer = rng.random() < 0.4
        if has_right_answer:
            damaged.write_bytes(damage_bytes(source.read_bytes(), rng))
        else:
            damage_entry(source, damaged, rng)
        outcomes = []
        for reader, right in zip(readers, expected, strict=True):
            try:
                answer = reader(damaged, has_right_answer)
            except rowdelta.RowDeltaError:
                outcomes.append("refused")
                continue
            assert not has_right_answer or answer == right, "a damaged file gave another answer"
            outcomes.append("right" if has_right_answer else "opened")
        return outcomes[0]

    return case


def archives(folder: Path) -> Case:
    """``load``, ``inspect`` and ``accessed_features``, on a saved program."""
    path = folder / "ranker.pt2"
    rowdelta.save(rowdelta.export(Ranker().eval(), (example(),)), path)

    def reader(rebuild: bool) -> Callable[[Path, bool], object]:
        def load(path: Path, run: bool) -> object:
            program = rowdelta.load(path, rebuild=rebuild)
            return program(example()).tolist() if run else None

        return load

    return one_of([archive_case(path, reader(rebuild)) for rebuild in (False, True)])


def read_package(path: Path, run: bool) -> object:
    """All that ``aot_load`` does but load native code, for whose constants zeros stand in."""
    with archive.open_archive(urls.File(path)) as file:
        contents = package.read(file)
    with archive.blamed_on(urls.File(path)):
        from_code = {
            name: torch.zeros(constant.shape, dtype=getattr(torch, constant.dtype))
            for name, constant in contents.spec.constants.items()
            if constant.source == "code"
        }
        held = new_constants(contents, from_code, torch.device("cpu"))
        state = state_in(contents, held).state_dict()
    return contents.spec, {name: tensor.tolist() for name, tensor in state.items() if run}


def packages(folder: Path) -> Case:
    """The readers of a compiled package. It takes one compile to start."""
    path = folder / "compiled.pt2"
    rowdelta.aot_compile(Ranker().eval(), (example(),), path, lowering="ops", entry_points=False)
    return archive_case(path, read_package)
