"""Turns a Publisher's ``max_bytes`` into a budget for rows."""

from dataclasses import replace

from torch import nn

from rowdelta.errors import ArgumentError
from rowdelta.log.format.codec import WireCodec
from rowdelta.model.view import ModelView
from rowdelta.tracking.top_k import Selection

# Upper bounds on what a data file's header spends, besides names: on itself, on each table, and on
# each dense tensor.
_HEADER_BYTES, _TABLE_HEADER_BYTES, _DENSE_HEADER_BYTES = 288, 512, 176


def with_byte_budget(
    selection: Selection, view: ModelView, tracked: list[str], wire: WireCodec
) -> Selection:
    """Give a selection each table's row size, and take a delta's fixed bytes off its budget."""
    if selection.max_bytes is None:
        return selection
    row_bytes = {}
    for fqn, table in view.tables.items():
        id_bytes = 8 if table.id_map is None else 16  # with the raw id
        row_bytes[fqn] = wire.value_bytes(table.spec.dim, table.dtype.itemsize) + id_bytes
    header = _HEADER_BYTES + sum(len(fqn) + _TABLE_HEADER_BYTES for fqn in tracked)
    fixed = header * view.num_ranks
    for name, getter in view.dense.items():
        tensor = getter()
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if not is_frozen:
            fixed += tensor.nbytes + len(name) + _DENSE_HEADER_BYTES
    if selection.max_bytes < fixed + max(row_bytes.values()):
        raise ArgumentError(
            f"max_bytes={selection.max_bytes} leaves no room for a row: dense state and "
            f"headers take up to {fixed} bytes of each delta"
        )
    return replace(selection, max_bytes=selection.max_bytes - fixed, row_bytes=row_bytes)
