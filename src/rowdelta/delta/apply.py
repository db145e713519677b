"""``apply_delta``, and the ``Target`` that it and replicas write through: check, then write."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from rowdelta._utils.arguments import check_type
from rowdelta._utils.casts import may_overflow
from rowdelta.delta.name_mapping import NameMapping
from rowdelta.delta.update import Update
from rowdelta.errors import ArgumentError, DeltaError, PositionError
from rowdelta.ir.passes import training_ops
from rowdelta.ir.pt2 import frozen_copies, manifest
from rowdelta.ir.runtime import unfilled
from rowdelta.kernels import transfer
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import ProgramFile
from rowdelta.model import attributes, eval_mode, key_order
from rowdelta.model.attributes import dtype_in
from rowdelta.model.storage.scratch import ScratchModule, is_scratch
from rowdelta.model.view import ModelView
from rowdelta.model.walk import refreshed, view_of
from rowdelta.specs import Schema, join
from rowdelta.types import Delta, Position, TableRows, check_all_dense, check_dense, check_rows

# Attributes that are kept on a model which has received a delta.
_POSITION = "_rowdelta_position"
_RENAME = "_rowdelta_rename"  # the rename under which it reached that position
_NEXT_CHUNK = "_rowdelta_next_chunk"  # the position and number of the snapshot chunk that is due

_TORN = Position("interrupted", 0)  # the position of a partly written model; no delta follows it

_is_training = operator.attrgetter("training")


def apply_delta(target: nn.Module, delta: Delta) -> None:
    """Write ``delta`` into an eager, sharded, loaded, compiled or quantized model, in place.

    The delta is applied whole or not at all, even if the call is interrupted. Nothing may run the
    target meanwhile; ``Replica`` does that locking for you.

    A target accepts any first delta, and from then on only the one that follows its position.
    ``load_state_dict`` makes it forget the position. The deltas of ``read_log`` and ``on_commit``
    work too. A snapshot is accepted at any position, and between its first chunk and its last the
    target holds no published state.

    If the target is tracked, its own next delta and its publisher's next commit include these rows.
    A read of ids does not list them, since nothing has looked them up.

    Raises:
        PositionError: The delta does not follow the target's position.
        DeltaError: The delta is of another model, or a value does not fit the target's dtype.
    """
    check_type("delta", delta, Delta, "a Delta")
    receiver = Target(target)
    view = receiver.view_for(delta.fingerprint, delta.schema)
    _check_position(delta, receiver)
    _check_dense_state(delta, view)
    tables, dense = _fetch_for_checks(delta, view)
    _check_tables(tables, view)
    if not delta.is_snapshot:
        _check_fills_weightless_programs(tables, dense, view)
    update = Update(view, tables.items, dense, delta.extra_state)
    receiver.write(update, delta.position if delta.is_last else _TORN)
    if not delta.is_last:
        vars(view.root)[_NEXT_CHUNK] = delta.position, delta.chunk + 1


def _check_position(delta: Delta, target: "Target") -> None:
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


def _check_dense_state(delta: Delta, view: ModelView) -> None:
    check_dense(delta.dense, view.schema)
    if delta.has_all_dense or (delta.is_snapshot and delta.is_last):
        check_all_dense(delta.dense, view.schema)


def _fetch_for_checks(
    delta: Delta, view: ModelView
) -> tuple[dict[str, TableRows], dict[str, Tensor]]:
    """Return the rows and dense state, with what the checks read moved to the host in one sync.

    The checks read the ids, and the values that the target quantizes or that may overflow in it.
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


def _check_tables(tables: Mapping[str, TableRows], view: ModelView) -> None:
    for fqn, rows in tables.items():
        check_rows(fqn, rows, view.schema)
        table = view.tables[fqn]
        if rows.columns is None or not len(rows.ids) or not table.shards:
            continue
        if table.columns is None or not torch.equal(table.columns, rows.columns.cpu()):
            raise DeltaError(
                f"table {fqn!r}: the delta has only one rank's columns. "
                "Merge the deltas of all ranks with Delta.merge, or use a Publisher."
            )


def _check_fills_weightless_programs(
    tables: Mapping[str, TableRows], dense: Iterable[str], view: ModelView
) -> None:
    """Refuse a delta that would give a program without weights a position, but not all state."""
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


class Target:
    """A model that receives deltas, and the position that they have brought it to.

    For each delta, get a view from ``view_for``, make an ``Update`` with it, and ``write`` that.

    Attributes:
        name_mapping: How the names in a log map to the model's.
        program: The file in the log that the model was built from, if any.
        projection: Which tables and tensors of the last commit the model took.
        view: The view that the last delta was written through.
        damaged: The tables and tensors that an audit has found to differ from the log.
    """

    def __init__(
        self,
        module: nn.Module,
        name_mapping: NameMapping | None = None,
        program: ProgramFile | None = None,
    ) -> None:
        check_type("target", module, nn.Module, "an nn.Module")
        self.module = module
        self.name_mapping = name_mapping or NameMapping()
        self.program = program
        self.projection: Projection | None = None
        self.view = view_of(module)
        self.damaged: frozenset[str] = frozenset()
        self._own_view = self.view  # not fitted to any delta's schema
        if not self.view.tables:
            name = type(self.view.root).__name__
            raise DeltaError(f"{name} has no embedding table to patch. {self.view.why_no_table()}")
        self._unfilled = list(unfilled.within(self.view).values())
        for weightless in self._unfilled:
            unfilled.allocate(weightless)
        _check_not_on_meta(self.view)
        self._modules = [m for m in self.view.root.modules() if not isinstance(m, ScratchModule)]
        self._has_own_train = any(map(eval_mode.overrides_train, self._modules))
        self._has_served = False
        # The publisher has already checked the attributes of a program that is in its log.
        self._built_in = _built_in_digests(self.view) if program is None else {}

    @property
    def position(self) -> Position | None:
        """The position, which is kept on the model so that it outlives this object and is copied.

        It is None under another ``rename``, which may select another tower of the same log.
        """
        kept = vars(self.view.root)
        position = kept.get(_POSITION)
        if position == _TORN or kept.get(_RENAME, ()) == self.name_mapping.rename:
            return position
        return None

    @property
    def is_torn(self) -> bool:
        """Whether the model holds only part of a delta, so that it needs a snapshot."""
        return self.position == _TORN

    @property
    def is_unfilled(self) -> bool:
        """Whether the model was exported without weights, and still refuses requests."""
        return any(unfilled.of(program) for program in self._unfilled)

    def shared_tensor(self) -> str | None:
        """Return the name of a table or tensor that a forked child would share, if any."""
        for fqn, table in self.view.tables.items():
            if any(shard.is_shared() for shard in table.shards):
                return fqn
        return next((name for name, get in self.view.dense.items() if get().is_shared()), None)

    def prepare_for_requests(self) -> None:
        """Guard the order of keys, and enter eval mode. It is cheap enough for every request."""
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
        """Raise DeltaError if an attribute built into the model differs from the log's digest."""
        for theirs, ours in self.name_mapping.apply(logged).items():
            digest = self._built_in.get(ours, logged[theirs])
            if digest != logged[theirs] and dtype_in(digest) == dtype_in(logged[theirs]):
                raise DeltaError(
                    f"the trainer's {theirs!r} has another value than the target was exported "
                    "with, and no log carries it. Make it a persistent buffer, or export again."
                )

    def own_schema(self) -> Schema:
        """Return the schema of the model as it is now, not fitted to any delta's."""
        self._own_view = refreshed(self._own_view)
        return self._own_view.schema

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether a delta of this fingerprint fits the view of the last one."""
        return refreshed(self.view).schema.fingerprint == fingerprint

    def view_for(self, fingerprint: str, schema: Schema | None) -> ModelView:
        """Return the view to write a delta through. Raise DeltaError if it is of another model."""
        view = refreshed(self.view) if schema is None else self._fitted_to(schema)
        ours = view.schema
        if fingerprint != ours.fingerprint:
            why = f"its fingerprint is {fingerprint}" if schema is None else schema.difference(ours)
            raise DeltaError(f"the delta was made for another model: {why}")
        if schema is not None:
            _check_same_lookups(schema, ours)
        return view

    def write(
        self, update: Update, position: Position, projection: Projection | None = None
    ) -> None:
        """Write the update, and move to ``position``.

        After an exception it starts over, which is safe since an update holds absolute values, and
        re-raises when it is done. Only a second exception leaves the target torn.
        """
        self._hook_load_state_dict(update.view.root)
        notify_tracker = self.program is None  # a program of the log is replaced, not published
        try:
            update.write(notify_tracker)
            self.record_write(update.view, position, projection)
        except BaseException:
            vars(update.view.root)[_POSITION] = _TORN
            update.write(notify_tracker)
            self.record_write(update.view, position, projection)
            raise
        finally:
            self._repeat_eval()

    def record_write(
        self, view: ModelView, position: Position, projection: Projection | None
    ) -> None:
        """Record that the state at ``position`` has been written through ``view``."""
        self._hook_load_state_dict(view.root)
        self.view = view
        self.projection = projection
        if position != _TORN:
            for program in self._unfilled:  # the first state written was checked to be complete
                unfilled.mark_filled(program)
        kept = vars(view.root)
        kept.update({_POSITION: position, _RENAME: self.name_mapping.rename, _NEXT_CHUNK: None})

    def set_position(self, position: Position | None) -> None:
        """Record where another process has brought shared memory. None asks for a snapshot."""
        self._hook_load_state_dict(self.view.root)
        vars(self.view.root).update({_POSITION: position, _RENAME: self.name_mapping.rename})

    def _repeat_eval(self) -> None:
        """Call ``eval()`` again, as a user's module may cache results of its weights until then."""
        if self._has_own_train and self._has_served and not self.view.root.training:
            eval_mode.set_mode(self.view.root, training=False)

    def _hook_load_state_dict(self, root: nn.Module) -> None:
        if _POSITION not in vars(root):
            root.register_load_state_dict_pre_hook(_forget_position)
            vars(root)[_POSITION] = None

    def _fitted_to(self, schema: Schema) -> ModelView:
        """Return a view with the tables that the trainer has, as far as the model allows."""
        view = self._own_view = refreshed(self._own_view)
        unknown = {*schema.tables, *schema.dense} - {*view.tables, *view.dense}
        if any("module" in name.split(".") for name in unknown):  # it may be a DataParallel's
            view = view_of(self.module, names_data_parallel=True)
        return view.with_tables_of(schema).with_unpruned_sizes(schema)


def _check_not_on_meta(view: ModelView) -> None:
    for fqn, table in view.tables.items():
        if table.device.type == "meta":
            remedy = "call to_empty first"
            if table.is_quantized:  # to_empty does not reach a kernel's weights
                remedy = "quantize before the export, or give shard_quant_model a sharding_device"
            raise DeltaError(f"table {fqn!r} is on the meta device; {remedy}")


def _check_same_lookups(trainer: Schema, ours: Schema) -> None:
    """Raise if two models with the same names and shapes pool rows or map raw ids differently."""
    if (conflict := trainer.lookup_conflict(ours)) is not None:
        raise DeltaError(f"the delta was made for another model: {conflict}")
    for fqn, ranks in trainer.id_maps.items():
        if ours.id_maps[fqn] not in (1, ranks):
            raise DeltaError(
                f"table {fqn!r} has its raw ids split over {ranks} ranks, so a replica of it "
                f"must be unsharded or on {ranks} ranks, not {ours.id_maps[fqn]}"
            )


def _built_in_digests(view: ModelView) -> dict[str, str]:
    """Return digests of the attributes and small constants built into the model's programs.

    Raises:
        DeltaError: A program has a copy of a parameter built in, which no delta could update.
    """
    digests: dict[str, str] = {}
    constants = {}
    for path, module in view.modules.items():
        if (trace := manifest.remembered_trace(module)) is None:
            continue
        if trace.frozen_copy is not None:
            raise DeltaError(frozen_copies.refusal(join(path, trace.frozen_copy)))
        digests |= {join(path, name): digest for name, digest in (trace.attributes or {}).items()}
        for name, buffer in module.named_buffers(path):
            is_constant = name not in view.dense and not is_scratch(name)
            if is_constant and attributes.is_setting(buffer):
                constants[name] = buffer
    return digests | transfer.run(attributes.digests_of(constants))


def _forget_position(module: nn.Module, *_: object) -> None:
    """Clear the position when a state is loaded. Pickles of targets name this hook."""
    vars(module)[_POSITION] = None
