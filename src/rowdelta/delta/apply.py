"""Writes deltas into a model: check everything first, then write."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from rowdelta._utils.arguments import check_type
from rowdelta._utils.casts import may_overflow
from rowdelta.delta.naming import Naming
from rowdelta.delta.update import Update
from rowdelta.errors import ArgumentError, DeltaError, PositionError
from rowdelta.ir.passes import training_ops
from rowdelta.ir.pt2 import copies, manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.kernels import transfer
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import ProgramFile
from rowdelta.model import attributes, eval_mode, key_order, pruning
from rowdelta.model.attributes import dtype_in
from rowdelta.model.storage.scratch import ScratchModule, is_scratch
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.model.walk import refreshed, view_of
from rowdelta.specs import Schema, join
from rowdelta.types import Delta, Position, TableRows, check_all_dense, check_dense, check_rows

_POSITION = "_rowdelta_position"  # the attribute of a model that holds its position
_RENAME = "_rowdelta_rename"  # the one that holds the rename under which it got there
_NEXT_CHUNK = "_rowdelta_next_chunk"  # and the position and number of the chunk that it waits for
_TORN = Position("interrupted", 0)  # no delta follows this one

_is_training = operator.attrgetter("training")


def apply_delta(target: nn.Module, delta: Delta) -> None:
    """Write ``delta`` into an eager, sharded, loaded, compiled or quantized model, in place.

    It applies whole or not at all, also if it is interrupted. The target adopts the first position
    offered, and from then on takes only the delta that follows. Nothing may run the target
    meanwhile; ``Replica`` does that locking. ``load_state_dict`` makes the target forget its
    position.

    It also takes what ``read_log`` and ``on_commit`` give. A snapshot may come at any position, and
    the target holds no published state from its first chunk until its last.

    If the target is tracked, its own next delta and its publisher's next commit hold these rows. A
    read of ids does not list them, since nothing has looked them up.
    """
    check_type("delta", delta, Delta, "a Delta")
    receiver = Target(target)
    view = receiver.view_for(delta.fingerprint, delta.schema)
    _check_turn(receiver, delta)
    check_dense(delta.dense, view.schema)
    if delta.has_all_dense or (delta.is_snapshot and delta.is_last):
        check_all_dense(delta.dense, view.schema)
    tables, dense = _checkable_on_host(delta, view)
    for fqn, rows in tables.items():
        check_rows(fqn, rows, view.schema)
        _check_columns(view.tables[fqn], rows)
    if not delta.is_snapshot:
        _check_fills(view, tables, delta.dense)
    update = Update(view, tables.items, dense, delta.extra_state)
    receiver.write(update, delta.position if delta.is_last else _TORN)
    if not delta.is_last:
        vars(view.root)[_NEXT_CHUNK] = delta.position, delta.chunk + 1


class Target:
    """A model that receives deltas, and the position that they have brought it to.

    Attributes:
        naming: How a log's names become its own.
        program: The file in the log that it was built from, if it was.
        projection: What it has taken of the last commit.
    """

    def __init__(
        self, module: nn.Module, naming: Naming | None = None, program: ProgramFile | None = None
    ) -> None:
        check_type("target", module, nn.Module, "an nn.Module")
        self.module = module
        self.naming = naming or Naming()
        self.program = program
        self.projection: Projection | None = None
        self.view = view_of(module)  # the one that its last delta was written through
        self.damaged: frozenset[str] = frozenset()  # the names that an audit has found to differ
        self._own_view = self.view
        if not self.view.tables:
            raise DeltaError(f"{type(self.view.root).__name__} has no embedding table to patch")
        self._unfilled = list(unfilled.within(self.view).values())
        for blank in self._unfilled:
            unfilled.allocate(blank)
        for fqn, table in self.view.tables.items():
            if table.device.type == "meta":
                remedy = "call to_empty first"
                if table.is_quantized:  # to_empty does not reach a kernel's weights
                    remedy = (
                        "quantize before the export, or give shard_quant_model a sharding_device"
                    )
                raise DeltaError(f"table {fqn!r} is on the meta device; {remedy}")
        self._modules = [m for m in self.view.root.modules() if not isinstance(m, ScratchModule)]
        self._has_own_train = any(map(eval_mode.overrides_train, self._modules))
        self._has_served = False
        # A Publisher has checked a program of its own log.
        self._built_in = _built_in_digests(self.view) if program is None else {}

    @property
    def position(self) -> Position | None:
        """It is kept on the model, so it outlives this object and travels with a copy.

        It does not count under another ``rename``, which may mean another tower of the same log.
        """
        kept = vars(self.view.root)
        position = kept.get(_POSITION)
        if position == _TORN or kept.get(_RENAME, ()) == self.naming.rename:
            return position
        return None

    @property
    def is_torn(self) -> bool:
        """Whether it holds part of a delta. Only a snapshot leads on from there."""
        return self.position == _TORN

    @property
    def is_unfilled(self) -> bool:
        """Whether it was exported without weights, and still refuses requests."""
        return any(unfilled.of(program) for program in self._unfilled)

    def shared_tensor(self) -> str | None:
        """The name of a table or tensor that a forked child does not get a copy of."""
        for fqn, table in self.view.tables.items():
            if any(shard.weight().is_shared() for shard in table.shards):
                return fqn
        return next((name for name, get in self.view.dense.items() if get().is_shared()), None)

    def prepare_for_requests(self) -> None:
        """Guard the order of keys, and enter eval mode. Each request can afford it."""
        if not self._has_served:
            key_order.guard(self._modules)
            self._has_served = True
        if not any(map(_is_training, self._modules)):
            return
        if found := training_ops.first_in(self.module):
            raise ArgumentError(
                f"the target was traced in training mode, and has its {found} on; export the "
                "model again after eval()"
            )
        eval_mode.enter(self.view)

    def check_attributes(self, logged: Mapping[str, str]) -> None:
        """Raise if the target is a program that has another value of an attribute built in.

        Args:
            logged: Digests of the trainer's attributes, under the log's names.
        """
        for theirs, ours in self.naming.apply(logged).items():
            digest = self._built_in.get(ours, logged[theirs])
            if digest != logged[theirs] and dtype_in(digest) == dtype_in(logged[theirs]):
                raise DeltaError(
                    f"the trainer's {theirs!r} has another value than the target was exported "
                    "with, and no log carries it. Make it a persistent buffer, or export again."
                )

    def own_schema(self) -> Schema:
        """The model as it is now, before it is fitted to any other."""
        self._own_view = refreshed(self._own_view)
        return self._own_view.schema

    def view_for(self, fingerprint: str, schema: Schema | None) -> ModelView:
        """The model as a delta with this fingerprint sees it. Raises if that is another model."""
        view = refreshed(self.view) if schema is None else self._with_tables_of(schema)
        if schema is not None:
            view = pruning.as_trained(view, schema)
        ours = view.schema
        if fingerprint != ours.fingerprint:
            why = f"its fingerprint is {fingerprint}" if schema is None else schema.difference(ours)
            raise DeltaError(f"the delta was made for another model: {why}")
        if schema is None:
            return view
        conflict = schema.lookup_conflict(ours)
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
        self, update: Update, position: Position, projection: Projection | None = None
    ) -> None:
        """The target is then at ``position``.

        Values are absolute, so after an exception it starts over, and raises once it is through.
        Only a second exception leaves the target torn.
        """
        self._watch_loading(update.view.root)
        tells_tracker = self.program is None  # a program of the log is replaced, not published
        try:
            update.write(tells_tracker)
            self.arrive(update.view, position, projection)
        except BaseException:
            vars(update.view.root)[_POSITION] = _TORN
            update.write(tells_tracker)
            self.arrive(update.view, position, projection)
            raise
        finally:
            self._drop_caches()

    def _drop_caches(self) -> None:
        """A model may keep what it derives from its weights until ``eval()`` is called again."""
        if self._has_own_train and self._has_served and not self.view.root.training:
            eval_mode.set_mode(self.view.root, training=False)

    def arrive(self, view: ModelView, position: Position, projection: Projection | None) -> None:
        """Note that all of a state has been written through ``view``."""
        self._watch_loading(view.root)
        self.view = view
        self.projection = projection
        if position != _TORN:
            for program in self._unfilled:  # what comes first holds all that it lacks
                unfilled.mark_filled(program)
        kept = vars(view.root)
        kept.update({_POSITION: position, _RENAME: self.naming.rename, _NEXT_CHUNK: None})

    def stand_at(self, position: Position | None) -> None:
        """Note where another process has brought its memory. None asks for a snapshot."""
        self._watch_loading(self.view.root)
        vars(self.view.root).update({_POSITION: position, _RENAME: self.naming.rename})

    def _watch_loading(self, root: nn.Module) -> None:
        if _POSITION not in vars(root):
            root.register_load_state_dict_pre_hook(_forget_position)
            vars(root)[_POSITION] = None

    def _with_tables_of(self, schema: Schema) -> ModelView:
        """A plain export holds a table that forward never calls as an ordinary parameter."""
        view = self._own_view = refreshed(self._own_view)
        held_as_dense = [
            fqn
            for fqn, shape in schema.tables.items()
            if view.schema.dense.get(join(fqn, "weight")) == shape
        ]
        return view.with_tables(held_as_dense) if held_as_dense else view


def _built_in_digests(view: ModelView) -> dict[str, str]:
    """Of the attributes and small constants that the loaded programs in a model have built in.

    Raises DeltaError if one has a parameter built in.
    """
    digests: dict[str, str] = {}
    constants = {}
    for path, module in view.modules.items():
        if (trace := manifest.remembered_trace(module)) is None:
            continue
        if trace.frozen_copy is not None:
            raise DeltaError(copies.refusal(join(path, trace.frozen_copy)))
        digests |= {join(path, name): digest for name, digest in (trace.attributes or {}).items()}
        for name, buffer in module.named_buffers(path):
            is_constant = name not in view.dense and not is_scratch(name)
            if is_constant and attributes.is_setting(buffer):
                constants[name] = buffer
    return digests | transfer.run(attributes.digests_of(constants))


def _check_turn(target: Target, delta: Delta) -> None:
    if not delta.is_snapshot:
        if target.position not in (None, delta.base):
            raise PositionError(
                f"the target is at {target.position}, but this delta goes from {delta.base} "
                f"to {delta.position}"
            )
    elif delta.chunk > 0:
        awaited = vars(target.view.root).get(_NEXT_CHUNK) if target.is_torn else None
        if awaited != (delta.position, delta.chunk):
            raise PositionError(
                f"this is chunk {delta.chunk} of the snapshot at {delta.position}, and the target "
                f"has not just taken chunk {delta.chunk - 1}"
            )


def _check_fills(view: ModelView, tables: dict[str, TableRows], dense: Iterable[str]) -> None:
    """A program without weights must not adopt a position that it only has a part of."""
    if unfilled.within(view):
        check_all_dense(dense, view.schema)
    for fqn in unfilled.tables_within(view):
        table = view.tables[fqn]
        given = len(table.local_ids(tables[fqn].ids.numpy())) if fqn in tables else 0
        if given < table.local_rows:
            raise DeltaError(
                f"the target was exported without weights, and the delta has only {given} of the "
                f"{table.local_rows} rows of {fqn!r}; fill it with a Replica or load_state_dict"
            )


def _check_columns(table: Table, rows: TableRows) -> None:
    """Partial rows only fit a target that holds exactly those columns."""
    if rows.columns is None or not len(rows.ids) or not table.shards:
        return
    if table.columns is None or not torch.equal(table.columns, rows.columns.cpu()):
        raise DeltaError(
            f"table {table.fqn!r}: the delta has only one rank's columns. "
            "Merge the deltas of all ranks with Delta.merge, or use a Publisher."
        )


def _checkable_on_host(
    delta: Delta, view: ModelView
) -> tuple[dict[str, TableRows], dict[str, Tensor]]:
    """The rows and the dense state, with what the host must look at brought there in one sync.

    That is the ids, and the values that are quantized or may overflow in the target.
    """
    tables, dense = dict(delta.tables), dict(delta.dense)
    narrowed = [
        fqn
        for fqn, rows in tables.items()
        if fqn in view.tables and view.tables[fqn].may_overflow(rows.values.dtype)
    ]
    names = [name for name in dense if may_overflow(dense[name].dtype, view.dense[name]().dtype)]
    wanted = [rows.ids for rows in tables.values()]
    wanted += [tables[fqn].values for fqn in narrowed] + [dense[name] for name in names]
    on_host = iter(transfer.to_host(wanted))
    tables = {fqn: replace(rows, ids=next(on_host)) for fqn, rows in tables.items()}
    tables |= {fqn: replace(tables[fqn], values=next(on_host)) for fqn in narrowed}
    return tables, dense | {name: next(on_host) for name in names}


def _forget_position(module: nn.Module, *_: object) -> None:
    """Pickles of models that have received a delta name this hook."""
    vars(module)[_POSITION] = None
