"""TorchRec's quantized collections, whose rows lie in the byte buffers of inference kernels."""

from collections.abc import Callable
from dataclasses import replace

from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec.quant import embedding_modules as quant

from rowdelta.model import configs
from rowdelta.model.collection import Collection, Site, SiteKind
from rowdelta.model.tables import QuantizedShard, Shard, attribute
from rowdelta.private import torchrec_inference, torchrec_modules
from rowdelta.specs import PackedSpec, TableSpec


def adapt(module: nn.Module) -> Collection | None:
    """The module's tables, if it is of a quantized kind."""
    if isinstance(module, quant.EmbeddingBagCollection | quant.EmbeddingCollection):
        return collection(module)
    return None


def collection(module: quant.EmbeddingBagCollection | quant.EmbeddingCollection) -> Collection:
    """Its tables keep the fqns that they had in the float model, inside whichever wrapper."""
    has_id_maps = torchrec_modules.is_quantized_with_collisions(module)
    prefix, renamed = "", {}
    if isinstance(module, quant.FeatureProcessedEmbeddingBagCollection):
        prefix = torchrec_modules.FP_TABLES
        renamed = {"feature_processor": torchrec_modules.FP_PROCESSORS}
    elif has_id_maps:
        prefix = torchrec_modules.MC_TABLES

    tables, shards = [], []
    for number, (kernel, its_configs) in enumerate(torchrec_inference.quantized_kernels(module)):
        buffer = attribute(kernel, buffer_name(kernel))
        configured = configs.describe(module, its_configs, prefix).tables
        for table, rows in zip(configured, _packed_rows(kernel), strict=True):
            offset = rows.storage_offset() - buffer().storage_offset()
            packed = PackedSpec(exported_buffer_name(number), int(offset), rows.shape[1])
            table = replace(table, rows=len(rows), packed=packed)
            tables.append(table)
            shards.append(packed_shard(buffer, table, packed))

    spec = replace(configs.describe(module, []), tables=tuple(tables), renamed=renamed)
    site = Site(module, SiteKind.COLLECTION, spec, tuple(shards))
    table_state = (configs.container_name(module), "tbes")
    return Collection(spec, (site,), table_state, sees_rows=not has_id_maps)


def packed_shard(buffer: Callable[[], Tensor], table: TableSpec, packed: PackedSpec) -> Shard:
    def weight() -> Tensor:
        size = table.rows * packed.row_bytes
        return buffer()[packed.offset : packed.offset + size].view(table.rows, -1)

    return QuantizedShard(weight, table.rows, table.dim, dtype=table.dtype)


def buffer_name(kernel: IntNBitTableBatchedEmbeddingBagsCodegen) -> str:
    """Which of the kernel's buffers holds its tables."""
    return "weights_host" if kernel.weights_host.numel() else "weights_dev"


def exported_buffer_name(number: int) -> str:
    """What an exported program calls the byte buffer of a collection's n-th kernel."""
    return f"_packed_{number}"


def _packed_rows(kernel: IntNBitTableBatchedEmbeddingBagsCodegen) -> list[Tensor]:
    return [rows for rows, _ in kernel.split_embedding_weights(split_scale_shifts=False)]
