"""Writes deltas into a model: check everything first, then write."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from rowdelta.errors import ArgumentError, DeltaError, PositionError
from rowdelta.specs import Schema, join
from rowdelta.tracking.layout import Layout
from rowdelta.types import Delta, Position, TableRows

_POSITION = "_rowdelta_position"


def apply_delta(target: nn.Module, delta: Delta) -> None:
    """Write ``delta`` into an eager, sharded, loaded, compiled or quantized model, in place.

    It applies whole or not at all. The target adopts the first position offered, and from then on
    takes only the delta that follows. Nothing may run the target meanwhile; ``Replica`` does that
    locking. ``load_state_dict`` makes the target forget its position.

    The rows do not become pending in the target's own tracker.
    """
    if not isinstance(delta, Delta):
        raise ArgumentError(f"delta must be a Delta, not {type(delta).__name__}")
    model = Target(target)
    model.check_model(delta.fingerprint, delta.schema)
    if model.position not in (None, delta.base):
        raise PositionError(
            f"the target is at {model.position}, but this delta goes from {delta.base} "
            f"to {delta.position}"
        )
    model.check_dense(delta.dense)
    for fqn, rows in delta.tables.items():
        check_rows(fqn, rows, model.layout.schema)
        model.check_columns(fqn, rows)
    with model.writing(delta.position) as writer:
        for fqn, rows in delta.tables.items():
            writer.write_rows(fqn, rows)
        writer.write_dense(delta.dense)


def check_rows(fqn: str, rows: TableRows, schema: Schema) -> None:
    """Raise unless ``rows`` are well formed and lie inside the table ``fqn``."""
    if fqn not in schema.tables:
        raise DeltaError(f"the target has no table {fqn!r}")
    (size, dim), ids = schema.tables[fqn], rows.ids
    width = dim if rows.columns is None else rows.columns.numel()
    vectors = [t for t in (ids, rows.raw_ids, rows.columns) if t is not None]
    if any(t.dim() != 1 or t.dtype != torch.int64 for t in vectors):
        raise DeltaError(f"table {fqn!r}: ids, raw ids and columns must be int64 vectors")
    if rows.values.shape != (len(ids), width) or not rows.values.is_floating_point():
        raise DeltaError(
            f"table {fqn!r}: {len(ids)} ids need {(len(ids), width)} floats, "
            f"not {tuple(rows.values.shape)} of {rows.values.dtype}"
        )
    if not len(ids):
        return
    for bound in map(int, torch.aminmax(ids)):
        if not 0 <= bound < size:
            raise DeltaError(f"table {fqn!r}: id {bound} is out of range for its {size} rows")
    if fqn in schema.id_maps and (rows.raw_ids is None or len(rows.raw_ids) != len(ids)):
        raise DeltaError(f"table {fqn!r} has managed collision, and needs a raw id for each row")


class Target:
    """A model that receives deltas."""

    def __init__(self, model: nn.Module) -> None:
        self.layout = layout = Layout(model)
        if not layout.tables:
            raise DeltaError(f"{type(layout.root).__name__} has no embedding table to patch")
        if on_meta := [fqn for fqn, t in layout.tables.items() if t.device.type == "meta"]:
            raise DeltaError(f"table {on_meta[0]!r} is on the meta device; call to_empty first")

    @property
    def position(self) -> Position | None:
        return vars(self.layout.root).get(_POSITION)

    def check_model(self, fingerprint: str, schema: Schema | None) -> None:
        for fqn, shape in schema.tables.items() if schema else ():
            # A plain export holds a table that forward never calls as an ordinary parameter.
            if self.layout.schema.dense.get(join(fqn, "weight")) == shape:
                self.layout.promote(fqn)
        ours = self.layout.schema
        if fingerprint != ours.fingerprint:
            why = schema.difference(ours) if schema else f"its fingerprint is {fingerprint}"
            raise DeltaError(f"the delta was made for another model: {why}")
        for fqn, ranks in schema.id_maps.items() if schema else ():
            if ours.id_maps[fqn] not in (1, ranks):
                raise DeltaError(
                    f"table {fqn!r} has its raw ids split over {ranks} ranks, so a replica of it "
                    f"must be unsharded or on {ranks} ranks, not {ours.id_maps[fqn]}"
                )

    def check_columns(self, fqn: str, rows: TableRows) -> None:
        """Partial rows only fit a target that holds exactly those columns."""
        table = self.layout.tables[fqn]
        if rows.columns is None or not len(rows.ids) or not table.shards:
            return
        if table.columns is None or not torch.equal(table.columns, rows.columns.cpu()):
            raise DeltaError(
                f"table {fqn!r}: the delta has only one rank's columns. "
                "Merge the deltas of all ranks with Delta.merge, or use a Publisher."
            )

    def check_dense(self, dense: Mapping[str, Tensor]) -> None:
        shapes = self.layout.schema.dense
        for name, tensor in dense.items():
            if shapes.get(name) != tuple(tensor.shape):
                raise DeltaError(f"the target has no tensor {name!r} of shape {(*tensor.shape,)}")
        if missing := sorted(shapes.keys() - dense.keys()):
            raise DeltaError(f"the delta lacks the dense tensors {missing}")

    @contextlib.contextmanager
    def writing(self, position: Position) -> Iterator["_Writer"]:
        """A block that writes checked data, after which the target is at ``position``."""
        layout, writer = self.layout, _Writer(self.layout)
        gpus = {t.device for t in layout.tables.values() if t.device.type == "cuda"}
        _synchronize(list(gpus))  # requests may have queued work on any stream
        if _POSITION not in vars(layout.root):
            layout.root.register_load_state_dict_pre_hook(_forget_position)
        try:
            with torch.inference_mode():  # also admits tensors that were made in inference mode
                layout.flush()
                yield writer
                writer.finish()
                layout.invalidate()
            _synchronize(list(gpus))
        except BaseException:
            position = Position("interrupted", 0)  # no delta follows this one
            raise
        finally:
            vars(layout.root)[_POSITION] = position


def _forget_position(module: nn.Module, *_: object) -> None:
    vars(module)[_POSITION] = None


def _synchronize(devices: Sequence[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


class _Writer:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._owners: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def write_rows(self, fqn: str, rows: TableRows) -> None:
        table = self._layout.tables[fqn]
        rows = table.localize(rows)
        if len(rows.ids):
            table.write(rows)
            if table.id_map is not None and rows.raw_ids is not None:
                self._owners.setdefault(fqn, []).append((rows.ids, rows.raw_ids))

    def write_dense(self, dense: Mapping[str, Tensor]) -> None:
        for name, tensor in dense.items():
            target = self._layout.dense[name]().detach()
            once = tuple(slice(None if stride else 1) for stride in target.stride())  # if expanded
            target[once].copy_(tensor[once])

    def finish(self) -> None:
        """Update each collision map once, since that may sort the whole of it."""
        for fqn, parts in self._owners.items():
            id_map = self._layout.tables[fqn].id_map
            assert id_map is not None
            id_map.assign(*(torch.cat(column) for column in zip(*parts, strict=True)))
