"""The private parts of optimizers and schedulers. They hold from TorchRec 1.6 to 1.9."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR
from torchrec.distributed.types import ShardedTensor
from torchrec.optim import (
    CombinedOptimizer,
    KeyedOptimizer,
    KeyedOptimizerWrapper,
    OptimizerWrapper,
)
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizer
from torchrec.optim.semi_sync import SemisyncOptimizer

from rowdelta._compat import is_from_a_library, require

# How the keys end under which torch's schedulers keep a list with a value for each group.
SCHEDULER_LIST_ENDINGS = ("_lrs", "_last_lr", "_momentums", "lr_lambdas")
# What ``update_hyper_parameters`` can change, besides the learning rate and ``lower_bound``.
_HYPER_PARAMETERS = ("eps", "beta1", "beta2", "weight_decay")
# The step count on the device and on the host, and what counter-based regularization has seen.
_COUNTERS = ("iter", "iter_cpu", "max_counter")
_STATE_HOOKS = [
    f"_optimizer_{call}_{moment}_hooks"
    for call in ("state_dict", "load_state_dict")
    for moment in ("pre", "post")
]

# Their ``state`` is put together anew from that of the optimizers inside, each time it is read.
COMBINING = CombinedOptimizer, SemisyncOptimizer


def is_distributed(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor | DTensor)


def wrapped_optimizers(optimizer: Optimizer) -> list[Optimizer] | None:
    """Return the optimizers inside one of TorchRec's wrappers, or None if it is no wrapper."""
    if isinstance(optimizer, CombinedOptimizer):
        return [inner for _, inner in optimizer.optimizers]
    if isinstance(optimizer, SemisyncOptimizer):
        return [require(optimizer, "_optimizer"), require(optimizer, "_global_optimizer")]
    if isinstance(optimizer, KeyedOptimizerWrapper | OptimizerWrapper):
        return [require(optimizer, "_optimizer")]
    return None


def step_counters(optimizer: Optimizer) -> list[str]:
    """Return the attributes in which one of TorchRec's optimizers counts steps."""
    if not isinstance(optimizer, SemisyncOptimizer):
        return []
    names = ["_local_step_counter", "_global_step_counter"]
    for name in names:
        require(optimizer, name)
    return names


def has_state_hooks(optimizer: Optimizer) -> bool:
    """Return whether a hook changes what the optimizer saves or loads. A keyed one has none."""
    is_keyed = isinstance(optimizer, KeyedOptimizer)
    return not is_keyed and any(require(optimizer, name) for name in _STATE_HOOKS)


def run_own_post_load(optimizer: Optimizer) -> None:
    """Call ``post_load_state_dict`` if a user has written it. TorchRec's only repeat a load."""
    method = getattr(optimizer, "post_load_state_dict", None)
    if method is not None and not is_from_a_library(method.__module__):
        method()


def scheduler_kind(scheduler: LRScheduler) -> str:
    """Name a scheduler's class, and those of the schedulers inside it."""
    name = type(scheduler).__name__
    if not isinstance(scheduler, SequentialLR | ChainedScheduler):
        return name
    return f"{name}({', '.join(map(scheduler_kind, require(scheduler, '_schedulers')))})"


def fused_kernel(optimizer: Optimizer) -> nn.Module | None:
    """Return the FBGEMM kernel that a fused optimizer stands for."""
    if isinstance(optimizer, FusedOptimizer) and not isinstance(optimizer, EmptyFusedOptimizer):
        return require(optimizer, "_emb_module")
    return None


def in_backward_optimizers(parameter: Tensor) -> list[Optimizer]:
    """Return what ``apply_optimizer_in_backward`` has put on a parameter."""
    return vars(parameter).get("_in_backward_optimizers", [])


def kernel_settings(kernel: Any) -> dict[str, Any]:
    """Return what can change in a kernel's optimizer, apart from the state of rows."""
    settings = {
        name: require(require(kernel, "optimizer_args"), name) for name in _HYPER_PARAMETERS
    }
    settings |= {"lr": kernel.get_learning_rate(), "lower_bound": kernel.gwd_lower_bound}
    return {"settings": settings, "counters": {name: require(kernel, name) for name in _COUNTERS}}


def load_kernel_settings(kernel: Any, saved: Mapping[str, Any]) -> None:
    kernel.update_hyper_parameters(saved["settings"])
    for name in _COUNTERS:
        require(kernel, name).copy_(saved["counters"][name])
