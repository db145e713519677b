"""Finds the nodes of a graph that index values with lengths or offsets, and trust them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx
from torchrec import KeyedJaggedTensor

from rowdelta._compat import torch_export
from rowdelta._compat.torch_export import pytree
from rowdelta.ir.inputs import naming
from rowdelta.ir.passes import rebuilt_calls
from rowdelta.ops import capture, strides

VIEWS = ("aten::view", "aten::reshape")
PERMUTES = (
    "fbgemm::permute_1D_sparse_data",
    "fbgemm::permute_2D_sparse_data",
    "fbgemm::permute_2D_sparse_data_input1D",
    "fbgemm::permute_sparse_data",
)
_QUANTIZED_LOOKUPS = (
    "fbgemm::bounds_check_indices",  # comes first, and would quietly repair the offsets
    "fbgemm::int_nbit_split_embedding_codegen_lookup_function",
    "fbgemm::int_nbit_split_embedding_uvm_caching_codegen_lookup_function",
)
_TO_DENSE = ("fbgemm::jagged_1d_to_dense", "fbgemm::jagged_2d_to_dense")
_NESTED_TO_DENSE = ("fbgemm::jagged_to_padded_dense", "fbgemm::jagged_to_padded_dense_forward")


class JaggedUse(NamedTuple):
    """The nodes that are read together as one jagged tensor."""

    values: fx.Node
    weights: fx.Node | None = None
    lengths: fx.Node | None = None
    offsets: fx.Node | None = None
    num_keys: int = 1
    inverse_indices: fx.Node | None = None


def of_node(node: fx.Node) -> list[JaggedUse]:
    """Return the jagged tensors that the node indexes."""
    if node.target is rebuilt_calls.call_rebuilt:
        args: Any = node.args
        return list(among(args[1], rebuilt_calls.structure_of(args[2]).in_spec))
    name = torch_export.op_name(node)
    if name is None:
        return []
    given = torch_export.named_arguments(node)
    if node.target is capture.op:
        return [_captured(given["values"], given["lengths"], given["num_keys"])]
    if name in PERMUTES:
        return [JaggedUse(given["values"], given.get("weights"), lengths=given["lengths"])]
    if name in _QUANTIZED_LOOKUPS:
        weights = given.get("indice_weights", given.get("weights"))
        return [JaggedUse(given["indices"], weights, offsets=given["offsets"])]
    if name in _TO_DENSE:
        return [JaggedUse(given["values"], offsets=given["offsets"])]
    if name in _NESTED_TO_DENSE and len(given["offsets"]) == 1:
        return [JaggedUse(given["values"], offsets=given["offsets"][0])]
    return []


def _captured(values: fx.Node, lengths: fx.Node | None, num_keys: int) -> JaggedUse:
    """Return a capture's jagged tensor, with the lengths as they were before any padding."""
    if lengths is not None and torch_export.op_name(lengths) in VIEWS:
        source = lengths.all_input_nodes[0]
        if source.target is strides.pad_op:
            return JaggedUse(values, lengths=source.all_input_nodes[0])
    return JaggedUse(values, lengths=lengths, num_keys=num_keys)


def among(leaves: Sequence[Any], spec: pytree.TreeSpec) -> Iterator[JaggedUse]:
    """Yield the jagged tensors in a flattened tree of nodes."""
    if fields := naming.jagged_fields(spec):
        given = dict(zip(fields, leaves, strict=False))
        is_keyed = spec.type is KeyedJaggedTensor
        has_one_batch_size = is_keyed and given.get("stride_per_key_per_rank") is None
        num_keys = len(spec.context) if has_one_batch_size else 1
        tensors = given["values"], given["weights"], given["lengths"], given["offsets"]
        yield JaggedUse(*tensors, num_keys, given.get("inverse_indices"))
        return
    start = 0
    for child in spec.children():
        yield from among(leaves[start : start + child.num_leaves], child)
        start += child.num_leaves
