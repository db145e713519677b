"""A program written against a release keeps working: nothing public is dropped or altered."""

import argparse
import json
import sys

import pytest
import surface
import torch
from torch import nn

import rowdelta
from rowdelta.cli import main
from tests.support.golden import RELEASES


def breaks(released, current, where=""):
    """How ``current`` fails a program written for ``released``. Additions are free, if optional."""
    if isinstance(released, list) and isinstance(current, list):
        if released and isinstance(released[0], dict) and len(released) == len(current):
            return breaks(dict(enumerate(released)), dict(enumerate(current)), where)
        return [f"{where} lost {item}" for item in released if item not in current]
    if not (isinstance(released, dict) and isinstance(current, dict)):
        return [] if released == current else [f"{where} was {released}, and is {current}"]
    found = []
    for name, value in released.items():
        if name == "required":
            continue  # it may become optional
        if name in current:
            found += breaks(value, current[name], f"{where}/{name}")
        else:
            found.append(f"{where}/{name} is gone")
    for name, parameter in current.get("parameters", {}).items():
        before = released.get("parameters", {}).get(name, {})
        if parameter.get("required") and not before.get("required"):
            found.append(f"{where} now requires {name}")
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_names_arguments_flags_and_ops(release):
    released = json.loads((release / "surface.json").read_text())
    assert all(released.values())
    status = released["python"]["ReplicaStatus"]  # now a dataclass, as CHANGELOG.md says
    if "unpacks_to" in status:
        released["python"]["ReplicaStatus"] = {"fields": status["unpacks_to"].split(", ")}
    assert breaks(released, json.loads(json.dumps(surface.describe()))) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_what_inspect_prints(release, capsys):
    for path, released in json.loads((release / "inspect.json").read_text()).items():
        assert main(["inspect", "--json", str(release / path)]) == 0
        assert breaks(released, json.loads(capsys.readouterr().out)) == []


def test_attributes_that_only_instances_have(tmp_path):
    model = nn.Embedding(3, 2)
    assert rowdelta.Replica(model, tmp_path).target is model
    assert rowdelta.track(model).steps == 0
    assert rowdelta.ops.capture.op is torch.ops.rowdelta.capture.default
    assert rowdelta.ops.lookup.op is torch.ops.rowdelta.pooled_lookup.default
    assert rowdelta.ops.raw_ids.op is torch.ops.rowdelta.capture_raw.default


@pytest.mark.parametrize(
    ("function", "is_break"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a=0, b=1, d=3, *, c=2, e=4: None, False),
        (lambda a, b=1: None, True),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_a_changed_function_is_noticed(function, is_break):
    released = surface.describe_object(lambda a, b=1, *, c=2: None)
    assert bool(breaks(released, surface.describe_object(function))) == is_break


def test_a_changed_flag_is_noticed():
    def command(*flags, **options):
        parser = argparse.ArgumentParser()
        parser.add_argument(*flags, **options)
        return surface.describe_commands(parser)

    released = command("--to", default=1)
    assert not breaks(released, command("--to", "-t", default=1))
    assert breaks(released, command("--seq", default=1))
    assert breaks(released, command("--to", default=2))
    assert breaks(released, command("--to", default=1, required=True))


def test_a_star_import_hides_no_standard_module():
    assert callable(rowdelta.inspect) and sys.stdlib_module_names.isdisjoint(rowdelta.__all__)
