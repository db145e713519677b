"""The pytest plugin that spares work on which no test depends."""

import gc
import os

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch._inductor import config as inductor

from tests.support.processes import STARTUP


def pytest_configure():
    paths = [str(STARTUP), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # The wrapper only calls the kernels, which are optimized as usual.
    inductor.aot_inductor.compile_wrapper_opt_level = "O0"
    # Inductor would compile a probe for each instruction set of this CPU, here and in children.
    inductor.cpp.vec_isa_ok = True
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


def pytest_collection_finish():
    """Tests run with the usual collector, which need not look at what the imports have made."""
    gc.freeze()
    gc.set_threshold(700)


@pytest.fixture(autouse=True)
def own_memory_store():
    """Listing any folder in ``memory://`` goes through the files of all of them."""
    files, folders = dict(MemoryFileSystem.store), list(MemoryFileSystem.pseudo_dirs)
    yield
    for name in MemoryFileSystem.store.keys() - files.keys():
        MemoryFileSystem.store.pop(name, None)
    MemoryFileSystem.pseudo_dirs[:] = folders
