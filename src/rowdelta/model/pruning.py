"""Tables of which quantization has kept only the first rows, as under ``set_pruning_data``."""

from dataclasses import replace

from rowdelta.model.view import ModelView
from rowdelta.specs import Schema


def as_trained(view: ModelView, trained: Schema) -> ModelView:
    """A view whose pruned tables have their earlier size, wherever the trainer's still have it.

    They then hold a part of the table, and so take only their own rows of a delta.
    """
    unpruned = {}
    for fqn, table in view.tables.items():
        rows = table.spec.unpruned_rows
        if rows is not None and trained.tables.get(fqn) == (rows, table.spec.dim):
            unpruned[fqn] = replace(table, spec=replace(table.spec, rows=rows))
    return replace(view, tables={**view.tables, **unpruned}) if unpruned else view
