"""What ``import rowdelta`` needs and loads. Each test runs in a fresh process."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rowdelta
from rowdelta._utils import install
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer
from tests.support.oracles import same_state
from tests.support.processes import run_python

GOLDEN = Path(__file__).parent.parent / "ir" / "golden" / "v1"
HIDE = "import sys; sys.modules.update(torchrec=None, fbgemm_gpu=None, numba=None, triton=None)"


def modules_imported_by(*arguments, code=0):
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == code, done.stderr[-3000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "start", [["-m", "rowdelta"], [Path(sys.executable).with_name("rowdelta")]], ids=["m", "script"]
)
def test_help_and_promote_import_no_torch(start, tmp_path):
    Trainer(tmp_path).publish(3)
    for arguments, code in [(["--help"], 0), (["serve", "-h"], 0), (["--version"], 0), ([], 2)]:
        imported = modules_imported_by(*start, *arguments, code=code)
        assert "argparse" in imported and not imported & {"torch", "numpy", "fsspec"}
    assert "torch" not in modules_imported_by(*start, "promote", tmp_path, 2)
    assert rowdelta.inspect(tmp_path)["channels"] == {"stable": 2}
    assert "torch" not in modules_imported_by(*start, "inspect", tmp_path)
    assert "torch" not in modules_imported_by(*start, "promote", tmp_path, "--drop")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["rollback --to 1", "verify", "compact", "parquet {}.out"])
def test_commands_that_read_rows_import_no_torchrec(arguments, tmp_path):
    Trainer(log := tmp_path / "log").publish(3)
    name, *rest = (argument.format(log) for argument in arguments.split())
    imported = modules_imported_by("-m", "rowdelta", name, log, *rest)
    assert "torch" in imported and not imported & {"torchrec", "numba", "torch._dynamo"}


@pytest.mark.parametrize(
    ("command_line", "argv", "expected"),
    [
        ("python -X dev -m rowdelta verify log", "-m verify log", True),
        ("python /bin/rowdelta", "/bin/rowdelta", True),
        ("python -m trainer rowdelta", "-m rowdelta", False),
        ("python -m rowdelta.other", "-m", False),
        ("python train.py --name rowdelta", "train.py", False),  # it has edited its sys.argv
        ("python -c spawn_main --multiprocessing-fork", "/bin/rowdelta serve log", False),
        ("python", "", False),
        ("", "", False),  # an embedded interpreter
    ],
)
def test_only_the_command_skips_the_slow_imports(command_line, argv, expected, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", command_line.split())
    monkeypatch.setattr(sys, "argv", argv.split())
    assert rowdelta._is_command() == expected


def test_logs_and_programs_can_be_looked_after_without_torchrec(tmp_path):
    (trainer := Trainer(tmp_path / "log")).publish(3)
    code = f"""{HIDE}
import contextlib, json, rowdelta
from rowdelta.cli import main
log, program = sys.argv[1:]
results = [rowdelta.verify(log).problems, rowdelta.rollback(log, 2), rowdelta.compact(log)]
results += [rowdelta.inspect(log)["head"], len(rowdelta.inspect(program)["tables"])]
commands = [["inspect", program], ["inspect", log], ["rollback", log, "--to", "4"]]
commands += [["compact", log], ["verify", log], ["demo"]]
with contextlib.redirect_stdout(sys.stderr):
    results.append([main(command) for command in commands])
try:
    rowdelta.track
except rowdelta.InstallError as error:
    results.append(str(error))
print(json.dumps(results))
"""
    *results, refusal = json.loads(run_python(code, tmp_path / "log", GOLDEN / "model.pt2"))
    assert results == [[], 4, 4, 4, 2, [0, 0, 0, 0, 0, 2]] and "needs torchrec" in refusal
    replica = rowdelta.Replica(Small(), tmp_path / "log")
    assert replica.sync() == 5 and same_state(replica.target, trainer.states[2])


def test_a_plain_torch_load_works_and_numba_waits_for_the_first_kernel():
    code = """
import rowdelta, json, sys, torch
module = torch.export.load(sys.argv[1] + "/model.pt2").module()
assert not rowdelta.verify(sys.argv[1] + "/log").problems
assert not {"numba", "llvmlite"} & set(sys.modules)
from torchrec import KeyedJaggedTensor
age, values, lengths = map(torch.tensor, json.loads(sys.argv[2]))
print(module(age, KeyedJaggedTensor(["user", "item"], values, lengths=lengths)).tolist())
assert "numba" in sys.modules
"""
    expected = json.loads((GOLDEN / "expected.json").read_text())
    request = json.dumps([expected[name] for name in ("age", "values", "lengths")])
    output = json.loads(run_python(code, GOLDEN, request))
    torch.testing.assert_close(torch.tensor(output), torch.tensor(expected["output"]))


@pytest.mark.slow
def test_a_read_only_container_with_no_home(tmp_path, monkeypatch):
    """Root ignores permissions, so plain files stand where the cache folders would be made."""
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(rowdelta.__file__).parent, tmp_path / "rowdelta", ignore=ignore)
    for module in list(package.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    code = """
import os, sys, tempfile, torch, torchrec, rowdelta
assert rowdelta.__file__.startswith(os.getcwd())
tempfile.tempdir = os.environ["HOME"]
program = rowdelta.load(sys.argv[1] + "/model.pt2")
replica = rowdelta.Replica(program, sys.argv[1] + "/log", serve_initial_weights=True)
values, lengths = torch.tensor([5, 6]), torch.tensor([1, 1])
replica(torch.ones(1, 1), torchrec.KeyedJaggedTensor(["user", "item"], values, lengths=lengths))
print(replica.sync(), *(ids.item() for ids in replica.target.tracker.get_unique_ids().values()))
"""
    assert run_python(code, GOLDEN, cwd=tmp_path).split() == ["4", "5", "6"]


@pytest.mark.slow
def test_a_broken_pairing_names_the_repair(tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    code = "try: import rowdelta\nexcept ImportError as error: print(error)"
    message = run_python(code, cwd=tmp_path)
    assert "undefined symbol" in message
    assert install.repair_command(torch.__version__, torch.cuda.is_available()) in message
    assert install.repair_command("2.13.0+cpu", False).endswith(
        "fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0"
    )


def test_ctrl_c_while_the_first_kernels_load(tmp_path):
    code = """
import signal, torch, rowdelta
model = torch.nn.Embedding(9, 2)
tracker = rowdelta.track(model, consumers=[])
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(10_000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01 + attempt / 1000)
        tracker.add_consumer(name := str(attempt))
        model(torch.tensor([4]))
        ids = tracker.get_unique_ids(name)
        signal.setitimer(signal.ITIMER_REAL, 0)
        break
    except KeyboardInterrupt:
        pass
print(ids[""].tolist())
"""
    assert run_python(code).strip() == "[4]"
