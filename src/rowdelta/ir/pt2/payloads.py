"""Writes the data of the tensors in a ``.pt2``, which torch calls payloads.

torch would copy each tensor whole, twice. So it is given copies on the meta device (``on_meta``),
and writes an empty entry for each. ``fill`` writes that archive again with the data, a block at a
time. An entry holds a whole storage, so ``trimmed`` first cuts storages down to their tensors.
"""

import io
import json
import zipfile
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_export
from rowdelta.ir.pt2.archive import CONSTANTS, NAME, WEIGHTS, Archive
from rowdelta.ir.pt2.constants import identity, lacks_values
from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import require_memory, span_of
from rowdelta.model import attributes
from rowdelta.model.storage.scratch import is_scratch

_BLOCK_BYTES = 4 << 20


def on_meta(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` with each plain tensor on the meta device. torch pickles the others."""
    return {name: _meta_copy(value) if is_plain(value) else value for name, value in values.items()}


def is_plain(value: object) -> bool:
    is_tensor = isinstance(value, Tensor) and type(value.data) is Tensor
    return is_tensor or torch_export.is_fake(value)


def _meta_copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        memory = torch.empty(size, dtype=tensor.dtype, device="meta")
        copy = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(copy, tensor.requires_grad)
        return copy.requires_grad_(tensor.requires_grad)


def fill(
    serialized: Archive, weights: Mapping[str, Any], constants: Mapping[str, Any], out: IO[bytes]
) -> None:
    """Write ``serialized`` to ``out`` with the data of its tensors, and zeros for the marks."""
    with zipfile.ZipFile(out, "w") as archive:
        replaced = set()
        for directory, values in ((WEIGHTS, weights), (CONSTANTS, constants)):
            config = serialized.payloads(directory)
            raw = {name: payload for name, payload in config.items() if not payload["use_pickle"]}
            replaced.add(directory.config)
            replaced.update(directory.path + payload["path_name"] for payload in raw.values())

            first_free = len(config)  # the numbers below it may be those of pickles
            for number, names in enumerate(_by_storage(values, raw), first_free):
                path_name = f"{directory.prefix}{number}"
                for name in names:
                    raw[name]["path_name"] = path_name
                    raw[name]["tensor_meta"]["device"] = _device_of(values[name])
                info = entry_info(directory.path + path_name)
                with archive.open(info, "w", force_zip64=True) as entry:
                    entry.writelines(blocks(values[names[0]], as_zeros=is_scratch(names[0])))
            archive.writestr(entry_info(directory.config), json.dumps({"config": config}))
        for name in serialized.entries:
            if name not in replaced:
                archive.writestr(entry_info(name), serialized.read(name))


def zipped(entries: Mapping[str, bytes]) -> bytes:
    """Return an archive that has these entries, by name."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as file:
        for name, data in entries.items():
            file.writestr(entry_info(name), data)
    return out.getvalue()


def entry_info(name: str) -> zipfile.ZipInfo:
    """Return the header of a new entry. It has no date, so equal contents give equal bytes."""
    return zipfile.ZipInfo(f"{NAME}/{name}")


def _by_storage(values: Mapping[str, Tensor], names: Iterable[str]) -> list[list[str]]:
    """Group the tensors that share memory. Each group gets one entry, and loads as one."""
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


def blocks(tensor: Tensor, as_zeros: bool = False) -> Iterator[memoryview]:
    """Yield the bytes of the whole storage that the tensor is a view of."""
    if lacks_values(tensor):
        return
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.detach().as_strided((size,), (1,), 0).resolve_conj().resolve_neg()
    for block in storage.view(torch.uint8).split(_BLOCK_BYTES):
        if as_zeros:
            yield memoryview(bytes(len(block)))
        else:
            yield transfer.to_host([block])[0].numpy().data


def trimmed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` with each tensor on a storage that holds only elements of these tensors.

    Tensors that overlap go on sharing their memory. Only one with gaps, such as a column of a
    matrix that is not among ``values``, is copied.
    """
    by_storage: dict[Hashable, dict[str, Tensor]] = {}
    for name, value in values.items():
        if isinstance(value, Tensor) and attributes.has_values(value):
            require_memory(value, f"tensor {name!r}")
            key = torch_export.storage_identity(value), value.dtype
            by_storage.setdefault(key, {})[name] = value
    result = dict(values)
    with torch.inference_mode(False):
        for tensors in by_storage.values():
            result |= _trimmed_storage(tensors)
    return result


def _trimmed_storage(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return replacements for tensors of one dtype and storage, or none if they fill it."""
    storage = next(iter(tensors.values())).untyped_storage()
    spans = _merged([_bytes_of(tensor) for tensor in tensors.values() if _has_no_gaps(tensor)])
    if spans == [range(storage.nbytes())]:
        return {}
    parts = {span: storage[span.start : span.stop] for span in spans}
    by_identity: dict[Hashable, Tensor] = {}
    for tensor in tensors.values():
        own = _bytes_of(tensor)
        around = next((s for s in spans if s.start <= own.start and own.stop <= s.stop), None)
        if around is None or tensor.is_conj() or tensor.is_neg():
            moved = tensor.detach().clone()
        else:
            offset = (own.start - around.start) // tensor.element_size()
            moved = tensor.detach().new_empty(0)
            moved.set_(parts[around], offset, tensor.shape, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            moved = nn.Parameter(moved, tensor.requires_grad)
        by_identity[identity(tensor)] = moved
    return {name: by_identity[identity(tensor)] for name, tensor in tensors.items()}


def _bytes_of(tensor: Tensor) -> range:
    """Return the bytes of its storage that lie between the tensor's first and last element."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + span_of(tensor))


def _has_no_gaps(tensor: Tensor) -> bool:
    """Return whether the tensor covers every element from its first to its last, once or more."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride > covered:
            return False
        covered += stride * (size - 1)
    return tensor.numel() > 0


def _merged(ranges: list[range]) -> list[range]:
    """Merge the ranges that overlap or touch, and return them in order."""
    merged: list[range] = []
    for span in sorted(ranges, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
