"""Makes FBGEMM's inference kernels traceable, and gives their weights a name in the program.

A kernel keeps its weights in a plain attribute, which export would lift as an anonymous constant,
and TorchRec's ``state_dict`` holds views of them that no lookup reads. So while a module is traced,
it has one buffer for each kernel, and no other state of its tables.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from torch import Tensor, nn
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER

from rowdelta._compat import require, torch_nn, torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.ir.trace.quantized_forwards import forward_of
from rowdelta.model.adapters import configs
from rowdelta.model.adapters.collection import SiteKind
from rowdelta.model.adapters.inference import InferenceKernel, buffer_names, exported_buffer_name
from rowdelta.model.adapters.quantized import QuantizedCollection
from rowdelta.model.storage.scratch import CHILD
from rowdelta.model.storage.tables import attribute
from rowdelta.model.view import ModelView

Shadow: TypeAlias = Callable[[nn.Module, str, object], None]  # hides an attribute for the export


@contextlib.contextmanager
def traceable(view: ModelView, device: torch.device, shadow: Shadow) -> Iterator[None]:
    """Prepare each quantized module, once it has marks. Raises for one that cannot be exported.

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

    with contextlib.ExitStack() as undo:
        for module, path in paths.items():
            weights = _reroute_lookups(module, path, device, shadow)
            if isinstance(module, QuantizedCollection):
                undo.enter_context(_without_table_views(module, shadow))
                shadow(module.get_submodule(CHILD), "stand_in", forward_of(module))
            else:
                undo.enter_context(_without_kernel_state(module, shadow))
            for name, buffer in weights.items():
                module.register_buffer(name, buffer)
                undo.callback(delattr, module, name)
        yield


def _reroute_lookups(
    module: nn.Module, path: str, device: torch.device, shadow: Shadow
) -> dict[str, Tensor]:
    """Make each kernel read a buffer of ``module``, and return what those buffers must be."""
    kernels = [module]
    if isinstance(module, QuantizedCollection):
        kernels = [kernel for kernel, _ in torchrec_modules.quantized_kernels(module)]
    weights = {}
    for number, kernel in enumerate(kernels):
        _check_kernel(kernel, path)
        name = exported_buffer_name(number)
        buffer = weights[name] = getattr(kernel, buffer_names(kernel)[0])
        twin = _twin(kernel, device if buffer.is_meta else buffer.device)
        lookup = functools.partial(_lookup, twin, attribute(module, name))
        require(kernel, torchrec_modules.KERNEL_LOOKUP)
        shadow(kernel, torchrec_modules.KERNEL_LOOKUP, lookup)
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


def _twin(kernel: InferenceKernel, device: torch.device) -> InferenceKernel:
    """The same kernel without weights. It is no part of the model, so tracing may change it.

    The tensors that describe its tables have values, even if the kernel is on the meta device.
    """
    location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
    twin = InferenceKernel(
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
    twin.weights_physical_offsets = kernel.weights_physical_offsets
    twin.initialize_logical_weights_placements_and_offsets()
    twin.weight_initialized = True
    return twin


def _lookup(
    twin: InferenceKernel,
    get_weights: Callable[[], Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    weights = get_weights()
    setattr(twin, buffer_names(twin)[0], weights)
    # The bounds check counts into this. As a constant, all requests would write to the one tensor.
    vars(twin)["bounds_check_warning"] = weights.new_zeros(1, dtype=torch.int64)
    return twin.forward(indices, offsets, per_sample_weights)


@contextlib.contextmanager
def _without_kernel_state(kernel: InferenceKernel, shadow: Shadow) -> Iterator[None]:
    """Its buffers would pass for dense state, and export takes no object of a C++ class."""
    for name, value in list(vars(kernel).items()):
        if isinstance(value, Tensor | torch.ScriptObject):
            shadow(kernel, name, None)
    buffers = dict(torch_nn.buffers(kernel))
    torch_nn.buffers(kernel).clear()
    try:
        yield
    finally:
        torch_nn.buffers(kernel).update(buffers)


@contextlib.contextmanager
def _without_table_views(collection: nn.Module, shadow: Shadow) -> Iterator[None]:
    shadow(collection, "register_tbes", False)
    # It would cache a traced tensor, or apply an earlier batch's order of keys to the example.
    shadow(collection, MODULE_ATTR_CACHE_FEATURES_ORDER, False)
    names = (configs.container_name(collection), "tbes")
    hidden = {name: child for name, child in torch_nn.children(collection).items() if name in names}
    torch_nn.children(collection).update({name: nn.Module() for name in hidden})
    try:
        yield
    finally:
        torch_nn.children(collection).update(hidden)
