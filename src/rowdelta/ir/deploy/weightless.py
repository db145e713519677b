"""A program as a log stores it: without its weights, which the log supplies."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.export import ExportedProgram

from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path, check_type
from rowdelta.errors import RowDeltaWarning
from rowdelta.ir.aot_load import meta_state
from rowdelta.ir.aoti import package
from rowdelta.ir.deploy import stripping
from rowdelta.ir.deploy.program_prefix import find_prefix
from rowdelta.ir.pt2 import archive, wrapper_names
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.model.view import ModelView
from rowdelta.model.walk import view_of
from rowdelta.types import PathLike


@dataclass(frozen=True)
class WeightlessProgram:
    """A program without its weights.

    Attributes:
        data: A ``.pt2`` that ``load`` or ``aot_load`` opens. Unless it is compiled, every
            export of a model gives the same bytes, whatever its weights.
        prefix: What the trainer's names have in front of the program's, such as ``"model."``.
        is_pickled: Whether a replica needs ``allow_pickle``.
        custom_ops: What a replica needs in ``allow_ops``.
        built_in: The digest of each attribute and constant that the program has built in.
        knows_attributes: False if no attribute reads were recorded, so ``built_in`` lacks them.
    """

    data: bytes
    is_compiled: bool
    prefix: str
    built_in: dict[str, str]
    knows_attributes: bool
    is_pickled: bool = False
    custom_ops: tuple[str, ...] = ()


def weightless_program_of(
    program: ExportedProgram | PathLike | urls.File,
    trainer: ModelView,
    *,
    prefix: str | None = None,
    storage_options: urls.StorageOptions = None,
) -> WeightlessProgram:
    """Strip a program, and check that it fits the trainer. A file is never unpickled or run.

    Args:
        program: An ExportedProgram, or the path or URL of a ``.pt2``, compiled or not.
        trainer: The model whose log will fill the program.
        prefix: Where the program fits, if it could fit in several places. The last dot is optional.
    """
    check_type("program_prefix", prefix, str | None, "a dotted path")
    if isinstance(program, ExportedProgram):
        program = wrapper_names.removed(program)
        stripped = stripping.of_program(program)
        return _of_graph(stripped, "the program", program.state_dict, trainer, prefix)
    if isinstance(program, urls.File):
        file = program
    else:
        check_path("program", program, "an ExportedProgram or the path of a .pt2")
        file = urls.File(program, storage_options)
    with archive.open_archive(file) as opened:
        stripped_file = None if opened.is_compiled else stripping.of_file(opened)
        size = sum(info.file_size for info in opened.entries.values())
    if stripped_file is not None:
        return _of_graph(stripped_file, str(file), {}, trainer, prefix)
    stripping.check_size(size, f"{file} holds", "compile it with weights=False")
    with archive.blamed_on(file), file.open() as stream:
        data = stream.read()
    return _of_package(data, str(file), trainer, prefix)


def _of_graph(
    stripped: stripping.StrippedProgram,
    source: str,
    tensors: Mapping[str, Tensor],
    trainer: ModelView,
    prefix: str | None,
) -> WeightlessProgram:
    prefix = find_prefix(stripped.kept_state, stripped.full_state, tensors, trainer, prefix)
    with archive.open_archive(archive.InMemory(stripped.data, source)) as opened:
        warning = opened.permission_warning("replicas")
        is_pickled, custom_ops = opened.code_to_run is not None, tuple(opened.custom_ops)
    if warning is not None:
        _warn(warning)
    built_in = _built_in(stripped.manifest)
    return WeightlessProgram(stripped.data, False, prefix, *built_in, is_pickled, custom_ops)


def _built_in(described: Manifest) -> tuple[dict[str, str], bool]:
    """Return ``built_in`` and ``knows_attributes``. A constant's digest is newer, so it wins."""
    return (described.attributes or {}) | described.constants, described.attributes is not None


def _of_package(
    data: bytes, source: str, trainer: ModelView, prefix: str | None
) -> WeightlessProgram:
    with archive.open_archive(archive.InMemory(data, source)) as opened:
        contents = package.read(opened)
        full_state = view_of(meta_state(contents))
        kept_state = view_of(meta_state(contents.without_unread()))
    prefix = find_prefix(kept_state, full_state, {}, trainer, prefix)
    if not contents.spec.constants_from("host"):
        _warn(
            f"{source} was compiled with its weights, so the log stores all {len(data):,} bytes of "
            "it, and replicas download weights that they then overwrite; compile it with "
            "weights=False"
        )
    return WeightlessProgram(data, True, prefix, *_built_in(contents.manifest))


def _warn(message: str) -> None:
    """Warn at the caller of Publisher. How far up the stack that is depends on the ranks."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("rowdelta."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RowDeltaWarning, stacklevel=level)
