"""``view_of``: one walk over a model, which sorts its state into tables and dense tensors."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torch import Tensor, nn
from torchrec.distributed.types import ShardedTensor

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.model import adapters, bulk, pools, programs, towers
from rowdelta.model.adapters import eager, exported, training
from rowdelta.model.adapters.collection import Collection
from rowdelta.model.adapters.configs import FloatCollection
from rowdelta.model.storage import id_maps
from rowdelta.model.storage.scratch import CHILD
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import (
    BagSettings,
    Branch,
    Holder,
    ModelView,
    mislabelled_message,
    own_shapes,
    own_state,
    paths_to,
    scattered_message,
    unwrap,
)
from rowdelta.specs import TableSpec, join, qualname

_T = TypeVar("_T")


def view_of(model: nn.Module) -> ModelView:
    """Look at an eager, sharded, quantized or exported model. The model is left untouched."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected an nn.Module, not {type(model).__name__}")
    root = unwrap(model)
    survey = programs.Survey(root, unwrap)
    walk = _Walk(survey)
    walk.visit(survey.visited_for(root), "", parent=None, grandparent=None)
    for path, module in survey.dropped_names.items():
        walk.visit(module, path, parent=None, grandparent=None)
    for path in walk.collections:
        walk.add_tables(path)  # only now, since a table's id map may come after it
    walk.drop_id_maps_from_dense()
    omissions = tuple(survey.omissions(walk.tables, walk.dense))
    walk.caveats += omissions
    walk.caveats += map(scattered_message, walk.scattered)
    walk.caveats += map(mislabelled_message, walk.mislabelled)
    held = {name: getter for name, getter in walk.dense.items() if name not in walk.absent}
    walk.caveats += bulk.caveats(walk.modules, held)
    return ModelView(
        root,
        walk.modules,
        walk.collections,
        walk.tables,
        walk.dense,
        tuple(walk.caveats),
        tuple(walk.branches),
        tuple(walk.holders),
        omissions,
        survey.twins,
        frozenset(survey.dropped_names),
        walk.senders,
        frozenset(walk.absent),
        tuple(walk.scattered),
        walk.bags,
        walk.extra_state,
        tuple(walk.mislabelled),
    )


def refreshed(view: ModelView) -> ModelView:
    """``view``, or a new one if the model's dense state or its pooling has changed since."""
    is_current = view.changed_tensor() is None and view.repooled() is None
    return view if is_current else view_of(view.root)


class _Walk:
    """The fields of a ModelView, while they are being filled."""

    def __init__(self, survey: programs.Survey) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.collections: dict[str, Collection] = {}
        self.tables: dict[str, Table] = {}
        self.dense: dict[str, Callable[[], Tensor]] = {}
        self.caveats: list[str] = []
        self.branches: list[Branch] = []
        self.holders: list[Holder] = []
        self.senders: dict[str, int] = {}
        self.absent: set[str] = set()
        self.scattered: list[str] = []
        self.bags: dict[str, BagSettings] = {}
        self.extra_state: dict[str, nn.Module] = {}
        self.mislabelled: list[str] = []
        self._survey = survey
        self._table_state: set[str] = set()  # the paths of children and tensors that are tables
        self._renamed: dict[str, str] = {}  # a child's path here -> in the float model
        self._configured: dict[nn.Module, eager.Configured] = {}
        self._id_map_paths: set[str] = set()

    def visit(
        self, module: nn.Module, path: str, parent: nn.Module | None, grandparent: nn.Module | None
    ) -> None:
        self.modules[path] = module
        if isinstance(module, towers.Towers):
            self._add_towers(module, path)
            return
        torchrec_modules.check_collision_wrapper(module)
        if isinstance(module, training.FusedCollection) and training.mislabels_outputs(module):
            self.mislabelled.append(path)
        description = self._survey.descriptions.get(module)
        if description is None:
            collection = adapters.adapt(module, self._configured_by(grandparent))
        else:
            collection = exported.collection(module, description)

        if collection is not None:
            self.collections[path] = collection
            for name, copies in collection.dense.items():
                self.dense[join(path, name)] = copies[0]
            if collection.table_state is None:
                return
            self._table_state.update(join(path, name) for name in collection.table_state)
            for name, original in collection.spec.renamed.items():
                self._renamed[join(path, name)] = join(path, original)
        elif adapters.is_unsupported_embedding(module):
            self._add_unsupported(module, path)
            return

        self._add_dense(module, path)
        self._add_branch(module, path)
        for name, child in torch_nn.children(module).items():
            if child is None or name == CHILD or programs.first_call(module, name):
                continue
            child_path = join(path, name)
            if child_path in self._table_state:
                self._add_branch(child, child_path)
                self._add_extras_of_tables(child, child_path)
            else:
                visited = self._survey.visited_for(unwrap(child))
                self.visit(visited, self._renamed.get(child_path, child_path), module, parent)

    def add_tables(self, path: str) -> None:
        """Add a collection's tables, and complete its spec with what its place tells."""
        module, collection = self.modules[path], self.collections[path]
        tables = [self._table(path, collection, spec) for spec in collection.spec.tables]
        self.tables.update((table.fqn, table) for table in tables)

        spec = replace(collection.spec, tables=tuple(table.spec for table in tables), path=path)
        sites = []
        for site in collection.sites:
            sites.append(replace(site, spec=spec) if site.module is module else site)
        self.collections[path] = replace(collection, spec=spec, sites=tuple(sites))

    def drop_id_maps_from_dense(self) -> None:
        """Their tensors travel with the rows of their tables."""
        if self._id_map_paths:
            for name in list(self.dense):
                if not self._id_map_paths.isdisjoint(paths_to(name)):
                    del self.dense[name]

    def _configured_by(self, module: nn.Module | None) -> eager.Configured:
        if not isinstance(module, FloatCollection):
            return {}
        if module not in self._configured:
            self._configured[module] = eager.configured_tables(module)
        return self._configured[module]

    def _add_towers(self, module: towers.Towers, path: str) -> None:
        local = towers.local_parts(module)
        for part in towers.all_parts(module, view_of):
            where = join(path, part.name)
            earlier_collections, earlier_dense = len(self.collections), len(self.dense)
            if part.name in local:
                self.visit(unwrap(local[part.name]), where, parent=module, grandparent=None)
            else:
                self._add_absent(part, where)
            for inner in _added_since(self.collections, earlier_collections):
                self.collections[inner] = towers.among_all_ranks(self.collections[inner])
            self.senders |= dict.fromkeys(_added_since(self.dense, earlier_dense), part.first_rank)

    def _add_absent(self, part: towers.Part, path: str) -> None:
        for name, collection in part.collections.items():
            self.modules[join(path, name)] = nn.Module()
            self.collections[join(path, name)] = collection
        for name in part.dense:
            self.dense[join(path, name)] = functools.partial(part.dense.__getitem__, name)
            self.absent.add(join(path, name))

    def _add_branch(self, module: nn.Module, path: str) -> None:
        self.branches.append(Branch(path, module, dict(torch_nn.children(module))))

    def _add_dense(self, module: nn.Module, path: str) -> None:
        self._add_extra_state(module, path)
        if isinstance(module, nn.EmbeddingBag):
            self.bags[path] = BagSettings(module, module.mode, module.padding_idx)
        self.holders.append(Holder(path, module, own_shapes(module)))
        live = pools.live_state(module)
        for name, tensor in own_state(module).items():
            if tensor is None or join(path, name) in self._table_state:
                continue
            getter = live.get(name) or functools.partial(getattr, module, name)
            if isinstance(tensor, ShardedTensor) and not _is_whole(tensor, getter()):
                self.scattered.append(join(path, name))
            else:
                self.dense[join(path, name)] = getter

    def _add_extra_state(self, module: nn.Module, path: str) -> None:
        cls = type(module)
        has_getter = cls.get_extra_state is not nn.Module.get_extra_state
        if has_getter and cls.set_extra_state is not nn.Module.set_extra_state:
            self.extra_state[path] = module

    def _add_extras_of_tables(self, container: nn.Module, path: str) -> None:
        """What a table's own module holds besides its weight is dense state."""
        for name, table in torch_nn.children(container).items():
            if isinstance(table, nn.Embedding | nn.EmbeddingBag):
                self._table_state.add(join(path, name, "weight"))
                self._add_dense(table, join(path, name))

    def _add_unsupported(self, module: nn.Module, path: str) -> None:
        name = f"{path or 'the model'!r} ({qualname(type(module))})"
        self.caveats.append(
            f"{name} is a kind of embedding module whose rows rowdelta cannot track; "
            "its tensors are sent whole, as dense state"
        )
        for inner_path, inner in module.named_modules(prefix=path):
            self.holders.append(Holder(inner_path, inner, own_shapes(inner)))
            self._add_extra_state(inner, inner_path)
        for key, value in module.state_dict().items():
            if isinstance(value, ShardedTensor):
                raise TrackingError(f"{name} is sharded, and of a kind that rowdelta cannot ship")
            is_extra_state = key.rpartition(".")[2] == torch_nn.EXTRA_STATE_KEY
            if isinstance(value, Tensor) and not value.is_quantized and not is_extra_state:
                self.dense[join(path, key)] = functools.partial(_state_entry, module, key)

    def _table(self, path: str, collection: Collection, spec: TableSpec) -> Table:
        fqn = join(path, spec.key)
        if not spec.name:  # a plain nn.Embedding is named after its attribute
            name = path.rpartition(".")[2] or "input"
            spec = replace(spec, name=name, features=(name,))
        return self._with_id_map(collection.table(self.modules[path], fqn, spec))

    def _with_id_map(self, table: Table) -> Table:
        """The table with its id map, if it has one."""
        path = id_maps.locate(table.fqn)
        if path is None:
            return table
        module = self.modules.get(path)
        if table.spec.id_map is not None and (module is None or not id_maps.describe(module)):
            self.caveats.append(
                f"the program has no id map at {path!r}, so the raw ids of {table.fqn!r} are not "
                "tracked. Strict export leaves one out if its module has two names."
            )
            return table
        if module is None:
            return table
        spec = table.spec.id_map or id_maps.describe(module)
        if spec is None:
            self.caveats.append(
                f"{path!r} ({qualname(type(module))}) is a kind of managed collision whose raw "
                "ids rowdelta cannot track; its tensors are sent whole, as dense state"
            )
            return table
        self._id_map_paths.add(path)
        id_map = id_maps.KINDS[spec.kind](module, table.row_offset)
        return replace(table, spec=replace(table.spec, id_map=spec), id_map=id_map)


def _added_since(entries: dict[str, _T], count: int) -> list[str]:
    """The keys that came after the first ``count``."""
    return list(itertools.islice(reversed(entries), len(entries) - count))


def _is_whole(sharded: ShardedTensor, local: Tensor) -> bool:
    """Whether there is only one rank, and ``local`` is its plain tensor."""
    return len(sharded.metadata().shards_metadata) == 1 and not isinstance(local, ShardedTensor)


def _state_entry(module: nn.Module, key: str) -> Tensor:
    return module.state_dict(keep_vars=True)[key]
