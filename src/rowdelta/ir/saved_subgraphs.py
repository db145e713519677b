"""Follows buffers into the subgraphs of a saved program, such as its ``autocast`` regions."""

from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]


def of_node(node: Json, buffers: Mapping[str, str]) -> Iterator[tuple[Json, dict[str, str]]]:
    """The graphs that a node runs, each with its own ``buffers``: the buffer behind each input."""
    arguments = [given["arg"] for given in node["inputs"]]
    operands = [name for argument in arguments for name in _tensor_names(argument)]
    for argument in arguments:
        if "as_graph" not in argument:
            continue
        graph = argument["as_graph"]["graph"]
        inputs = [name for given in graph["inputs"] for name in _tensor_names(given)]
        pairs = zip(reversed(inputs), reversed(operands), strict=False)  # operands come last
        yield graph, {inner: buffers[outer] for inner, outer in pairs if outer in buffers}


def _tensor_names(argument: Json) -> list[str]:
    if "as_tensor" in argument:
        return [argument["as_tensor"]["name"]]
    if "as_tuple" in argument:
        return [name for item in argument["as_tuple"] for name in _tensor_names(item)]
    return [tensor["name"] for tensor in argument.get("as_tensors", ())]
