"""Numba's disk cache."""

import shutil
from pathlib import Path

import pytest

from rowdelta.kernels.cpu import jit


@pytest.mark.parametrize("changed", ["lookup_plan.py", "cpu/intrinsics.py"])
def test_a_kernel_is_compiled_again_once_another_source_changes(changed, tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("__pycache__")
    sources = shutil.copytree(Path(jit.__file__).parents[1], tmp_path / "kernels", ignore=ignore)
    monkeypatch.setattr(jit, "__file__", str(sources / "cpu" / "jit.py"))
    monkeypatch.setattr(jit, "_source_checksum", jit._source_checksum.__wrapped__)
    module = tmp_path / "constant.py"
    module.write_text("def constant():\n    return VALUE\n")

    def compiled_with(value):
        names = {"__name__": __name__, "VALUE": value}
        exec(compile(module.read_text(), module, "exec"), names)
        return jit.callback(names["constant"], "int64()").ctypes()

    assert compiled_with(1) == 1
    assert compiled_with(2) == 1  # from the cache
    with (sources / changed).open("a") as file:
        file.write("\n")
    assert compiled_with(3) == 3
