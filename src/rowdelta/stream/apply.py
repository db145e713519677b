"""Writes deltas into a model: check everything first, then write."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from rowdelta.arguments import check_type
from rowdelta.errors import ArgumentError, DeltaError, PositionError
from rowdelta.model.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.model.walk import refreshed, view_of
from rowdelta.specs import Schema, join
from rowdelta.types import Delta, Position, TableRows, check_all_dense, check_dense, check_rows

_POSITION = "_rowdelta_position"  # the attribute of a model that holds its position
_TORN = Position("interrupted", 0)  # no delta follows this one

# Gives chunks of rows, each with its table's fqn, and gives the same again if called twice.
Chunks = Callable[[], Iterable[tuple[str, TableRows]]]


def apply_delta(target: nn.Module, delta: Delta) -> None:
    """Write ``delta`` into an eager, sharded, loaded, compiled or quantized model, in place.

    It applies whole or not at all, also if it is interrupted. The target adopts the first position
    offered, and from then on takes only the delta that follows. Nothing may run the target
    meanwhile; ``Replica`` does that locking. ``load_state_dict`` makes the target forget its
    position.

    The rows do not become pending in the target's own tracker.
    """
    check_type("delta", delta, Delta, "a Delta")
    receiver = Target(target)
    view = receiver.view_for(delta.fingerprint, delta.schema)
    if receiver.position not in (None, delta.base):
        raise PositionError(
            f"the target is at {receiver.position}, but this delta goes from {delta.base} "
            f"to {delta.position}"
        )
    check_dense(delta.dense, view.schema)
    check_all_dense(delta.dense, view.schema)
    for fqn, rows in delta.tables.items():
        check_rows(fqn, rows, view.schema)
        _check_columns(view.tables[fqn], rows)
    receiver.write(view, delta.position, delta.tables.items, delta.dense)


class Target:
    """A model that receives deltas, and the position that they have brought it to."""

    def __init__(self, module: nn.Module) -> None:
        check_type("target", module, nn.Module, "an nn.Module")
        self.module = module
        self.view = view_of(module)  # the one that its last delta was written through
        self.damaged: frozenset[str] = frozenset()  # the names that an audit has found to differ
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

    @property
    def is_torn(self) -> bool:
        """Whether it holds part of a delta. Only a snapshot leads on from there."""
        return self.position == _TORN

    def shared_tensor(self) -> str | None:
        """The name of a table or tensor that a forked child does not get a copy of."""
        for fqn, table in self.view.tables.items():
            if any(shard.weight().is_shared() for shard in table.shards):
                return fqn
        return next((name for name, get in self.view.dense.items() if get().is_shared()), None)

    def check_read_only(self) -> None:
        """Raise if running the model would change its id maps."""
        for fqn, module in self._live_id_maps.items():
            if module.training:
                raise ArgumentError(
                    f"table {fqn!r} would admit raw ids of its own; call eval() on the target"
                )

    def view_for(self, fingerprint: str, schema: Schema | None) -> ModelView:
        """The model as a delta with this fingerprint sees it. Raises if that is another model."""
        view = refreshed(self.view) if schema is None else self._with_tables_of(schema)
        ours = view.schema
        if fingerprint != ours.fingerprint:
            why = f"its fingerprint is {fingerprint}" if schema is None else schema.difference(ours)
            raise DeltaError(f"the delta was made for another model: {why}")
        if schema is None:
            return view
        conflict = schema.pooling_conflict(ours)
        if conflict is not None:
            raise DeltaError(f"the delta was made for another model: {conflict}")
        for fqn, ranks in schema.id_maps.items():
            if ours.id_maps[fqn] not in (1, ranks):
                raise DeltaError(
                    f"table {fqn!r} has its raw ids split over {ranks} ranks, so a replica of it "
                    f"must be unsharded or on {ranks} ranks, not {ours.id_maps[fqn]}"
                )
        return view

    def write(
        self, view: ModelView, position: Position, chunks: Chunks, dense: Mapping[str, Tensor]
    ) -> None:
        """Write data that was checked against ``view``. The target is then at ``position``.

        Values are absolute, so after an exception it starts over, and raises once it is through.
        Only a second exception leaves the target torn.
        """
        if _POSITION not in vars(view.root):
            view.root.register_load_state_dict_pre_hook(_forget_position)
        try:
            self._write(view, position, chunks, dense)
        except BaseException:
            vars(view.root)[_POSITION] = _TORN
            self._write(view, position, chunks, dense)
            raise

    def _write(
        self, view: ModelView, position: Position, chunks: Chunks, dense: Mapping[str, Tensor]
    ) -> None:
        _synchronize(view)
        _write_state(view, chunks(), dense)
        _synchronize(view)
        self.view = view
        vars(view.root)[_POSITION] = position

    def _with_tables_of(self, schema: Schema) -> ModelView:
        """A plain export holds a table that forward never calls as an ordinary parameter."""
        view = self._own_view = refreshed(self._own_view)
        held_as_dense = [
            fqn
            for fqn, shape in schema.tables.items()
            if view.schema.dense.get(join(fqn, "weight")) == shape
        ]
        return view.with_tables(held_as_dense) if held_as_dense else view


def _check_columns(table: Table, rows: TableRows) -> None:
    """Partial rows only fit a target that holds exactly those columns."""
    if rows.columns is None or not len(rows.ids) or not table.shards:
        return
    if table.columns is None or not torch.equal(table.columns, rows.columns.cpu()):
        raise DeltaError(
            f"table {table.fqn!r}: the delta has only one rank's columns. "
            "Merge the deltas of all ranks with Delta.merge, or use a Publisher."
        )


@torch.inference_mode()  # also admits tensors that were made in inference mode
def _write_state(
    view: ModelView, chunks: Iterable[tuple[str, TableRows]], dense: Mapping[str, Tensor]
) -> None:
    view.flush_caches()
    _write_rows(view, chunks)
    _write_dense(view, dense)
    view.drop_caches()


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
