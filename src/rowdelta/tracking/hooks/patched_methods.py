"""The methods that tracking puts in front of a module's own.

Each is installed as a ``functools.partial`` on the instance. A pre-hook would miss direct calls of
``forward``, a closure breaks ``deepcopy``, a bound method breaks pickle, and TorchRec leaves a
subclass unsharded. Pickles of tracked models name these functions.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from rowdelta._compat import patches, torch_nn, torchrec_modules
from rowdelta.kernels import transfer
from rowdelta.model.adapters.collection import SiteKind
from rowdelta.model.adapters.inference import InferenceKernel
from rowdelta.model.adapters.training import Kernel
from rowdelta.model.storage.scratch import SCRATCH_CHILD, scratch_child
from rowdelta.tracking.hooks import lookup_mode, wrappers
from rowdelta.tracking.hooks.lookup_mode import Lookup, LookupMode
from rowdelta.tracking.pending.marks import (
    CaptureBuffers,
    Marks,
    RawIdPairs,
    Transient,
    bag_lengths,
    ids_between,
)
from rowdelta.tracking.writes.known import TableWriter

_T = TypeVar("_T")

Method = Callable[..., Any]


def install(module: nn.Module, name: str, patch: Method, *extra: object) -> None:
    """Replace a method by ``patch(module, old_method, *extra, *args, **kwargs)``."""
    inner = vars(module).get(name) or functools.partial(getattr(type(module), name), module)
    setattr(module, name, _patched_method(patch, module, inner, *extra))


def _patched_method(patch: Method, module: nn.Module, inner: Method, *extra: object) -> Method:
    method = functools.partial(patch, module, inner, *extra)
    if patch in (functional_method, layer_forward):  # these take any arguments
        vars(method)["__wrapped__"] = inner  # from which ``inspect.signature`` gets their names
    return method


def is_installed(module: nn.Module, name: str) -> bool:
    """Tell whether a patch is the method's outermost layer."""
    patched = vars(module).get(name)
    return isinstance(patched, functools.partial) and patched.func.__module__ == __name__


def methods_under(module: nn.Module, patch: Method) -> list[str]:
    """List the module's methods whose outermost layer is ``patch``."""
    installed = [name for name in vars(module) if is_installed(module, name)]
    return [name for name in installed if vars(module)[name].func is patch]


def remove(module: nn.Module, name: str) -> bool:
    """Undo ``install``. Returns False if something else has been put on top since."""
    if not is_installed(module, name):
        return False
    patched = vars(module)[name]
    inner = patched.args[1]
    # The class may have been swapped for a subclass meanwhile, as fully_shard does.
    class_methods = [getattr(cls, name) for cls in type(module).__mro__ if name in vars(cls)]
    if getattr(inner, "func", None) in class_methods:
        delattr(module, name)
    else:
        setattr(module, name, inner)
    return True


def _shallow_copy(module: nn.Module) -> nn.Module:
    """Copy a module for ``copy.copy``, with its patched methods bound to the copy.

    They are attributes of the instance, so the default would leave them bound to the original.
    """
    clone = torch_nn.default_copy(module)
    for name in list(vars(module)):
        if is_installed(module, name):
            rebound = _rebound(vars(module)[name], module, clone)
            vars(clone)[name] = _patched_method(rebound.func, *rebound.args)
    if SCRATCH_CHILD in torch_nn.children(module):  # it keeps its marks if the original is detached
        torch_nn.own_children(clone)
    return clone


def _rebound(method: Any, original: nn.Module, clone: nn.Module) -> Any:
    if not isinstance(method, functools.partial):
        return clone if method is original else method
    args = (_rebound(argument, original, clone) for argument in method.args)
    return functools.partial(method.func, *args, **method.keywords)


patches.copy_modules_with(_shallow_copy)


@torch.fx.node.has_side_effect
def _capture_features(marks: Marks, features: KeyedJaggedTensor) -> None:
    if not isinstance(features, KeyedJaggedTensor):
        features = maybe_td_to_kjt(features, None)
    wrappers.patch_running_ddp()
    keys = features.keys()
    marks.capture(features.values(), bag_lengths(features), marks.routes_for(keys), len(keys))


@torch.fx.node.has_side_effect
def _capture_ids(marks: Marks, ids: Tensor, tables: Sequence[int] = (0,)) -> None:
    wrappers.patch_running_ddp()
    ids = ids.values() if ids.is_nested else ids
    keys = [0 if source.table in tables else -1 for source in marks.inputs]
    marks.capture(ids, None, marks.routes_at(keys), 1)


@torch.fx.node.has_side_effect
def _capture_undistributed(marks: Marks, features: KeyedJaggedTensor) -> None:
    keys = features.keys()
    ids, lengths = _to_marks_device(marks, features.values(), bag_lengths(features))
    marks.capture(ids, lengths, marks.routes_for(keys), len(keys))


@torch.fx.node.has_side_effect
def _capture_bags(marks: Marks, indices: Tensor, offsets: Tensor, table_of_key: list[int]) -> None:
    wrappers.patch_running_ddp()
    ids, lengths = _to_marks_device(marks, indices, offsets.diff())
    marks.capture(ids, lengths, _routes_by_position(marks, table_of_key), len(table_of_key))


torch.fx.wrap("_capture_features")
torch.fx.wrap("_capture_ids")
torch.fx.wrap("_capture_undistributed")
torch.fx.wrap("_capture_bags")


def _to_marks_device(marks: Marks, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Move a batch to the marks' device, for a module that takes batches on any device."""
    device = marks.marks.device
    if device.type == "meta" or ids.device == lengths.device == device:
        return ids, lengths
    non_blocking = device.type != "cpu"
    return ids.to(device, non_blocking=non_blocking), lengths.to(device, non_blocking=non_blocking)


def _routes_by_position(marks: Marks, table_of_key: list[int]) -> list[int]:
    """Return the routes of a kernel's batch. The marks' inputs are ordered by table."""
    keys = sorted(range(len(table_of_key)), key=lambda key: table_of_key[key])
    return marks.routes_at([key for key in keys if marks.spec.tables[table_of_key[key]].tracked])


def collection_forward(module: nn.Module, inner: Method, features: KeyedJaggedTensor) -> Any:
    marks: Marks = getattr(module, SCRATCH_CHILD)
    _capture_features(marks, features)
    return _watch_gradients(marks, _look_up(marks, inner, features))


def remapping_forward(module: nn.Module, inner: Method, features: KeyedJaggedTensor) -> Any:
    """Capture after the lookup: a quantized managed-collision collection remaps ids inside it."""
    marks: Marks = getattr(module, SCRATCH_CHILD)
    output = _look_up(marks, inner, features)
    _capture_features(marks, output[1])
    return output


def _look_up(marks: Marks, inner: Method, features: KeyedJaggedTensor) -> Any:
    if marks.export_forward is not None and torch.compiler.is_exporting():
        return marks.export_forward(features)
    return inner(features)


def _watch_gradients(marks: Marks, output: _T, first_table: int = 0) -> _T:
    if not torch.compiler.is_compiling() and marks.writer.value is not None:
        marks.writer.value.gradients.watch(output, first_table)
    return output


def input_dist(module: nn.Module, inner: Method, ctx: object, features: KeyedJaggedTensor) -> Any:
    """Capture for a collection sharded for inference: a pipeline calls this, not ``forward``."""
    _capture_undistributed(getattr(module, SCRATCH_CHILD), features)
    return inner(ctx, features)


def embedding_forward(module: nn.Embedding, inner: Method, input: Tensor) -> Tensor:
    lookup = Lookup(input, [0], rescales_rows=module.max_norm is not None)
    return _record_lookup(module, lookup, functools.partial(inner, input))


def embedding_bag_forward(
    module: nn.EmbeddingBag,
    inner: Method,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    lookup = Lookup(input, [0], rescales_rows=module.max_norm is not None)
    run = functools.partial(inner, input, offsets, per_sample_weights)
    return _record_lookup(module, lookup, run)


def functional_method(module: nn.Module, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Capture each lookup that the method makes in the module's tables, as it makes it."""
    marks = scratch_child(module)
    if not isinstance(marks, Marks) or lookup_mode.is_on_for(module):
        return inner(*args, **kwargs)
    # By attribute, as the module's own code gets them, since a tracer may stand in for them.
    weights = [operator.attrgetter(table.tensor_name)(module) for table in marks.spec.tables]
    mode = LookupMode(module, weights, _record_lookup)
    return lookup_mode.run_with(mode, functools.partial(inner, *args, **kwargs))


def layer_forward(module: nn.Module, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run one of torch's attention layers outside a ``LookupMode``.

    Under any mode they leave their fast path, and so would give other outputs than untracked.
    """
    if torch.compiler.is_compiling():
        return inner(*args, **kwargs)
    return lookup_mode.run_without(functools.partial(inner, *args, **kwargs))


def _record_lookup(module: nn.Module, lookup: Lookup, run: Callable[[], _T]) -> _T:
    """Capture the ids of a lookup in one of torch's functions, and call ``run`` to make it."""
    marks: Marks = getattr(module, SCRATCH_CHILD)
    _capture_ids(marks, lookup.ids, lookup.tables)
    output = _rescale_rows(marks, lookup, run) if lookup.rescales_rows else run()
    return _watch_gradients(marks, output, lookup.tables[0])


def _rescale_rows(marks: Marks, lookup: Lookup, run: Callable[[], _T]) -> _T:
    """Make a lookup with ``max_norm``, which writes to the rows that it reads, a known write."""
    tables = [index for index in lookup.tables if marks.spec.tables[index].tracked]
    if not tables:
        return run()
    if torch.compiler.is_compiling():
        if not torch_nn.is_exporting():
            marks.graph_rescales_rows = True
        return run()
    writer: TableWriter | None = marks.writer.value
    if writer is not None and writer.needs_earlier:
        ids = lookup.ids.long().cpu().numpy()
        in_range = ids[(ids >= 0) & (ids < marks.table_rows[tables[0]])]
        writer.save_earlier((index, in_range) for index in tables)
    mark = functools.partial(marks.mark_tables, [(index, lookup.ids.flatten()) for index in tables])
    return _write(marks.writer, mark, run)


def _write(
    writer: Transient[TableWriter], mark: Callable[[], None], action: Callable[[], _T]
) -> _T:
    if writer.value is not None:
        return writer.value.run(mark, action)
    result = action()
    mark()
    return result


def kernel_forward(
    module: Kernel, inner: Method, indices: Tensor, offsets: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Capture for FBGEMM's table-batched kernels, which identify features by position."""
    marks: Marks = getattr(module, SCRATCH_CHILD)
    tables = marks.spec.tables
    is_fused = isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)
    if is_fused:
        table_of_key = module.feature_table_map
    else:  # a dense kernel does not keep the map, and TorchRec orders its keys by table
        table_of_key = [index for index, table in enumerate(tables) for _ in table.features]
    num_keys = len(table_of_key)

    batch_sizes = args[2] if len(args) > 2 else kwargs.get("batch_size_per_feature_per_rank")
    lengths = _kernel_ids_per_key(offsets, num_keys, batch_sizes)
    routes = _routes_by_position(marks, table_of_key)
    wrappers.patch_running_ddp()
    marks.capture(indices, lengths, routes, num_keys)

    output = inner(indices, offsets, *args, **kwargs)
    if is_fused and output.grad_fn is not None and indices.numel():
        # A fused kernel updates its rows inside backward, and no optimizer hook fires.
        update = _FusedUpdate(marks, indices, lengths, routes)
        output.grad_fn.register_prehook(update.before)
        output.grad_fn.register_hook(update.after)
    return output


def inference_kernel_forward(
    module: InferenceKernel,
    inner: Method,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    """Capture before FBGEMM's quantized kernel runs, since it overwrites out-of-range ids."""
    _capture_bags(getattr(module, SCRATCH_CHILD), indices, offsets, module.feature_table_map)
    return inner(indices, offsets, per_sample_weights)


class _FusedUpdate:
    """The hooks that make a fused kernel's backward of one batch a known write."""

    def __init__(self, marks: Marks, indices: Tensor, lengths: Tensor, routes: list[int]) -> None:
        self._writer: Transient[TableWriter] = marks.writer
        self._batch = (marks, indices, lengths, routes)
        self._mark = functools.partial(
            marks.mark, indices, lengths, routes, len(lengths), out_of_range_marks_row_0=True
        )
        self._end: Callable[[], None] = self._mark

    def before(self, *_: object) -> None:
        writer = self._writer.value
        if writer is not None:
            if writer.needs_earlier:
                writer.save_earlier(_updated_rows(*self._batch))
            self._end = writer.begin_in_backward(self._mark)

    def after(self, *_: object) -> None:
        self._end()


def _kernel_ids_per_key(
    offsets: Tensor, num_keys: int, batch_sizes: list[list[int]] | None
) -> Tensor:
    """Count each key's ids. ``batch_sizes``, if given, has each key's bags from each rank."""
    if batch_sizes is None:
        batch_size = max(1, (len(offsets) - 1) // num_keys)
        return offsets[::batch_size].diff()
    return ids_between(offsets, [sum(by_rank) for by_rank in batch_sizes])


def _updated_rows(
    marks: Marks, indices: Tensor, lengths: Tensor, routes: list[int]
) -> list[tuple[int, np.ndarray]]:
    """Split a batch by table, on the host. FBGEMM updates row 0 for an id that is out of range."""
    indices, lengths = transfer.to_host([indices, lengths])
    bounds = [0, *itertools.accumulate(lengths.tolist())]
    on_host = indices.long().numpy()
    largest = int(on_host.view(np.uint64).max())  # a negative id turns into a huge one
    batches = []
    for source, key in zip(marks.inputs, routes[::3], strict=True):
        ids = on_host[bounds[key] : bounds[key + 1]]
        if largest >= source.rows:
            ids = np.where(ids.view(np.uint64) < source.rows, ids, 0)
        batches.append((source.table, ids))
    return batches


def convert(module: nn.Module, inner: Method, *args: Any, **kwargs: Any) -> nn.Module:
    """Wrap ``to`` and the like, so that a mere move does not pass for new weights."""
    marks = scratch_child(module)
    if isinstance(marks, Marks) and marks.writer.value is not None:
        return marks.writer.value.convert(functools.partial(inner, *args, **kwargs))
    return inner(*args, **kwargs)


def own_buffers(module: nn.Module, inner: Method, recurse: bool = True) -> Iterator[Tensor]:
    """List the buffers without the marks, except to tracers, which must lift the marks too."""
    if torch.compiler.is_compiling() or torch_nn.is_inside_export():
        return inner(recurse)
    scratch = {
        id(buffer)
        for part in module.modules()
        if isinstance(part, CaptureBuffers)
        for buffer in part.buffers()
    }
    return (buffer for buffer in inner(recurse) if id(buffer) not in scratch)


def collision_remap(
    module: nn.Module, inner: Method, features: dict[str, JaggedTensor], *args: Any, **kwargs: Any
) -> dict[str, JaggedTensor]:
    pairs: RawIdPairs = getattr(module, SCRATCH_CHILD)
    raw_ids = {name: feature.values() for name, feature in features.items()}
    if torch.compiler.is_compiling():
        # FBGEMM's fake hash kernel returns its input, which a tracer then takes for the output.
        raw_ids = {name: raw.clone() for name, raw in raw_ids.items()}
    remapped = inner(features, *args, **kwargs)
    wrappers.patch_running_ddp()
    for name, raw in raw_ids.items():
        rows = remapped[name].values()
        if torchrec_modules.drops_misses(module):
            raw = torchrec_modules.hash_identities(module)[rows - pairs.row_offset, 0]
        pairs.capture(raw, rows)
    return remapped


def collision_update(
    module: nn.Module, inner: Method, uniq_ids: Tensor, *args: Any, **kwargs: Any
) -> None:
    """Let the tracker follow an MCH map as it admits ids, so that no read has to scan the map."""
    pairs = None if torch.compiler.is_compiling() else scratch_child(module)
    if isinstance(pairs, RawIdPairs) and pairs.on_update.value is not None:
        pairs.on_update(functools.partial(inner, uniq_ids, *args, **kwargs), uniq_ids)
    else:
        inner(uniq_ids, *args, **kwargs)


def collision_evict(module: nn.Module, inner: Method) -> Tensor | None:
    rows = inner()
    if rows is not None:
        getattr(module, SCRATCH_CHILD).on_evict(rows)
    return rows


def collision_reset(
    module: nn.Module,
    inner: Method,
    writer: Transient[TableWriter],
    evicted: dict[str, Tensor | None],
) -> None:
    """Make a sharded wrapper's reset a known write. ``collision_evict`` has marked its rows."""
    if all(rows is None for rows in evicted.values()):
        inner(evicted)
    else:
        _write(writer, lambda: None, functools.partial(inner, evicted))


FORWARDS: dict[SiteKind, Method] = {
    SiteKind.COLLECTION: collection_forward,
    SiteKind.EMBEDDING: embedding_forward,
    SiteKind.EMBEDDING_BAG: embedding_bag_forward,
    SiteKind.FUNCTIONAL: functional_method,
    SiteKind.KERNEL: kernel_forward,
    SiteKind.INFERENCE_KERNEL: inference_kernel_forward,
    SiteKind.REMAPPING_COLLECTION: remapping_forward,
    SiteKind.INPUT_DIST: input_dist,
}
