"""The private parts of TorchRec's jagged tensors. All of them hold from TorchRec 1.6 to 1.9."""

import operator

from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta._compat import assign, require

# The tensors that a jagged tensor flattens to, in order, by the names of their accessors.
JAGGED_FIELDS: dict[type, list[str]] = {
    cls: [field.removeprefix("_") for field in require(cls, "_fields")]
    for cls in (JaggedTensor, KeyedJaggedTensor)
}

# A KeyedJaggedTensor's fields in one call each, since every request reads them.
contents = operator.attrgetter("_keys", "_values", "_weights", "_lengths", "_offsets")
_EXTRAS = (
    *("_stride", "_stride_per_key", "_stride_per_key_per_rank", "_inverse_indices"),
    *("_length_per_key", "_offset_per_key"),
)
extras = operator.attrgetter(*_EXTRAS)  # the batch sizes, and the cached sums
NO_EXTRAS = (None,) * len(_EXTRAS)


def strides(features: KeyedJaggedTensor) -> Tensor | None:
    """Return ``stride_per_key_per_rank`` as a tensor, or None if the batch has none."""
    if not features.variable_stride_per_key():
        return None
    return require(features, "_stride_per_key_per_rank")


def stride_per_key_or_none(features: KeyedJaggedTensor) -> list[int] | None:
    """Return ``stride_per_key`` if it is cached."""
    return require(features, "_stride_per_key")


def has_only_stride(features: KeyedJaggedTensor, stride: int) -> bool:
    """Whether every given or cached field agrees that all keys have this batch size."""
    if features._stride_per_key_per_rank is not None or features.variable_stride_per_key():
        return False
    if features._inverse_indices is not None or features._stride not in (None, stride):
        return False
    by_key = features._stride_per_key
    return by_key is None or by_key == [stride] * len(features.keys())


def mended_guard(expression: str) -> str:
    """Point a guard at the inverse indices' tensor. TorchRec names the (keys, tensor) pair."""
    return expression.replace("._inverse_indices.", "._inverse_indices[1].")


def set_inverse_indices(features: KeyedJaggedTensor, keys: list[str], indices: Tensor) -> None:
    assign(features, "_inverse_indices", (keys, indices))
