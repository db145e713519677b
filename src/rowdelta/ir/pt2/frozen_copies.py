"""Finds a parameter of which a saved graph reads only a copy, which no delta would reach.

A module may keep its parameters in a plain dict too, as PositionWeightedModuleCollection does.
torch then lifts them a second time, as constants without a name. ``rowdelta.save`` undoes that, but
``torch.export.save`` stores them apart, so that only their equal bytes show that they were one.
"""

import zipfile

from rowdelta._compat import torch_export
from rowdelta.ir.pt2 import archive, graph_json
from rowdelta.ir.pt2.archive import Archive


def first_in(file: Archive) -> str | None:
    """Return the first unread parameter whose bytes the graph reads as a nameless constant."""
    constants = _entries(file, archive.CONSTANTS)
    nameless = [name for name in constants if torch_export.NAMELESS_CONSTANT in name]
    if not nameless:
        return None
    read = graph_json.state_read(file.read_json(archive.MODEL))
    copies = {(constants[name].file_size, constants[name].CRC) for name in nameless if name in read}
    weights = _entries(file, archive.WEIGHTS)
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


def _entries(file: Archive, directory: archive.PayloadDir) -> dict[str, zipfile.ZipInfo]:
    """Return the entry of each tensor that has data."""
    if directory.config not in file.entries:
        return {}
    config = file.payloads(directory)
    entries = {name: file.entries[directory.path + config[name]["path_name"]] for name in config}
    return {name: entry for name, entry in entries.items() if entry.file_size}
