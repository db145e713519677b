"""The private parts of both FSDPs. They are slow to import, so they stand apart from the rest."""

from torch import Tensor, nn
from torch.distributed.fsdp import FlatParameter
from torch.distributed.fsdp._common_utils import _is_fsdp_flattened
from torch.distributed.tensor import DTensor


def is_split_over_ranks(tensor: Tensor) -> bool:
    """Whether the tensor is a DTensor, as in FSDP2, or part of an FSDP1 flat parameter."""
    if isinstance(tensor, DTensor | FlatParameter) or isinstance(tensor._base, FlatParameter):
        return True
    return _is_fsdp_flattened(tensor)


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP shards the module's parameters, which look plain from forward to backward."""
    return vars(module).get("_is_fsdp_managed_module", False)  # only such modules have the flag
