"""Turns a missing or mismatched torch, FBGEMM or TorchRec into an error that says how to fix it."""

import importlib
import importlib.util

from rowdelta.errors import InstallError

# torch release -> the FBGEMM and TorchRec releases built for it. Neither declares this itself.
_MATCHED = {"2.11": ("1.6.0", "1.6.1"), "2.13": ("1.8.0", "1.8.0"), "2.14": ("1.9.0", "1.9.2")}
_FROM_CHECKOUT = 'pip install ".[cpu]" in the rowdelta checkout (".[cuda]" on a machine with a GPU)'


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # an import hook refuses it
        return False


def missing(module: str) -> InstallError:
    return InstallError(f"rowdelta needs {module}, which is not installed. Run {_FROM_CHECKOUT}.")


def require(module: str) -> None:
    if not is_installed(module):
        raise missing(module)


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not is_installed(module):
            raise InstallError(
                f'this needs {module}, which is not installed. Run pip install ".[{extra}]" in the '
                "rowdelta checkout."
            )


def require_server() -> None:
    require_extra("serve", "starlette", "uvicorn", "httptools", "prometheus_client", "ml_dtypes")


def repair_command(torch_version: str, has_gpu: bool) -> str:
    """Return the command that installs the FBGEMM and TorchRec that go with this torch."""
    release = ".".join(torch_version.split(".")[:2])
    if release not in _MATCHED:
        return _FROM_CHECKOUT
    fbgemm, torchrec = _MATCHED[release]
    build = "fbgemm-gpu" if has_gpu else "fbgemm-gpu-cpu"
    return f"pip install --force-reinstall --no-deps {build}=={fbgemm} torchrec=={torchrec}"


def import_torchrec() -> None:
    import torch

    try:
        importlib.import_module("fbgemm_gpu")
        importlib.import_module("torchrec")
    except Exception as error:  # a mismatch surfaces as OSError, AttributeError, RuntimeError, ...
        command = repair_command(torch.__version__, torch.cuda.is_available())
        raise InstallError(
            f"FBGEMM and TorchRec do not load with torch {torch.__version__} "
            f"({type(error).__name__}: {error}).\nTo repair it, run: {command}"
        ) from error
