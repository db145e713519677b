"""The compiled code of a package's ``model``, loaded into this process."""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from rowdelta._compat import torch_export
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir.pt2 import archive, layouts


class NativeCode:
    """It is loaded without torch's package loader, which cannot give up its copy of the weights.

    Args:
        file: The package.
        device: Where to run it.
        num_runners: How many calls it has room for.
    """

    def __init__(self, file: archive.Archive, device: torch.device, num_runners: int) -> None:
        self.device = device
        self._folder = tempfile.TemporaryDirectory()  # a GPU's kernels are read at their first use
        library = _unpack(file, Path(self._folder.name))
        with self._on_device():
            self._runner = torch_export.load_code(library, device, num_runners)
        library.unlink()
        if device.type == "cpu":
            self._folder.cleanup()
        self._bound: list[Tensor] = []
        self._addresses: list[int] = []  # of those, as the code has them

    def constant_names(self) -> list[str]:
        return list(self._runner.get_constant_names_to_original_fqns().values())

    def take_constants(self, names: Collection[str]) -> dict[str, Tensor]:
        """Copies of these, on the host. The code is left with no constant, until ``bind``."""
        with self._on_device():
            own = self._runner.extract_constants_map(False)
            copies = {
                name: layouts.copy_with_strides(own[name], own[name].stride(), "cpu")
                for name in names
            }
            self._runner.swap_constant_buffer()
            self._runner.free_inactive_constant_buffer()
        return copies

    def bind(self, constants: Mapping[str, Tensor]) -> None:
        """Make the code read and write these tensors. It ignores those that it does not use."""
        names = self._runner.get_constant_names_to_original_fqns()
        bound = {own: constants[name].detach() for own, name in names.items() if name in constants}
        self._bound += bound.values()  # keeps the memory alive
        self._addresses += map(Tensor.data_ptr, bound.values())
        use_inactive, check_all_given, user_managed = False, False, True
        self._runner.update_constant_buffer(bound, use_inactive, check_all_given, user_managed)

    def release(self) -> None:
        """Let go of the bound memory. The code must never run again.

        torch keeps a reference to each bound tensor for good, so they have to be emptied. A
        finalizer cannot do that: it may run in the middle of an export, which would trace it.
        """
        for tensor in self._bound:
            tensor.data = tensor.new_empty(0)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        if list(map(Tensor.data_ptr, self._bound)) != self._addresses:
            raise ArgumentError(
                "a tensor of the compiled program has lost the storage that its code reads: it was "
                "freed, offloaded or moved; call aot_load again"
            )
        if self.device.type == "cpu":
            return self._runner.run(inputs)
        with self._on_device():  # it takes the current device's stream
            return self._runner.run(inputs)

    def _on_device(self) -> torch.accelerator.device_index:
        return torch.accelerator.device_index(self.device.index)  # None changes nothing


def _unpack(file: archive.Archive, folder: Path) -> Path:
    """Write the code's files into ``folder``. Returns the path of its shared library."""
    for name, info in file.entries.items():
        if name.startswith(archive.MODEL_CODE):
            with file.file.open(info) as old, (folder / Path(name).name).open("wb") as new:
                shutil.copyfileobj(old, new, 1 << 20)
    libraries = list(folder.glob("*.so"))
    if len(libraries) != 1:
        raise FormatError(f"{file.source} must hold one compiled model, but has {len(libraries)}")
    return libraries[0]
