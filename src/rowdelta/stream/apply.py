"""Writes deltas into a model: check everything first, then write."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, DeltaError, PositionError
from rowdelta.model.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.specs import Schema, join
from rowdelta.types import Delta, Position, TableRows, check_rows

_POSITION = "_rowdelta_position"  # the attribute of a model that holds its position
_INTERRUPTED = Position("interrupted", 0)  # no delta follows this one


def apply_delta(target: nn.Module, delta: Delta) -> None:
    """Write ``delta`` into an eager, sharded, loaded, compiled or quantized model, in place.

    It applies whole or not at all. The target adopts the first position offered, and from then on
    takes only the delta that follows. Nothing may run the target meanwhile; ``Replica`` does that
    locking. ``load_state_dict`` makes the target forget its position.

    The rows do not become pending in the target's own tracker.
    """
    if not isinstance(delta, Delta):
        raise ArgumentError(f"delta must be a Delta, not {type(delta).__name__}")
    receiver = Target(target)
    view = receiver.view_for(delta.fingerprint, delta.schema)
    if receiver.position not in (None, delta.base):
        raise PositionError(
            f"the target is at {receiver.position}, but this delta goes from {delta.base} "
            f"to {delta.position}"
        )
    check_dense(delta.dense, view.schema)
    for fqn, rows in delta.tables.items():
        check_rows(fqn, rows, view.schema)
        _check_columns(view.tables[fqn], rows)
    receiver.write(view, delta.position, delta.tables.items(), delta.dense)


class Target:
    """A model that receives deltas, and the position that they have brought it to."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.view = view_of(module)  # the one that its last delta was written through
        self._own_view = self.view
        if not self.view.tables:
            raise DeltaError(f"{type(self.view.root).__name__} has no embedding table to patch")
        for fqn, table in self.view.tables.items():
            if table.device.type == "meta":
                raise DeltaError(f"table {fqn!r} is on the meta device; call to_empty first")
        self._live_id_maps = {
            fqn: table.id_map.module
            for fqn, table in self.view.tables.items()
            if table.id_map is not None and not table.id_map.in_graph
        }

    @property
    def position(self) -> Position | None:
        """It is kept on the model, so it outlives this object and travels with a copy."""
        return vars(self.view.root).get(_POSITION)

    def check_read_only(self) -> None:
        """Raise if running the model would change its id maps."""
        for fqn, module in self._live_id_maps.items():
            if module.training:
                raise ArgumentError(
                    f"table {fqn!r} would admit raw ids of its own; call eval() on the target"
                )

    def view_for(self, fingerprint: str, schema: Schema | None) -> ModelView:
        """The model as a delta with this fingerprint sees it. Raises if that is another model."""
        view = self.view if schema is None else self._with_tables_of(schema)
        ours = view.schema
        if fingerprint != ours.fingerprint:
            why = f"its fingerprint is {fingerprint}" if schema is None else schema.difference(ours)
            raise DeltaError(f"the delta was made for another model: {why}")
        if schema is None:
            return view
        for fqn, ranks in schema.id_maps.items():
            if ours.id_maps[fqn] not in (1, ranks):
                raise DeltaError(
                    f"table {fqn!r} has its raw ids split over {ranks} ranks, so a replica of it "
                    f"must be unsharded or on {ranks} ranks, not {ours.id_maps[fqn]}"
                )
        return view

    def write(
        self,
        view: ModelView,
        position: Position,
        chunks: Iterable[tuple[str, TableRows]],
        dense: Mapping[str, Tensor],
    ) -> None:
        """Write data that was checked against ``view``. The target is then at ``position``."""
        if _POSITION not in vars(view.root):
            view.root.register_load_state_dict_pre_hook(_forget_position)
        _synchronize(view)
        reached = _INTERRUPTED
        try:
            with torch.inference_mode():  # also admits tensors that were made in inference mode
                view.flush_caches()
                _write_rows(view, chunks)
                _write_dense(view, dense)
                view.drop_caches()
            _synchronize(view)
            reached = position
        finally:
            self.view = view
            vars(view.root)[_POSITION] = reached

    def _with_tables_of(self, schema: Schema) -> ModelView:
        """A plain export holds a table that forward never calls as an ordinary parameter."""
        view = self._own_view
        held_as_dense = [
            fqn
            for fqn, shape in schema.tables.items()
            if view.schema.dense.get(join(fqn, "weight")) == shape
        ]
        return view.with_tables(held_as_dense) if held_as_dense else view


def check_dense(dense: Mapping[str, Tensor], schema: Schema) -> None:
    """Raise unless ``dense`` is all of the model's dense state."""
    for name, tensor in dense.items():
        shape = tuple(tensor.shape)
        if schema.dense.get(name) != shape:
            raise DeltaError(f"the target has no tensor {name!r} of shape {shape}")
    missing = sorted(schema.dense.keys() - dense.keys())
    if missing:
        raise DeltaError(f"the delta lacks the dense tensors {missing}")


def _check_columns(table: Table, rows: TableRows) -> None:
    """Partial rows only fit a target that holds exactly those columns."""
    if rows.columns is None or not len(rows.ids) or not table.shards:
        return
    if table.columns is None or not torch.equal(table.columns, rows.columns.cpu()):
        raise DeltaError(
            f"table {table.fqn!r}: the delta has only one rank's columns. "
            "Merge the deltas of all ranks with Delta.merge, or use a Publisher."
        )


def _write_rows(view: ModelView, chunks: Iterable[tuple[str, TableRows]]) -> None:
    new_owners: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for fqn, rows in chunks:
        table = view.tables[fqn]
        rows = table.localize(rows)
        if not len(rows.ids):
            continue
        table.write(rows)
        if rows.raw_ids is not None:
            new_owners.setdefault(fqn, []).append((rows.ids, rows.raw_ids))
    for fqn, parts in new_owners.items():
        id_map = view.tables[fqn].id_map
        if id_map is not None:  # once for all chunks, since it may sort the whole map
            ids, raw_ids = zip(*parts, strict=True)
            id_map.assign(torch.cat(ids), torch.cat(raw_ids))


def _write_dense(view: ModelView, dense: Mapping[str, Tensor]) -> None:
    for name, values in dense.items():
        target = view.dense[name]().data  # it may be tied to a table: see Shard.write
        for dim, stride in enumerate(target.stride()):
            is_expanded = stride == 0 and target.shape[dim] > 1
            if is_expanded:  # its entries share memory, and torch refuses to write to them all
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(values)


def _synchronize(view: ModelView) -> None:
    """Wait for the GPUs that hold tables. Requests may have queued work on any stream."""
    for device in {table.device for table in view.tables.values()}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def _forget_position(module: nn.Module, *_: object) -> None:
    """Pickles of models that have received a delta name this hook."""
    vars(module)[_POSITION] = None
