"""Settings that TorchRec's modules keep out of the way. All hold from TorchRec 1.6 to 1.9."""

from collections.abc import Callable

from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.modules.regroup import KTRegroupAsDict

from rowdelta.private import require


def is_multi_device(module: KTRegroupAsDict) -> bool:
    return require(require(module, "_permute_pooled_embs_impl"), "_multi_device")


def output_segments(module: MCHManagedCollisionModule) -> list[int]:
    """Those that it was built with. The tensor that holds them is padded with -1."""
    segments = require(module, "_init_output_segments_tensor")
    return [] if segments.is_meta else [start for start in segments.tolist() if start >= 0]


def replace_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Put ``hook`` in place of the one that a managed-collision module runs after loading."""
    hooks = require(module, "_load_state_dict_post_hooks")
    hooks[next(iter(hooks))] = hook  # the base class registers its own first
