"""Explains a trace that has failed: in which module, on which line, and what to do about it."""

import linecache
import sys
import traceback
from types import FrameType

from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from rowdelta._compat import is_from_a_library, torch_shapes
from rowdelta.errors import ArgumentError, ExportError
from rowdelta.model.view import ModelView

_PACKED = (
    "A packed sequence has sizes that depend on its lengths, which torch cannot trace. Run the "
    "recurrent layer on the padded tensor, and take each example's output at its last step, as in "
    "output[torch.arange(output.shape[0]), lengths - 1]. That is the same for a layer that is not "
    "bidirectional."
)
_CAUSAL_MASK = (
    "torch reads the mask's values to tell whether it is causal. Say so instead, by passing "
    "is_causal=True or False (tgt_is_causal to a decoder, src_is_causal to nn.Transformer)."
)
_NUMPY = "NumPy needs a tensor's values, and a trace has none. Use torch's ops instead."
_OUTPUT = (
    "A program returns only tensors and numbers, in tuples, lists, dicts and registered "
    "dataclasses. Leave the other object out; for a Hugging Face model, pass use_cache=False."
)
_VALUES = (
    "Python code needs a tensor's values there, or a size that depends on them, and a trace has "
    "none. Keep the value in a tensor: write an if as torch.where or torch.cond, and multiply by a "
    "mask instead of selecting with it. If the test always has one result, state that with "
    "torch._check before it."
)
_FLAG = "torch takes no traced test as a flag. Put bool() around it, as in bool(length > 1)."
_ANY_CODE = (
    "Code that has to stay as it is can go in a torch.library.custom_op, which is not traced. Or "
    "serve the eager model, which needs no export: Replica(model, url)."
)


def export_error(error: Exception, view: ModelView) -> ExportError:
    """Return the error to raise for an exception from ``torch.export``."""
    frames = _frames(error)
    message = f"torch.export could not trace {type(view.root).__name__}"
    if (path := _innermost_module(frames, view)) not in (None, ""):
        message += f" in its module {path!r} ({type(view.modules[path]).__name__})"
    users = [(frame, line) for frame, line in frames if _is_the_users(frame)]
    if users:
        file, line = users[-1][0].f_code.co_filename, users[-1][1]
        source = linecache.getline(file, line).strip()
        message += f", at {file}:{line}" + (f" ({source})" if source else "")
    advice = _advice(error, [frame for frame, _ in frames])
    if advice is None:
        hint = f"\nCheck that the model itself runs on the example. {_ANY_CODE}" if users else ""
        return ExportError(f"{message}: {error}{hint}")
    reason = str(error).partition("\n")[0]  # the rest is about debugging the tracer
    return ExportError(f"{message}. {advice} {_ANY_CODE}\ntorch says: {reason}")


def is_raised_by_the_model(error: Exception) -> bool:
    """Return whether a check in the model or in torch's layers raised, as in an eager call."""
    frame, _ = _frames(error)[-1]
    is_a_check = isinstance(error, AssertionError | ValueError)
    is_in_a_layer = frame.f_globals.get("__name__", "").startswith("torch.nn.")
    is_the_models = _is_the_users(frame) or (is_a_check and is_in_a_layer)
    is_refused = isinstance(error, ArgumentError)  # by a loaded program, as the model or inside it
    return is_refused or (is_the_models and not _needs_values(error))


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames that the exception left, from the outermost, each with its line."""
    return list(traceback.walk_tb(error.__traceback__))


def _innermost_module(frames: list[tuple[FrameType, int]], view: ModelView) -> str | None:
    """Return the path of the last of the model's modules that has a method among the frames."""
    # The tracer stands in for a shared module with a proxy, which has the module's attributes.
    paths = {id(vars(module)): path for path, module in reversed(list(view.modules.items()))}
    for frame, _ in reversed(frames):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and id(vars(owner)) in paths:
            return paths[id(vars(owner))]
    return None


def _is_the_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or "torch"  # code that torch generates has no name
    is_python = module.partition(".")[0] in (*sys.stdlib_module_names, "numpy", "sympy")
    return not is_python and not is_from_a_library(module)


def _advice(error: Exception, frames: list[FrameType]) -> str | None:
    if any(map(_handles_a_packed_sequence, frames)):
        return _PACKED
    if ".numpy()" in str(error):
        return _NUMPY
    if "in output, which is not a known type" in str(error):
        return _OUTPUT
    if isinstance(error, TypeError) and "SymBool" in str(error):
        return _FLAG
    if not _needs_values(error):
        return None
    is_in_a_transformer = any(
        frame.f_code.co_name == torch_shapes.DETECTS_CAUSAL_MASK for frame in frames
    )
    return _CAUSAL_MASK if is_in_a_transformer else _VALUES


def _handles_a_packed_sequence(frame: FrameType) -> bool:
    if frame.f_code is pack_padded_sequence.__code__:
        return True
    is_in_torch = frame.f_globals.get("__name__", "").startswith("torch.nn.")
    return is_in_torch and any(isinstance(v, PackedSequence) for v in frame.f_locals.values())


def _needs_values(error: Exception) -> bool:
    """Return whether Python asked for a traced number, or was given one in place of its own."""
    is_traced_number = isinstance(error, TypeError) and "Sym" in str(error)
    return is_traced_number or isinstance(error, torch_shapes.DATA_DEPENDENT_ERRORS)
