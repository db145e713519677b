"""The private parts of ``torch.export``, the dispatcher and AOTInductor."""

import copy
import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import torch
import torch.fx.experimental._config
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from rowdelta._compat import assign, messages, require
from rowdelta._utils.locks import Mutex
from rowdelta.errors import FormatError

__all__ = ["OpOverload", "pytree"]

# run_decompositions wraps a mutating op to make it functional. The newer wrapper lists the mutated
# tensors under this keyword, and replaces each such argument with its index there.
BASES = "_all_bases"
NAMELESS_CONSTANT = "lifted_tensor_"  # in the name of a constant that is no module's attribute

# Parts of the names of the ops that export inserts to check an assumption at run time.
RUNTIME_CHECKS = (
    "_assert_scalar",
    "_assert_async",
    "_assert_tensor_metadata",
    "sym_constrain_range",
)

# torch keeps its deserializer in a global, and fails if another thread is using that.
_READING = Mutex("torch's reader of programs", FormatError)


def is_functional_wrapper(node: fx.Node) -> bool:
    higher_order = torch.ops.higher_order
    return node.target in (higher_order.auto_functionalized, higher_order.auto_functionalized_v2)


def is_region(node: fx.Node) -> bool:
    """Whether the node runs the graph of a ``no_grad``, ``enable_grad`` or ``autocast`` block."""
    higher_order = torch.ops.higher_order
    return node.target in (higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast)


def is_embedding_bag(node: fx.Node) -> bool:
    """Whether the node calls any variant of ``embedding_bag``. All name their arguments alike."""
    aten = torch.ops.aten
    forms = (aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
    return isinstance(node.target, OpOverload) and node.target.overloadpacket in forms


def base_index_keyword(argument: str) -> str:
    return f"_{argument}_base_index"


def mutates_whole_tensors(wrapper: fx.Node) -> bool:
    """Whether a functional wrapper lists the tensors that its op mutates, and no view of one."""
    op: Any = wrapper.args[0]
    names = argument_names(op)
    known = {BASES, *names, *map(base_index_keyword, names)}
    return BASES in wrapper.kwargs and wrapper.kwargs.keys() <= known


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of an op's call by name. Those at their defaults may be missing."""
    op: Any = node.target
    return dict(zip(argument_names(op), node.args, strict=False)) | dict(node.kwargs)


def with_defaults(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call of ``op`` by name, in the order of its schema."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def tensors_in(values: object) -> list[Tensor]:
    """Return the tensors among an op's arguments or results, however they are nested."""
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def op_name(node: fx.Node) -> str | None:
    """Return the name of the node's op, such as ``aten::view``, or None if it calls no op."""
    return node.target._schema.name if isinstance(node.target, OpOverload) else None


def parameters_of(target: str) -> list[tuple[str, str]] | None:
    """Return the name and type of each argument and result of an op, given its saved name.

    A type is that of the items, if it is a list or optional. Returns None for any other target.
    """
    match = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", target)
    try:
        op = functools.reduce(getattr, match.groups(), torch.ops) if match else None
    except (AttributeError, RuntimeError):
        return None
    if not isinstance(op, OpOverload):
        return None
    parameters = (*op._schema.arguments, *op._schema.returns)
    return [(p.name, re.sub(r"(Optional|List)\[|\]", "", str(p.type))) for p in parameters]


@functools.cache
def size_functions() -> frozenset[str]:
    """Return the targets of a saved graph that do arithmetic on sizes, as ``_operator.add``."""
    from torch._export.serde import serialize  # slow to import

    ops = require(serialize, "_SYM_OPS")
    return frozenset(f"{op.__module__}.{op.__name__}" for op in (*ops, operator.getitem))


def dtype_numbered(number: int) -> torch.dtype:
    """Return the dtype that a ``.pt2`` stores as this number."""
    from torch._export.serde import serialize

    return serialize.deserialize_scalar_type(serialize.ScalarType(number))


def is_tracepoint(node: fx.Node) -> bool:
    """Whether the node marks where a preserved module's inputs or outputs were."""
    return getattr(node.target, "__name__", None) == "_export_tracepoint"


def writes_data(node: fx.Node) -> bool:
    """Whether the node calls an op that may change the elements of an argument."""
    if not isinstance(node.target, OpOverload):
        return False
    return node.target._schema.is_mutable and op_name(node) != "aten::detach_"


def written_arguments(node: fx.Node) -> list[Any]:
    """Return the arguments whose elements the node's op may change."""
    if not writes_data(node):
        return []
    op: Any = node.target
    given = named_arguments(node)
    aliased = [argument for argument in op._schema.arguments if argument.alias_info is not None]
    return [given.get(argument.name) for argument in aliased if argument.alias_info.is_write]


def returns_a_view(node: fx.Node) -> bool:
    """Whether the node's op may return the memory of its first argument."""
    if not isinstance(node.target, OpOverload):
        return False
    return any(result.alias_info is not None for result in node.target._schema.returns)


def assume(condition: bool | torch.SymBool) -> None:
    """Tell the tracer a fact about a size that depends on data."""
    torch._check(condition)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Make compiled code raise RuntimeError(message) unless ``condition`` holds."""
    torch._assert_async(condition, message)


def size_oblivious() -> AbstractContextManager[None]:
    """Return a context in which the range of a dynamic dimension includes 0 and 1."""
    return require(torch.fx.experimental._config, "patch")(backed_size_oblivious=True)


def guard_expressions(program: ExportedProgram) -> list[str]:
    return list(require(program, "_guards_code"))


def assert_when_run(condition: torch.SymBool) -> None:
    """Put a check into the graph that is being traced. Unlike ``assume``, it adds no guard."""
    torch.ops.aten._assert_scalar.default(condition, "the program was not exported for these sizes")


def rename_keywords(
    program: ExportedProgram, rename: Callable[[dict[str, Any]], dict[str, Any]]
) -> None:
    """Make the program take other keywords. ``rename`` returns its argument with the new keys."""
    call, (args, kwargs) = program.module_call_graph[0].signature, program.example_inputs
    assert call is not None
    call.in_spec = pytree.tree_structure((args, rename(kwargs)))
    program.example_inputs = args, rename(kwargs)
    guards = require(program, "_guards_code")
    for old, new in zip(kwargs, rename(kwargs), strict=True):
        guards[:] = [guard.replace(f"L[{old!r}]", f"L[{new!r}]") for guard in guards]


def with_parts(program: ExportedProgram, **parts: object) -> ExportedProgram:
    """Return a shallow copy of ``program``, with other values for these properties."""
    copied = copy.copy(program)
    for name, value in parts.items():
        assign(copied, f"_{name}", value)
    return copied


def read_program(stream: IO[bytes]) -> ExportedProgram:
    """Read a program as ``torch.export.load`` does, but raise the real cause of a failure."""
    # torch stages the weights in tensors that it expects to be on the CPU by default.
    with torch.inference_mode(False), torch.device("cpu"), messages.hidden(*messages.LOADING):
        return _READING.run(load_pt2, stream).exported_programs["model"]


def fake_mode() -> AbstractContextManager[object]:
    """Return a context whose new tensors have no memory, and so can be on any device."""
    return FakeTensorMode()


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def storage_identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors on one storage, even for fake tensors."""
    return tensor.untyped_storage()._cdata


class Compiled(NamedTuple):
    """The files of one entry point, and the constants that its code uses, by fqn."""

    files: list[str]
    constants: dict[str, Tensor]


def compile_entry_point(program: ExportedProgram, configs: Mapping[str, Any]) -> Compiled:
    options = {
        **configs,
        "aot_inductor.package": True,
        # Only so that the constants are returned. They are kept out of the files, unpickled.
        "aot_inductor.package_constants_on_disk_format": "pickle_weights",
    }
    args, kwargs = program.example_inputs
    module: Any = program.module(check_guards=False)
    results: Any = torch._inductor.aot_compile(module, args, kwargs, options=options)
    (weights,) = [result for result in results if not isinstance(result, str)]
    return Compiled(
        [result for result in results if isinstance(result, str)],
        {name: tensor for name, (tensor, _) in weights.items()},
    )


# What compiled code raises if a number that depends on data is not as the trace assumed.
FAILED_ASSERTION = re.compile(r"Expected .*\b(u|zuf)\d+\b.* but received")

METADATA_FILE = "_metadata.json"  # the suffix of the files that hold the loader's metadata


def write_package(path: Path, entry_points: Mapping[str, list[str]]) -> None:
    from torch._inductor.package import package_aoti  # it takes a second to import

    files: Any = dict(entry_points)
    package_aoti(str(path), files)


# A package holds the C++ source of its code, under a name that ends like this. Only that source
# tells which memory layouts the code was compiled for.
WRAPPER_SOURCE = ".wrapper.cpp"
_CONSTANT_STRIDES = re.compile(r"constants_info_\[(\d+)\]\.stride = \{(.*)\};")
_CONSTANT_NAME = re.compile(r'constants_info_\[(\d+)\]\.original_fqn = "(.*)";')
_INPUT_CHECK = re.compile(
    r'input_handles\[(\d+)\]: unmatched (dim|stride) value at (\d+), "\s*<< "expected: (\d+),'
)


def constant_strides(source: str) -> dict[str, list[int]]:
    """Return the strides with which compiled code reads each of its constants, by fqn."""
    strides = dict(_CONSTANT_STRIDES.findall(source))
    return {
        name: [int(stride) for stride in re.findall(r"\d+", strides[number])]
        for number, name in _CONSTANT_NAME.findall(source)
    }


class InputLayout(NamedTuple):
    """The sizes and the strides of an input that compiled code takes as fixed, by dimension."""

    sizes: dict[int, int]
    strides: dict[int, int]


def input_layouts(source: str) -> dict[int, InputLayout]:
    """Return the layout that compiled code expects of each input, by the input's position."""
    layouts: dict[int, InputLayout] = defaultdict(lambda: InputLayout({}, {}))
    for position, kind, dim, value in _INPUT_CHECK.findall(source):
        layout = layouts[int(position)]
        fixed = layout.sizes if kind == "dim" else layout.strides
        fixed[int(dim)] = int(value)
    return dict(layouts)


class Code(Protocol):
    """Compiled code, loaded into this process. It has two sets of constants, and uses one."""

    def get_constant_names_to_original_fqns(self) -> dict[str, str]: ...

    def extract_constants_map(self, use_inactive: bool, /) -> dict[str, Tensor]:
        """Return the constants by fqn. The tensors do not keep their memory alive."""

    def update_constant_buffer(
        self,
        constants: dict[str, Tensor],
        use_inactive: bool,
        check_full_update: bool,
        user_managed: bool,
        /,
    ) -> None: ...

    def swap_constant_buffer(self) -> None: ...

    def free_inactive_constant_buffer(self) -> None: ...

    def run(self, inputs: list[Tensor], /) -> list[Tensor]: ...


def load_code(library: Path, device: torch.device, num_runners: int) -> Code:
    """Load a shared library, which must be in the folder of its entry point's other files."""
    runner = require(torch._C._aoti, f"AOTIModelContainerRunner{device.type.capitalize()}")
    if device.type in ("cpu", "mps"):
        return runner(str(library), num_runners)
    return runner(str(library), num_runners, str(device), str(library.parent))
