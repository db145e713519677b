"""What the JSON inside a ``.pt2`` would make torch do, found by parsing it as torch does.

Names of features, tables and modules stand in the same documents, and may be any text.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

JsonObject = dict[str, Any]

# torch evaluates size expressions as Python. Real ones hold only calls, numbers and symbol names.
_SIZE_ARITHMETIC = re.compile(
    r"(?:[A-Z]\w*+\(|[a-z]+=|True|False|'\w+'|'[-+.\de]+'|[-\d, )])*+", re.ASCII
)
# In the context of a container, an object with one of these keys names a module to import.
_IMPORT_KEYS = {"__enum__", "default_factory_module"}


def objects(document: Any) -> Iterator[JsonObject]:
    """Every object in a document, at any depth. Strings are not looked into."""
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def has_free_expression(model: JsonObject) -> bool:
    """Whether a size in a serialized program is anything but arithmetic."""
    for parent in objects(model):
        size = parent.get("as_expr")
        if isinstance(size, dict) and "expr_str" in size:
            text = size["expr_str"]
            if not isinstance(text, str) or not _SIZE_ARITHMETIC.fullmatch(text):
                return True
    return False


def targets(model: JsonObject) -> set[str]:
    """All that a serialized program calls, or passes to a higher-order op to be called."""
    found = set()
    for parent in objects(model["graph_module"]["graph"]):
        for key in ("target", "as_operator"):
            if isinstance(parent.get(key), str):
                found.add(parent[key])
    return found


def has_free_name(model: JsonObject) -> bool:
    """Whether a value or an argument is not named by an identifier. torch runs names as code."""
    for parent in objects(model["graph_module"]["graph"]):
        for key in ("name", "as_name"):
            name = parent.get(key)
            if isinstance(name, str) and name and not name.isidentifier():
                return True
    return False


def tree_specs(model: JsonObject) -> Iterator[str]:
    """How the inputs and outputs of a serialized program, and of its submodules, nest."""
    for entry in model["graph_module"]["module_call_graph"]:
        if signature := entry.get("signature"):
            yield signature["in_spec"]
            yield signature["out_spec"]


def container_types(specs: Iterable[str]) -> list[str]:
    return [node["type"] for node in _containers(specs) if node["type"] is not None]


def names_a_module(specs: Iterable[str]) -> bool:
    """Whether loading one of these tree specs would import a module of its choosing."""
    found: list[JsonObject] = []
    for node in _containers(specs):
        context = node["context"]
        found += objects(context)
        if isinstance(context, str):
            # torch imports as it parses, so the objects before a syntax error count too.
            with contextlib.suppress(ValueError):
                json.loads(context, object_hook=found.append)
    return any(_IMPORT_KEYS & candidate.keys() for candidate in found)


def _containers(specs: Iterable[str]) -> Iterator[JsonObject]:
    for spec in specs:
        _protocol, root = json.loads(spec)
        pending = [root]
        while pending:
            node = pending.pop()
            yield node
            pending += node["children_spec"]


def accelerators(document: Any) -> list[JsonObject]:
    """The objects of a serialized program, or of an index of its tensors, that name one."""
    devices = (parent.get(key) for parent in objects(document) for key in ("device", "as_device"))
    # An input of the program may be called "device" too, and its entry has no type.
    named = [device for device in devices if isinstance(device, dict) and "type" in device]
    return [device for device in named if device["type"] not in ("cpu", "meta")]


def move_to_cpu(document: Any) -> None:
    for device in accelerators(document):
        device.update(type="cpu", index=None)


def graphs(graph: JsonObject) -> Iterator[JsonObject]:
    """A serialized graph, and all those that its nodes run."""
    yield graph
    for node in graph["nodes"]:
        for given in node["inputs"]:
            if "as_graph" in given["arg"]:
                yield from graphs(given["arg"]["as_graph"]["graph"])


# For each kind of input or output that is state, the field that has the tensor's name.
_INPUT_NAMES = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_OUTPUT_NAMES = {"parameter_mutation": "parameter_name", "buffer_mutation": "buffer_name"}


class _StateInput(NamedTuple):
    """An input of a graph that takes a parameter, a buffer or a constant."""

    tensor: str
    node: str


def _state_input(spec: JsonObject) -> _StateInput | None:
    ((kind, about),) = spec.items()
    if kind not in _INPUT_NAMES:
        return None
    return _StateInput(about[_INPUT_NAMES[kind]], about["arg"]["name"])


def drop_state(model: JsonObject, names: Collection[str]) -> None:
    """Remove the inputs that take these tensors from a serialized program. No node may use them."""
    graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
    inputs, specs = [], []
    for given, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
        state = _state_input(spec)
        if state is not None and state.tensor in names:
            del graph["tensor_values"][state.node]
        else:
            inputs.append(given)
            specs.append(spec)
    graph["inputs"], signature["input_specs"] = inputs, specs


def state_read(model: JsonObject) -> set[str]:
    """The names of the parameters, buffers and constants that a serialized program uses."""
    graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
    arguments = [given["arg"] for node in graph["nodes"] for given in node["inputs"]]
    arguments = [argument for argument in arguments if "as_graph" not in argument]
    mentions = objects([arguments, graph["outputs"]])
    used = {mention["name"] for mention in mentions if isinstance(mention.get("name"), str)}
    inputs = filter(None, map(_state_input, signature["input_specs"]))
    read = {state.tensor for state in inputs if state.node in used}
    for spec in signature["output_specs"]:
        ((kind, about),) = spec.items()
        if kind in _OUTPUT_NAMES:
            read.add(about[_OUTPUT_NAMES[kind]])
    return read


# MERGED: Follows buffers into the subgraphs of a saved program, such as its ``autocast`` regions.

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
