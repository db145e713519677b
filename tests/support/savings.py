"""The pytest plugin that spares work on which no test depends."""

import gc
import os
import re
import typing

import filelock
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch._export.serde import schema
from torch._inductor import config as inductor
from torch._inductor import cpp_builder

from tests.support.processes import STARTUP


def pytest_configure(config):
    paths = [str(STARTUP), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # The wrapper only calls the kernels, so optimizing it would test nothing more.
    inductor.aot_inductor.compile_wrapper_opt_level = "O0"
    if not config.getoption("slow") and config.getoption("device") == "cpu":
        _compile_without_optimizing()
    # Inductor would compile a probe for each instruction set of this CPU, here and in children.
    inductor.cpp.vec_isa_ok = True
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    # No test cuts the power. Those that watch the calls, or make them fail, put in their own.
    os.fsync = _check_descriptor
    _remember_hints_of_the_export_schema()


def _compile_without_optimizing():
    """That saves the C++ compiler a third of its time. The golden packages hold optimized code."""
    usual = cpp_builder._get_optimization_cflags

    def flags(*args, **kwargs):
        compiler, linker = usual(*args, **kwargs)
        return [re.sub(r"^O\d$", "O0", flag) for flag in compiler if flag != "g1"], linker

    cpp_builder._get_optimization_cflags = flags


def _check_descriptor(descriptor):
    os.fstat(descriptor)


def _remember_hints_of_the_export_schema():
    """torch works them out again for each object in a program's file, a third of a load's time."""
    work_out, known = typing.get_type_hints, {}

    def get_type_hints(annotated, *args, **kwargs):
        if kwargs.get("globalns") is not vars(schema):
            return work_out(annotated, *args, **kwargs)
        if annotated not in known:
            known[annotated] = work_out(annotated, *args, **kwargs)
        return known[annotated]

    typing.get_type_hints = get_type_hints


def pytest_collection_finish():
    """The collector skips what the imports have made, and seldom looks at other old objects."""
    gc.freeze()
    gc.set_threshold(700, 10, 100)


@pytest.fixture(autouse=True)
def own_memory_store():
    """Listing any folder in ``memory://`` goes through the files of all of them."""
    files, folders = dict(MemoryFileSystem.store), list(MemoryFileSystem.pseudo_dirs)
    yield
    for name in MemoryFileSystem.store.keys() - files.keys():
        MemoryFileSystem.store.pop(name, None)
    MemoryFileSystem.pseudo_dirs[:] = folders


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """``made_once(name, write)`` is the path of a file that only one of pytest's workers writes."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent

    def path_of(name, write):
        with filelock.FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                write(folder / name)
        return folder / name

    return path_of
