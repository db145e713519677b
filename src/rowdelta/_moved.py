"""Lets pickles from earlier releases find the classes and functions that have since moved.

A pickle names a class or function by its module, and a pickled graph is source code with import
statements in it. So each old module gets an entry in ``sys.modules`` that forwards these names.
"""

import functools
import pkgutil
import sys
from types import ModuleType

# For each old module, where each name that a pickle can hold is now. Both are below ``rowdelta``.
MOVED = {
    "ir.graph": {
        "GraphRunner": "ir.runtime.graph:GraphRunner",
        "_overwrite": "ir.passes.in_place:_overwrite",
    },
    "ir.guards": {"Guards": "ir.inputs.guards:Guards"},
    "ir.inverse_indices": {"counted": "ir.inputs.graph_checks:check_inverse"},
    "ir.lengths": {"checked": "ir.inputs.graph_checks:check_lengths"},
    "ir.offsets": {"checked": "ir.inputs.graph_checks:check_offsets"},
    "ir.program": {
        "Program": "ir.runtime.program:Program",
        "_Declared": "ir.runtime.program:_DeclaredFeatures",
    },
    "ir.rebuilt_calls": {"call_rebuilt": "ir.passes.rebuilt_calls:call_rebuilt"},
    "ir.rebuilt_root": {"_blank": "ir.serializers.rebuild:_new_root"},
    "ir.request_hooks": {
        "check_jagged": "ir.serializers.request_hooks:check_jagged",
        "check_offsets": "ir.serializers.request_hooks:check_offsets",
        "fit_batch_sizes": "ir.inputs.batch_sizes:fit_batch_sizes",
        "validate_loaded_state": "ir.serializers.request_hooks:validate_loaded_state",
    },
    "ir.signature": {
        "Signature": "ir.inputs.signature:Signature",
        "Slot": "ir.inputs.signature:Slot",
    },
    "ir.unfilled": {
        "Unfilled": "ir.runtime.unfilled:MissingWeights",
        "_before_loading": "ir.runtime.unfilled:_before_loading",
        "_hide_garbage": "ir.runtime.unfilled:_hide_garbage",
    },
    "private.torch_nn": {"ConvertingModule": "_compat.torch_nn:ConvertingModule"},
    "stream.apply": {"_forget_position": "delta.apply:_forget_position"},
    "tracking.marks": {
        "Input": "tracking.pending.marks:TrackedFeature",
        "Loan": "tracking.pending.marks:BorrowFlag",
        "Local": "tracking.pending.marks:Transient",
        "Marks": "tracking.pending.marks:Marks",
        "RawIdPairs": "tracking.pending.marks:RawIdPairs",
    },
    "tracking.patches": {
        "_capture_bags": "tracking.hooks.patched_methods:_capture_bags",
        "_capture_features": "tracking.hooks.patched_methods:_capture_features",
        "_capture_ids": "tracking.hooks.patched_methods:_capture_ids",
        "_capture_undistributed": "tracking.hooks.patched_methods:_capture_undistributed",
        "collection_forward": "tracking.hooks.patched_methods:collection_forward",
        "collision_evict": "tracking.hooks.patched_methods:collision_evict",
        "collision_remap": "tracking.hooks.patched_methods:collision_remap",
        "collision_reset": "tracking.hooks.patched_methods:collision_reset",
        "convert": "tracking.hooks.patched_methods:convert",
        "embedding_bag_forward": "tracking.hooks.patched_methods:embedding_bag_forward",
        "embedding_forward": "tracking.hooks.patched_methods:embedding_forward",
        "inference_kernel_forward": "tracking.hooks.patched_methods:inference_kernel_forward",
        "input_dist": "tracking.hooks.patched_methods:input_dist",
        "kernel_forward": "tracking.hooks.patched_methods:kernel_forward",
        "own_buffers": "tracking.hooks.patched_methods:own_buffers",
        "remapping_forward": "tracking.hooks.patched_methods:remapping_forward",
    },
    "tracking.wrappers": {"buffers_of_parts": "tracking.hooks.wrappers:buffers_of_parts"},
}


def register() -> None:
    """Make each old module importable. The new ones are imported only when a name is used."""
    for old, names in MOVED.items():
        module = ModuleType(f"rowdelta.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__, names)
        sys.modules[module.__name__] = module


def _find(module: str, names: dict[str, str], name: str) -> object:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"rowdelta.{names[name]}")
