"""``accessed_features`` and ``accessed_inputs``: what a model or a program reads."""

import torch
from torch import nn
from torch.export import ExportedProgram

from rowdelta._utils import urls
from rowdelta._utils.arguments import check_path
from rowdelta._utils.urls import StorageOptions
from rowdelta.errors import ArgumentError, FormatError
from rowdelta.ir import load
from rowdelta.ir.analysis import input_usage
from rowdelta.ir.pt2 import archive, manifest, wrapper_names
from rowdelta.ir.pt2.allowed_ops import LoadPermissions
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.model.walk import view_of
from rowdelta.specs import AccessedFeatures, AccessedInputs
from rowdelta.types import PathLike


def accessed_features(
    source: nn.Module | ExportedProgram | PathLike, *, storage_options: StorageOptions = None
) -> dict[str, list[AccessedFeatures]]:
    """Return every feature that a model reads, by the fqn of the table or module that reads it.

    Args:
        source: A model, an ExportedProgram, or the path or fsspec URL of a ``.pt2``.
        storage_options: Passed to fsspec.
    """
    if isinstance(source, ExportedProgram):
        return manifest.of_program(wrapper_names.removed(source)).accessed_features()
    if not isinstance(source, nn.Module):
        check_path("source", source, "a model, an ExportedProgram or a path")
        with archive.open_archive(urls.File(source, storage_options)) as opened:
            return opened.manifest().accessed_features()
    view = view_of(source)
    collections = {path: collection.spec for path, collection in view.collections.items()}
    return Manifest(collections, view.declared_features()).accessed_features()


def accessed_inputs(
    source: nn.Module | ExportedProgram | PathLike, *, storage_options: StorageOptions = None
) -> AccessedInputs:
    """Return which of a program's inputs reach each table, and which nothing reads.

    Args:
        source: A loaded program, an ExportedProgram, or the path or fsspec URL of a ``.pt2``.
        storage_options: Passed to fsspec.

    Raises:
        ArgumentError: ``source`` is an eager model, which has no graph to follow.
    """
    if isinstance(source, ExportedProgram):
        source = wrapper_names.removed(source)
        inputs = input_usage.with_inputs(manifest.of_program(source), source).inputs
    elif isinstance(source, nn.Module):
        inputs = manifest.remembered_inputs(source)
    else:
        check_path("source", source, "a program or a path")
        inputs = _of_file(urls.File(source, storage_options))
    if inputs is None:
        raise ArgumentError(
            f"this {type(source).__name__} has no graph to follow; pass the result of "
            "rowdelta.export"
        )
    return inputs


def _of_file(file: urls.File) -> AccessedInputs | None:
    with archive.open_archive(file) as opened:
        inputs, is_compiled = opened.manifest().inputs, archive.COMPILED in opened.entries
    if inputs is not None:
        return inputs
    if is_compiled:
        raise FormatError(f"{file} does not record its inputs; compile it again")
    exported, described = load.read(file, torch.device("cpu"), permissions=LoadPermissions())
    return input_usage.with_inputs(described, exported).inputs
