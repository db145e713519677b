"""Writes the tensors of a ``.pt2`` a block at a time. torch would copy each one whole, twice.

torch is given their twins on the meta device, and writes a *skeleton*: the archive with an empty
entry for each tensor. ``fill`` writes the skeleton again, with the tensors' bytes.
"""

import json
import zipfile
from collections.abc import Hashable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_export
from rowdelta.ir.pt2.archive import Archive
from rowdelta.ir.pt2.constants import lacks_values
from rowdelta.kernels import transfer
from rowdelta.model.storage.scratch import is_scratch

TOP = "model"  # the folder that holds all else
_BLOCK_BYTES = 4 << 20


class Folder(NamedTuple):
    """Where torch keeps one kind of tensor."""

    path: str
    listing: str  # the JSON entry that describes them
    prefix: str  # of its entries' names, which end in a number


WEIGHTS = Folder("data/weights/", "model_weights_config.json", "weight_")
CONSTANTS = Folder("data/constants/", "model_constants_config.json", "tensor_")


def twins(values: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` with a twin for each plain tensor. torch has to pickle the others."""
    return {name: _twin(value) if is_plain(value) else value for name, value in values.items()}


def is_plain(value: object) -> bool:
    is_tensor = isinstance(value, Tensor) and type(value.data) is Tensor
    return is_tensor or torch_export.is_fake(value)


def _twin(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        memory = torch.empty(size, dtype=tensor.dtype, device="meta")
        twin = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(twin, tensor.requires_grad)
        return twin.requires_grad_(tensor.requires_grad)


def fill(
    skeleton: Archive, weights: Mapping[str, Any], constants: Mapping[str, Any], out: IO[bytes]
) -> None:
    """Write the whole archive to ``out``. Capture buffers are written blank."""
    with zipfile.ZipFile(out, "w") as archive:
        replaced = set()
        for folder, values in ((WEIGHTS, weights), (CONSTANTS, constants)):
            index = json.loads(skeleton.read(folder.path + folder.listing))
            raw = {name: entry for name, entry in index["config"].items() if _is_raw(entry)}
            replaced.add(folder.path + folder.listing)
            replaced.update(folder.path + entry["path_name"] for entry in raw.values())

            first_free = len(index["config"])  # the numbers below it may be those of pickles
            for number, names in enumerate(_by_storage(values, raw), first_free):
                path_name = f"{folder.prefix}{number}"
                for name in names:
                    raw[name]["path_name"] = path_name
                    raw[name]["tensor_meta"]["device"] = _device_of(values[name])
                info = zipfile.ZipInfo(f"{TOP}/{folder.path}{path_name}")
                with archive.open(info, "w", force_zip64=True) as entry:
                    entry.writelines(blocks(values[names[0]], is_blank=is_scratch(names[0])))
            info = zipfile.ZipInfo(f"{TOP}/{folder.path}{folder.listing}")
            archive.writestr(info, json.dumps(index))
        for name in skeleton.entries:
            if name not in replaced:
                archive.writestr(zipfile.ZipInfo(f"{TOP}/{name}"), skeleton.read(name))


def _is_raw(entry: Mapping[str, Any]) -> bool:
    return not entry["use_pickle"]


def _by_storage(values: Mapping[str, Tensor], names: Mapping[str, Any]) -> list[list[str]]:
    """Tensors that share memory share an entry, and so share memory again once loaded."""
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        tensor = values[name]
        reading = tensor.dtype, tensor.is_conj(), tensor.is_neg()
        groups.setdefault((torch_export.storage_identity(tensor), reading), []).append(name)
    return list(groups.values())


def _device_of(tensor: Tensor) -> dict[str, Any]:
    if lacks_values(tensor):  # under any other device, torch would load it as zeros
        return {"type": "meta", "index": None}
    return {"type": tensor.device.type, "index": tensor.device.index}


def blocks(tensor: Tensor, is_blank: bool) -> Iterator[memoryview]:
    """All the memory that the tensor is a view of."""
    if lacks_values(tensor):
        return
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = (
        tensor.detach().as_strided((size,), (1,), 0).resolve_conj().resolve_neg().view(torch.uint8)
    )
    for block in memory.split(_BLOCK_BYTES):
        if is_blank:
            yield memoryview(bytes(len(block)))
        else:
            yield transfer.to_host([block])[0].numpy().data
