"""Recognizes the nodes that export leaves for one of FBGEMM's inference kernels.

They are a permute of the batch's keys, unless the kernel takes all of them in order; a running sum
of the lengths; a bounds check, which replaces bad ids in place; and the lookup. The tables are
described by constant tensors, which ``Constants`` holds for each input of a graph that has one.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import rounded_row_size_in_bytes
from torch import Tensor, fx

from rowdelta._compat.torch_export import named_arguments, op_name
from rowdelta.ir.inputs import graph_checks
from rowdelta.ir.passes import peepholes
from rowdelta.kernels import lookup_plan
from rowdelta.kernels.lookup_plan import MEAN, SUM, UNPOOLED, PackedTable

Constants = Mapping[fx.Node, object]

BOUNDS_CHECK = "fbgemm::bounds_check_indices"
LOOKUP = "fbgemm::int_nbit_split_embedding_codegen_lookup_function"
LENGTHS_TO_OFFSETS = "fbgemm::asynchronous_complete_cumsum"
CASTS = ("aten::to", "aten::_to_copy")
LITERALS = ("aten::lift_fresh_copy", "aten::clone", "aten::detach_")  # ``torch.tensor``, traced

_MODES = {PoolingMode.SUM: SUM, PoolingMode.MEAN: MEAN, PoolingMode.NONE: UNPOOLED}
_DTYPES = {
    SparseType.FP32.as_int(): lookup_plan.PACKED_FLOAT32,
    SparseType.FP16.as_int(): lookup_plan.PACKED_FLOAT16,
    SparseType.INT8.as_int(): lookup_plan.INT8,
    SparseType.INT4.as_int(): lookup_plan.INT4,
}
# FBGEMM rounds a bfloat16 output in another way than torch does.
_OUTPUT_DTYPES = {SparseType.FP32.as_int(): torch.float32, SparseType.FP16.as_int(): torch.float16}
# The Triton kernel treats bad ids as these modes do. It can neither raise nor skip the check.
_REPLACING_MODES = (BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE)
_IN_OWN_MEMORY = {EmbeddingLocation.HOST, EmbeddingLocation.DEVICE}


class BatchNodes(NamedTuple):
    """The graph nodes of a KeyedJaggedTensor, before any permute of its keys."""

    values: fx.Node
    lengths: fx.Node
    scales: fx.Node | None
    num_keys: int


class KernelNodes(NamedTuple):
    """The graph nodes of one FBGEMM inference kernel, and what they compute.

    Attributes:
        steps: Those that read the batch, in order. The last two are the check and the lookup.
        keys: The key that each of ``tables`` is looked up with.
        tables: One for each feature. All lie in ``weights``, and have 0 as their ``tensor``.
    """

    steps: tuple[fx.Node, ...]
    batch: BatchNodes
    weights: fx.Node
    keys: list[int]
    tables: list[PackedTable]
    mode: int
    output_dtype: torch.dtype

    @property
    def check(self) -> fx.Node:
        return self.steps[-2]

    @property
    def lookup(self) -> fx.Node:
        return self.steps[-1]


def match(check: fx.Node, constants: Constants) -> KernelNodes | None:
    """Return the kernel that has this bounds check, if the native kernels compute the same."""
    checked = named_arguments(check)
    lookups = [node for node in checked["indices"].users if op_name(node) == LOOKUP]
    lookup = min((node for node in lookups if node > check), default=None)
    if lookup is None or checked["bounds_check_mode"] not in _REPLACING_MODES:
        return None
    given = named_arguments(lookup)
    ids, scales = given["indices"], given["indice_weights"]
    offsets = _without_casts(given["offsets"])
    if ids is not checked["indices"] or offsets is not _without_casts(checked["offsets"]):
        return None
    mode, output_dtype = _MODES[given["pooling_mode"]], _OUTPUT_DTYPES.get(given["output_dtype"])
    if output_dtype is None or (scales is not None and mode != SUM):
        return None
    source = _source(ids, offsets, scales, constants)
    tables = _tables(given, checked["rows_per_table"], constants)
    if source is None or tables is None:
        return None
    steps, batch, keys = source
    if len(keys) != len(tables) or not all(0 <= key < batch.num_keys for key in keys):
        return None
    steps += (check, lookup)
    return KernelNodes(steps, batch, given["dev_weights"], keys, tables, mode, output_dtype)


def order_of(permute: fx.Node, constants: Constants) -> list[int] | None:
    """Return the keys that a permute takes, if the model spelt them out."""
    order = permute.all_input_nodes[0]
    if op_name(order) not in LITERALS:
        return None
    while op_name(order) in LITERALS:
        order = order.all_input_nodes[0]
    return _values(order, constants)


def key_of_size(size: Any) -> tuple[fx.Node, int] | None:
    """Find the ``[keys, batch]`` lengths, and the key, whose number of ids ``size`` is."""
    if not isinstance(size, fx.Node) or size.target is not operator.getitem:
        return None
    item: Any = size.args
    sizes, key = item
    if sizes.op != "call_method" or sizes.target != "tolist":
        return None
    matrix = peepholes.summed_matrix(sizes.args[0])
    return None if matrix is None else (matrix, key)


def _without_casts(offsets: fx.Node) -> fx.Node:
    while op_name(offsets) in CASTS or offsets.target is graph_checks.check_offsets:
        arguments: Any = offsets.args
        offsets = arguments[0 if op_name(offsets) in CASTS else 1]
    return offsets


def _source(
    ids: fx.Node, offsets: fx.Node, scales: fx.Node | None, constants: Constants
) -> tuple[tuple[fx.Node, ...], BatchNodes, list[int]] | None:
    """Find the steps that lead from a batch to a kernel's inputs, the batch, and the keys taken."""
    if op_name(offsets) != LENGTHS_TO_OFFSETS:
        return None
    flat = offsets.all_input_nodes[0]
    if op_name(flat) != "aten::view" or flat.args[1] != [-1]:
        return None
    by_key = flat.all_input_nodes[0]
    permute = peepholes.permute_of(by_key, 0)
    if permute is not None:
        if peepholes.permute_of(ids, 1) is not permute:
            return None
        if scales is not None and peepholes.permute_of(scales, 2) is not permute:
            return None
        given = named_arguments(permute)
        by_key, ids = given["lengths"], given["values"]
        scales = None if scales is None else given["weights"]
    if not peepholes.is_matrix_view(by_key):
        return None
    viewed: Any = by_key.args
    lengths, (num_keys, _) = viewed
    if not isinstance(num_keys, int):
        return None
    batch = BatchNodes(ids, lengths, scales, num_keys)
    if permute is None:
        return (offsets,), batch, list(range(num_keys))
    keys = order_of(permute, constants)
    return None if keys is None else ((permute, offsets), batch, keys)


def _tables(
    given: Mapping[str, Any], rows_per_table: fx.Node, constants: Constants
) -> list[PackedTable] | None:
    """Describe the table of each feature of a lookup, or return None if any is unsupported."""
    names = ("weights_placements", "weights_offsets", "weights_tys", "D_offsets")
    nodes = [rows_per_table, *(given[name] for name in names)]
    rows, places, offsets, types, columns = (_values(node, constants) or [] for node in nodes)
    alignment = given.get("row_alignment")
    if not rows or not len(rows) == len(places) == len(offsets) == len(types) == len(columns) - 1:
        return None
    if not set(places) <= _IN_OWN_MEMORY or not set(types) <= _DTYPES.keys() or not alignment:
        return None
    tables = []
    for feature, dtype in enumerate(types):
        offset, width = offsets[feature], columns[feature + 1] - columns[feature]
        if offset < 0 or width <= 0 or rows[feature] <= 0:
            return None
        stride = rounded_row_size_in_bytes(width, SparseType.from_int(dtype), alignment)
        tables.append(PackedTable(0, offset, _DTYPES[dtype], rows[feature], width, stride))
    return tables


def _values(node: fx.Node, constants: Constants) -> list[int] | None:
    tensor = constants.get(node)
    if type(tensor) is not Tensor or tensor.is_meta or tensor.dim() != 1:
        return None
    return None if tensor.is_floating_point() else tensor.tolist()
