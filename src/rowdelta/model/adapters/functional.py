"""Adapts modules whose own code decides which rows are read, so that their inputs do not tell.

- A subclass of ``nn.Embedding`` or ``nn.EmbeddingBag`` that has a ``forward`` of its own.
- One of those classes whose ``weight`` is computed from other parameters, as by ``weight_norm``.
- Any other module that passes its parameters to ``F.embedding`` or ``F.embedding_bag``.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from rowdelta._compat import torch_fsdp, torch_nn
from rowdelta.model.adapters import eager, lookup_calls
from rowdelta.model.adapters.collection import Collection, LookupSite, SiteKind
from rowdelta.model.adapters.lookup_calls import LookupCall
from rowdelta.specs import CollectionSpec, FeatureType, TableSpec, join, qualname
from rowdelta.types import dtype_name


def adapt(module: nn.Module, configured: eager.ConfiguredTables) -> Collection | None:
    """Adapt the module, or return None if it looks up none of its parameters."""
    is_embedding = isinstance(module, eager.PlainTable)
    if not is_embedding and torch_nn.is_from_torch(type(module)):
        return None
    matrices = own_matrices(module)
    if not is_embedding and not matrices:
        return None

    calls = {call for in_method in _calls_by_method(module).values() for call in in_method}
    weights = _weights_of_embedding(module) if isinstance(module, eager.PlainTable) else {}
    weights |= {name: matrices[name] for name in _looked_up(module, matrices, calls)}
    if not weights:
        return None

    is_pooled = isinstance(module, nn.EmbeddingBag) or any(call.is_pooled for call in calls)
    feature_type = FeatureType.ID_LIST if is_pooled else FeatureType.SEQUENCE
    tables = [_table(module, name, weight) for name, weight in weights.items()]
    if module in configured:
        config, feature_type = configured[module]
        tables = [replace(table, name=config.name, features=config.features) for table in tables]
    spec = CollectionSpec(qualname(type(module)), feature_type, tuple(tables), keyed=False)
    shards = tuple(eager.whole_shard(module, table) for table in tables)
    site = LookupSite(module, SiteKind.FUNCTIONAL, spec, shards)
    return Collection(spec, (site,), tuple(weights))


def methods_with_lookups(module: nn.Module) -> list[str]:
    """List the methods of an adapted module during which its tables may be read."""
    methods = list(_calls_by_method(module))
    if isinstance(module, eager.PlainTable) and "forward" not in methods:
        methods.append("forward")  # it may index the weight
    return methods


def _calls_by_method(module: nn.Module) -> Mapping[str, frozenset[LookupCall]]:
    cls: type = type(module)
    return lookup_calls.by_method(cls)


def own_matrices(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that could be tables, also those in its lists and dicts of them."""
    parameters = dict(torch_nn.parameters(module))
    for name, child in torch_nn.children(module).items():
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            parameters |= {join(name, key): p for key, p in torch_nn.parameters(child).items()}
    return {name: p for name, p in parameters.items() if p is not None and _is_matrix(p)}


def _is_matrix(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or torch_fsdp.is_split_over_ranks(tensor):
        return False
    return tensor.dim() == 2 and tensor.is_floating_point() and tensor.numel() > 0


def _weights_of_embedding(module: eager.PlainTable) -> dict[str, Tensor]:
    """Return ``weight``, or else the parameters that it is computed from and that have its rows."""
    parameters: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    if "weight" in parameters:
        return {"weight": parameters["weight"]} if _is_matrix(parameters["weight"]) else {}
    if (computing := torch_nn.children(module).get("parametrizations")) is not None:
        parameters.update(computing.named_parameters("parametrizations"))
    rows = module.num_embeddings
    return {name: p for name, p in parameters.items() if _is_matrix(p) and len(p) == rows}


def _looked_up(
    module: nn.Module, matrices: Iterable[str], calls: Iterable[LookupCall]
) -> list[str]:
    """Return the matrices that the calls name. A call that names no weight may get any of them."""
    tensors = torch_nn.tensors(module).items()
    may_hold_rows = {name for name, t in tensors if t is not None and _is_matrix(t)}
    may_hold_rows.update(torch_nn.children(module), ["weight"])
    named: set[str] = set()
    for call in calls:
        if may_hold_rows.isdisjoint(call.attributes):
            return list(matrices)
        named |= call.attributes
    return [name for name in matrices if name.partition(".")[0] in named]


def _table(module: nn.Module, name: str, weight: Tensor) -> TableSpec:
    """Describe a table. One called ``weight`` has its module's fqn, as in ``nn.Embedding``."""
    rows, dim = weight.shape
    pooling = module.mode if isinstance(module, nn.EmbeddingBag) else "none"
    if name == "weight":
        return TableSpec("", "", rows, dim, dtype_name(weight), pooling, ())
    features = (name,)
    return TableSpec(name, name, rows, dim, dtype_name(weight), pooling, features, is_tensor=True)
