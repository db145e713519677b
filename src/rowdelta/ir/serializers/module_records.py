"""Records the settings of a model's modules in its manifest, for ``rebuild`` to build them from."""

import json
from collections.abc import Container
from dataclasses import replace

from torch import nn

from rowdelta._compat import torch_nn
from rowdelta.errors import ExportError
from rowdelta.ir.pt2.manifest import ModuleRecord
from rowdelta.ir.serializers import builtin, registry  # noqa: F401  (builtin registers itself)
from rowdelta.model.view import ModelView
from rowdelta.specs import is_within, qualname


def of_model(view: ModelView, ignored_hooks: Container[object]) -> dict[str, ModuleRecord]:
    """Return a record for each module that has a serializer, by path.

    A module whose settings cannot be stored gets a record with a ``problem``. It still runs in the
    program, and only a rebuild fails. Any forward hook outside ``ignored_hooks`` is such a problem.
    """
    records: dict[str, ModuleRecord] = {}
    first_paths: dict[nn.Module, str] = {}
    # Nothing in these can be rebuilt, and the paths inside them are those of the float model.
    quantized = [path for path, collection in view.collections.items() if collection.is_quantized]
    for path, module in view.modules.items():
        serializer = registry.nearest(type(module))
        if serializer is None or any(is_within(path, outer) for outer in quantized):
            continue
        record = ModuleRecord(qualname(type(module)), training=module.training)
        hooks = (hook for inner in module.modules() for hook in torch_nn.forward_hooks(inner))
        if first_paths.setdefault(module, path) != path:
            records[path] = replace(record, same_as=first_paths[module])
        elif any(hook not in ignored_hooks for hook in hooks):
            records[path] = replace(
                record, problem="it has forward hooks, which a file cannot hold"
            )
        else:
            records[path] = _with_settings(record, module, serializer)
    return records


def _with_settings(
    record: ModuleRecord, module: nn.Module, serializer: registry.Serializer
) -> ModuleRecord:
    try:
        settings = serializer.serialize(module)
    except ExportError as problem:
        return replace(record, problem=str(problem))
    try:
        return replace(record, settings=json.loads(json.dumps(settings)))
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"the serializer of {record.qualname} returned data that is not JSON: {error}"
        ) from error
