"""A model as rowdelta sees it: tables and dense state, under names that no wrapper changes."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline.postproc import PipelinedPostproc

from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.specs import AccessedFeatures, Schema, TableSpec, join, qualname
from rowdelta.tracking import adapters, graphs, id_maps
from rowdelta.tracking.adapters import Collection
from rowdelta.tracking.marks import CHILD
from rowdelta.tracking.tables import Shard, Table, dtype_name


def unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, DistributedModelParallel | DistributedDataParallel):
            module = module.module
        elif isinstance(module, torch._dynamo.OptimizedModule):
            module = module._orig_mod
        elif isinstance(module, ActivationWrapper):
            module = module._checkpoint_wrapped_module
        elif isinstance(module, PipelinedPostproc):  # a train pipeline wraps modules as it starts
            module = module.postproc_module
        else:
            return module


class Layout:
    """The result of one walk over a model. It holds no copy of any tensor."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"expected an nn.Module, not {type(model).__name__}")
        self.root = unwrap(model)
        self.modules: dict[str, nn.Module] = {}
        self.collections: dict[str, Collection] = {}
        self.tables: dict[str, Table] = {}
        self.dense: dict[str, Callable[[], Tensor]] = {}
        self.caveats: list[str] = []  # what a user of the tracker should be warned of
        self._owned: set[str] = set()
        self._renamed: dict[str, str] = {}
        self._structure: list[tuple[str, nn.Module, dict[str, nn.Module | None]]] = []
        self._visit(self.root, "", None, None)
        for path, collection in self.collections.items():
            self._add_tables(path, collection)

    def _visit(
        self, module: nn.Module, path: str, parent: nn.Module | None, grandparent: nn.Module | None
    ) -> None:
        self.modules[path] = module
        graphs.adopt(module)
        if collection := adapters.adapt(module, grandparent):
            self.collections[path] = collection
            if "" in collection.owns:
                return
            self._owned.update(join(path, name) for name in collection.owns)
            for name, original in collection.spec.renamed.items():
                self._renamed[join(path, name)] = join(path, original)
        elif adapters.is_unsupported_embedding(module):
            self._add_unsupported(module, path)
            return

        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.caveats.append(f"the extra state of {path or 'the model'!r} is not shipped")
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            transient = tensor is None or name in module._non_persistent_buffers_set
            if not transient and join(path, name) not in self._owned:
                self.dense[join(path, name)] = functools.partial(getattr, module, name)
        self._structure.append((path, module, dict(module._modules)))
        for name, child in module._modules.items():
            child_path = join(path, name)
            if child is None or name == CHILD:
                continue
            if child_path in self._owned:
                self._structure.append((child_path, child, dict(child._modules)))
            else:
                self._visit(
                    unwrap(child), self._renamed.get(child_path, child_path), module, parent
                )

    def _add_unsupported(self, module: nn.Module, path: str) -> None:
        name = f"{path or 'the model'!r} ({qualname(type(module))})"
        self.caveats.append(
            f"{name} is a kind of embedding module whose rows rowdelta cannot track; "
            "its tensors are sent whole, as dense state"
        )
        for key, value in module.state_dict().items():
            if isinstance(value, ShardedTensor):
                raise TrackingError(f"{name} is sharded, and of a kind that rowdelta cannot ship")
            if isinstance(value, Tensor) and not value.is_quantized:
                self.dense[join(path, key)] = functools.partial(_state_entry, module, key)

    def _add_tables(self, path: str, collection: Collection) -> None:
        module, tables = self.modules[path], []
        for spec in collection.spec.tables:
            fqn = join(path, spec.key)
            if not spec.name:  # a plain nn.Embedding is named after its attribute
                name = path.rpartition(".")[2] or "input"
                spec = replace(spec, name=name, features=(name,))
            shards = [
                shard
                for site in collection.sites
                for local, shard in zip(site.spec.tables, site.shards, strict=True)
                if local.key == spec.key and shard.rows
            ]
            if len({(shard.row_offset, shard.rows) for shard in shards}) > 1:
                raise TrackingError(f"table {fqn!r} has several row ranges on one rank")
            table = Table(
                fqn,
                spec,
                sorted(shards, key=lambda shard: shard.col_offset),
                sharded=collection.group is not None and spec.name not in collection.replicated,
                split_columns=spec.name in collection.split_columns,
            )
            if collection.group is not None or collection.kernels:
                table.loader = module, "" if collection.group is None else join(spec.key, "weight")
            elif not spec.packed:
                table.loader = module.get_submodule(spec.key), "weight"
            self._add_id_map(table)
            self.tables[fqn] = table
            tables.append(table.spec)
        collection.spec = replace(collection.spec, tables=tuple(tables), path=path)
        for site in collection.sites:
            if site.module is module:
                site.spec = collection.spec

    def _add_id_map(self, table: Table) -> None:
        path = id_maps.locate(table.fqn)
        if path not in self.modules:
            return
        module = self.modules[path]
        spec = table.spec.id_map or id_maps.describe(module)
        if spec is None:
            self.caveats.append(
                f"{path!r} ({qualname(type(module))}) is a kind of managed collision whose raw "
                "ids rowdelta cannot track; its tensors are sent whole, as dense state"
            )
            return
        table.spec = replace(table.spec, id_map=spec)
        table.id_map = id_maps.KINDS[spec.kind](module, table.row_offset)
        self.dense = {k: v for k, v in self.dense.items() if not k.startswith(f"{path}.")}

    @functools.cached_property
    def group(self) -> Any:
        """The process group that the tables are sharded over, or None."""
        groups = [c.group for c in self.collections.values() if c.group is not None]
        return groups[0] if groups else None

    @functools.cached_property
    def schema(self) -> Schema:
        ranks = 1 if self.group is None else self.group.size()
        return Schema(
            tables={fqn: (table.spec.rows, table.spec.dim) for fqn, table in self.tables.items()},
            dense={name: tuple(tensor().shape) for name, tensor in self.dense.items()},
            id_maps={fqn: ranks for fqn, table in self.tables.items() if table.id_map},
        )

    def declared_features(self) -> dict[str, list[AccessedFeatures]]:
        """What modules report through ``get_accessed_features()``, and exported ones did."""
        declared: dict[str, list[AccessedFeatures]] = {}
        for path, collection in self.collections.items():
            marks: Any = self.modules[path]._modules.get(CHILD)
            if collection.sites and collection.sites[0].patch is None:
                declared |= rebase(marks.spec.declared.items(), marks.spec.path, path)
        for path, module in self.modules.items():
            if callable(report := getattr(module, "get_accessed_features", None)):
                entries = report()
                entries = [entries] if isinstance(entries, AccessedFeatures) else entries
                if not isinstance(entries, list | tuple) or not all(
                    isinstance(entry, AccessedFeatures) for entry in entries
                ):
                    raise ArgumentError(
                        f"get_accessed_features() of {path or 'the model'!r} must return a list "
                        f"of rowdelta.AccessedFeatures, not {entries!r}"
                    )
                declared[path] = list(entries)
        return declared

    def replaced(self) -> str | None:
        """The path of a module or table that has been swapped, added or resized since the walk."""
        for path, module, children in self._structure:
            if module._modules == children:
                continue
            for name in (children.keys() | module._modules.keys()) - {CHILD}:
                pair = [
                    m if m is None else unwrap(m)
                    for m in (children.get(name), module._modules.get(name))
                ]
                if pair[0] is not pair[1] and any(_has_state(m) for m in pair):
                    return join(path, name)
        for fqn, table in self.tables.items():
            if any(len(shard.weight()) != shard.rows for shard in table.shards):
                return fqn
        return None

    def promote(self, fqn: str) -> None:
        """Treat a dense matrix as the table ``fqn``, which a graph never captured."""
        weight = self.dense.pop(join(fqn, "weight"))
        rows, dim = weight().shape
        dtype = dtype_name(weight())
        spec = TableSpec(fqn, "", rows, dim, dtype, "none", (), tracked=False)
        self.tables[fqn] = Table(fqn, spec, [Shard(weight, rows, dim)])
        vars(self).pop("schema", None)

    def flush(self) -> None:
        """Write cached rows back to their tables. Call it before reading or writing rows."""
        for kernel in self._kernels:
            kernel.flush()

    def invalidate(self) -> None:
        """Drop cached rows. Call it after writing rows."""
        for kernel in self._kernels:
            kernel.reset_cache_states()

    @functools.cached_property
    def _kernels(self) -> list[Any]:
        return [kernel for c in self.collections.values() for kernel in c.kernels]


def rebase(
    declared: Iterable[tuple[str, list[AccessedFeatures]]], was: str, now: str
) -> dict[str, list[AccessedFeatures]]:
    """Rename declared features after the collection at ``was`` turned up at ``now``."""
    prefix = now.removesuffix(was).rstrip(".")
    return {join(prefix, path): features for path, features in declared}


def _has_state(module: nn.Module | None) -> bool:
    return module is not None and any(
        part._parameters or part._buffers.keys() - part._non_persistent_buffers_set
        for part in module.modules()
    )


def _state_entry(module: nn.Module, key: str) -> Tensor:
    return module.state_dict()[key]
