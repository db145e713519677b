"""Adapts FBGEMM's inference kernel, on its own or as part of a quantized collection."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
    rounded_row_size_in_bytes,
)
from torch import Tensor, nn
from torchrec.distributed.quant_embedding_kernel import (
    IntNBitTableBatchedEmbeddingBagsCodegenWithLength,
)

from rowdelta.model.adapters import configs
from rowdelta.model.adapters.collection import Collection, LookupSite, SiteKind
from rowdelta.model.storage import packing
from rowdelta.model.storage.caches import RowCache
from rowdelta.model.storage.tables import QuantizedShard
from rowdelta.specs import CollectionSpec, FeatureType, PackedSpec, TableSpec, qualname

InferenceKernel: TypeAlias = IntNBitTableBatchedEmbeddingBagsCodegen

_BUFFERS = {
    EmbeddingLocation.HOST: "weights_host",
    EmbeddingLocation.DEVICE: "weights_dev",
    EmbeddingLocation.MTIA: "weights_dev",
    EmbeddingLocation.MANAGED: "weights_uvm",
    EmbeddingLocation.MANAGED_CACHING: "weights_uvm",
}


class _ReadOnlyCache(RowCache):
    """The cache of an inference kernel, which changes no row and so has nothing to write back."""

    def flush(self) -> None:
        pass

    def drop(self) -> None:
        self._kernel.reset_cache_states()


def is_plain_kernel(module: nn.Module) -> bool:
    """Return whether the module is an inference kernel whose rows rowdelta can track and write.

    The kernel must keep rows in its own buffers, use ids as rows (no ``index_remapping``), and
    begin each row with an fp16 scale and bias.
    """
    forwards = (InferenceKernel.forward, IntNBitTableBatchedEmbeddingBagsCodegenWithLength.forward)
    if type(module).forward not in forwards:
        return False
    kernel: InferenceKernel = module
    if kernel.original_rows_per_table.numel() or kernel.reverse_qparam:
        return False
    return kernel.scale_bias_size_in_bytes == packing.SCALE_BIAS_BYTES


def standalone_kernel(kernel: InferenceKernel) -> Collection:
    """Adapt a kernel. Its tables are named like a training kernel's, whose deltas it can take."""
    pooling = PoolingMode(kernel.pooling_mode).name.lower()
    names, tables, shards = _table_names(kernel), [], []
    for index, (shard, packed) in enumerate(stored_tables(kernel, number=0)):
        _, rows, dim, weight_type, _ = kernel.embedding_specs[index]
        name, dtype = names[index], configs.dtype_of(weight_type.name)
        features = _feature_names(kernel, index)
        tables.append(TableSpec(name, name, rows, dim, dtype, pooling, features, packed=packed))
        shards.append(shard)
    feature_type = FeatureType.SEQUENCE if pooling == "none" else FeatureType.ID_LIST
    spec = CollectionSpec(qualname(type(kernel)), feature_type, tuple(tables))
    site = LookupSite(kernel, SiteKind.INFERENCE_KERNEL, spec, tuple(shards))
    return Collection(spec, (site,), table_state=None, caches=caches_of([kernel]))


def stored_tables(kernel: InferenceKernel, number: int) -> list[tuple[QuantizedShard, PackedSpec]]:
    """List the tables of a collection's n-th kernel, allocated or not, as shards at offset 0."""
    buffers, tables = buffer_names(kernel), []
    for index, (_, rows, dim, weight_type, _) in enumerate(kernel.embedding_specs):
        row_bytes = rounded_row_size_in_bytes(dim, weight_type, kernel.row_alignment)
        offset = kernel.weights_physical_offsets[index]
        packed = PackedSpec(exported_buffer_name(number), int(offset), int(row_bytes))
        weight = functools.partial(_live_rows, kernel, index, buffers[index], packed)
        shard = QuantizedShard(weight, rows, dim, allocate=functools.partial(_allocate, kernel))
        tables.append((shard, packed))
    return tables


def packed_rows(buffer: Callable[[], Tensor], rows: int, packed: PackedSpec) -> Tensor:
    """Return a table's matrix of bytes, as a view of its kernel's flat buffer."""
    end = packed.offset + rows * packed.row_bytes
    return buffer()[packed.offset : end].view(rows, packed.row_bytes)


def buffer_names(kernel: InferenceKernel) -> list[str]:
    """Return, for each table, the name of the kernel's buffer that holds it."""
    return [_BUFFERS[EmbeddingLocation(place)] for place in kernel.weights_physical_placements]


def exported_buffer_name(number: int) -> str:
    """Return an exported program's name for the byte buffer of a collection's n-th kernel."""
    return f"_packed_{number}"


def caches_of(kernels: Sequence[InferenceKernel]) -> tuple[RowCache, ...]:
    """Return the caches of those kernels that cache rows of host memory on the GPU."""
    return tuple(_ReadOnlyCache(kernel) for kernel in kernels if kernel.lxu_cache_weights.numel())


def _live_rows(kernel: InferenceKernel, index: int, buffer: str, packed: PackedSpec) -> Tensor:
    rows = kernel.embedding_specs[index][1]
    if kernel.weight_initialized:
        return packed_rows(functools.partial(getattr, kernel, buffer), rows, packed)
    # Expand one byte, for the shape and device. Each table has its own, or they would seem tied.
    return kernel.weights_tys[index].expand(rows, packed.row_bytes)


def _allocate(kernel: InferenceKernel) -> None:
    if not kernel.weight_initialized:
        with torch.inference_mode(False):  # or only inference mode could write to them afterwards
            kernel.initialize_weights()


def _table_names(kernel: InferenceKernel) -> list[str]:
    """Return the tables' names. A kernel allows duplicates; then all tables go by number."""
    numbered = [f"table_{index}" for index in range(len(kernel.embedding_specs))]
    names = [spec[0] or name for spec, name in zip(kernel.embedding_specs, numbered, strict=True)]
    return names if len(set(names)) == len(names) else numbered


def _feature_names(kernel: InferenceKernel, index: int) -> tuple[str, ...]:
    keys = [key for key, table in enumerate(kernel.feature_table_map) if table == index]
    given = kernel.feature_names_per_table or []
    if index < len(given) and len(set(given[index])) == len(given[index]) == len(keys):
        return tuple(given[index])
    return tuple(f"feature_{key}" for key in keys)
