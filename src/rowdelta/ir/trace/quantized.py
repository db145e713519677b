"""Makes FBGEMM's inference kernels traceable, and gives their weights a name in the program.

A kernel keeps its weights in a plain attribute, which export would lift as an anonymous constant,
and TorchRec's ``state_dict`` holds views of them that no lookup reads. So while a module is traced,
it has one buffer for each kernel, and no other state of its tables.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from torch import Tensor, nn
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER

from rowdelta._compat import require, torch_nn, torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.ir.trace import export_forwards
from rowdelta.ir.trace.overrides import override
from rowdelta.model.adapters import configs
from rowdelta.model.adapters.collection import SiteKind
from rowdelta.model.adapters.inference import InferenceKernel, buffer_names, exported_buffer_name
from rowdelta.model.adapters.quantized import QuantizedCollection
from rowdelta.model.storage.scratch import SCRATCH_CHILD
from rowdelta.model.storage.tables import attribute
from rowdelta.model.view import ModelView


def make_traceable(undo: ExitStack, view: ModelView, device: torch.device) -> None:
    """Prepare each quantized module until ``undo`` closes. The modules must have marks already.

    ``device`` is where tables on the meta device are traced.
    """
    paths: dict[nn.Module, str] = {}  # a module may stand at several
    for path, collection in view.collections.items():
        for site in collection.sites:
            if site.kind is SiteKind.INPUT_DIST:
                raise ExportError(
                    f"{path or 'the model'!r} is sharded for inference, and cannot be exported. "
                    "Export what quantize_inference_model returns, before shard_quant_model."
                )
            if site.kind is not SiteKind.GRAPH and any(table.packed for table in site.spec.tables):
                paths.setdefault(site.module, path)

    for module, path in paths.items():
        weights = _reroute_lookups(undo, module, path, device)
        if isinstance(module, QuantizedCollection):
            _hide_table_views(undo, module)
            forward = export_forwards.for_quantized(module)
            override(undo, module.get_submodule(SCRATCH_CHILD), "export_forward", forward)
        else:
            _hide_kernel_state(undo, module)
        for name, buffer in weights.items():
            module.register_buffer(name, buffer)
            undo.callback(delattr, module, name)


def _reroute_lookups(
    undo: ExitStack, module: nn.Module, path: str, device: torch.device
) -> dict[str, Tensor]:
    """Make each kernel read a buffer of ``module``, and return those buffers by name."""
    kernels = [module]
    if isinstance(module, QuantizedCollection):
        kernels = [kernel for kernel, _ in torchrec_modules.quantized_kernels(module)]
    weights = {}
    for number, kernel in enumerate(kernels):
        _check_kernel(kernel, path)
        name = exported_buffer_name(number)
        buffer = weights[name] = getattr(kernel, buffer_names(kernel)[0])
        copy = _weightless_copy(kernel, device if buffer.is_meta else buffer.device)
        lookup = functools.partial(_lookup, copy, attribute(module, name))
        require(kernel, torchrec_modules.KERNEL_LOOKUP)
        override(undo, kernel, torchrec_modules.KERNEL_LOOKUP, lookup)
    return weights


def _check_kernel(kernel: InferenceKernel, path: str) -> None:
    name = repr(path or "the model")
    if not kernel.weight_initialized:
        raise ExportError(f"{name} has no weights yet; call initialize_weights() on the kernel")
    if kernel.output_dtype == SparseType.INT4.as_int():
        raise ExportError(f"{name} has a 4-bit output_dtype, which torch.export cannot trace")
    if kernel.uvm_size:
        raise ExportError(
            f"{name} has tables in managed memory (UVM), which a program cannot hold; "
            "build it with EmbeddingLocation.DEVICE or HOST"
        )


def _weightless_copy(kernel: InferenceKernel, device: torch.device) -> InferenceKernel:
    """Build the same kernel without weights. It is no part of the model, so tracing may change it.

    The tensors that describe its tables have values, even if ``kernel`` is on the meta device.
    """
    location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
    copy = InferenceKernel(
        [(*table, location) for *table, _ in kernel.embedding_specs],
        kernel.feature_table_map,
        pooling_mode=kernel.pooling_mode,
        device=device,
        bounds_check_mode=BoundsCheckMode(kernel.bounds_check_mode_int),
        output_dtype=SparseType.from_int(kernel.output_dtype),
        row_alignment=kernel.row_alignment,
        fp8_exponent_bits=kernel.fp8_exponent_bits,
        fp8_exponent_bias=kernel.fp8_exponent_bias,
    )
    copy.weights_physical_offsets = kernel.weights_physical_offsets
    copy.initialize_logical_weights_placements_and_offsets()
    copy.weight_initialized = True
    return copy


def _lookup(
    copy: InferenceKernel,
    get_weights: Callable[[], Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    """Run the kernel's weightless copy on the buffer that the program knows by name."""
    weights = get_weights()
    setattr(copy, buffer_names(copy)[0], weights)
    # The bounds check counts into this. As a constant, all requests would write to the one tensor.
    vars(copy)["bounds_check_warning"] = weights.new_zeros(1, dtype=torch.int64)
    return copy.forward(indices, offsets, per_sample_weights)


def _hide_kernel_state(undo: ExitStack, kernel: InferenceKernel) -> None:
    """Hide the buffers, which would pass for dense state, and C++ objects, which export refuses."""
    for name, value in list(vars(kernel).items()):
        if isinstance(value, Tensor | torch.ScriptObject):
            override(undo, kernel, name, None)
    buffers = torch_nn.buffers(kernel)
    undo.callback(buffers.update, dict(buffers))
    buffers.clear()


def _hide_table_views(undo: ExitStack, collection: nn.Module) -> None:
    """Hide the children that hold views of the kernels' weights."""
    override(undo, collection, "register_tbes", False)
    # The cache would keep a traced tensor, or apply an earlier batch's key order to the example.
    override(undo, collection, MODULE_ATTR_CACHE_FEATURES_ORDER, False)
    children = torch_nn.children(collection)
    for name in children.keys() & {configs.container_name(collection), "tbes"}:
        undo.callback(children.__setitem__, name, children[name])
        children[name] = nn.Module()
