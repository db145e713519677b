"""Finds a parameter of which a saved graph reads only a copy, which no delta would reach.

A module may keep its parameters in a plain dict too, as PositionWeightedModuleCollection does.
torch then lifts them a second time, as constants without a name. ``rowdelta.save`` undoes that, but
``torch.export.save`` stores them apart, and only their equal bytes still tell.
"""

import json
import zipfile

from rowdelta._compat import torch_export
from rowdelta.ir.pt2 import archive, documents, payloads
from rowdelta.ir.pt2.archive import Archive


def first_in(file: Archive) -> str | None:
    """The name of an unread parameter that has the bytes of a nameless constant which is read."""
    constants = _entries(file, payloads.CONSTANTS)
    nameless = [name for name in constants if torch_export.NAMELESS_CONSTANT in name]
    if not nameless:
        return None
    read = documents.state_read(json.loads(file.read(archive.MODEL)))
    copies = {(constants[name].file_size, constants[name].CRC) for name in nameless if name in read}
    weights = _entries(file, payloads.WEIGHTS)
    read_entries = [weights[name] for name in weights if name in read]  # tied ones share an entry
    for name, entry in weights.items():
        if (entry.file_size, entry.CRC) in copies and entry not in read_entries:
            return name
    return None


def refusal(name: str) -> str:
    return (
        f"the program reads a copy of {name!r} that torch.export.save has frozen, and that would "
        "not follow the trainer; write the file with rowdelta.save"
    )


def _entries(file: Archive, folder: payloads.Folder) -> dict[str, zipfile.ZipInfo]:
    """The entry of each tensor that has bytes."""
    if folder.path + folder.listing not in file.entries:
        return {}
    index = json.loads(file.read(folder.path + folder.listing))["config"]
    entries = {name: file.entries[folder.path + index[name]["path_name"]] for name in index}
    return {name: entry for name, entry in entries.items() if entry.file_size}
