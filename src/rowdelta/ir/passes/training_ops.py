"""Finds and switches off the ops that were traced in training mode, such as dropout and batch norm.

``rowdelta.export`` records the mode that it traced in. For a program from ``torch.export.export``,
or an older file, these ops are the only sign of the mode.
"""

from torch import fx, nn
from torch.export import ExportedProgram

from rowdelta._compat import torch_export
from rowdelta.errors import ExportError
from rowdelta.ir.pt2 import names
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.ops import calls

_FLAGS = ("train", "training", "use_input_stats")


def first_in(traced: nn.Module) -> str | None:
    """Describe the first op in training mode, as in ``dropout in 'head.1'``, if there is one."""
    for part in calls.graph_modules(traced):
        for node in part.graph.nodes:
            if (kind := _kind_of(node)) is not None:
                return f"{kind} in {names.innermost(node) or 'the model'!r}"
    return None


def check_intended(program: ExportedProgram, described: Manifest) -> None:
    """Raise if the program is in training mode, and nothing says that this was asked for."""
    if described.training is None and (found := first_in(program.graph_module)):
        raise ExportError(
            f"the program was traced in training mode, and has its {found} on. Call eval() on the "
            "model first, or use rowdelta.export, which takes training=True if that is intended."
        )


def switch_off(graph: fx.Graph) -> None:
    """Give each op in training mode the arguments that its layer passes in eval mode."""
    for node in filter(_kind_of, graph.nodes):
        given = torch_export.named_arguments(node)
        for name, value in {**dict.fromkeys(_FLAGS, False), "dropout_p": 0.0}.items():
            if name in node.kwargs:
                node.update_kwarg(name, value)
            elif name in given:
                node.update_arg(list(given).index(name), value)


def _kind_of(node: fx.Node) -> str | None:
    name = torch_export.op_name(node)
    if name is None or not name.startswith("aten::"):
        return None
    given = torch_export.named_arguments(node)
    if given.get("dropout_p"):  # attention
        return "dropout"
    if not any(given.get(flag) for flag in _FLAGS):
        return None
    if given.get("running_mean") is not None:
        return "batch norm"
    if given.get("p") or (given.get("dropout") and given["num_layers"] > 1):  # between layers
        return "dropout"
    return "random slope" if "rrelu" in name else None
