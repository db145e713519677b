"""Repairs two things in a tracked program that make ``torch.export.unflatten`` raise.

Both occur when a module is called twice. torch offers no hook for this, so importing this module
adds two passes to ``unflatten``. They edit a copy of the graph, and only a tracked program's.
"""

import re
from collections import defaultdict

import torch
from torch import fx

from rowdelta._compat import patches
from rowdelta.ops import calls

_STACK = "nn_module_stack"
_THROUGH_A_PATCH = re.compile(r"\.(forward|remap|evict)(\.args\[\d\])+")


def _capture_in_place(graph: fx.Graph) -> None:
    """Make captures mutate the marks again, where ``run_decompositions`` has each copy them.

    torch cannot pass such a copy between the calls of a module whose signature is preserved.
    """
    if all(call.node.target is call.op for call in calls.capture_calls(graph)):
        return
    calls.make_in_place(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        buffer, new_value = node.all_input_nodes[0], node.args[1]
        if new_value is buffer:  # it stored the last copy
            node.replace_all_uses_with(buffer)
            graph.erase_node(node)


def _restore_module_paths(graph: fx.Graph) -> None:
    """Correct the module paths that strict export has recorded through a patched method.

    Export names a module by the way it last reached it, which from the second call on may be
    ``tables.a.forward.args[0]``. It numbers the calls under each name apart, so renumber them.
    """
    stacks = {node: node.meta[_STACK] for node in graph.nodes if node.meta.get(_STACK)}
    paths = {path for stack in stacks.values() for path, _ in stack.values()}
    misnamed = {_THROUGH_A_PATCH.sub("", path) for path in paths if _THROUGH_A_PATCH.search(path)}
    if not misnamed:
        return
    numbers: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)  # of each module's calls
    for node, stack in stacks.items():
        node.meta[_STACK] = {}
        for key, (traced_path, cls) in stack.items():
            path = _THROUGH_A_PATCH.sub("", traced_path)
            if path in misnamed:
                number = numbers[path].setdefault((key, traced_path), len(numbers[path]))
                key = key.partition("@")[0] + (f"@{number}" if number else "")
            node.meta[_STACK][key] = path, cls


patches.add_unflatten_pass(_capture_in_place)
patches.add_unflatten_pass(_restore_module_paths)
