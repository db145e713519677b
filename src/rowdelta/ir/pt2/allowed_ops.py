"""Decides which ops a stored graph may call by default: those that touch only their tensors.

An op is allowed by a rule about its schema, or by name. Nothing is refused by name, so an op that a
later torch adds, with a path or a handle among its arguments, is refused like any other.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rowdelta._compat import torch_export, torch_ops
from rowdelta._utils.arguments import check_flag, checked_names

# The rule covers the public ops of these libraries that take or return a tensor, and whose other
# arguments are numbers, flags, dtypes and devices.
_LIBRARIES = ("aten", "prims", "fbgemm", "quantized", "quantized_decomposed")
_PLAIN_TYPES = {"Tensor", "number", "int", "float", "complex", "bool", "Device", "Generator"}
# An op may also take a string under one of these names. Each picks a variant or labels a feature.
_OPTION_NAMES = {
    *("UPLO", "approximate", "assert_msg", "driver", "equation", "groups", "indexing"),
    *("interpolation", "keys", "mode", "norm", "ord", "p", "pad_mode", "padding", "padding_side"),
    *("reduce", "rounding_mode", "side"),
}
_ON_SIZES_AND_DTYPES = (
    *("can_cast", "promote_types", "result_type"),
    *("sym_constrain_range", "sym_constrain_range_for_size"),
)
# These run subgraphs, or an op that they are given, and those are held to the same rules.
_HIGHER_ORDER_OPS = (
    *("associative_scan", "auto_functionalized", "auto_functionalized_v2", "cond"),
    *("flex_attention", "hints_wrapper", "invoke_subgraph", "map_impl", "out_dtype", "scan"),
    *("while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
)
_LISTED = {
    *(f"aten::{name}" for name in (*torch_ops.EXPORTED_OPS, *_ON_SIZES_AND_DTYPES)),
    *(f"higher_order::{name}" for name in _HIGHER_ORDER_OPS),
}


@dataclass(frozen=True)
class LoadPermissions:
    """What a reader lets a stored program do, from the reader's ``allow_*`` arguments."""

    pickles: bool = False
    ops: frozenset[str] = frozenset()
    native: bool = False

    @staticmethod
    def of(
        allow_pickle: bool, allow_ops: Sequence[str], allow_native: bool = False
    ) -> "LoadPermissions":
        check_flag("allow_pickle", allow_pickle)
        check_flag("allow_native", allow_native)
        names = checked_names("allow_ops", allow_ops)
        return LoadPermissions(bool(allow_pickle), frozenset(names), bool(allow_native))


def custom_among(targets: Iterable[str]) -> list[str]:
    """Return the names, such as ``mylib::hash``, of the targets that need ``allow_ops``."""
    return sorted({_name_of(target) for target in targets if not _is_allowed(target)})


def _name_of(target: str) -> str:
    parts = target.split(".")
    is_op = parts[:2] == ["torch", "ops"] and len(parts) in (4, 5)
    return f"{parts[2]}::{parts[3]}" if is_op else target


@functools.lru_cache(maxsize=4096)
def _is_allowed(target: str) -> bool:
    if target in torch_export.size_functions():
        return True
    name = _name_of(target)
    library, _, short_name = name.partition("::")
    if library == "higher_order":
        return name in _LISTED and target == f"torch.ops.higher_order.{short_name}"
    parameters = torch_export.parameters_of(target)
    if parameters is None:
        return False
    if name in _LISTED or library == "rowdelta":
        return True
    is_private = short_name.startswith("_") and not short_name.startswith("__")
    if library not in _LIBRARIES or is_private:
        return False
    has_tensor = any(kind == "Tensor" for _, kind in parameters)
    return has_tensor and all(
        kind in _PLAIN_TYPES or (kind == "str" and parameter in _OPTION_NAMES)
        for parameter, kind in parameters
    )
