"""Reads and edits a program as the JSON in its ``.pt2``, without letting torch load it.

The checks parse the JSON as torch does, and do not search its text: the names of features, tables
and modules stand in the same documents, and may be anything.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rowdelta._compat import torch_export

JsonObject = dict[str, Any]
Buffers = dict[str, str]  # the name of the buffer that each input of a graph takes

_CAPTURE = "torch.ops.rowdelta.capture.default"
_MODULE_STACK = "nn_module_stack"
# torch evaluates size expressions as Python. Real ones hold only calls, numbers and symbol names.
_SIZE_ARITHMETIC = re.compile(
    r"(?:[A-Z]\w*+\(|[a-z]+=|True|False|'\w+'|'[-+.\de]+'|[-\d, )])*+", re.ASCII
)
# In the context of a container, an object with one of these keys names a module to import.
_IMPORT_KEYS = {"__enum__", "default_factory_module"}
# For each kind of input or output that is state, the field that has the tensor's name.
_INPUT_NAMES = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_OUTPUT_NAMES = {"parameter_mutation": "parameter_name", "buffer_mutation": "buffer_name"}


def _objects(document: Any) -> Iterator[JsonObject]:
    """Yield every object in a document, at any depth, without parsing its strings."""
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def has_unsafe_expression(model: JsonObject) -> bool:
    """Return whether a size in the program is anything but arithmetic."""
    for parent in _objects(model):
        size = parent.get("as_expr")
        if isinstance(size, dict) and "expr_str" in size:
            text = size["expr_str"]
            if not isinstance(text, str) or not _SIZE_ARITHMETIC.fullmatch(text):
                return True
    return False


def targets(model: JsonObject) -> set[str]:
    """Return all that the program calls, or passes to a higher-order op to be called."""
    return set(_strings(model, "target", "as_operator"))


def has_unsafe_name(model: JsonObject) -> bool:
    """Return whether a value or an argument is not named by an identifier. torch runs names."""
    return any(name and not name.isidentifier() for name in _strings(model, "name", "as_name"))


def _strings(model: JsonObject, *keys: str) -> Iterator[str]:
    """Yield the strings under these keys, anywhere in the program's graph."""
    parents = _objects(model["graph_module"]["graph"])
    values = (parent.get(key) for parent in parents for key in keys)
    return (value for value in values if isinstance(value, str))


def tree_specs(model: JsonObject) -> Iterator[str]:
    """Yield the pytree specs of the inputs and outputs of the program and of its submodules."""
    for entry in model["graph_module"]["module_call_graph"]:
        if signature := entry.get("signature"):
            yield signature["in_spec"]
            yield signature["out_spec"]


def container_types(specs: Iterable[str]) -> list[str]:
    return [node["type"] for node in _containers(specs) if node["type"] is not None]


def names_a_module(specs: Iterable[str]) -> bool:
    """Return whether loading one of these pytree specs would import a module of its choosing."""
    found: list[JsonObject] = []
    for node in _containers(specs):
        context = node["context"]
        found += _objects(context)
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
    """Return the objects in a program or a payload config that name an accelerator."""
    devices = (parent.get(key) for parent in _objects(document) for key in ("device", "as_device"))
    # An input of the program may be called "device" too, and its entry has no type.
    named = [device for device in devices if isinstance(device, dict) and "type" in device]
    return [device for device in named if device["type"] not in ("cpu", "meta")]


def move_to_cpu(document: Any) -> None:
    for device in accelerators(document):
        device.update(type="cpu", index=None)


def graphs(graph: JsonObject) -> Iterator[JsonObject]:
    """Yield a graph, and all those that its nodes run."""
    yield graph
    for node in graph["nodes"]:
        for given in node["inputs"]:
            if "as_graph" in given["arg"]:
                yield from graphs(given["arg"]["as_graph"]["graph"])


def module_paths(node: JsonObject) -> dict[str, str]:
    """Return metadata for a node that has only the paths of the modules that made it.

    torch stores ``key,path,class`` for each module. The name of a class can depend on how a script
    was started, so it is left empty.
    """
    stack = node["metadata"].get(_MODULE_STACK)
    return {_MODULE_STACK: re.sub(r",[^,;]*(?=;|$)", ",", stack)} if stack else {}


def drop_unused_ranges(model: JsonObject) -> None:
    """Remove the range of each symbol that no size holds. torch's loader would warn of it."""
    sizes = " ".join(_strings(model, "expr_str"))
    used = set(re.findall(r"Symbol\('(\w+)'", sizes))
    ranges = model["range_constraints"].items()
    model["range_constraints"] = {k: v for k, v in ranges if k in used or not k.isidentifier()}


def drop_state(model: JsonObject, names: Collection[str]) -> None:
    """Remove the inputs that take these tensors from a serialized program. No node may use them."""
    graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
    inputs, specs = [], []
    for given, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
        ((kind, about),) = spec.items()
        if kind in _INPUT_NAMES and about[_INPUT_NAMES[kind]] in names:
            del graph["tensor_values"][about["arg"]["name"]]
        else:
            inputs.append(given)
            specs.append(spec)
    graph["inputs"], signature["input_specs"] = inputs, specs


def state_read(model: JsonObject) -> set[str]:
    """Return the names of the parameters, buffers and constants that the program uses."""
    graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
    arguments = [given["arg"] for node in graph["nodes"] for given in node["inputs"]]
    arguments = [argument for argument in arguments if "as_graph" not in argument]
    mentions = _objects([arguments, graph["outputs"]])
    used = {mention["name"] for mention in mentions if isinstance(mention.get("name"), str)}
    read = set()
    for spec in (*signature["input_specs"], *signature["output_specs"]):
        ((kind, about),) = spec.items()
        if kind in _INPUT_NAMES and about["arg"]["name"] in used:
            read.add(about[_INPUT_NAMES[kind]])
        elif kind in _OUTPUT_NAMES:
            read.add(about[_OUTPUT_NAMES[kind]])
    return read


def captures(model: JsonObject) -> Iterator[tuple[str, str]]:
    """Yield the name of the marks and the description of each capture op, in subgraphs too."""
    graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
    inputs = (spec["buffer"] for spec in signature["input_specs"] if "buffer" in spec)
    return _captures_in(graph, {spec["arg"]["name"]: spec["buffer_name"] for spec in inputs})


def _captures_in(graph: JsonObject, buffers: Buffers) -> Iterator[tuple[str, str]]:
    for node in graph["nodes"]:
        for subgraph, its_buffers in _subgraphs(node, buffers):
            yield from _captures_in(subgraph, its_buffers)
        arguments = {given["name"]: given["arg"] for given in node["inputs"]}
        wrapped = [argument.get("as_operator") for argument in arguments.values()]
        if _CAPTURE not in (node["target"], *wrapped):
            continue
        if "marks" in arguments:
            marks = arguments["marks"]["as_tensor"]
        else:  # the call was made functional
            marks = arguments[torch_export.BASES]["as_tensors"][0]
        if marks["name"] in buffers:
            yield buffers[marks["name"]], arguments["description"]["as_string"]


def _subgraphs(node: JsonObject, buffers: Buffers) -> Iterator[tuple[JsonObject, Buffers]]:
    """Yield each graph that a node runs, such as an ``autocast`` region, with its buffers."""
    arguments = [given["arg"] for given in node["inputs"]]
    operands = [name for argument in arguments for name in _tensor_names(argument)]
    for argument in arguments:
        if "as_graph" not in argument:
            continue
        graph = argument["as_graph"]["graph"]
        inputs = [name for given in graph["inputs"] for name in _tensor_names(given)]
        pairs = zip(reversed(inputs), reversed(operands), strict=False)  # operands come last
        yield graph, {inner: buffers[outer] for inner, outer in pairs if outer in buffers}


def _tensor_names(argument: JsonObject) -> list[str]:
    if "as_tensor" in argument:
        return [argument["as_tensor"]["name"]]
    if "as_tuple" in argument:
        return [name for item in argument["as_tuple"] for name in _tensor_names(item)]
    return [tensor["name"] for tensor in argument.get("as_tensors", ())]
