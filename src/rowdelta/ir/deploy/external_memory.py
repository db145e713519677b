"""Supports programs whose tensors lie in memory that the caller provides, such as mapped files."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.ir.aoti import constant_map
from rowdelta.ir.runtime.program import Program, container
from rowdelta.kernels import geometry, host_memory
from rowdelta.model.storage.scratch import is_scratch, scratch_child
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import join
from rowdelta.tracking.pending.marks import Marks, RawIdPairs


class RequiredTensors(NamedTuple):
    """The tensors that a program needs, on the meta device, by the names that its code uses."""

    weights: dict[str, Tensor]
    scratch: dict[str, Tensor]  # the capture buffers


class ExternalTensors(NamedTuple):
    """A real tensor for each tensor that a program needs, by name.

    Attributes:
        is_new: Whether they hold zeros, and nobody else uses them yet. If not, they hold a state
            that other programs are serving, and building one more writes nothing to them.
    """

    tensors: Mapping[str, Tensor]
    is_new: bool


def scratch_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's capture buffers, by name."""
    return {name: t for name, t in constant_map.named_tensors(module).items() if is_scratch(name)}


def use_scratch(program: Program, scratch: Mapping[str, Tensor]) -> None:
    """Make these the capture buffers of a built program. Building it on them would drain them."""
    for name, tensor in scratch.items():
        path, _, leaf = name.rpartition(".")
        torch_nn.buffers(container(program, path))[leaf] = tensor
    program.tracker.forget_owners()


def clear_damaged_scratch(program: Program) -> bool:
    """Zero the capture buffers if they hold what no capture writes, and return whether they did.

    Requests write to them, so no checksum can cover them. A mark or a raw id of a row that does not
    exist would make a read index out of range.
    """
    view = view_of(program)
    is_valid = all(map(_are_valid, marks_by_path(view).values()))
    for fqn, raw in _pairs_by_table(view).items():
        rows = raw.pairs[:-1, 1]  # each is a row plus one, or negative while it is filled
        is_valid &= bool(rows.abs().max() <= view.tables[fqn].spec.rows and raw.dropped >= 0)
    if not is_valid:
        for tensor in scratch_of(program).values():
            tensor.zero_()
    return not is_valid


def _are_valid(marks: Marks) -> bool:
    ends = [*marks.bases[1:], geometry.summary_start(len(marks.marks))]
    spans = zip(marks.bases, marks.table_rows, ends, strict=True)
    padding = [marks.marks[base + rows : end] for base, rows, end in spans]
    are_flags = marks.marks.max() <= 1 and not torch.cat(padding).any()
    return bool(are_flags and (marks.counts >= 0).all())


def unshare_scratch(program: Program) -> None:
    """Give a retired program capture buffers of its own, so that it drains no shared ones."""
    shared = scratch_of(program).items()
    zeros = {name: host_memory.zeros(t.shape, t.dtype, t.device) for name, t in shared}
    use_scratch(program, zeros)


@torch.no_grad()
def empty_id_maps(program: Program) -> None:
    """Reset the id maps to empty. A commit can update an empty map, but not one of zeros."""
    for table in view_of(program).tables.values():
        if table.id_map is not None:
            torchrec_modules.make_empty(table.id_map.module, table.id_map.UNOWNED)


def copy_scratch(old: ModelView, new: ModelView) -> None:
    """Give ``new`` the marks, counts and raw ids of ``old``, for the tables that both have."""
    sources, source_counts = _marks_by_table(old), _counts_by_input(old)
    for fqn, targets in _marks_by_table(new).items():
        for source, target in zip(sources.get(fqn, ()), targets):  # noqa: B905
            length = min(len(source), len(target))
            target[:length] = source[:length]
    for key, counts in _counts_by_input(new).items():
        if key in source_counts:
            counts.copy_(source_counts[key])
    source_pairs = _pairs_by_table(old)
    for fqn, pairs in _pairs_by_table(new).items():
        if fqn in source_pairs and old.tables[fqn].spec.rows == new.tables[fqn].spec.rows:
            pairs.pairs.copy_(source_pairs[fqn].pairs)
            pairs.dropped.copy_(source_pairs[fqn].dropped)


def marks_by_path(view: ModelView) -> dict[str, Marks]:
    """Return the marks of each collection that has any."""
    children = {path: scratch_child(view.modules[path]) for path in view.collections}
    return {path: child for path, child in children.items() if isinstance(child, Marks)}


def _marks_by_table(view: ModelView) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each table's row marks, and the summary bytes of its blocks."""
    found = {}
    for path, marks in marks_by_path(view).items():
        summary = marks.marks[geometry.summary_start(len(marks.marks)) :]
        for table, base, rows in zip(marks.spec.tables, marks.bases, marks.table_rows, strict=True):
            blocks = summary[base // geometry.BLOCK :][: geometry.num_blocks(rows)]
            found[join(path, table.key)] = marks.marks[base : base + rows], blocks
    return found


def _counts_by_input(view: ModelView) -> dict[tuple[str, str], Tensor]:
    return {
        (join(path, marks.spec.tables[source.table].key), source.feature): marks.counts[row]
        for path, marks in marks_by_path(view).items()
        for row, source in enumerate(marks.inputs)
    }


def _pairs_by_table(view: ModelView) -> dict[str, RawIdPairs]:
    tables = view.tables.items()
    children = {fqn: scratch_child(t.id_map.module) for fqn, t in tables if t.id_map is not None}
    return {fqn: child for fqn, child in children.items() if isinstance(child, RawIdPairs)}
